"""What this machine spends on the work that the simulator leaves out: sockets, TLS, syncs and real cryptography."""

import asyncio
import os
import tempfile
import time
from dataclasses import dataclass
from timeit import timeit

import uvloop

from gauss.base.crypto import ED25519
from gauss.net import Hub
from gauss.runtime.disk import RealDisk
from gauss.runtime.local import reserve_ports

_LARGE = 64 * 1024


@dataclass(frozen=True)
class Costs:
    """In seconds. Those of the network are for one end."""

    message: float
    byte: float
    handshake: float
    sync: float
    sync_wait: float
    """Spent off the processor."""
    crypto: dict[str, float]


def measure():
    return Costs(*uvloop.run(_network()), *_disk(), _crypto())


class _Echo:
    def __init__(self):
        self.heard = asyncio.Queue()

    def on_open(self, connection, key, is_node):
        pass

    def on_message(self, connection, data):
        if self.heard is None:
            self.hub.send(connection, [bytes(data)])
        else:
            self.heard.put_nowait(data)

    def on_close(self, connection):
        pass


async def _network():
    def hub(seed):
        handler = _Echo()
        handler.hub = Hub(bytes(32), ED25519.signer(seed), handler)
        return handler

    async def exchange(size, count):
        began = time.process_time()
        for _ in range(count):
            callers[0].hub.send(connections[0], [bytes(size)])
            await callers[0].heard.get()
        return (time.process_time() - began) / count / 4

    server, callers = hub(seed := os.urandom(32)), [hub(os.urandom(32)) for _ in range(50)]
    server.heard = None
    with reserve_ports() as port:
        await server.hub.listen(f"127.0.0.1:{port}", seed)
        began = time.process_time()
        connections = [await caller.hub.connect(f"127.0.0.1:{port}") for caller in callers]
        handshake = (time.process_time() - began) / len(callers) / 2
        small, large = await exchange(200, 2000), await exchange(_LARGE, 200)
        for each in (*callers, server):
            await each.hub.shut_down(0)
    return small, (large - small) / _LARGE, handshake


def _disk(count=1000):
    with tempfile.TemporaryDirectory() as folder, RealDisk(folder) as disk:
        disk.create("log")
        disk.write("log", 0, [bytes(1000 * count)])
        disk.sync("log")
        wall, cpu = time.monotonic(), time.process_time()
        for number in range(count):
            disk.write("log", 1000 * number, [b"x" * 1000])
            disk.sync("log")
        wall, cpu = time.monotonic() - wall, time.process_time() - cpu
    return cpu / count, (wall - cpu) / count


def _crypto(count=200):
    signer, group, message = ED25519.signer(os.urandom(32)), ED25519.group, bytes(100)
    signature, scalar, point = signer.sign(message), group.order // 3, group.base(7)
    operations = {
        "sign": lambda: signer.sign(message),
        "verify": lambda: ED25519.verify(signer.key, message, signature),
        "valid_key": lambda: ED25519.valid_key(signer.key),
        "valid": lambda: group.valid(point),
        "base": lambda: group.base(scalar),
        "multiply": lambda: group.multiply(scalar, point),
        "add": lambda: group.add(point, point),
        "hash_to_point": lambda: group.hash_to_point(message),
    }
    return {name: timeit(operation, number=count) / count for name, operation in operations.items()}
