import pytest

from tests.support.caps import memory_cap


@pytest.fixture(autouse=True)
def _capped():
    with memory_cap():
        yield
