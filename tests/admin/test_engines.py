"""Changes of engine, and seamless changes of members, under load on real processes."""

import re
import shutil
import subprocess
import sys
from itertools import pairwise, product
from pathlib import Path

import pytest

import gauss.admin
from tests.support.cluster import run_gauss, wait_until
from tests.support.load import Load

TOUR = ["simplex", "simplex", "dag", "dag", "raft", "raft", "simplex", "raft", "dag", "simplex"]
EXAMPLE = Path(__file__).parents[2] / "examples" / "example-engine"


@pytest.mark.parametrize("replacing", [False, True], ids=["same members", "new members"])
def test_every_engine_hands_over_to_every_engine(make_cluster, replacing):
    assert sorted(pairwise(TOUR)) == sorted(product(set(TOUR), repeat=2))
    cluster = make_cluster(spares=9 * replacing)
    with Load(cluster.connect, clients=2, pace=0.05) as load, gauss.admin.connect(cluster.folder) as admin:
        for epoch, engine in enumerate(TOUR[1:], 1):
            load.progress(2)
            members = {"remove": [f"v{epoch}"], "add": [f"v{epoch + 4}"]} if replacing else {}
            result = admin.reconfigure(engine=engine, **members)
            assert (result.via, result.config.epoch, result.config.engine) == ("handover", epoch, engine)
        load.progress()
    load.verify()
    assert cluster.agree()["epoch"] == 9
    for number in range(1, 10) if replacing else ():
        assert cluster.wait(f"v{number}") == 0


def test_one_raft_node_grows_to_seven_on_the_dag(make_cluster):
    cluster = make_cluster(validators=1, spares=6, engine="raft")

    def reconfigure(*arguments):
        result = cluster.json("reconfigure", *arguments)
        load.progress(2)
        return [result[key] for key in ("via", "epoch", "tolerates", "faults")]

    with Load(cluster.connect, clients=2, pace=0.05) as load:
        load.progress()
        assert reconfigure("--add=v2", "--add=v3") == ["handover", 1, "crash", 1]
        assert reconfigure("--add=v4", "--engine=simplex") == ["handover", 2, "byzantine", 1]
        assert reconfigure("--add=v5", "--add=v6", "--add=v7", "--engine=dag") == ["handover", 3, "byzantine", 2]
    load.verify()
    assert len(cluster.agree()["validators"]) == 7


def test_the_dag_grows_and_shrinks_seamlessly_even_with_a_dead_member(make_cluster):
    cluster = make_cluster(spares=4)
    with Load(cluster.connect, clients=2, pace=0.05) as load, gauss.admin.connect(cluster.folder) as admin:

        def seamlessly(**change):
            result = admin.reconfigure(**change)
            assert (result.via, result.config.epoch) == ("seamless", 1)
            load.progress(1)
            return result.config.number, len(result.config.members), result.config.faults

        admin.reconfigure(engine="dag")
        assert seamlessly(add=["v5", "v6", "v7"], via="seamless") == (4, 7, 2)
        assert seamlessly(remove=["v1", "v2", "v3"], via="seamless") == (7, 4, 1)
        assert [cluster.wait(name) for name in ("v1", "v2", "v3")] == [0, 0, 0]

        cluster.kill("v4")
        assert seamlessly(add=["v8"]) == (8, 5, 1)
        assert seamlessly(remove=["v5"]) == (9, 4, 1)
        assert cluster.wait("v5") == 0
        rows = [row for row in cluster.json("log", "--inner") if row["config"] > 1]
        assert {row["config"] for row in rows} == set(range(2, 10))
        assert "dropped" not in {row["fate"] for row in rows}

        cluster.start("v4")
        admin.reconfigure(engine="simplex")
        load.progress()
    load.verify()
    assert cluster.agree()["validators"] == ["v4", "v6", "v7", "v8"]


def test_the_inner_log_shows_a_dropped_tail_that_then_runs_once(make_cluster):
    cluster = make_cluster(validators=3, engine="raft")

    def rerun():
        admin.reconfigure(via="handover")
        load.progress()
        rows = cluster.json("log", "--inner")
        ran = {row["entry"] for row in rows if row["fate"] == "executed"}
        return [row for row in rows if row["fate"] == "dropped" and row["entry"] in ran]

    with Load(cluster.connect, clients=6, pace=0) as load, gauss.admin.connect(cluster.folder) as admin:
        load.progress()
        [dropped, *_] = wait_until(rerun, "a request to be ordered just past a boundary")
    load.verify()
    [ran] = [row for row in cluster.json("log") if row["entry"] == dropped["entry"]]
    assert ran["epoch"] > 0
    said = cluster.gauss("log", "--inner").stdout
    assert re.search(rf"dropped +{dropped['entry'][:8]}", said) and "ends here" in said


def test_the_quorum_is_counted_by_weight(make_cluster):
    cluster = make_cluster(validators=3, engine="raft")
    cluster.gauss("reconfigure", "--weight", "v1=5", "--faults", 1)
    with cluster.connect() as db:
        cluster.stop("v1")
        with pytest.raises(gauss.GaussError):
            db.put("by count", b"", timeout=2)
        cluster.gauss("status", status=1)
        cluster.start("v1")
        cluster.stop("v2", "v3")
        db.put("by weight", b"")
    assert cluster.json("status")["margin"] == 1


def test_an_engine_installed_with_pip_is_swapped_in_once_every_validator_has_it(make_cluster, tmp_path):
    site, late = tmp_path / "site", tmp_path / "late"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", site, shutil.copytree(EXAMPLE, tmp_path / "source")], check=True)
    late.mkdir()
    cluster = make_cluster(start=False)
    for names, path in ((("v1", "v2", "v4"), site), (("v3",), late)):
        cluster.environment["PYTHONPATH"] = str(path)
        cluster.start(*names)

    swap = ("reconfigure", "--cluster", cluster.folder, "--engine", "example", "--faults", 0, "--timeout", 5)

    def obstacles():
        return cluster.json("status")["change"]["waiting_for"]

    with Load(cluster.connect, clients=2, pace=0.05) as load:
        load.progress()
        said = run_gauss(*swap, status=3, environment={"PYTHONPATH": str(site)}).stderr
        assert "v3 (the engine 'example' is not installed" in said
        wait_until(lambda: list(obstacles()) == ["v3"], "the others to be ready")
        load.progress()
        shutil.copytree(site, late, dirs_exist_ok=True)
        wait_until(lambda: cluster.json("status")["engine"] == "example", "the waiting change to go ahead")
        load.progress()
        cluster.gauss("reconfigure", "--engine", "simplex")
        load.progress()
    load.verify()
    assert cluster.agree()["epoch"] == 2
