"""Serves the parts of checkpoints, at a pace that leaves room for clients."""

from collections import deque
from itertools import islice
from math import inf

from gauss import wire
from gauss.base import limits
from gauss.node.checkpointer import Checkpointer
from gauss.node.context import Context

_PACE = 0.005
"""Between the parts that all validators together send to one reader, while clients are being served."""
_MAX_ASKED = 64
_READ_AHEAD = 2


class Lender:
    def __init__(self, context: Context, checkpointer: Checkpointer) -> None:
        self._context, self._checkpointer = context, checkpointer
        self._asked: dict[int, deque[wire.WantPart]] = {}
        self._serve_at = 0.0
        self.due = inf

    def on_want_part(self, connection_id: int, want: wire.WantPart) -> None:
        asked = self._asked.setdefault(connection_id, deque())
        if len(asked) < _MAX_ASKED:
            asked.append(want)
            if len(asked) <= _READ_AHEAD:
                self._checkpointer.expect(want)
            self.due = self._serve_at

    def closed(self, connection_id: int) -> None:
        self._asked.pop(connection_id, None)

    def tick(self, now: float) -> None:
        """One part for each reader, so that commits go on between them."""
        context, outbox = self._context, self._context.outbox
        self._serve_at = now + self._checkpointer.paced(_PACE * len(context.replica.state.config.members), now)
        for connection_id, asked in list(self._asked.items()):
            if outbox.unsent(connection_id) < 2 * limits.MIB:
                want = asked.popleft()
                outbox.reply(connection_id, wire.Part(want.height, want.index, self._checkpointer.read(want, now)))
                for coming in islice(asked, _READ_AHEAD - 1, _READ_AHEAD):
                    self._checkpointer.expect(coming)
            if not asked:
                del self._asked[connection_id]
        self.due = self._serve_at if self._asked else inf
