"""Watches every correct node, after every step and at every signature and send."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

from gauss import wire
from gauss.base import limits
from gauss.base.crypto import Signer
from gauss.engines.dag import Dag
from gauss.model.chain import Chain
from gauss.model.history import HEADER, Commit, Header
from gauss.node.replica import Applied
from gauss.sim.dag_checks import DagChecker
from gauss.sim.ledger import Ledger, Violation
from gauss.sim.statements import STATEMENTS

if TYPE_CHECKING:
    from gauss.sim.machine import Machine

_ENGINE_MESSAGE = b"\x93\x0a"
_PURPOSE_AT = len(b"gauss/1") + 32
_MAX_CHECKPOINTS = 8
_MAX_LEAD_MS = 10_000


class Invariants:
    def __init__(self, ledger: Ledger, engines: Mapping[bytes, str]) -> None:
        """`engines` has the name of each instance's engine."""
        self.ledger, self.engines = ledger, engines
        self.waived: set[int] = set()
        """For a script that breaks an assumption on purpose, such as that the application is deterministic."""
        self.dag = DagChecker()
        self.sends = 0
        self._said: dict[tuple[bytes, bytes, Hashable], Hashable] = {}
        self._manifests: dict[int, bytes] = {}
        self._restored: set[str] = set()
        self._seen: dict[str, tuple[int, int]] = {}
        self._latest: tuple[str, Sequence[bytes]] = ("", ())
        self._last_sent: set[bytes] = set()

    def fail(self, invariant: int, detail: str) -> None:
        if invariant not in self.waived:
            raise Violation(invariant, detail)

    def signer(self, machine: "Machine") -> Signer:
        return _WatchedSigner(machine, self)

    def started(self, machine: "Machine") -> None:
        assert machine.node
        replica = machine.node.context.replica
        apply, restore = replica.apply, replica.restore

        def watched_apply(commit: Commit, entries: Sequence[bytes], late: tuple[Commit, ...] = ()) -> Applied:
            applied = apply(commit, entries, late)
            if not machine.faulty:
                if replica.header.height == self.ledger.height + 1:
                    self.ledger.append(applied, entries, replica.state)
                    self._check_time(machine, replica.header)
                self._compare(machine, replica.header)
            return applied

        def watched_restore(*arguments: object) -> None:
            restore(*arguments)  # type: ignore[arg-type]
            self._restored.add(machine.name)
            if not machine.faulty:
                self._compare(machine, replica.header)

        replica.apply, replica.restore = watched_apply, watched_restore  # type: ignore[method-assign,assignment]
        self._seen.pop(machine.name, None)
        if machine.node.parts.checkpointer.store.heights():
            self._restored.add(machine.name)
        if not replica.header.height:
            self.ledger.digests.add(replica.digest)
        elif not machine.faulty:
            self._compare(machine, replica.header)

    def stepped(self, machine: "Machine") -> None:
        node = machine.node
        assert node
        context = node.context
        self._last_sent.clear()
        if context.halted:
            self.fail(10 if machine.name in self._restored else 1, f"{machine.name} halted: {context.halted}")
        if context.pool.size > limits.MAX_PENDING_BYTES + 4 * limits.MAX_ENTRY_BYTES:
            self.fail(9, f"{machine.name} holds {context.pool.size} bytes of pending entries")
        for instance in node.instances.running.values():
            if isinstance(instance.engine, Dag):
                try:
                    self.dag.observe(instance.engine)
                except AssertionError as error:
                    self.fail(6, f"at {machine.name}, {error}")
        progress = (context.history.height, context.chain.newest.number)
        if self._seen.get(machine.name) != progress:
            self._seen[machine.name] = progress
            self.check_chain(machine.name, context.chain)
            self._check_holdings(machine)

    def sent(self, machine: "Machine", messages: Sequence[bytes]) -> None:
        """Only what leaves a node binds it: a signature that a crash took with it was never made."""
        self.sends += 1
        self._latest = machine.name, messages
        for data in messages:
            if len(data) > limits.MAX_FRAME_BYTES:
                self.fail(9, f"{machine.name} sent a message of {len(data)} bytes")
            if data.startswith(_ENGINE_MESSAGE) and data not in self._last_sent:
                self._last_sent.add(data)
                message = wire.decode_message(data)
                assert isinstance(message, wire.EngineMessage)
                if read := STATEMENTS.get(self.engines.get(message.instance, "")):
                    for slot, value in read(message.data):
                        if (earlier := self._said.setdefault((machine.key, message.instance, slot), value)) != value:
                            self.fail(5, f"{machine.name} said {_short(earlier)} and {_short(value)} for {slot}")

    def last_message(self) -> str:
        name, messages = self._latest
        return f"{' and '.join(type(wire.decode_message(data)).__name__ for data in messages)} from {name}"

    def rested(self, machine: "Machine") -> None:
        """What an idle member holds must not depend on how long it has run."""
        if (node := machine.node) is None or not node.context.roster.member:
            return
        context, cluster = node.context, machine.cluster
        held = {
            "entries that wait to be ordered": (len(context.pool.ready), 0),
            "links missing": (cluster.config.number - context.chain.newest.number, 0),
            "engines": (len(node.instances.running), 1),
            "commits that are not applied": (sum(len(i.commits) for i in node.instances.running.values()), 0),
            "connections": (len(context.outbox.connections), 2 * len(cluster.network.ports)),
        }
        if cluster.keep_heights == 0:
            held["checkpoints"] = len(node.parts.checkpointer.store.heights()), _MAX_CHECKPOINTS
        for what, (count, most) in held.items():
            if count > most:
                self.fail(9, f"{machine.name} is idle and has {count} {what}")

    def retiring(self, machine: "Machine") -> None:
        """Its successors' logs must hold the link, for it may have the only copy of what came before."""
        configs = self.ledger.configs[: self.ledger.state.linked + 1]
        if not machine.faulty and machine.key in configs[-1].weights:
            self.fail(12, f"{machine.name} retired before the link past its last configuration was in the log")

    def check_chain(self, name: str, chain: Chain) -> None:
        configs, newest = self.ledger.configs, chain.newest
        if newest.number >= len(configs) or newest.digest != configs[newest.number].digest:
            self.fail(4, f"{name} holds a link to a configuration {newest.number} that the log does not have")

    def _compare(self, machine: "Machine", header: Header) -> None:
        headers = self.ledger.headers
        if header.height and (header.height > len(headers) or header != headers[header.height - 1]):
            self.fail(
                10 if machine.name in self._restored else 1,
                f"the header of {machine.name} at height {header.height} differs from the first one there",
            )

    def _check_time(self, machine: "Machine", header: Header) -> None:
        if header.time > machine.time() + _MAX_LEAD_MS:
            latest = max(other.time() for other in machine.cluster.nodes.values() if not other.faulty)
            if header.time > latest + _MAX_LEAD_MS:
                self.fail(13, f"the time at height {header.height} is {header.time - latest} ms ahead")

    def _check_holdings(self, machine: "Machine") -> None:
        node = machine.node
        assert node
        own = node.parts.checkpointer.own
        for height, certificate in own.items():
            if self._manifests.setdefault(height, certificate.manifest) != certificate.manifest:
                self.fail(10, f"the checkpoint of {machine.name} at height {height} differs from the first one there")
        if len(node.instances.running) > 3 or len(node.instances.dormant) > 64:
            self.fail(9, f"{machine.name} keeps {len(node.instances.running) + len(node.instances.dormant)} engines")
        for key in node.context.evidence:
            if not any(other.key == key and other.faulty for other in machine.cluster.nodes.values()):
                self.fail(5, f"{machine.name} has evidence against a correct node")


class _WatchedSigner:
    def __init__(self, machine: "Machine", invariants: Invariants) -> None:
        self._machine, self._invariants = machine, invariants
        self.key, self.secret = machine.key, machine.signer.secret

    def sign(self, message: bytes) -> bytes:
        machine, invariants = self._machine, self._invariants
        is_header = message[_PURPOSE_AT + 1 : -32] == HEADER and machine.node and not machine.faulty
        if is_header and message[-32:] not in invariants.ledger.digests and 1 not in invariants.waived:
            invariants.fail(5, f"{machine.name} signed a header that is not in the history")
        return machine.signer.sign(message)


def _short(value: object) -> str:
    return value.hex()[:8] if isinstance(value, bytes) else str(value)
