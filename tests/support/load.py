"""Clients that write without stopping, and the check that nothing was lost or done twice."""

import os
import threading
import time

from tests.support.cluster import wait_until


class Load:
    """Each client counts up a key of its own, and puts a new key after each count.

        with Load(cluster.connect) as load:
            load.progress()
            ...
        load.verify()

    `connect()` makes a client. `pace` is a rest between writes, which leaves the CPU to the nodes.
    """

    def __init__(self, connect, clients=3, value_bytes=64, pace=0.005):
        self.errors = []
        self.counts = [0] * clients
        self.completions = [[] for _ in range(clients)]
        """When each write of each client was acknowledged, by `time.monotonic`."""
        self._connect = connect
        self._prefix = f"load/{os.urandom(4).hex()}/"
        self._value_bytes = value_bytes
        self._pace = pace
        self._stopping = threading.Event()
        self._threads = [threading.Thread(target=self._write, args=(n,), daemon=True) for n in range(clients)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, failure, *_):
        self._stopping.set()
        for thread in self._threads:
            thread.join(1 if failure else None)

    def progress(self, writes=5):
        """Wait until every client has had this many more writes acknowledged."""
        goals = [count + writes for count in self.counts]
        wait_until(lambda: self.errors or all(map(int.__ge__, self.counts, goals)), "writes to be acknowledged")
        assert not self.errors, self.errors

    def verify(self):
        """No client saw an error, and a new one finds each acknowledged write exactly once, and nothing else."""
        assert not self.errors, self.errors
        assert all(self.counts), self.counts
        expected = {}
        for client, count in enumerate(self.counts):
            expected[f"{self._prefix}{client}"] = str(count).encode()
            expected.update(self._item(client, number) for number in range(1, count + 1))
        with self._connect() as db:
            assert db.list(self._prefix) == expected

    def _item(self, client, number):
        return f"{self._prefix}{client}/{number}", str(number).encode().ljust(self._value_bytes, b".")

    def _write(self, client):
        try:
            with self._connect() as db:
                while not self._stopping.wait(self._pace):
                    number = db.incr(f"{self._prefix}{client}")
                    self.completions[client].append(time.monotonic())
                    assert number == self.counts[client] + 1, f"counted to {number} after {self.counts[client]}"
                    db.put(*self._item(client, number))
                    self.completions[client].append(time.monotonic())
                    self.counts[client] = number
        except Exception as error:
            self.errors.append(error)
