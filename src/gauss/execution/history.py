"""The recent events, kept as the encoded chunks that the digest was taken over."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache

import msgspec

from gauss.base import limits
from gauss.base.codec import encode
from gauss.base.errors import Pruned
from gauss.execution.table import Rows
from gauss.model.batches import Event

_CHUNK_BYTES = 2 * limits.MIB
_CHUNK_OVERHEAD = 96
_EVENT_OVERHEAD = 32

# The position of a run's first command; how many events the run had after each command; how many of them are in
# earlier chunks; and this chunk's topics and payloads.
_Chunk = tuple[int, list[int], int, list[str], list[bytes]]
_decode = msgspec.msgpack.Decoder(_Chunk).decode


class History:
    def __init__(self) -> None:
        self.floor = 0
        """Every event above this position is kept."""
        self._lasts: list[int] = []
        """The position of each chunk's last event."""
        self._chunks: list[bytes] = []
        self._size = 0
        # All the watchers that are up to date read the same few chunks.
        self._open = lru_cache(maxsize=8)(_decode)

    def record(self, first: int, ends: list[int], topics: list[str], payloads: list[bytes], skip: int = 0) -> bytes:
        """Keep the events of a run of commands, the first of them at position `first`. Returns their encoding."""
        chunk = encode((first, ends, skip, topics, payloads))
        if len(chunk) > _CHUNK_BYTES and len(topics) > 1:
            half = len(topics) // 2
            self.record(first, ends, topics[:half], payloads[:half], skip)
            self.record(first, ends, topics[half:], payloads[half:], skip + half)
            return chunk
        self._lasts.append(first + bisect_left(ends, skip + len(topics)))
        self._chunks.append(chunk)
        self._size += len(chunk) + _CHUNK_OVERHEAD
        if self._size > limits.EVENT_HISTORY_BYTES:
            self._prune()
        return chunk

    def read(self, prefix: str, position: int, index: int, max_bytes: int) -> tuple[list[Event], int | None]:
        """The matching events from (position, index) on; and if some did not fit, the position of the next."""
        if self.floor and position <= self.floor:
            raise Pruned(
                f"events up to position {self.floor} are no longer kept, so a watch cannot start at {position}; "
                "read the present state and watch from there"
            )
        found: list[Event] = []
        for number in range(bisect_left(self._lasts, position), len(self._chunks)):
            first, ends, skip, topics, payloads = self._open(self._chunks[number])
            for offset in [offset for offset, topic in enumerate(topics) if topic.startswith(prefix)]:
                command = bisect_right(ends, skip + offset)
                place = first + command, skip + offset - (ends[command - 1] if command else 0)
                if place >= (position, index):
                    max_bytes -= len(topics[offset].encode()) + len(payloads[offset]) + _EVENT_OVERHEAD
                    if max_bytes < 0 and found:
                        return found, place[0]
                    found.append(Event(*place, topics[offset], msgspec.Raw(payloads[offset])))
        return found, None

    def freeze(self) -> Iterator[Rows]:
        lasts, chunks = self._lasts.copy(), self._chunks.copy()
        return (
            ([last.to_bytes(8) for last in lasts[start : start + 512]], chunks[start : start + 512])
            for start in range(0, len(chunks), 512)
        )

    def extend(self, keys: Sequence[bytes], chunks: Sequence[bytes]) -> None:
        self._lasts += map(int.from_bytes, keys)
        self._chunks += chunks
        self._size += sum(map(len, chunks)) + _CHUNK_OVERHEAD * len(chunks)

    def _prune(self) -> None:
        # A sixteenth at a time, so that the lists are seldom shifted.
        count = 0
        while self._size > limits.EVENT_HISTORY_BYTES * 15 // 16 and count < len(self._chunks) - 1:
            self._size -= len(self._chunks[count]) + _CHUNK_OVERHEAD
            self.floor = self._lasts[count]
            count += 1
        del self._lasts[:count], self._chunks[:count]
