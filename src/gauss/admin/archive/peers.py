"""The validators that a tool reads history from. Nothing here is believed: it is one node's word."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, TypeVar

from gauss import wire
from gauss.admin.archive.history import BadHeight, check_entries, check_step
from gauss.base import limits
from gauss.base.errors import Unavailable
from gauss.model.history import Header, Step

T = TypeVar("T")

_MAX_UNREAD_BYTES = 64 * limits.MIB
_MAX_PATIENCE = 16.0
_REDIAL_SECONDS = 0.25
_MAX_AHEAD = 4 * wire.MAX_IDS
_ACKNOWLEDGE_HEIGHTS = wire.MAX_IDS // 4
_ACKNOWLEDGE_BYTES = limits.MIB

# What a message earns its sender in waiting time, so that one who drips is passed over like one who stops.
_SECONDS_PER_MESSAGE = 0.005
_SECONDS_PER_BYTE = 1 / limits.MIB


class Channel(Protocol):
    def send(self, message: wire.Message) -> None: ...

    def receive(self, timeout: float | None = None) -> wire.Message | None: ...


class Stalled(Exception):
    """It may do better later."""


class Peer:
    def __init__(
        self, name: str, key: bytes, channel: Channel, patience: float, dial: Callable[[], Channel] | None = None
    ) -> None:
        """`dial` gives a channel in place of one that has failed, or raises `Unavailable`."""
        self.name, self.key = name, key
        self.fault = ""
        """Why it is no longer listened to."""
        self.lost = False
        """Whether the fault is only its connection's, which `redial` may mend."""
        self.denied = False
        self.offer: wire.Checkpoints | None = None
        self.floor = 0
        self.following = False
        self._channel, self._dial = channel, dial
        self._dial_at = 0.0
        self._patience = self._credit = patience
        self._feeding = False
        self._vouches: deque[wire.Vouch] = deque()
        self._vouched = self._acknowledged = self._unacknowledged = 0
        self._inbox: deque[tuple[wire.Feed | wire.Bodies | wire.Part, int]] = deque()
        self._unread = 0

    def send(self, message: wire.Message) -> None:
        try:
            if not self.fault:
                self._channel.send(message)
        except Unavailable as error:
            self._lose(error)

    def drop(self, fault: str) -> None:
        self.fault, self.lost = self.fault or fault, False
        self._vouches.clear()
        self._inbox.clear()

    def redial(self) -> None:
        """Listen to it again if it was lost and is back. It then remembers nothing that it was asked."""
        if self.lost and self._dial and time.monotonic() >= self._dial_at:
            with suppress(Unavailable):
                self._channel = self._dial()
                self.fault, self.lost = "", False
                self.following = self._feeding = False
                self._vouched = self._unread = 0
            self._dial_at = time.monotonic() + _REDIAL_SECONDS

    def pump(self, timeout: float = 0) -> bool:
        """Take in one message, and say whether there was one."""
        try:
            message = None if self.fault else self._channel.receive(timeout)
        except Unavailable as error:
            self._lose(error)
            return False
        match message:
            case wire.Vouch() if message.first <= self._vouched + 1 < message.first + len(message.headers):
                self._vouches.append(message)
                self._vouched = message.first + len(message.headers) - 1
                if self._vouched > self._acknowledged + _MAX_AHEAD:
                    self.drop("it sent more than was asked for")
            case wire.Checkpoints():
                # After the first, this says that it has stopped feeding for lack of a height.
                self.offer = self.offer or message
                self.floor, self.following, self._feeding = message.floor, False, False
            case wire.Refused(about=b"history"):
                self.denied = True
                self.drop(message.detail[:200])
            case wire.Feed(step=step):
                self._queue(message, 64 * sum(len(each.entries) for each in (step.commit, *step.late)))
            case wire.Bodies():
                self._queue(message, sum(map(len, message.entries)) + 64 * len(message.entries))
            case wire.Part():
                self._queue(message, len(message.data or b""))
        return message is not None

    def follow(self, after: int, bodies: bool) -> None:
        self._inbox.clear()
        self._unread = self._unacknowledged = 0
        self.following, self._feeding = True, bodies
        self._vouched, self._acknowledged = max(self._vouched, after), after
        self.send(wire.Follow(after, bodies))

    def acknowledge(self, height: int) -> None:
        if self.following and (
            height >= self._acknowledged + _ACKNOWLEDGE_HEIGHTS or self._unacknowledged >= _ACKNOWLEDGE_BYTES
        ):
            self._acknowledged, self._unacknowledged = height, 0
            self.send(wire.Followed(height))
            for _ in range(0 if self._feeding else _MAX_AHEAD):
                if not self.pump():
                    break

    def vouch(self, height: int) -> wire.Vouch | None:
        """The one that covers this height. Those wholly below the height before it are forgotten."""
        vouches = self._vouches
        while vouches and vouches[0].first + len(vouches[0].headers) < height:
            vouches.popleft()
        for vouch in vouches:
            if height < vouch.first + len(vouch.headers):
                return vouch if vouch.first <= height else None
        return None

    def claim(self, height: int) -> bytes | None:
        vouch = self.vouch(height)
        return vouch.headers[height - vouch.first] if vouch else None

    def step(self, height: int, agreed: bytes) -> tuple[Step, list[bytes]]:
        """The step whose header has this digest. Raises `Stalled`, or `BadHeight` as soon as it sends anything else."""
        step: Step | None = None
        entries: list[bytes] = []
        while step is None or len(entries) < len(step.commit.entries):
            # What was asked for earlier may still be arriving.
            match self._fed(height):
                case wire.Feed(step=fed):
                    step, entries = fed if fed.header.height == height else None, []
                    if step and step.header.digest() != agreed:
                        raise BadHeight(height, "its header is not the one that the validators agree on")
                    if step:
                        check_step(height, step)
                case wire.Bodies(entries=more) if step:
                    check_entries(step, more, len(entries))
                    entries += more
                    self.delivered(sum(map(len, more)))
        self.delivered(0)
        return step, entries

    def header(self, height: int) -> Header:
        """Raises `Stalled`."""
        while not isinstance(message := self._fed(height), wire.Feed) or message.step.header.height != height:
            self.acknowledge(height - 1)
        return message.step.header

    def part(self, height: int, index: int | None) -> bytes:
        """One that was asked for. Raises `Stalled`."""
        while True:
            message = self._wait(self._take)
            if isinstance(message, wire.Part) and (message.height, message.index) == (height, index):
                if message.data is None:
                    raise Stalled
                return message.data

    def rest(self, height: int) -> None:
        """Stop its feed, but not its word on the heights from this one on."""
        if self._feeding:
            self.follow(height - 1, bodies=False)

    def wait_for_vouch(self, height: int) -> wire.Vouch:
        """Raises `Stalled`."""
        return self._wait(lambda: self.vouch(height))

    def _lose(self, error: Unavailable) -> None:
        self.drop(str(error))
        self.lost = self._dial is not None

    def _fed(self, height: int) -> wire.Message:
        if not self._feeding:
            self.follow(height - 1, bodies=True)
        return self._wait(self._take, hopeful=lambda: self._feeding)

    def _queue(self, message: wire.Feed | wire.Bodies | wire.Part, size: int) -> None:
        if self._feeding or isinstance(message, wire.Part):
            self._inbox.append((message, size))
            self._unread += size + 512
            if self._unread > _MAX_UNREAD_BYTES:
                self.drop("it sent more than was asked for")

    def _take(self) -> wire.Message | None:
        if not self._inbox:
            return None
        message, size = self._inbox.popleft()
        self._unread -= size + 512
        self._unacknowledged += size + limits.KIB
        return message

    def delivered(self, size: int) -> None:
        """It sent something that proved good."""
        self._credit = min(self._patience, self._credit + _SECONDS_PER_MESSAGE + size * _SECONDS_PER_BYTE)

    def _wait(self, find: Callable[[], T | None], hopeful: Callable[[], bool] = lambda: True) -> T:
        while (found := find()) is None:
            if self.fault or self._credit <= 0 or not hopeful():
                # The link may just be slow, so its next turn is longer.
                self._patience = self._credit = min(2 * self._patience, _MAX_PATIENCE)
                raise Stalled
            began = time.monotonic()
            self.pump(self._credit)
            self._credit -= time.monotonic() - began
        return found
