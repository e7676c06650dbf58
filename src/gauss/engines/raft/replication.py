"""The two ends of log replication. Each object lasts for one leader's term."""

from collections import deque
from dataclasses import dataclass

from gauss.engine import Configuration, Host, encode
from gauss.engines.raft.log import Log
from gauss.engines.raft.messages import MAX_APPEND_SLOTS, Ack, Append, Slot

WINDOW = 64
"""The most slots on their way to one follower."""


@dataclass(slots=True)
class Progress:
    """What a leader knows of one follower."""

    sent: int
    window_start: int
    heard_at: float
    commits_alone: bool
    """It and the leader are a quorum, so it needs no word that a slot is committed."""
    matched: int = 0
    told: int = 0
    owed: bool = False

    def rewind(self, index: int) -> None:
        self.sent = self.window_start = index
        self.owed = True


class Leader:
    def __init__(self, host: Host, config: Configuration, log: Log) -> None:
        self._host, self._config, self._log = host, config, log
        self._followers = {
            key: Progress(log.last, log.last, host.now(), config.is_quorum((key, host.key)))
            for key in config.weights
            if key != host.key
        }

    def on_ack(self, sender: bytes, ack: Ack) -> None:
        follower = self._followers[sender]
        follower.heard_at = self._host.now()
        follower.matched = max(follower.matched, min(ack.matched, self._log.last))
        follower.sent = max(follower.sent, follower.matched)
        if ack.asks:
            follower.rewind(follower.matched)

    def greet(self, peer: bytes) -> None:
        """Send it something. If it lacks earlier slots, it will ask."""
        self._followers[peer].rewind(self._log.last)

    def resend(self) -> None:
        for follower in self._followers.values():
            if follower.matched < self._log.last:
                follower.rewind(follower.matched)

    def hears_quorum(self, since: float) -> bool:
        heard = [key for key, follower in self._followers.items() if follower.heard_at >= since]
        return self._config.is_quorum([self._host.key, *heard])

    def advance_commit(self) -> None:
        log, weights = self._log, self._config.weights
        weight, index = weights[self._host.key], log.last
        for matched, key in sorted([(f.matched, key) for key, f in self._followers.items()], reverse=True):
            if weight >= self._config.quorum:
                break
            weight, index = weight + weights[key], matched
        if index > log.committed and self._may_commit_by_count(index):
            log.committed = index

    def _may_commit_by_count(self, index: int) -> bool:
        """Only a slot of this term: one of an earlier term can be on a quorum and still be replaced (Figure 8)."""
        return self._log.term_at(index) == self._log.term

    def replicate(self, round_trip: float) -> None:
        log = self._log
        spans: dict[tuple[int, int], list[bytes]] = {}
        for key, follower in self._followers.items():
            if follower.sent < log.base:
                self._host.count("raft.follower_behind_log")
                follower.rewind(log.base)
            untold = follower.told < min(log.committed, follower.sent) and not follower.commits_alone
            owed, follower.owed = follower.owed or untold, False
            end = max(follower.sent, min(log.last, max(follower.matched, follower.window_start) + WINDOW))
            if (owed or follower.sent < end) and self._host.connected(key):
                for previous in range(follower.sent, end, MAX_APPEND_SLOTS) or (end,):
                    spans.setdefault((previous, min(end - previous, MAX_APPEND_SLOTS)), []).append(key)
                follower.sent, follower.told = end, log.committed
        for (previous, count), peers in spans.items():
            slots = tuple(log.after(previous, count))
            term = log.term_at(previous) or 0
            self._host.send(
                peers, encode(Append(log.term, previous, term, slots, log.committed, int(round_trip * 1000)))
            )


class Follower:
    def __init__(self, host: Host, config: Configuration, log: Log, leader: bytes, max_bytes: int) -> None:
        self._host, self._log, self._max_bytes = host, log, max_bytes
        self.leader = leader
        self._commits_alone = config.is_quorum((leader, host.key))
        self._matched = log.committed
        self._incoming: deque[Slot] = deque()
        """The slots after `_matched`, which wait for their entries."""
        self._leader_committed = 0
        self._asked_at: int | None = None
        self._acks = self._asks = False

    def on_append(self, append: Append) -> None:
        self._leader_committed = max(self._leader_committed, append.committed)
        self._acks |= bool(append.slots)
        if append.previous > self._matched and self._log.term_at(append.previous) == append.previous_term:
            self._match(append.previous)
        known = self._matched + len(self._incoming)
        if append.previous <= known:
            if len(self._incoming) < 2 * WINDOW:
                self._incoming += append.slots[known - append.previous :]
        elif self._asked_at != known:
            # Once for each gap, since all that is in flight behind a lost message shows the same one.
            self._host.count("raft.gap")
            self._asked_at = known
            self.ask()

    def ask(self) -> None:
        self._asks = True

    def skipped(self) -> None:
        if self._log.committed > self._matched:
            self._match(self._log.committed)
            self.ask()

    def step(self) -> None:
        log = self._log
        while self._incoming:
            index, slot = self._matched + 1, self._incoming[0]
            if log.term_at(index) != slot.term:
                vouches = index > self._leader_committed and slot.entries
                if vouches and not self._host.hold(slot.entries, self.leader, self._max_bytes):
                    break
                log.write(index, slot)
            self._match(index)
        # The leader wrote the slot before it sent it, so two copies may be a quorum already.
        on_quorum = self._commits_alone and log.term_at(self._matched) == log.term
        log.committed = max(log.committed, self._matched if on_quorum else min(self._matched, self._leader_committed))
        if self._acks or self._asks:
            self._host.send((self.leader,), encode(Ack(log.term, self._matched, self._asks)))
            self._acks = self._asks = False

    def _match(self, index: int) -> None:
        for _ in range(min(index - self._matched, len(self._incoming))):
            self._incoming.popleft()
        self._matched, self._acks = index, True
