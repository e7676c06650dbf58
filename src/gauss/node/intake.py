"""Decides which entries may wait in the pool, and slows those who send too many."""

from contextlib import suppress

from gauss import wire
from gauss.base import limits
from gauss.base.codec import encode
from gauss.base.crypto import digest
from gauss.base.errors import Denied, Malformed
from gauss.control.rules import approvers
from gauss.mempool.pool import Item
from gauss.model.batches import decode_batch
from gauss.model.entries import BATCH, CONTROL, authentic, seal, split
from gauss.model.orders import Approved, Control, decode_control
from gauss.node.context import Context
from gauss.node.desk import Desk
from gauss.node.outbox import Connection

_OWN = -1
_REMEMBERED = 16384


class Intake:
    def __init__(self, context: Context, desk: Desk) -> None:
        self._context, self._desk = context, desk
        self._pool, self._supply, self._outbox = context.pool, context.supply, context.outbox
        self._ordered: dict[bytes, None] = {}
        self._older: dict[bytes, None] = {}
        """Two generations of ids that need not be fetched when a slower peer offers them."""
        self._slowed: dict[int, Connection] = {}

    def from_client(self, connection: Connection, entry: bytes) -> None:
        entry_id = digest(entry)
        if entry[1:33] != connection.key:
            raise Malformed("an entry by another key than the connection's")
        try:
            self._admit(entry_id, entry, connection.id, verified=False, client=connection)
        except Denied as error:
            self._outbox.reply(connection.id, wire.Refused(entry_id, wire.Reason.DENIED, str(error)))
        if self._overdrawn(connection.id):
            self._slowed[connection.id] = connection
            self._outbox.pause(connection, True)

    def from_node(self, connection: Connection, entry: bytes) -> None:
        entry_id = digest(entry)
        if entry_id in self._pool.items:
            return
        verified = authentic(self._context.notary, entry)
        self._supply.receive(entry_id, entry, verified)
        if verified:
            self._relay(entry_id, entry, connection)

    def on_offer(self, connection: Connection, offer: wire.Offer) -> None:
        room = limits.MAX_ENTRY_BYTES  # For entries that are read back and verified. The rest are offered again.
        for entry_id in offer.entries:
            if entry_id in self._pool.items or entry_id in self._ordered or entry_id in self._older:
                continue
            if room <= 0:
                break
            if entry := self._supply.get(entry_id):
                room -= len(entry)
                if authentic(self._context.notary, entry):
                    self._relay(entry_id, entry, connection)
            else:
                self._supply.want((entry_id,), connection.key, 0)

    def submit(self, control: Control) -> None:
        """Put a control entry of this node's own on its way, unless it is already."""
        context = self._context
        entry = seal(context.notary, context.world.signer, CONTROL, encode(control))
        if (entry_id := digest(entry)) not in self._pool.items:
            self._admit(entry_id, entry, _OWN, verified=True)
            self._outbox.send(context.replica.state.config.weights, wire.Submit(entry))

    def finished(self, entry_id: bytes) -> None:
        """The entry has had its turn in the log, and will not get another."""
        if (item := self._pool.items.get(entry_id)) and item.session is None:
            self._pool.discard(entry_id)
        self._supply.release(entry_id)
        self._ordered[entry_id] = None
        if len(self._ordered) >= _REMEMBERED:
            self._older, self._ordered = self._ordered, {}

    def review(self) -> None:
        """Forget the control entries that no longer count."""
        heeds = self._context.replica.sanitizer.heeds
        for item in list(self._pool.items.values()):
            if item.control and not heeds(item.entry[1:33], item.control):
                self._pool.discard(item.id)

    def resubmit(self) -> None:
        """At a boundary, hand what waits here to the members who are new. Each old member sends a share."""
        context, state = self._context, self._context.replica.state
        if state.ended is None or context.me not in state.ended.weights:
            return
        old = list(state.ended.weights)
        joiners = [key for key in state.config.weights if key not in state.ended.weights]
        for item in self._pool.ready.values():
            if old[item.lane % len(old)] == context.me:
                self._outbox.send(joiners, wire.Submit(item.entry))

    def resume(self) -> bool:
        """Read again from clients that have room. Return whether any must still wait."""
        outbox = self._outbox
        self._slowed.update((connection.id, connection) for connection in outbox.relieve())
        for connection in list(self._slowed.values()):
            if connection.id not in outbox.connections or connection.id in outbox.congested:
                del self._slowed[connection.id]
            elif not self._overdrawn(connection.id):
                del self._slowed[connection.id]
                outbox.pause(connection, False)
        return self.slowing

    @property
    def slowing(self) -> bool:
        return bool(self._slowed or self._outbox.congested)

    def _overdrawn(self, sender: int) -> bool:
        charged = self._pool.charged.get(sender, 0)
        return charged > (limits.MAX_PENDING_BYTES_PER_SENDER if self._pool.size < limits.MAX_PENDING_BYTES // 2 else 0)

    def _relay(self, entry_id: bytes, entry: bytes, connection: Connection) -> None:
        # A peer's connection cannot be paused, and the peer may know of a key before this node does.
        if not self._overdrawn(connection.id):
            with suppress(Denied, Malformed):
                self._admit(entry_id, entry, connection.id, verified=True)

    def _admit(
        self, entry_id: bytes, entry: bytes, sender: int, verified: bool, client: Connection | None = None
    ) -> None:
        context, replica = self._context, self._context.replica
        kind, author, body = split(entry)
        if context.halted or not context.whole:
            return
        item = Item(entry_id, entry, sender, context.world.now(), verified, lane=entry_id[0])
        expected = None
        if kind == BATCH:
            batch = decode_batch(body)
            if author not in replica.sanitizer.grants:
                raise Denied("this key may not read or write; use a client key, or have an operator grant it access")
            expected = replica.executor.expected(author, batch.session)
            if client:
                self._desk.attach(client, batch.session)
            if expected is not None and batch.sequence < expected:
                if client:
                    self._desk.recall(client, entry_id, batch)
                return
            item.session, item.sequence = (author, batch.session), batch.sequence
            item.lane = int.from_bytes(batch.session[12:], "big")
        elif kind == CONTROL and len(body) <= limits.MAX_CONTROL_BYTES:
            item.control = decode_control(body)
            if entry_id in self._pool.items or not replica.sanitizer.heeds(author, item.control):
                return
            if isinstance(item.control, Approved):
                approvers(context.notary, replica.state.access, item.control)
            elif client:
                raise Denied("only validators take part in a change")
        else:
            raise Malformed(f"an entry of unknown kind, or an order above {limits.MAX_CONTROL_BYTES} bytes")
        # The last of the room is kept for control entries, so that a flood cannot keep its own key from being revoked.
        room = limits.MAX_PENDING_BYTES + (limits.MAX_ENTRY_BYTES * 2 if item.control else 0)
        if entry_id not in self._pool.items and self._pool.size < room:
            self._pool.add(item, expected)
            self._supply.watch(item)
            # Each new connection has a fresh allowance, so batches that can never run could otherwise fill the pool.
            self._pool.shed(limits.MAX_PENDING_BYTES // 4)
