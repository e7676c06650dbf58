"""Makes the stored data that every later release must open: `python -m tests.data.regenerate`.

Run it only for a new format. The private keys in cluster.tar.gz are public, and are for tests alone.
"""

import json
import shutil
import tarfile
import tempfile
from pathlib import Path

from gauss.folders.code import find_source
from gauss.runtime.founding import Layout, create_cluster
from gauss.runtime.local import reserve_ports
from tests.support.cluster import Cluster, wait_until

HERE = Path(__file__).parent


def anonymous(member):
    if member.name.endswith(".log") or "/.anchor-" in member.name:
        return None
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


def main():
    with tempfile.TemporaryDirectory() as scratch, reserve_ports() as base_port:
        folder = Path(scratch) / "cluster"
        create_cluster(folder, Layout(validators=3, spares=1, engine="raft", base_port=base_port), find_source(None))
        with Cluster(folder, base_port, {"GAUSS_TEST_CHECKPOINT_BYTES": "100000"}) as cluster:
            for name in cluster.names:
                cluster.configure(name, keep="all")
            cluster.start()
            with cluster.connect() as db:
                db.put_many({"colour": b"teal", "gone": b"soon", "größe": b"\x00\xff"})
                db.delete("gone")
                for change in (("--engine", "dag", "--add", "v4"), ("--engine", "simplex")):
                    db.incr("visits", idempotency_key=change[1])
                    cluster.gauss("reconfigure", *change)
                before = set(folder.glob("*/data/certificate-*"))

                def checkpointed():
                    db.incr("visits")
                    return len(set(folder.glob("*/data/certificate-*")) - before) >= 4

                wait_until(checkpointed, "another checkpoint")
                db.put("last", b"word")
                items = {key: value.hex() for key, value in db.list().items()}
            status = cluster.agree()
            cluster.gauss("backup", Path(scratch) / "backup")
            cluster.stop()
        shutil.copyfile(Path(scratch) / "backup", HERE / "cluster.backup")
        with tarfile.open(HERE / "cluster.tar.gz", "w:gz") as archive:
            archive.add(folder, "cluster", filter=anonymous)
    expected = {"position": status["position"], "digest": status["nodes"]["v1"]["digest"], "items": items}
    (HERE / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    main()
