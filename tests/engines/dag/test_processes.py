"""Seamless changes on real processes, under load."""

import gauss.admin
from tests.support.load import Load


def test_a_cluster_moves_to_the_dag_grows_to_seven_and_shrinks_within_one_epoch(make_cluster):
    cluster = make_cluster(spares=3)
    assert "has no DAG" in cluster.gauss("dag", status=1).stderr
    steps = [{"add": [name]} for name in ("v5", "v6", "v7")] + [{"remove": [name]} for name in ("v1", "v6", "v2")]
    with Load(cluster.connect, clients=2) as load, gauss.admin.connect(cluster.folder) as admin:
        load.progress(1)
        admin.reconfigure(engine="dag")
        for step in steps:
            result = admin.reconfigure(**step)
            assert (result.via, result.config.epoch) == ("seamless", 1)
            load.progress(1)
        assert "R7" in cluster.gauss("dag", "--node", "v7").stdout
        assert "operator's key" in cluster.gauss("dag", "--key", cluster.folder / "client.key", status=1).stderr
        admin.reconfigure(engine="simplex")
        load.progress(1)
    load.verify()
    assert [cluster.wait(name) for name in ("v1", "v6", "v2")] == [0, 0, 0]
    assert cluster.agree()["validators"] == ["v3", "v4", "v5", "v7"]
    seamless = [row for row in cluster.json("log", "--inner") if 1 <= row["config"] <= 6 and row["kind"] != "late"]
    assert {row["fate"] for row in seamless} & {"executed", "dropped"} == {"executed"}


def test_an_addition_and_a_removal_complete_while_one_member_is_dead(make_cluster):
    cluster = make_cluster(engine="dag", spares=1)
    with Load(cluster.connect, clients=2) as load, gauss.admin.connect(cluster.folder) as admin:
        load.progress(1)
        cluster.kill("v2")
        for step in ({"add": ["v5"]}, {"remove": ["v1"]}):
            assert admin.reconfigure(**step).via == "seamless"
            load.progress(1)
        cluster.start("v2")
        assert cluster.wait("v1") == 0
        cluster.kill("v3")
        load.progress(1)
    load.verify()
    assert cluster.agree()["epoch"] == 0
