"""A seeded simulation of one engine instance, with a stand-in for the node around each member.

    cluster = Cluster(Simplex, seed=7)
    cluster.submit(); cluster.settle()      # or: cluster.storm(); cluster.settle()

`nodes[i]` is the i-th member in key order; twins follow. To step by hand, pass `manual=True`: messages then wait in
`cluster.wire` for `deliver`. Subclasses override `Cluster.node_type`, `configure`, `delay`, `fault` and `on_commit`,
and `Node.make_start`, `apply` and `check_issue`.
"""

import heapq
import itertools
from collections import Counter
from random import Random
from typing import NamedTuple

from gauss.base.crypto import Notary, digest, exchange_secret
from gauss.engine import Configuration, Member, Start, check_configuration, set_up_together
from gauss.model.configuration import AppPin, most_faults
from gauss.sim.crypto import CHEAP

EPOCH_MS = 1_800_000_000_000
ENTRY_BYTES = 100


class Violation(AssertionError):
    """The engine broke a safety rule of the contract."""


class Packet(NamedTuple):
    source: "Node"
    target: "Node"
    data: bytes


class Node:
    """The `Host` of one process."""

    def __init__(self, cluster, signer, number):
        self.cluster, self.signer, self.number = cluster, signer, number
        self.key, self.group = signer.key, cluster.crypto.group
        self.random = Random(cluster.random.getrandbits(64))
        self.correct = True
        self.engine = None
        self.frozen = False
        self.skew = 0.0
        self.log = []  # The commits applied. Only the first `floor` are sure to survive a crash.
        self.floor = 0
        self.skipped = 0  # A record that reaches the disk takes along the commits skipped to before it.
        self.records, self.held = [], set()  # On disk.
        self.unsynced, self.unsynced_held = [], set()
        self.pending = {}  # Entry id -> when it arrived.
        self.done = set()
        self.fetching = set()
        self.inbox, self.outbox, self.commits = [], [], []
        self.syncs = self.signed = self.verified = 0
        self.wake = None
        self.busy_until = 0.0

    def __repr__(self):
        return f"node{self.number}"

    # The host.

    def now(self):
        return self.cluster.now

    def time(self):
        return EPOCH_MS + int((self.cluster.now + self.skew) * 1000)

    def send(self, peers, message):
        assert len(message) <= 4 << 20
        self.outbox += [(peer, message) for peer in peers if peer != self.key]

    def connected(self, peer):
        return any(self.cluster.linked(self, other) for other in self.cluster.by_key.get(peer, ()))

    def persist(self, record):
        self.unsynced.append(record)

    def commit(self, commit):
        self.commits.append(commit)

    def has_work(self):
        return bool(self.pending)

    def propose(self, exclude, max_entries, max_bytes, want=None):
        waiting = (
            entry
            for entry, since in self.pending.items()
            if entry not in exclude and (want is None or want(entry[0], self.now() - since))
        )
        entries = tuple(itertools.islice(waiting, min(max_entries, max(1, max_bytes // ENTRY_BYTES))))
        self.unsynced_held.update(entry for entry in entries if entry not in self.held)
        return entries

    def hold(self, entries, source, max_bytes):
        if len(entries) > 1 and len(entries) * ENTRY_BYTES > max_bytes:
            return False
        if missing := [entry for entry in entries if not self.has(entry)]:
            for entry in missing:
                if (entry, source) not in self.fetching:
                    self.fetching.add((entry, source))
                    self.cluster.after(2 * self.cluster.latency[1], self.fetch, entry, source)
            return False
        self.unsynced_held.update(entry for entry in entries if entry not in self.held)
        return True

    def sign(self, kind, data):
        self.signed += 1
        return self.cluster.notary.sign(self.signer, kind, data)

    def verify(self, key, kind, data, signature):
        self.verified += 1
        return self.cluster.notary.verify(key, kind, data, signature)

    def secret(self, label):
        return self.signer.secret(label)

    def exchange_secret(self):
        return exchange_secret(self.signer, self.group)

    def check_issue(self, evidence, current):
        return None

    def accuse(self, key, kind, first, second):
        assert first[0] != second[0]
        assert all(self.cluster.notary.verify(key, kind, *statement) for statement in (first, second))
        if all(node.correct for node in self.cluster.by_key[key]):
            raise Violation(f"{self} holds conflicting signatures of a correct member")
        self.cluster.accused.add(key)

    def count(self, event):
        self.cluster.counts[event] += 1

    # The process.

    def has(self, entry):
        return entry in self.pending or entry in self.held or entry in self.unsynced_held or entry in self.done

    def offer(self, entry):
        if self.engine and entry not in self.done:
            self.pending.setdefault(entry, self.now())
            self.poke()

    def fetch(self, entry, source):
        if self.engine and not self.has(entry):
            if not any(self.cluster.linked(self, o) and o.has(entry) for o in self.cluster.by_key[source]):
                self.cluster.after(0.2, self.fetch_failed, entry, source)
                return
            self.offer(entry)
        self.fetching.discard((entry, source))

    def fetch_failed(self, entry, source):
        self.fetching.discard((entry, source))
        self.poke()

    def make_start(self):
        return Start(self.cluster.config, self.cluster.setup, self.log[-1] if self.log else None, tuple(self.records))

    def start(self):
        self.engine = self.cluster.engine(self, self.make_start())
        for other in self.cluster.nodes:
            self.cluster.announce(self, other)
        self.poke()

    def crash(self, lose=None):
        """Stop after one more step, whose writes are torn and whose output never leaves. Forget `lose` commits."""
        random = self.cluster.random
        if not self.frozen:
            self.work()
        self.write(self.unsynced[: random.randint(0, len(self.unsynced))])
        self.held |= self.unsynced_held
        lose = random.choice((0, 1, 3, len(self.log))) if lose is None else lose
        del self.log[max(self.floor, len(self.log) - lose) :]
        self.done = {entry for commit in self.log for entry in commit.entries}
        self.engine, self.frozen, self.wake, self.skipped = None, False, None, 0
        self.unsynced, self.unsynced_held, self.pending = [], set(), {}
        self.inbox, self.outbox, self.commits = [], [], []
        for other in self.cluster.nodes:
            other.poke()

    def write(self, records):
        if records:
            self.records += records
            self.floor = max(self.floor, self.skipped)

    def compact(self):
        """Prune as after a checkpoint. The entries of applied commits stay in the node's log."""
        durable = self.engine.durable()
        self.records, self.floor = list(durable.records), len(self.log)
        self.held = {entry for entry in durable.entries if entry in self.held or entry in self.unsynced_held}
        self.unsynced, self.unsynced_held = [], set()

    def thaw(self):
        self.frozen = False
        self.poke()

    def poke(self, at=None):
        at = max(self.cluster.now if at is None else at, self.cluster.now, self.busy_until)
        if self.engine and (self.wake is None or at < self.wake):
            self.wake = at
            self.cluster.after(at - self.cluster.now, self.woken, at)

    def woken(self, at):
        if self.wake == at:
            self.cluster.now = max(self.cluster.now, at)
            self.wake = None
            if self.engine and not self.frozen:
                self.step()

    def work(self):
        inbox, self.inbox = self.inbox, []
        for sender, data in inbox:
            self.engine.receive(sender, data)
        return self.engine.step()

    def step(self):
        wake = self.work()
        if self.unsynced or self.unsynced_held:
            self.syncs += 1
            self.busy_until = self.now() + self.cluster.sync_time
            self.write(self.unsynced)
            self.held |= self.unsynced_held
            self.unsynced, self.unsynced_held = [], set()
        outbox, commits, self.outbox, self.commits = self.outbox, self.commits, [], []
        for commit in commits:
            self.cluster.on_commit(self, commit)
            self.apply(commit)
        for peer, data in outbox:
            for target in self.cluster.by_key.get(peer, ()):
                self.cluster.transmit(Packet(self, target, data))
        if wake is not None:
            self.poke(max(wake, self.now() + 1e-6))

    def apply(self, commit):
        self.log.append(commit)
        self.done.update(commit.entries)
        for entry in commit.entries:
            self.pending.pop(entry, None)

    def skip_to(self, index):
        for commit in self.cluster.log[len(self.log) : index]:
            self.apply(commit)
        self.skipped = index
        self.cluster.counts["harness.skip"] += 1
        start = self.make_start()
        self.engine.skip(self.log[-1], start.config, start.setup)
        self.poke()


class Cluster:
    node_type = Node

    def __init__(
        self,
        engine,
        seed=0,
        *,
        weights=(1, 1, 1, 1),
        faults=None,
        quorum=None,
        settings=(),
        twins=(),
        latency=(0.0002, 0.001),
        sync_time=0.0,
        manual=False,
        crypto=CHEAP,
    ):
        self.engine, self.crypto, self.random = engine, crypto, Random(seed)
        self.latency, self.sync_time, self.manual = latency, sync_time, manual
        self.notary = Notary(crypto, digest(b"cluster"))
        self.now, self.loss = 0.0, 0.0
        self.skipping = not manual
        self.cuts = set()  # Pairs of node numbers that cannot talk.
        self.cuts_close = True  # Whether a cut shows in `connected`.
        self.events, self.order, self.wire = [], itertools.count(), []
        self.log, self.counts, self.accused = [], Counter(), set()
        self.submitted, self.sent = [], 0
        self.nodes, self.by_key = [], {}
        signers = sorted((crypto.signer(digest(b"member %d" % i)) for i in range(len(weights))), key=lambda s: s.key)
        self.config = self.configure(signers, weights, faults, quorum, tuple(sorted(dict(settings).items())))
        check_configuration(engine, self.config, crypto)
        self.setup = set_up_together(engine, self.config, signers, crypto)
        for signer in [*signers, *(signers[i] for i in twins)]:
            self.add_node(signer)
        for node in self.nodes:
            node.correct = len(self.by_key[node.key]) == 1
        for node in self.nodes:
            node.start()
        self.after(0.1, self.housekeep)

    def member(self, signer, name, weight=1):
        group = self.crypto.group
        return Member(name, signer.key, group.base(exchange_secret(signer, group)), "127.0.0.1:1", weight)

    def configure(self, signers, weights, faults, quorum, settings):
        members = tuple(self.member(s, f"v{i}", w) for i, (s, w) in enumerate(zip(signers, weights, strict=True)))
        tolerates, attempt = self.engine.tolerates, bytes(16)
        faults = most_faults(sum(weights), tolerates) if faults is None else faults
        quorum = quorum or self.engine.default_quorum(sum(weights), faults)
        return Configuration(
            0, 0, attempt, attempt, members, tolerates, faults, quorum, "tested", settings, AppPin("kv", "1")
        )

    def add_node(self, signer):
        node = self.node_type(self, signer, len(self.nodes))
        self.nodes.append(node)
        self.by_key.setdefault(node.key, []).append(node)
        return node

    def running(self):
        return [node for node in self.nodes if node.engine and not node.frozen]

    # The network.

    def reaches(self, one, other):
        return bool(one.engine and other.engine) and (one.number, other.number) not in self.cuts

    def linked(self, one, other):
        return self.reaches(one, other) if self.cuts_close else bool(one.engine and other.engine)

    def announce(self, one, other):
        if one.key != other.key and self.reaches(one, other):
            for node, peer in ((one, other), (other, one)):
                node.engine.reconnected(peer.key)
                node.poke()

    def partition(self, side):
        """Cut these node numbers off from the rest."""
        rest = [node.number for node in self.nodes if node.number not in side]
        self.cuts |= {pair for a in side for b in rest for pair in ((a, b), (b, a))}
        for node in self.nodes:
            node.poke()

    def reconnect(self):
        cuts, self.cuts = sorted(self.cuts), set()
        for a, b in cuts:
            if a < b and self.cuts_close:
                self.announce(self.nodes[a], self.nodes[b])

    def delay(self, packet):
        """The scheduler: how long this packet takes, or None to lose it."""
        if self.loss and self.random.random() < self.loss:
            return None
        return self.random.uniform(*self.latency)

    def transmit(self, packet):
        self.sent += 1
        if not self.reaches(packet.source, packet.target):
            return
        if self.manual:
            self.wire.append(packet)
        elif (delay := self.delay(packet)) is not None:
            self.after(delay + max(0.0, packet.source.busy_until - self.now), self.arrive, packet)

    def arrive(self, packet):
        if packet.target.engine:
            packet.target.inbox.append((packet.source.key, packet.data))
            packet.target.poke()

    def deliver(self, sources=None, targets=None):
        """By hand: one hop for the waiting packets between these node numbers. Returns them."""
        self.run(0)
        chosen, rest = [], []
        for packet in self.wire:
            wanted = (sources is None or packet.source.number in sources) and (
                targets is None or packet.target.number in targets
            )
            (chosen if wanted else rest).append(packet)
        self.wire = rest
        for packet in chosen:
            self.arrive(packet)
        self.run(0)
        return chosen

    def converse(self, among=None):
        """By hand: deliver among these node numbers until they have no more to say."""
        for _ in range(1000):
            if not self.deliver(among, among):
                return
        raise AssertionError("the members never stop talking")

    # Time.

    def after(self, delay, action, *arguments):
        heapq.heappush(self.events, (self.now + delay, next(self.order), action, arguments))

    def run(self, seconds, until=None):
        """Run for this long, or until the condition holds. Returns whether it does."""
        end = self.now + seconds
        while self.events and self.events[0][0] <= end:
            if until and until():
                return True
            at, _, action, arguments = heapq.heappop(self.events)
            self.now = max(self.now, at)
            action(*arguments)
        if until and until():
            return True
        self.now = max(self.now, end)
        return False

    def housekeep(self):
        """What nodes do around the engine: a laggard follows the peers that vouch for a later commit."""
        self.after(0.1, self.housekeep)
        for node in self.running() if self.skipping else ():
            peers = [peer for peer in self.running() if peer.correct and self.reaches(node, peer)]
            for index in sorted({len(peer.log) for peer in peers if len(peer.log) > len(node.log)}, reverse=True):
                if self.config.vouches({peer.key for peer in peers if len(peer.log) >= index}):
                    node.skip_to(index)
                    break

    # The load, the faults and the checks.

    def submit(self, to=None):
        """Give a new entry to these node numbers, or to all. `settle` retries it, as a client would."""
        entry = digest(b"entry %d" % len(self.submitted))
        self.submitted.append(entry)
        for node in self.nodes:
            if to is None or node.number in to:
                node.offer(entry)
        return entry

    def on_commit(self, node, commit):
        if not node.correct:
            return
        if commit.index != len(node.log) + 1:
            raise Violation(f"{node} committed index {commit.index} after {len(node.log)}")
        if commit.index <= len(self.log):
            if commit != self.log[commit.index - 1]:
                raise Violation(f"{node} differs at index {commit.index}")
            return
        correct = [peer for peer in self.nodes if peer.correct]
        for entry in commit.entries:
            if not any(entry in peer.held or entry in peer.done for peer in correct):
                raise Violation(f"no correct member holds an entry of commit {commit.index}")
        if commit.time > max(peer.time() for peer in correct) + 2000:
            raise Violation(f"the time of commit {commit.index} is ahead of every correct clock")
        self.log.append(commit)

    def fault(self):
        """One random misfortune, or its end."""
        random = self.random
        node = random.choice(self.nodes)
        match random.choice(("crash", "start", "start", "bounce", "cut", "mend", "loss", "freeze", "compact", "power")):
            case "crash" if node.engine:
                node.crash()
            case "start":
                for node in self.nodes:
                    if not node.engine:
                        node.start()
            case "bounce" if node.engine:
                node.crash()
                node.start()
            case "cut":
                self.reconnect()
                self.cuts_close = random.random() < 0.5
                self.partition([node.number for node in self.nodes if random.random() < 0.4])
            case "mend":
                self.reconnect()
            case "loss":
                self.loss = random.choice((0, 0, 0.05, 0.3))
            case "freeze" if node.engine:
                node.frozen = True
                self.after(random.uniform(0, 0.8), node.thaw)
            case "compact" if node.engine:
                node.compact()
            case "power" if random.random() < 0.3:
                for node in self.nodes:
                    if node.engine:
                        node.crash()
                for node in self.nodes:
                    node.start()

    def storm(self, rounds=60):
        """Mix load with faults, on every scale of time."""
        random = self.random
        for _ in range(rounds):
            if random.random() < 0.8:
                self.submit(None if random.random() < 0.7 else [random.randrange(len(self.nodes))])
            self.run(random.uniform(0, 4 * self.latency[1]))
            if random.random() < 0.5:
                self.fault()
            self.run(random.choice((0, self.latency[1], 5 * self.latency[1], 0.05, 0.4)) * random.random())

    def heal(self, dead=()):
        """End all faults, except that these node numbers and all twins are down for good."""
        self.loss = 0.0
        self.reconnect()
        for node in self.nodes:
            if node.number in dead or not node.correct:
                if node.engine:
                    node.crash()
            elif node.engine:
                node.thaw()
            else:
                node.start()

    def settle(self, dead=(), within=120.0):
        """Heal, then require that every member commits every entry and that all fall silent."""
        self.heal(dead)
        self.submit()
        live = self.running()
        for node in live:
            for entry in self.submitted:
                node.offer(entry)
        if not self.run(within, lambda: not any(node.pending for node in live)):
            raise AssertionError(f"stuck: {[(node, len(node.log), len(node.pending)) for node in live]}")
        self.check_quiet()
        assert len({len(node.log) for node in live}) == 1, "members rest at different commits"

    def check_quiet(self, within=60.0):
        for _ in range(int(within / 5)):
            before = self.activity()
            self.run(5.0)
            if before == self.activity() and all(node.wake is None for node in self.running()):
                return
        raise AssertionError("the members send, write or keep timers while idle")

    def activity(self):
        return self.sent, sum(node.syncs for node in self.nodes)
