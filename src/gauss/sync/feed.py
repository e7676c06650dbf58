"""Serves the history to whoever follows it, each at their own pace."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import inf

from gauss import wire
from gauss.base import limits
from gauss.sync.history import History

WINDOW_HEIGHTS = wire.MAX_IDS
WINDOW_BYTES = 8 * limits.MIB
_SLICE_BYTES = 512 * limits.KIB
_SLICE_HEIGHTS = 64
_MAX_BACKLOG = 4 * limits.MIB


@dataclass
class _Cursor:
    bodies: bool
    acknowledged: int
    vouched: int
    fed: int
    sizes: deque[tuple[int, int]] = field(default_factory=deque)
    """The heights that were fed and not acknowledged, with their sizes."""
    unacknowledged: int = 0
    rest: Iterator[bytes | None] | None = None
    """The entries of the last step that are still to be sent."""


class Feed:
    """Followers are known by connection, since operators' tools follow too."""

    def __init__(
        self,
        history: History,
        send: Callable[[int, wire.Message], None],
        backlog: Callable[[int], int],
        allowed: Callable[[int], bool],
        pruned: Callable[[int], wire.Checkpoints],
    ) -> None:
        self._history, self._send, self._backlog, self._allowed, self._pruned = history, send, backlog, allowed, pruned
        self._cursors: dict[int, _Cursor] = {}
        self.due = inf

    def follow(self, connection: int, follow: wire.Follow) -> None:
        self._cursors[connection] = _Cursor(follow.bodies, follow.after, follow.after, follow.after)
        self.due = 0

    def followed(self, connection: int, height: int) -> None:
        if cursor := self._cursors.get(connection):
            cursor.acknowledged = max(cursor.acknowledged, height)
            while cursor.sizes and cursor.sizes[0][0] <= height:
                cursor.unacknowledged -= cursor.sizes.popleft()[1]
            self.due = 0

    def unfollow(self, connection: int) -> None:
        self._cursors.pop(connection, None)

    def advanced(self) -> None:
        if self._cursors:
            self.due = 0

    def needed_from(self) -> int | None:
        """The lowest height after which someone is being fed."""
        return min((cursor.fed for at, cursor in self._cursors.items() if self._allowed(at)), default=None)

    def tick(self, now: float) -> None:
        self.due = inf
        for connection, cursor in list(self._cursors.items()):
            if not self._allowed(connection):
                continue
            if self._backlog(connection) > _MAX_BACKLOG:
                self.due = min(self.due, now + 0.005)
                continue
            missing = self._vouch(connection, cursor, now)
            if missing is None and cursor.bodies:
                missing = self._feed(connection, cursor, now)
            if missing is not None:
                self.unfollow(connection)
                self._send(connection, self._pruned(missing))

    def _vouch(self, connection: int, cursor: _Cursor, now: float) -> int | None:
        """Send a slice. Return the height that this node turned out not to have, if any."""
        limit = min(self._history.height, cursor.acknowledged + WINDOW_HEIGHTS)
        if cursor.vouched < limit:
            vouch = self._history.vouch(cursor.vouched + 1, min(limit, cursor.vouched + _SLICE_HEIGHTS))
            if vouch is None:
                return cursor.vouched + 1
            self._send(connection, vouch)
            cursor.vouched += len(vouch.headers)
            if cursor.vouched < limit:
                self.due = now
        return None

    def _feed(self, connection: int, cursor: _Cursor, now: float) -> int | None:
        journal, sent = self._history.journal, 0
        while cursor.rest or (cursor.fed < cursor.vouched and cursor.unacknowledged < WINDOW_BYTES):
            if sent >= _SLICE_BYTES:
                self.due = now
                break
            if cursor.rest is None:
                if (step := journal.step(cursor.fed + 1)) is None:
                    return cursor.fed + 1
                cursor.fed += 1
                cursor.rest = iter(journal.bodies(cursor.fed))
                self._send(connection, wire.Feed(step))
            entries, size = [], limits.KIB
            for entry in cursor.rest:
                if entry is None:
                    return cursor.fed
                entries.append(entry)
                if (size := size + len(entry)) >= _SLICE_BYTES:
                    break
            else:
                cursor.rest = None
            if entries:
                self._send(connection, wire.Bodies(tuple(entries)))
            cursor.sizes.append((cursor.fed, size))
            cursor.unacknowledged += size
            sent += size
        return None
