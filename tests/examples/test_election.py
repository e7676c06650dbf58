import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.support.cluster import wait_until

WORKER = Path(__file__).parents[2] / "examples" / "election" / "worker.py"


def test_another_worker_takes_over_from_a_stalled_leader_and_no_job_is_done_twice(cluster, tmp_path):
    def said(name):
        return (tmp_path / name).read_text()

    with ExitStack() as stack, cluster.connect() as db:

        def start(name):
            worker = subprocess.Popen(
                [sys.executable, WORKER, name, "--ttl", "2"],
                stdout=stack.enter_context((tmp_path / name).open("w")),
                env=os.environ | {"GAUSS_CLUSTER": str(cluster.folder)},
            )
            stack.callback(worker.wait)
            stack.callback(worker.kill)
            return worker

        ann = start("ann")
        wait_until(lambda: "did job" in said("ann"), "the first leader")
        bob = start("bob")
        ann.send_signal(signal.SIGSTOP)
        wait_until(lambda: "did job" in said("bob"), "the second leader")
        ann.send_signal(signal.SIGCONT)
        wait_until(lambda: re.search("no longer leads|stands again", said("ann")), "the first to notice")
        bob.kill()
        wait_until(lambda: said("ann").count("leads with") > 1, "the first to lead again")

        # By the cluster's own record, each job was done while someone held the lead.
        leader, jobs, last = None, [], db.item("workers/done").revision
        with db.watch("workers/", revision=1) as changes:
            while (change := changes.next()).revision <= last:
                if change.key == "workers/leader":
                    leader = change.value
                else:
                    jobs.append(leader.decode())
                if change.revision == last:
                    break
    for name in ("ann", "bob"):
        done = [int(job) for job in re.findall(r"did job (\d+)\n", said(name))]
        assert {jobs[job - 1] for job in done if job <= len(jobs)} == {name}
