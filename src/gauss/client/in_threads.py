"""Drives a client for any number of blocking callers.

A waiting caller runs a private event loop itself, so a lone caller never waits for another thread to wake. Other
callers queue their calls and sleep until they are done or the loop is free. A background thread runs the loop only
while nobody calls. One lock guards the core and the loop, and is let go only while the loop polls.
"""

import asyncio
import logging
import os
import selectors
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from gauss.base.errors import Unavailable
from gauss.client.core import Core, Outcome, Waiter
from gauss.client.driver import Driver, T
from gauss.client.wiring import Settings, Wiring

IDLE_SECONDS = 0.05

_log = logging.getLogger("gauss.client")


class _Selector(selectors.PollSelector):
    """`poll` keeps no state in the kernel, which a child process could disturb."""

    def __init__(self, lock: "threading.RLock") -> None:
        super().__init__()
        self._lock = lock

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self._lock.release()
        try:
            return super().select(timeout)
        finally:
            self._lock.acquire()


@contextmanager
def _running(loop: asyncio.AbstractEventLoop | None) -> Iterator[None]:
    """A caller may be inside an event loop of its own, as in a notebook, where asyncio would refuse to run ours."""
    outer = asyncio._get_running_loop()
    asyncio._set_running_loop(loop)
    try:
        yield
    finally:
        asyncio._set_running_loop(outer)


class _Caller(Outcome):
    asleep: threading.Condition | None = None

    def __init__(self, shared: "_Shared") -> None:
        self._shared = shared

    def set_result(self, value: Any, /) -> None:
        self.value, self.finished = value, True
        self._wake()

    def set_exception(self, error: BaseException, /) -> None:
        self.error, self.finished = error, True
        self._wake()

    def _wake(self) -> None:
        if self._shared.leader is self:
            self._shared.loop.stop()
        elif self.asleep:
            self.asleep.notify()


