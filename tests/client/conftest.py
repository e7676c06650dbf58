import pytest

from tests.client.shared import shared_cluster


@pytest.fixture(scope="package")
def store(tmp_path_factory):
    """One running cluster for all the tests that do it no harm."""
    with shared_cluster(tmp_path_factory) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def bank(tmp_path_factory):
    with shared_cluster(tmp_path_factory, app="bank:Bank", validators=1) as cluster:
        yield cluster


@pytest.fixture
def db(store):
    with store.connect() as client:
        yield client


@pytest.fixture
def key(request):
    """A key, or a prefix, that no other test uses."""
    return f"{request.node.name}/"
