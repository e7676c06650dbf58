"""One PySyncObj member, with its journal on disk. The first to lead makes the load and writes result.json."""

import json
import os
import sys
import threading
import time
from itertools import cycle, islice
from pathlib import Path

from pysyncobj import FAIL_REASON, SyncObj, SyncObjConf
from pysyncobj.batteries import ReplDict

from gauss.bench.load import key_names, rates


def generate(store, in_flight, batch, value, keys, seconds):
    latencies, room = [], threading.Semaphore(in_flight)

    def run(until):
        while time.monotonic() < until:
            if not room.acquire(timeout=1):
                continue

            def finished(_, error, sent=time.monotonic()):  # noqa: B008
                if error == FAIL_REASON.SUCCESS:
                    latencies.append(time.monotonic() - sent)
                room.release()

            if batch == 1:
                store.set(next(keys), value, callback=finished)
            else:
                # Distinct objects, or pickle would send the one value once for the whole batch.
                store.update({key: bytes(bytearray(value)) for key in islice(keys, batch)}, callback=finished)

    run(time.monotonic() + seconds / 3)
    first, start, cpu = len(latencies), time.monotonic(), time.thread_time()
    run(start + seconds)
    return rates(latencies[first:], batch, time.monotonic() - start, time.thread_time() - cpu)


def main(folder, port, members, member, in_flight, batch, size, keys, seconds):
    addresses = [f"127.0.0.1:{port + other}" for other in range(members)]
    own = addresses.pop(member)
    settings = SyncObjConf(
        bindAddress=own,
        autoTickPeriod=0.001,
        appendEntriesPeriod=0.002,
        # Above a bulk write, which it otherwise sends in pieces and often fails to put together.
        appendEntriesBatchSizeBytes=1 << 18,
        journalFile=str(folder / f"journal{member}"),
        fullDumpFile=str(folder / f"dump{member}"),
    )
    store = ReplDict()
    node = SyncObj(own, addresses, settings, consumers=[store])
    while not node._isLeader():
        time.sleep(0.1)
    time.sleep(1)
    result = generate(store, in_flight, batch, os.urandom(size), cycle(key_names(keys)), seconds)
    (folder / "result").write_text(json.dumps(result))
    (folder / "result").rename(folder / "result.json")
    time.sleep(60)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:-1]), float(sys.argv[-1]))
