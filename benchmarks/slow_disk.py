"""Each engine on a disk that takes 2 ms more to sync. With arguments, this is the launcher of such a node."""

import sys
import time
from pathlib import Path

from gauss.bench.load import measure
from gauss.bench.rig import rig
from gauss.bench.suites import WRITES
from gauss.cli import main
from gauss.runtime.disk import RealDisk

WORKS = ("one client", "single writes", "bulk writes")


def run_node():
    sync = RealDisk.sync

    def slow(disk, name):
        time.sleep(0.002)
        sync(disk, name)

    RealDisk.sync = slow
    sys.argv = sys.argv[sys.argv.index("gauss") :]
    main()


def compare():
    print("| Engine | One client, median | Single writes/s | Bulk writes/s |\n|---|--:|--:|--:|")
    for engine in ("simplex", "dag", "raft"):
        with rig(engine) as cluster:
            cluster.nodes.stop()
            cluster.nodes.start(prefix=(sys.executable, "-P", str(Path(__file__).absolute())))
            lone, single, bulk = (measure(cluster.folder, WRITES[work], 2) for work in WORKS)
        print(f"| {engine} | {lone.median * 1000:.1f} ms | {single.rate:,.0f} | {bulk.rate:,.0f} |", flush=True)


if __name__ == "__main__":
    run_node() if sys.argv[1:] else compare()
