"""One node in this process, from its home to its exit."""

import asyncio
import gc
import importlib.metadata
import logging
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from random import Random

import uvloop

from gauss.base.crypto import ED25519
from gauss.base.errors import Invalid, MissingCode
from gauss.engine import Engine, find_engine
from gauss.folders.code import load_app
from gauss.folders.files import write_atomically
from gauss.folders.home import Home, Settings
from gauss.folders.keys import erase_key, read_seed
from gauss.net import Hub, raise_file_limit
from gauss.node import Node, World
from gauss.runtime.disk import RealDisk
from gauss.runtime.driver import Driver
from gauss.runtime.lock import lock_home
from gauss.runtime.logs import configure_logs
from gauss.runtime.monitor import Monitor

_log = logging.getLogger("gauss")

_QUIET_SECONDS = 5
_SWEEP_SECONDS = 3600


def run_node(path: Path, endpoints: Sequence[str] = (), supervised: bool = False) -> None:
    """Return on SIGTERM or SIGINT, when the node retires, or, if `supervised`, when standard input closes."""
    home = Home.at(path)
    settings, name = home.settings(), home.card().name
    configure_logs(name, settings)
    with lock_home(home):
        if not home.retired_file.exists():
            raise_file_limit()
            if reason := uvloop.run(_serve(home, name, settings, endpoints, supervised)):
                write_atomically(home.retired_file, f"{reason}\n".encode())
        if home.retired_file.exists():
            if home.key_file.exists():
                erase_key(home.key_file)
            reason = home.retired_file.read_text("utf-8").strip().rstrip(".")
            _log.warning("%s is retired: %s. Its key is erased, and its home can be deleted.", name, reason)


async def _serve(home: Home, name: str, settings: Settings, endpoints: Sequence[str], supervised: bool) -> str | None:
    loop = asyncio.get_running_loop()
    driver = Driver(settings.command_seconds)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, driver.stop)
    if supervised:
        loop.add_reader(sys.stdin, _orphaned, driver)

    seed = read_seed(home.key_file)
    signer = ED25519.signer(seed)
    if signer.key != home.card().public:
        raise Invalid(f"{home.key_file} is not the key on {home.card_file}; put this home's own files back")
    if _is_loose(home.key_file):
        _log.warning("other users can read the private key; run `chmod 600 %s`", home.key_file)
    if not home.cluster_file.exists():
        _log.info("waiting for %s; `gauss adopt` puts it there", home.cluster_file)
    while not home.cluster_file.exists():
        if (await asyncio.wait([driver.ended], timeout=0.2))[0]:
            return None

    genesis = home.genesis()
    hub = Hub(genesis.digest(), signer, driver, is_node=True)
    version = importlib.metadata.version("gauss-smr")
    disk = RealDisk(home.data)
    world = World(
        signer=signer,
        crypto=ED25519,
        disk=disk,
        network=hub,
        now=time.monotonic,
        time=lambda: time.time_ns() // 1_000_000,
        random=Random(),
        load_engine=_preloaded(cache(find_engine)),
        load_app=cache(lambda pin: load_app(home.path, pin)),
        facts=lambda: _facts(home, version),
        keep_heights=None if settings.keep == "all" else settings.keep,
        checkpoint_bytes=int(os.environ.get("GAUSS_TEST_CHECKPOINT_BYTES", World.checkpoint_bytes)),
    )
    monitor = Monitor(name, signer.key, driver, hub)
    try:
        gc.disable()
        node = Node(genesis, world)
        driver.start(node)
        await hub.listen(settings.listen, seed)
        hub.dial_endpoints(endpoints)
        _log.info("%s of cluster %s is listening on %s", name, genesis.digest().hex()[:12], settings.listen)
        await monitor.listen(settings.metrics)
        collector = loop.create_task(_collect_garbage(driver))
        await driver.ended
        collector.cancel()
        node.close()
    finally:
        driver.stop()
        monitor.close()
        await hub.shut_down()
        disk.close()
    _log.info("%s has stopped", name)
    return node.retired


def _orphaned(driver: Driver) -> None:
    asyncio.get_running_loop().remove_reader(sys.stdin)
    driver.stop()


def _preloaded(load_engine: Callable[[str], type[Engine]]) -> Callable[[str], type[Engine]]:
    """Import every engine now, so that a change of engine does not stall a node that is serving."""
    for name in importlib.metadata.entry_points(group="gauss.engines").names:
        with suppress(MissingCode):
            load_engine(name)
    return load_engine


async def _collect_garbage(driver: Driver) -> None:
    """Young objects are collected in short pauses. A full pass walks the whole state, so it waits for a quiet moment.

    A node that is never quiet makes one in an hour, so that old cycles cannot pile up for ever.
    """
    gc.freeze()
    gc.unfreeze()  # Together these move the recovered state to the oldest generation without walking it.
    gc.set_threshold(5000, 2, 2**31 - 1)
    gc.enable()
    swept = time.monotonic()
    while True:
        turns = driver.watchdog.turns
        await asyncio.sleep(_QUIET_SECONDS)
        if not (worked := driver.watchdog.turns - turns):
            driver.watchdog.rest()
        if gc.get_count()[2] and (worked <= 2 * _QUIET_SECONDS or time.monotonic() - swept > _SWEEP_SECONDS):
            gc.collect()
            swept = time.monotonic()


def _is_loose(key_file: Path) -> bool:
    return bool(key_file.stat().st_mode & 0o077)


def _facts(home: Home, version: str) -> dict[str, str | int | float]:
    facts: dict[str, str | int | float] = {"version": version, "cpu_seconds": time.process_time()}
    with suppress(OSError):  # Whoever moves a running node's files must not stop it by asking for its status.
        disk = shutil.disk_usage(home.data)
        facts |= {"disk_free": disk.free, "disk_total": disk.total, "key_loose": int(_is_loose(home.key_file))}
    return facts
