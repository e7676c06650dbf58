import itertools

import pytest

from tests.backup.apps import SOURCE
from tests.support.cluster import run_gauss


@pytest.fixture
def restore(tmp_path, free_ports, manage_cluster):
    """A function that restores a backup, by default to one validator, and starts the new cluster."""
    numbers = itertools.count(1)

    def restore(file, *arguments, shape=("--validators", 1), base_port=None, **options):
        folder, base_port = tmp_path / f"restored{next(numbers)}", base_port or free_ports()
        done = run_gauss("restore", file, folder, "--base-port", base_port, *shape, *arguments, **options)
        cluster = manage_cluster(folder, base_port)
        cluster.said = done.stdout
        cluster.start()
        return cluster

    return restore


@pytest.fixture
def tally(tmp_path, monkeypatch):
    """The name of an application whose source is in the current folder."""
    (tmp_path / "tally.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    return "tally:Tally"