class _Shared:
    def __init__(self, settings: Settings) -> None:
        self.leader: _Caller | None = None
        """The caller that runs the loop."""
        self._leading_thread = 0
        self._idle = _Caller(self)
        self._sleepers: dict[_Caller, threading.Condition] = {}
        self._lock = threading.RLock()
        self._calls = 0
        self._broken: BaseException | None = None
        self._ending = False
        self._nap = threading.Lock()
        self._nap.acquire()
        self._wiring = Wiring(settings)
        self._core = self._wiring.core
        self._new_loop()
        self._thread = threading.Thread(target=self._upkeep, name="gauss-client", daemon=True)
        self._thread.start()

    def wait(self, start: Callable[[Core, Waiter], object]) -> Any:
        caller = _Caller(self)
        with self._lock:
            if self._leading_thread == threading.get_ident():
                raise Unavailable("a signal handler cannot wait on a client whose call it has interrupted")
            self._calls += 1
            try:
                start(self._core, caller)
                self._kick()
                while not caller.finished:
                    if self.leader is None:
                        self._lead(caller)
                    else:
                        self._sleep(caller)
            except BaseException as error:
                if not caller.finished and (name := self._core.batcher.request_id(caller)):
                    error.add_note(f"The write may still run; its request id is {name}")
                caller.finished = True
                raise
            finally:
                self._hand_over()
        return caller.result()

    def touch(self, action: Callable[[Core], T]) -> T:
        with self._lock:
            try:
                return action(self._core)
            finally:
                if self._core.due < self._wiring.armed or self.leader is not None:
                    self._kick()

    def close(self) -> None:
        if not self._core.closed:
            self.touch(Core.close)
        self.end()
        if self._leading_thread != threading.get_ident():
            self._thread.join()

    def end(self) -> None:
        """Have the background thread close everything. The garbage collector may call this, so it takes no lock."""
        self._ending = True
        with suppress(RuntimeError):
            self._nap.release()
        with suppress(RuntimeError):
            self.loop.call_soon_threadsafe(self.loop.stop)

    def _kick(self) -> None:
        if self.loop.is_closed():
            return
        self._wiring.kick()
        if self.leader is not None:
            self.loop.call_soon_threadsafe(int)

    def _sleep(self, caller: _Caller) -> None:
        if self.leader is self._idle:
            self.loop.stop()
        caller.asleep = self._sleepers[caller] = threading.Condition(self._lock)
        try:
            caller.asleep.wait()
        finally:
            del self._sleepers[caller]

    def _hand_over(self) -> None:
        if self.leader is None:
            for caller, asleep in self._sleepers.items():
                if not caller.finished:
                    asleep.notify()
                    return

    def _lead(self, caller: _Caller) -> None:
        outer = asyncio._get_running_loop()
        try:
            self.leader, self._leading_thread = caller, threading.get_ident()
            asyncio._set_running_loop(None)
            self.loop.run_forever()
            if error := self._broken:
                self._broken = None
                raise error
        except BaseException:
            self._recover()
            raise
        finally:
            self.leader, self._leading_thread = None, 0
            asyncio._set_running_loop(outer)

    def _recover(self) -> None:
        """Ctrl-C may have landed inside the loop, or between reading bytes and using them. So trust neither."""
        with suppress(RuntimeError):
            self._lock.release()
        self._lock.acquire()
        loop, hub = self.loop, self._wiring.hub
        loop.set_exception_handler(lambda *_: None)
        if hub is not None and not loop.is_running():
            with _running(None), suppress(RuntimeError):
                shutting = loop.create_task(hub.shut_down(grace=0))
                shutting.add_done_callback(lambda _: loop.stop())
                loop.call_later(1, shutting.cancel)
                while not shutting.done():
                    loop.run_forever()
                loop.close()
        self._new_loop()

    def _new_loop(self) -> None:
        self.loop = asyncio.SelectorEventLoop(_Selector(self._lock))
        # Its debug mode would object to being used from several threads, which the lock makes safe.
        self.loop.set_debug(False)
        self.loop.set_exception_handler(self._on_error)
        with _running(self.loop):
            self._wiring.attach()

    def _on_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """The loop would swallow what a signal handler raises inside one of its callbacks."""
        if error := context.get("exception"):
            self._broken = error
            loop.stop()

    def _upkeep(self) -> None:
        while True:
            calls = self._calls
            self._nap.acquire(timeout=IDLE_SECONDS / (10 if self._ending else 1))
            with self._lock:
                if self.leader is not None or (calls != self._calls and not self._ending):
                    continue
                if self._ending:
                    self._shut_down()
                    return
                try:
                    self._lead(self._idle)
                except Exception:
                    _log.exception("the client hit an error and has connected again")
                finally:
                    self._hand_over()

    def _shut_down(self) -> None:
        self._core.close()
        self.leader = self._idle
        shutting = self.loop.create_task(self._wiring.shut_down())
        shutting.add_done_callback(lambda _: self.loop.stop())
        while not shutting.done():
            self.loop.run_forever()
        self.loop.close()


class ThreadDriver(Driver):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._current: _Shared | None = None
        self._closed = False
        self._starting = threading.Lock()
        _drivers.add(self)
        self._start()

    async def wait(self, start: Callable[[Core, Waiter], object]) -> Any:
        return (self._current or self._start()).wait(start)

    def touch(self, action: Callable[[Core], T]) -> T:
        return (self._current or self._start()).touch(action)

    async def close(self) -> None:
        self._closed = True
        if self._current:
            self._current.close()

    def _start(self) -> _Shared:
        with self._starting:
            if self._closed:
                raise Unavailable("the client is closed")
            if self._current is None:
                self._current = _Shared(self._settings)
                self._finalizer = weakref.finalize(self, self._current.end)
                self._finalizer.atexit = False
            return self._current

    def forget_parent(self) -> None:
        """In a child process: leave the parent's connections and session untouched, and make new ones on first use."""
        self._starting = threading.Lock()
        if self._current:
            self._finalizer.detach()
            _inherited.append(self._current)
            self._current = None


_drivers: weakref.WeakSet[ThreadDriver] = weakref.WeakSet()
_inherited: list[_Shared] = []


def _after_fork() -> None:
    for driver in list(_drivers):
        driver.forget_parent()


os.register_at_fork(after_in_child=_after_fork)
