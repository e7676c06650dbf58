"""Causes a commit when a deadline passes on an idle cluster."""

from math import inf

from gauss.model.orders import Tick
from gauss.node.context import Context
from gauss.node.intake import Intake

_AGAIN = 0.1


class Ticker:
    def __init__(self, context: Context, intake: Intake) -> None:
        self._context, self._intake = context, intake
        self._not_before = 0.0
        self._deadline: int | None = None
        self.due = inf

    def advanced(self) -> None:
        if (deadline := self._context.replica.deadline()) != self._deadline:
            self._deadline, self.due = deadline, 0

    def tick(self, now: float) -> None:
        context, world = self._context, self._context.world
        self.due = inf
        if self._deadline is None or context.halted or not context.whole:
            return
        wait = (self._deadline - world.time()) / 1000 + context.roster.turn
        if wait <= 0 and now >= self._not_before and context.roster.member:
            self._not_before = now + _AGAIN
            if not context.pool.ready:
                self._intake.submit(Tick(max(self._deadline, context.replica.header.time + 1)))
        # The wall clock may be set while we wait.
        self.due = max(now + min(wait if wait > 0 else _AGAIN, 10), self._not_before)
