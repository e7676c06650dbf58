"""A host with a key and a disk, on which the real node starts, crashes and starts again."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import TYPE_CHECKING

from gauss import wire
from gauss.base.crypto import exchange_secret
from gauss.base.errors import MissingCode, StoreError
from gauss.engine import Engine
from gauss.execution.app import App
from gauss.model.configuration import AppPin, Member
from gauss.node import Node, World
from gauss.node.world import Network
from gauss.sim.disk import PowerCut, SimDisk
from gauss.sim.ledger import Violation
from gauss.sim.network import Port
from gauss.sim.process import Process
from gauss.sim.traitor import Behaviour, Traitor
from gauss.storage.journal import Journal

if TYPE_CHECKING:
    from gauss.sim.cluster import Cluster


class Machine(Process):
    def __init__(self, cluster: "Cluster", name: str, original: "Machine | None" = None) -> None:
        """With an `original`, it is that one's twin: the same key and address, and a copy of its disk."""
        super().__init__(cluster.network, name, Random(cluster.random.getrandbits(64)))
        self.cluster = cluster
        self.seed: bytes = original.seed if original else self.random.randbytes(32)
        self.signer = cluster.crypto.signer(self.seed)
        self.key = self.signer.key
        self.address: str = original.address if original else f"{name}.test:7100"
        self.disk: SimDisk = original.disk.copy(self.random) if original else SimDisk(self.random)
        if original is None:
            Journal.create(self.disk, self.key)
        self.node: Node | None = None
        self.skew_ms = 0
        self.lacks: set[str] = set()
        """The engines and applications, by name, that are not installed here."""
        self.faulty = False
        """Nothing that it does is checked."""
        self.damaged = False
        """Its disk was made to fail, so it may stop with a `StoreError`."""
        self.traitor: Traitor | None = None
        self.started = self.scrapped = False
        self.error: StoreError | None = None
        """Why it stopped by itself."""
        self.retired: str | None = None
        self.counters: Counter[str] = Counter()
        """Those of its earlier runs."""
        self.on_stop: Callable[[], None] | None = None

    def member(self, weight: int = 1) -> Member:
        group = self.cluster.crypto.group
        return Member(self.name, self.key, group.base(exchange_secret(self.signer, group)), self.address, weight)

    @property
    def height(self) -> int:
        return self.node.context.history.height if self.node else -1

    def time(self) -> int:
        return self.clock.time + self.skew_ms

    def start(self) -> None:
        if self.node or self.retired or self.scrapped:
            return
        cluster = self.cluster
        self.clock.actor, self.error, self.started = self.name, None, True
        self.port = port = Port(self.internet, self.name, self.key, self.address, self)
        self._network = _Wire(self, port)
        world = World(
            signer=cluster.invariants.signer(self),
            crypto=cluster.crypto,
            disk=self.disk,
            network=self._network,
            now=self.now,
            time=self.time,
            random=self.random,
            load_engine=self._load_engine,
            load_app=self._load_app,
            keep_heights=cluster.keep_heights,
            checkpoint_bytes=cluster.checkpoint_bytes,
        )
        try:
            with self.clock.listening():
                self.node = Node(cluster.genesis, world)
        except (Exception, PowerCut) as error:
            self._fail(error)
            return
        self._interpose()
        if self.height:
            self.clock.tell(self.name, f"starts again at height {self.height}")
        cluster.invariants.started(self)
        self.stir()

    def crash(self) -> None:
        """Cut the power: what was not synced may be lost, and peers notice only after a while."""
        self._end("loses power", self.random.choice((0.01, 0.3, 2.0)))
        self.disk.crash()

    def kill(self) -> None:
        """As kill -9: the page cache survives."""
        self._end("is killed", self.internet.latency)
        self.disk.kill()

    def stop(self) -> None:
        """As SIGTERM."""
        try:
            if self.node:
                self.node.close()
        except (Exception, PowerCut) as error:
            self._fail(error)
        self._end("stops", None)

    def scrap(self) -> None:
        """Stop it for good."""
        self.scrapped = True
        self.kill()

    def betray(self, *behaviours: type[Behaviour]) -> Traitor:
        """Turn Byzantine from this moment, in these ways."""
        self.clock.tell(self.name, f"turns Byzantine: {', '.join(behaviour.__name__ for behaviour in behaviours)}")
        self.faulty = True
        if self.traitor is None:
            self.traitor = Traitor(self.cluster.notary, self.signer, self.random, self.clock.after)
            self._interpose()
        self.traitor.behaviours += [behaviour(self.traitor) for behaviour in behaviours]
        return self.traitor

    def crash_within(self, operations: int) -> None:
        """Cut the power in the middle of a step, after this many more writes, syncs and sends."""
        self.disk.fuse = operations

    def opened(self, connection: int, key: bytes, is_node: bool, guide: bool) -> None:
        if self.traitor:
            self.traitor.opened(connection, key, is_node)
        self._handle(lambda node: node.on_open(connection, key, is_node))

    def closed(self, connection: int) -> None:
        if self.traitor:
            self.traitor.closed(connection)
        self._handle(lambda node: node.on_close(connection))

    def received(self, connection: int, messages: Sequence[bytes]) -> None:
        if (node := self.node) is None:
            return
        self.clock.actor = self.name
        try:
            for data in self.traitor.heard(connection, messages) if self.traitor else messages:
                node.on_message(connection, data)
        except (Exception, PowerCut) as error:
            self._fail(error)
        self.stir()

    def step(self) -> float | None:
        assert self.node
        try:
            due = self.node.step()
        except (Exception, PowerCut) as error:
            self._fail(error)
            return None
        if not self.faulty:
            self.cluster.invariants.stepped(self)
        if self.node.retired:
            self.retired = self.node.retired
            self.clock.tell(self.name, self.retired)
            self.cluster.invariants.retiring(self)
            self.stop()
        return due

    def _interpose(self) -> None:
        if self.traitor and self.node and self.port:
            self.traitor.attach(self.port)
            self.traitor.node = self.node
            for connection in self.node.context.outbox.connections.values():
                self.traitor.opened(connection.id, connection.key, connection.is_node)
            self._network.target = self.traitor

    def _handle(self, event: Callable[[Node], None]) -> None:
        if self.node:
            self.clock.actor = self.name
            try:
                event(self.node)
            except (Exception, PowerCut) as error:
                self._fail(error)
            self.stir()

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, PowerCut):
            self.counters["crash_in_step"] += 1
            self.crash()
        elif isinstance(error, StoreError) and self.damaged:
            self.counters["disk_failure"] += 1
            self.error = error
            self._end(f"stops: {error}", self.internet.latency)
        elif isinstance(error, Violation):
            raise error
        elif self.faulty:
            self._end(f"is confused by its own lies: {error!r}", self.internet.latency)
        else:
            raise Violation(0, f"{self.name} raised {error!r}") from error

    def _end(self, how: str, noticed: float | None) -> None:
        if self.port is None:
            return
        self.clock.tell(self.name, how)
        if self.node:
            self.counters += self.node.counters
        self.port.shut(noticed)
        self.port, self.node, self.frozen = None, None, False
        if self.on_stop:
            self.on_stop()

    def _load_engine(self, name: str) -> type[Engine]:
        if name in self.lacks:
            raise MissingCode(f"the engine {name!r} is not installed")
        return self.cluster.engine(name)

    def _load_app(self, pin: AppPin) -> type[App]:
        if pin.name in self.lacks or pin not in self.cluster.apps:
            raise MissingCode(f"the application {pin.name} is not installed")
        return self.cluster.apps[pin]


class _Wire:
    """The node's `Network`: a send is watched, can be cut short by a power failure, and can be tampered with."""

    def __init__(self, machine: Machine, port: Port) -> None:
        self._machine = machine
        self.target: Network = port
        self.dial, self.backlog, self.pause, self.close = port.dial, port.backlog, port.pause, port.close

    def send(self, connection: int, messages: Sequence[bytes]) -> None:
        machine, disk = self._machine, self._machine.disk
        if disk.fuse is not None:
            if disk.fuse == 0:
                raise PowerCut
            disk.fuse -= 1
        if not machine.faulty:
            machine.cluster.invariants.sent(machine, messages)
        if machine.cluster.tardy:
            for data in messages:
                if isinstance(wire.decode_message(data), wire.Endorse):
                    delay = machine.random.uniform(0, 60 * machine.internet.latency)
                    machine.clock.after(delay, partial(self._send_late, connection, data))
                else:
                    self.target.send(connection, (data,))
        else:
            self.target.send(connection, messages)

    def _send_late(self, connection: int, data: bytes) -> None:
        if self._machine.node and not self._machine.frozen:
            self.target.send(connection, (data,))
        elif self._machine.frozen:
            self._machine.clock.after(0.1, partial(self._send_late, connection, data))
