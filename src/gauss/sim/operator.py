"""An operator, who writes orders and submits them through the real client."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gauss.base.codec import encode
from gauss.base.crypto import Signer, digest
from gauss.base.errors import Invalid
from gauss.client.core import Outcome
from gauss.client.core.nodes import Submission
from gauss.execution.app import App
from gauss.model.configuration import Configuration
from gauss.model.control import Verdict
from gauss.model.orders import ORDER, Abort, Amend, Approved, EpochChange, Order, decode_order
from gauss.sim.clients import Client

if TYPE_CHECKING:
    from gauss.sim.cluster import Cluster

LIFETIME = 3600.0


class Ticket(Outcome):
    """A submitted order. As an `Outcome`, it is what its operator was first told."""

    def __init__(self, cluster: "Cluster", approved: Approved) -> None:
        self._ledger, self.approved, self.order = cluster.ledger, approved, decode_order(approved.order)

    @property
    def verdict(self) -> Verdict | None:
        """The truth, by the newest state of any correct node."""
        return self._ledger.verdicts.get(self.order.id)

    @property
    def status(self) -> str:
        return verdict.status if (verdict := self.verdict) else "unordered"

    def ended(self) -> bool:
        return self.status not in ("preparing", "switching") and (self.verdict is not None or self.error is not None)


class Operator(Client):
    def design(
        self,
        *,
        add: Iterable[str] = (),
        remove: Iterable[str] = (),
        engine: str | None = None,
        weights: Mapping[str, int] | None = None,
        faults: int | None = None,
        quorum: int | None = None,
        settings: Mapping[str, int] | None = None,
        app: type[App] | None = None,
        seamless: bool = False,
    ) -> Configuration:
        """The configuration that differs in this from the present one. It is not checked."""
        cluster, old = self.cluster, self.cluster.config
        removed = set(remove)
        kept = {cluster.by_key(member.key).name: member.weight for member in old.members}
        chosen = {name: weight for name, weight in kept.items() if name not in removed} | dict.fromkeys(add, 1)
        return cluster.configure(
            chosen | dict(weights or {}),
            engine or old.engine,
            cluster.install(app) if app else old.app,
            faults=faults,
            quorum=quorum,
            settings=settings,
            previous=old,
            seamless=seamless,
        )

    def order(
        self,
        action: EpochChange | Abort | Amend,
        *,
        lifetime: float = LIFETIME,
        approvers: Sequence[Signer] | None = None,
        base: bytes | None = None,
    ) -> Ticket:
        """Submit an order, approved by all the founding operators unless others are given."""
        cluster = self.cluster
        order_id = action.config.attempt if isinstance(action, EpochChange) else self.random.randbytes(16)
        order = Order(order_id, base or cluster.config.digest, self.clock.time + int(lifetime * 1000), action)
        data = encode(order)
        approvals = tuple(
            (signer.key, cluster.notary.sign(signer, ORDER, digest(data)))
            for signer in (cluster.operator_keys if approvers is None else approvers)
        )
        self.clock.tell(self.name, f"orders {order_id.hex()[:8]}: {_describe(action)}")
        return self._submit(Approved(data, approvals))

    def resubmit(self, ticket: Ticket) -> Ticket:
        """Submit the same order again, which is how an operator asks what became of it."""
        return self._submit(ticket.approved)

    def _submit(self, approved: Approved) -> Ticket:
        ticket = Ticket(self.cluster, approved)
        Submission(self.core, ticket, None, approved)
        self.stir()
        return ticket

    def propose(self, *, lifetime: float = LIFETIME, **changes: Any) -> Ticket:
        """Order a change, given as for `design`."""
        return self.order(EpochChange(self.design(**changes)), lifetime=lifetime)

    def abort(self, ticket: Ticket) -> Ticket:
        return self.order(Abort(ticket.order.id))

    def complete(self, ticket: Ticket) -> None:
        """Run the cluster until the order has ended. Raises the reason, unless it was carried out."""
        self.cluster.run_until(ticket.ended, f"order {ticket.order.id.hex()[:8]} ends")
        if (verdict := ticket.verdict) is None:
            ticket.result()
        elif verdict.status != "complete":
            raise Invalid(f"the order is {verdict.status}: {verdict.reason}")

    def reconfigure(self, **changes: Any) -> Configuration:
        self.complete(self.propose(**changes))
        return self.cluster.config

    def amend(self, amend: Amend) -> None:
        self.complete(self.order(amend))


def _describe(action: EpochChange | Abort | Amend) -> str:
    match action:
        case EpochChange(config):
            members = sorted(m.name + (f"*{m.weight}" if m.weight > 1 else "") for m in config.members)
            route = "handover" if config.instance == config.attempt else "seamless change"
            return f"{route} to {config.engine} on {' '.join(members)}, f = {config.faults}, q = {config.quorum}"
        case Abort():
            return f"abort {action.attempt.hex()[:8]}"
    return "amend " + ", ".join(name for name in action.__struct_fields__ if getattr(action, name))
