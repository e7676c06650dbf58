"""Streams events to the clients that watch them, each at the pace at which it reads."""

from dataclasses import dataclass
from math import inf

from gauss import wire
from gauss.base import limits
from gauss.base.errors import Pruned
from gauss.node.context import Context
from gauss.node.outbox import Connection

_SLICE_BYTES = 256 * limits.KIB
_MAX_BACKLOG = 2 * limits.MIB
_PROGRESS = 0.05
"""A watcher of a quiet prefix is told this often how far it has come, so that it can resume from within history."""


@dataclass(slots=True)
class _Watch:
    prefix: str
    position: int
    index: int
    told: int = -1
    """The last `through` that was sent."""
    told_at: float = -inf


class Watches:
    def __init__(self, context: Context) -> None:
        self._context, self._outbox = context, context.outbox
        self._watches: dict[Connection, dict[int, _Watch]] = {}
        self.due = inf

    def add(self, connection: Connection, watch: wire.Watch) -> None:
        watches = self._watches.setdefault(connection, {})
        if len(watch.prefix) > limits.MAX_KEY_BYTES:
            self._end(connection, watch.id, wire.Reason.INVALID, f"a prefix is at most {limits.MAX_KEY_BYTES} bytes")
        elif len(watches) >= limits.MAX_WATCHES and watch.id not in watches:
            self._end(connection, watch.id, wire.Reason.BUSY, f"a client has at most {limits.MAX_WATCHES} watches")
        else:
            watches[watch.id] = _Watch(watch.prefix, watch.position, watch.index)
            self.due = 0

    def remove(self, connection: Connection, watch_id: int) -> None:
        self._watches.get(connection, {}).pop(watch_id, None)

    def closed(self, connection: Connection) -> None:
        self._watches.pop(connection, None)

    def advanced(self) -> None:
        if self._watches:
            self.due = 0

    def tick(self, now: float) -> None:
        self.due = inf
        if not self._context.whole or self._context.halted:
            return
        for connection, watches in self._watches.items():
            for watch_id, watch in list(watches.items()):
                if not self._permitted(connection.key, watch.prefix):
                    self._end(connection, watch_id, wire.Reason.DENIED, "this key's role does not cover that prefix")
                elif self._outbox.unsent(connection.id) > _MAX_BACKLOG:
                    self.due = min(self.due, now + 0.01)
                else:
                    self._send(connection, watch_id, watch, now)

    def _send(self, connection: Connection, watch_id: int, watch: _Watch, now: float) -> None:
        replica = self._context.replica
        if watch.told == replica.executor.position:
            return
        try:
            events, through = replica.executor.events(watch.prefix, watch.position, watch.index, _SLICE_BYTES)
        except Pruned as error:
            self._end(connection, watch_id, wire.Reason.PRUNED, str(error))
            return
        cursor = (events[-1].position, events[-1].index + 1) if events else (watch.position, watch.index)
        watch.position, watch.index = max(cursor, (through + 1, 0))
        if through < replica.executor.position:
            self.due = now
        if events or now >= watch.told_at + _PROGRESS or replica.header.successor:
            watch.told, watch.told_at = through, now
            header = replica.header
            self._outbox.reply(connection.id, wire.Events(watch_id, header.config, header.height, (*events,), through))
        else:
            self.due = min(self.due, watch.told_at + _PROGRESS)

    def _permitted(self, key: bytes, prefix: str) -> bool:
        grant = self._context.replica.sanitizer.grants.get(key)
        if grant is None or (grant.methods and "watch" not in grant.methods):
            return False
        return not grant.prefixes or prefix.startswith(grant.prefixes)

    def _end(self, connection: Connection, watch_id: int, reason: wire.Reason, detail: str) -> None:
        self.remove(connection, watch_id)
        self._outbox.reply(connection.id, wire.WatchEnded(watch_id, reason, detail))
