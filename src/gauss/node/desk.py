"""Answers clients: results, and proofs of them."""

from gauss import wire
from gauss.base import merkle
from gauss.model.batches import Batch
from gauss.model.history import Fate
from gauss.node.context import Context
from gauss.node.outbox import Connection
from gauss.node.replica import Applied

_SESSIONS_PER_CONNECTION = 8


class Desk:
    def __init__(self, context: Context) -> None:
        self._context, self._outbox = context, context.outbox
        self._listeners: dict[tuple[bytes, bytes], int] = {}
        self._attached: dict[int, list[tuple[bytes, bytes]]] = {}

    def attach(self, connection: Connection, session_id: bytes) -> None:
        session = (connection.key, session_id)
        if self._listeners.get(session) != connection.id:
            self._listeners[session] = connection.id
            attached = self._attached.setdefault(connection.id, [])
            attached.append(session)
            if len(attached) > _SESSIONS_PER_CONNECTION:
                self._detach(connection.id, attached.pop(0))

    def closed(self, connection: Connection) -> None:
        for session in self._attached.pop(connection.id, ()):
            self._detach(connection.id, session)

    def answer(self, applied: Applied) -> None:
        header = applied.step.header
        for entry_id, request, executed in applied.outcomes:
            listener = self._listeners.get((request.author, request.batch.session))
            if listener is None:
                continue
            if executed.fate is Fate.EXECUTED:
                reply = wire.Reply(entry_id, header.config, header.height, executed.results, executed.notes)
                self._outbox.reply(listener, reply)
            elif executed.fate is Fate.REFUSED:
                self._outbox.reply(listener, wire.Reply(entry_id, 0, 0, executed.results, {}))

    def recall(self, connection: Connection, entry_id: bytes, batch: Batch) -> None:
        recalled = self._context.replica.executor.recall(connection.key, batch.session, batch.sequence)
        if recalled and recalled.entry_id == entry_id:
            reply = wire.Reply(entry_id, recalled.config, recalled.height, recalled.results, {})
            self._outbox.reply(connection.id, reply)

    def prove(self, connection: Connection, want: wire.WantProof) -> None:
        context = self._context
        step = context.journal.step(want.height) if 0 < want.height <= context.history.height else None
        if step is None or want.leaf not in step.leaves:
            proof = wire.Proof(want.id, None, (), b"")
        else:
            path = merkle.path(step.leaves, step.leaves.index(want.leaf))
            proof = wire.Proof(want.id, step.header, path, context.history.sign(step.header.digest()))
        self._outbox.reply(connection.id, proof)

    def _detach(self, connection_id: int, session: tuple[bytes, bytes]) -> None:
        if self._listeners.get(session) == connection_id:
            del self._listeners[session]
