"""Throughput and latency over time."""

import asyncio
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from math import inf
from statistics import median

import msgspec

from gauss.base.errors import GaussError
from gauss.client.api import AsyncClient

MAX_SAMPLES = 600
_BUCKET_SECONDS = 0.5
_UNWATCHED_SECONDS = 5.0
"""No rate is given across a longer time between probes."""


class Sample(msgspec.Struct):
    """All times are in milliseconds. None is what was not measured."""

    time: float
    rate: float | None
    latency: float | None
    worst: float | None = None


def _since_1970(moment: float) -> float:
    return round(1000 * (time.time() - time.monotonic() + moment))


class Meter:
    """Measures a client that writes one command at a time while there is one, and else probes with reads.

    `completions` gives the `time.monotonic` of each of that client's acknowledgements.
    """

    def __init__(self, db: AsyncClient, completions: Callable[[], Sequence[float]] | None = None) -> None:
        self.samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self.probing = completions is None
        """Set it when the writer stops."""
        self.problem: str | None = None
        """Why the last probe failed."""
        self._db, self._completions = db, completions
        self._buckets = 0
        self._probe: asyncio.Task[None] | None = None
        self._last = -inf, 0

    def look(self, position: int | None) -> None:
        """Bring `samples` up to date, and start a probe unless one is still on its way."""
        if self._completions:
            self._count(self._completions())
        if self.probing:
            self._completions = None
            if self._probe is None or self._probe.done():
                self._probe = asyncio.create_task(self._read(position))

    def _count(self, times: Sequence[float]) -> None:
        whole = int((times[-1] - times[0]) / _BUCKET_SECONDS) if times else 0
        for bucket in range(max(self._buckets, whole - MAX_SAMPLES), whole):
            start, end = (times[0] + edge * _BUCKET_SECONDS for edge in (bucket, bucket + 1))
            around = times[max(0, bisect_left(times, start) - 1) : bisect_left(times, end)]
            took = [round(1000 * (later - earlier), 2) for earlier, later in pairwise(around)]
            rate = len(took) / _BUCKET_SECONDS
            self.samples.append(Sample(_since_1970(end), rate, median(took) if took else None, max(took, default=None)))
        self._buckets = whole

    async def _read(self, position: int | None) -> None:
        asked, rate, latency = time.monotonic(), None, None
        if position is not None:
            then, before = self._last
            if asked - then < _UNWATCHED_SECONDS:
                rate = round(max(0, position - before) / (asked - then), 1)
            self._last = asked, position
        try:
            await self._db.revision()
            latency, self.problem = round(1000 * (time.monotonic() - asked), 2), None
        except GaussError as error:
            self.problem = str(error)
        self.samples.append(Sample(_since_1970(time.monotonic()), rate, latency))
