import shutil

from tests.support.cluster import run_gauss, wait_until


def test_the_doctor_finds_what_is_wrong_with_a_cluster_and_with_a_home(make_cluster, tmp_path):
    cluster, other = make_cluster(), make_cluster(validators=1, engine="raft", start=False)

    def problems(*arguments):
        found = cluster.json("doctor", *arguments, status=None)["findings"]
        return "\n".join(each["text"] for each in found if each["level"] == "problem")

    wait_until(lambda: cluster.gauss("doctor", status=None).returncode == 0, "a healthy cluster")

    cluster.home("v1").key_file.chmod(0o644)
    (cluster.folder / "admin.key").chmod(0o640)
    cluster.stop("v4")
    shutil.copy(other.folder / "cluster.toml", cluster.home("v4").path)
    shutil.rmtree(cluster.home("v4").data)
    found = problems()
    assert "v1/node.key; run `chmod 600`" in found and "admin.key; run `chmod 600`" in found
    assert f"v4 at {cluster.address('v4')} is unreachable" in found
    assert "wrong genesis" in found and "its store is gone" in found

    # A home on a host of its own has no client's key beside it.
    alone = tmp_path / "host" / "home"
    shutil.copytree(cluster.home("v2").path, alone)
    other.configure("v1", listen=cluster.address("v4"))
    other.start()
    said = run_gauss("doctor", alone, status=1).stdout
    assert "1 problem" in said and f"v4 at {cluster.address('v4')} is unreachable" in said

    (alone / "node.toml").write_text('lisen = "127.0.0.1:1"')
    assert "nearest valid one is 'listen'" in run_gauss("doctor", alone, status=1).stdout
