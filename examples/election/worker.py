"""Run several of these. One leads and does the work; when it dies or stalls, another takes over.

Usage: python worker.py NAME [--ttl SECONDS]
"""

import argparse
from contextlib import suppress

import gauss

ELECTION = "workers/leader"
DONE = "workers/done"


def lead(db: gauss.Client, name: str, ttl: float) -> None:
    """Wait to be elected, then work until the lead is lost."""
    with db.lock(ELECTION, name.encode(), ttl=ttl) as lock:
        print(f"{name} leads with token {lock.token}", flush=True)
        # A leader that stalls may wake up still believing that it leads. The fence makes the cluster refuse its writes.
        with suppress(gauss.Rejected):
            while not lock.wait_lost(0.2):
                job = db.incr(DONE, fence=lock.fence)
                print(f"{name} did job {job}", flush=True)
    print(f"{name} no longer leads", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="A worker that takes part in an election.")
    parser.add_argument("name")
    parser.add_argument("--ttl", type=float, default=5, help="how long a silent leader keeps the lead, in seconds")
    options = parser.parse_args()
    with gauss.connect() as db, suppress(KeyboardInterrupt):
        while True:
            try:
                lead(db, options.name, options.ttl)
            except (gauss.Rejected, gauss.Unavailable, gauss.OutcomeUnknown) as error:
                print(f"{options.name} stands again: {error}", flush=True)


if __name__ == "__main__":
    main()
