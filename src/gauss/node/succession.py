"""From the header that issues or ends a configuration to its link in the log, and the leavers' release."""

from collections.abc import Callable
from math import inf

from gauss import wire
from gauss.base.codec import encode
from gauss.base.errors import Malformed, Unverified
from gauss.control.endorsements import Endorsements
from gauss.model.configuration import Configuration
from gauss.model.history import Header, Issue, Link
from gauss.model.orders import Done
from gauss.node import notes
from gauss.node.context import Context
from gauss.node.instances import Instances
from gauss.node.intake import Intake


class Succession:
    def __init__(self, context: Context, instances: Instances, intake: Intake, extended: Callable[[], None]) -> None:
        self._context, self._instances, self._intake, self._extended = context, instances, intake, extended
        self._endorsements = Endorsements(context.notary)
        self._own: wire.Endorse | None = None
        self._issued: tuple[object, Header] | None = None
        self._linked: dict[bytes, int] = {}
        self._submit_at = inf
        self.due = inf

    def review(self) -> None:
        """Call when the control state or the chain has changed, after engines are started."""
        context, state = self._context, self._context.replica.state
        self._endorsements.forget(before=state.linked)
        self._linked = {peer: count for peer, count in self._linked.items() if peer in context.roster.insiders}
        if (pending := self._pending()) is None:
            self._own = None
        elif context.me in pending[0].weights and not context.halted:
            config, header = pending
            digest = header.digest()
            own = wire.Endorse(config.number, bool(header.successor), digest, context.history.sign(digest))
            if own != self._own:
                self._own = own
                context.outbox.require_sync()
                context.outbox.send(context.roster.insiders, own)
                self._endorsements.add(context.me, own)
        if not (state.ended and context.roster.member and context.chain.newest.number >= state.config.number):
            self._submit_at = inf
        elif self._submit_at == inf:
            self._submit_at = context.world.now() + 0.01 + context.roster.turn
        self.due = 0

    def on_endorse(self, peer: bytes, endorse: wire.Endorse) -> None:
        self._endorsements.add(peer, endorse)
        self.due = 0

    def on_links(self, connection_id: int, links: wire.Links) -> None:
        context = self._context
        known = context.chain.newest.number
        try:
            for link in links.links:
                if context.chain.extend(link):
                    self._keep(link)
        except Unverified as error:
            raise Malformed(str(error)) from None
        finally:
            if added := context.chain.newest.number > known:
                self._extended()
        if links.newest > context.chain.newest.number and (added or len(links.links) == 1):
            context.outbox.reply(connection_id, wire.WantLinks(context.chain.newest.number))

    def on_frontier(self, peer: bytes, frontier: wire.Frontier) -> None:
        self._linked[peer] = frontier.linked

    def resend(self, peer: bytes) -> None:
        if self._own:
            self._context.outbox.send((peer,), self._own)

    def released(self) -> bool:
        """Whether this node was removed, and a quorum of its successors have the link in their logs."""
        if (leaves_at := self._context.roster.leaves_at) is None:
            return False
        chain, past = self._context.chain, [peer for peer, count in self._linked.items() if count >= leaves_at]
        return any(chain.config(number).is_quorum(past) for number in range(leaves_at, chain.newest.number + 1))

    def tick(self, now: float) -> None:
        context = self._context
        if pending := self._pending():
            self._certify(*pending)
        if now >= self._submit_at:
            self._submit_at = now + 1
            self._intake.submit(Done(context.chain.links[context.replica.state.config.number - 1]))
        self.due = self._submit_at

    def _pending(self) -> tuple[Configuration, Header] | None:
        replica = self._context.replica
        if replica.ending and replica.state.ended:
            return replica.state.ended, replica.ending.header
        return (replica.state.config, replica.issuing) if replica.issuing else None

    def _certify(self, config: Configuration, header: Header) -> None:
        context, current = self._context, self._instances.current
        if header.successor:
            if context.chain.newest.number == config.number and (signed := self._endorsements.quorum(config, header)):
                link = Link(header, context.replica.state.config, signed)
                context.chain.adopt(link)
                self._keep(link)
                self._extended()
        elif current and self._issued != (current, header) and (signed := self._endorsements.quorum(config, header)):
            transition = context.replica.sanitizer.transition
            assert transition
            self._issued = (current, header)
            current.engine.issue(transition, encode(Issue(header, transition, signed)))
            self._instances.due = 0

    def _keep(self, link: Link) -> None:
        # It need not be synced: it is public, and whoever lacks it asks.
        self._context.journal.put_note(notes.LINK, encode(link), sync=False)
