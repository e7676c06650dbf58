"""A whole cluster in one thread and in virtual time, for scripts and for random runs.

cluster = Cluster(seed=1, validators=4, spares=1)
client = cluster.client()
client.call("put", key="colour", value=b"teal")
cluster.nodes["v1"].crash()
cluster.operator.reconfigure(remove=["v1"], add=["v5"], engine="dag")
cluster.settle()
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from random import Random

from gauss.base import limits
from gauss.base.crypto import Crypto, Notary, Signer
from gauss.engine import Engine, check_configuration, find_engine, set_up_together
from gauss.execution.app import App
from gauss.kv import STORE_PIN, Store
from gauss.model import access
from gauss.model.configuration import AppPin, Configuration, most_faults
from gauss.model.genesis import Genesis
from gauss.sim.clients import Client
from gauss.sim.clock import Clock
from gauss.sim.crypto import CHEAP
from gauss.sim.invariants import Invariants
from gauss.sim.ledger import Ledger, Violation
from gauss.sim.machine import Machine
from gauss.sim.network import Internet
from gauss.sim.operator import Operator

PATIENCE = 120.0
"""The virtual seconds that anything may take while nothing is wrong."""
_SILENCE = 6.0
"""Longer than any node waits before it tries something again."""

installed_engine = cache(find_engine)


class Cluster:
    def __init__(
        self,
        seed: int = 0,
        *,
        validators: int | Sequence[int] = 4,
        spares: int = 0,
        engine: str = "simplex",
        faults: int | None = None,
        settings: Mapping[str, int] | None = None,
        app: type[App] = Store,
        clients: Sequence[str] = ("client",),
        operators: int = 1,
        crypto: Crypto = CHEAP,
        checkpoint_bytes: int = 64 * limits.KIB,
        keep_heights: int | None = 0,
        engines: Mapping[str, type[Engine]] | None = None,
        start: bool = True,
    ) -> None:
        """`validators` is their number, or their weights. `engines` are used in place of the installed ones."""
        self.random, self.crypto = Random(seed), crypto
        self.checkpoint_bytes, self.keep_heights = checkpoint_bytes, keep_heights
        self.tardy = False
        """Nodes endorse headers late, as if execution trailed their engines, and so begin a transition apart."""
        self.clock = Clock()
        self.network = Internet(self.clock, Random(self.random.getrandbits(64)))
        self.engines = dict(engines or {})
        self.apps: dict[AppPin, type[App]] = {STORE_PIN: Store}
        self.nodes: dict[str, Machine] = {}
        self.clients: list[Client] = []
        self._instances: dict[bytes, str] = {}
        self._operator: Operator | None = None

        weights = [1] * validators if isinstance(validators, int) else validators
        founders = {self.add_node(start=False).name: weight for weight in weights}
        config = self.configure(founders, engine, self.install(app), faults=faults, settings=settings)
        check_configuration(self.engine(engine), config, crypto)
        self.operator_keys = [self.new_key() for _ in range(operators)]
        self.client_keys = {name: self.new_key() for name in clients}
        self.genesis = Genesis(
            config,
            set_up_together(self.engine(engine), config, [node.signer for node in self.nodes.values()], crypto),
            access.Access(
                tuple(access.Operator(f"admin{i}", signer.key) for i, signer in enumerate(self.operator_keys, 1)),
                operators,
                tuple(access.Grant(name, signer.key) for name, signer in self.client_keys.items()),
            ),
        )
        self.notary = Notary(crypto, self.genesis.digest())
        self.ledger = Ledger(self.genesis)
        self.invariants = Invariants(self.ledger, self._instances)
        for _ in range(spares):
            self.add_node(start=False)
        for machine in self.nodes.values() if start else ():
            machine.start()

    # Who is there.

    @property
    def config(self) -> Configuration:
        """The newest that any correct node has reached."""
        return self.ledger.state.config

    @property
    def members(self) -> list[Machine]:
        return [self.by_key(key) for key in self.config.weights]

    @property
    def operator(self) -> Operator:
        self._operator = self._operator or self.new_operator("operator")
        return self._operator

    @property
    def counters(self) -> Counter[str]:
        """How often correct nodes took each notable path."""
        total: Counter[str] = Counter()
        for machine in self.nodes.values():
            total += machine.counters + (machine.node.counters if machine.node else Counter())
        return total

    def by_key(self, key: bytes) -> Machine:
        return next(machine for machine in self.nodes.values() if machine.key == key)

    def add_node(self, start: bool = True) -> Machine:
        name = f"v{len(self.nodes) + 1}"
        machine = self.nodes[name] = Machine(self, name)
        if start:
            machine.start()
        return machine

    def twin(self, machine: Machine, side: Collection[str]) -> Machine:
        """Run this node's key a second time. The twin alone reaches `side`; hosts that come later reach both."""
        self.clock.tell(machine.name, f"gets a twin, who has {' '.join(side) or 'nobody'} to itself")
        others = [port.name for port in self.network.ports if port.name not in side]
        twin = self.nodes[f"{machine.name}'"] = Machine(self, f"{machine.name}'", machine)
        machine.faulty = twin.faulty = True
        self.network.partition([machine.name], side)
        self.network.partition([twin.name], others)
        self.network.sever([machine.name], side)
        twin.start()
        return twin

    def new_key(self) -> Signer:
        return self.crypto.signer(self.random.randbytes(32))

    def client(self, key: str | Signer = "client") -> Client:
        """One more client, with a key or the name of a founding one."""
        signer = self.client_keys[key] if isinstance(key, str) else key
        self.clients.append(client := Client(self, f"client{len(self.clients) + 1}", signer))
        return client

    def new_operator(self, name: str) -> Operator:
        self.clients.append(operator := Operator(self, name, self.operator_keys[0]))
        return operator

    # What they run.

    def engine(self, name: str) -> type[Engine]:
        return self.engines.get(name) or installed_engine(name)

    def install(self, app: type[App]) -> AppPin:
        """Put an application's code on every machine."""
        known = (pin for pin, installed in self.apps.items() if installed is app)
        pin = next(known, AppPin(f"{app.__module__}:{app.__name__}", f"{len(self.apps):064x}"))
        self.apps[pin] = app
        return pin

    def configure(
        self,
        weights: Mapping[str, int],
        engine: str,
        app: AppPin,
        *,
        faults: int | None = None,
        quorum: int | None = None,
        settings: Mapping[str, int] | None = None,
        previous: Configuration | None = None,
        seamless: bool = False,
    ) -> Configuration:
        """It is not checked, so that a script can order what must be refused."""
        kind, total, attempt = self.engine(engine), sum(weights.values()), self.random.randbytes(16)
        faults = most_faults(total, kind.tolerates) if faults is None else faults
        kept = previous if seamless else None
        members = (self.nodes[name].member(weight) for name, weight in weights.items())
        self._instances[attempt] = engine
        return Configuration(
            number=previous.number + 1 if previous else 0,
            epoch=previous.epoch + (not seamless) if previous else 0,
            attempt=attempt,
            instance=kept.instance if kept else attempt,
            members=tuple(sorted(members, key=lambda member: member.key)),
            tolerates=kind.tolerates,
            faults=faults,
            quorum=kind.default_quorum(total, faults) if quorum is None else quorum,
            engine=engine,
            settings=kept.settings if kept else tuple(sorted((settings or {}).items())),
            app=app,
        )

    # Time.

    def run(self, seconds: float) -> None:
        self.clock.run(self.clock.now + seconds)

    def run_until(
        self, done: Callable[[], object], what: str = "the condition holds", within: float = PATIENCE
    ) -> None:
        if not self.clock.run(self.clock.now + within, done):
            raise Violation(8, f"{within:g} s were not enough until {what}")

    def settle(self, within: float = PATIENCE) -> None:
        """Run until every correct member that is up has applied all that any has, and has nothing left to order."""

        def settled(machine: Machine) -> bool:
            if machine.node is None or machine.faulty or machine.frozen:
                return True
            return machine.height == self.ledger.height and not machine.node.context.pool.ready

        deadline = self.clock.now + within
        while self.ledger.state.ended or not all(map(settled, self.members)):
            if self.clock.now >= deadline:
                behind = ", ".join(machine.name for machine in self.members if not settled(machine))
                raise Violation(8, f"{behind or 'the last link'} did not settle at height {self.ledger.height}")
            self.run(0.05)

    def wind_down(self) -> None:
        """With no load and no faults left: those who were removed retire, followers catch up, and all falls silent."""
        self.settle()
        state, correct = self.ledger.state, [m for m in self.nodes.values() if m.node and not m.faulty]
        followers = {follower.key for follower in state.access.followers}
        for machine in correct:
            if machine.key in state.retired and not self.clock.run(self.clock.now + PATIENCE, lambda: not machine.node):  # noqa: B023
                raise Violation(12, f"{machine.name} was removed and has not retired")
            if machine.key in followers:
                self.run_until(lambda: machine.height in (-1, self.ledger.height), f"{machine.name} has caught up")  # noqa: B023

        def activity() -> tuple[int, ...]:
            return self.invariants.sends, *(machine.disk.operations for machine in correct)

        for _ in range(int(PATIENCE / _SILENCE)):
            before = activity()
            self.run(_SILENCE)
            if activity() == before:
                for machine in correct:
                    self.invariants.rested(machine)
                return
        raise Violation(11, f"messages or writes go on with nothing to do, such as {self.invariants.last_message()}")

    def describe(self) -> list[str]:
        """A line on where each node stands."""
        lines = []
        for machine in self.nodes.values():
            if machine.node:
                report = machine.node.report()
                connected = " ".join(self.by_key(key).name for key in report.connected)
                lines.append(
                    f"{machine.name}{' (faulty)' if machine.faulty else ''}: height {report.header.height}, "
                    f"configuration {report.control.config.number}, {report.pending} pending, "
                    f"connected to {connected or 'nobody'}. {report.halted or report.obstacle}".rstrip()
                )
            elif not machine.retired:
                lines.append(f"{machine.name}: down")
        return lines
