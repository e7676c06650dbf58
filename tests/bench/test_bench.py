"""That the benchmarks run and account correctly. Nothing here asserts on speed."""

import json

import pytest

from gauss.bench.load import Load, fill, key_names, rates
from gauss.bench.rig import rig
from gauss.client.connect import connect
from tests.support.cluster import run_gauss


@pytest.mark.parametrize(
    ("suite", "expected"),
    [
        ("writes", {("bulk writes", "rate"), ("single writes", "rate"), ("one client", "median")}),
        ("pauses", {("replace all", "pause"), ("replace all", "calm"), ("swap to raft", "pause")}),
        ("features", {(work, way) for work in ("watch", "lock", "receipt") for way in ("Python", "CLI", "HTTP")}),
    ],
)
def test_a_suite_reports_its_figures(suite, expected):
    done = run_gauss("bench", suite, "--engine", "simplex", "--seconds", "0.3", "--repeats", "1", "--json")
    assert expected <= {(row["work"], row["measure"]) for row in json.loads(done.stdout) if row["value"] > 0}


def test_filling_writes_every_key():
    with rig("raft", validators=1) as cluster, connect(cluster.folder) as db:
        fill(cluster.folder, Load("bulk", in_flight=4, value=8, keys=1000), 1000)
        assert list(db.list()) == sorted(key_names(1000)) == [f"key/{number:08}" for number in range(1000)]


def test_a_rate_counts_the_writes_in_each_call():
    assert rates([0.3, 0.1, 0.2], each=128, seconds=2, cpu=1) == (192, 0.2, 0.3, 0.5)
