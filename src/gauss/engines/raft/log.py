"""A member's durable state: its term, its vote and the recent part of its log."""

from gauss.engine import Commit, Durable, Host, Start, encode
from gauss.engines.raft.messages import Ballot, Base, Slot, Written, decode_stored, decode_term

HISTORY = 128
"""Committed slots kept for followers that are a little behind. The node brings the others up to date."""


class Log:
    def __init__(self, host: Host, start: Start, first_leader: bytes) -> None:
        self._host = host
        self.term = 1
        self.vote: bytes | None = first_leader
        self._base = Base(0, 0)
        self._slots: list[Slot] = []
        for data in start.records:
            match record := decode_stored(data):
                case Ballot():
                    self.term, self.vote = record.term, record.vote
                case Written():
                    self._slots[record.index - self.base - 1 :] = [record.slot]
                case Base():
                    self._base, self._slots = record, []
        self.committed = self.base
        self._handed_over = self._time = 0
        if start.last:
            self.skip(start.last)

    @property
    def base(self) -> int:
        return self._base.index

    @property
    def last(self) -> int:
        return self._base.index + len(self._slots)

    def term_at(self, index: int) -> int | None:
        if self.base < index <= self.last:
            return self._slots[index - self.base - 1].term
        return self._base.term if index == self.base else None

    def rank(self) -> tuple[int, int]:
        """The log with the greater rank is the more up to date."""
        return self._slots[-1].term if self._slots else self._base.term, self.last

    def after(self, index: int, count: int | None = None) -> list[Slot]:
        first = index - self.base
        return self._slots[first : None if count is None else first + count]

    def set_ballot(self, term: int, vote: bytes | None) -> None:
        self.term, self.vote = term, vote
        self._host.persist(encode(Ballot(term, vote)))

    def write(self, index: int, slot: Slot) -> None:
        if index <= self.last:
            self._host.count("raft.truncated")
        self._slots[index - self.base - 1 :] = [slot]
        self._host.persist(encode(Written(index, slot)))

    def take_commits(self) -> list[Commit]:
        # A node that lost applied commits to a damaged disk is behind the log, until it skips.
        if not self.base <= self._handed_over < self.committed:
            return []
        commits = []
        for slot in self.after(self._handed_over, self.committed - self._handed_over):
            self._handed_over += 1
            self._time = max(self._time, slot.time)
            commits.append(Commit(self._handed_over, self._time, slot.entries, encode(slot.term)))
        self._trim()
        return commits

    def skip(self, commit: Commit) -> bool:
        """Carry on after this commit. Return whether the log agreed with it, and so was kept."""
        term = decode_term(commit.resume)
        self._handed_over, self._time = commit.index, commit.time
        self.committed = max(self.committed, commit.index)
        if term > self.term:
            self.set_ballot(term, None)
        if commit.index < self.base or self.term_at(commit.index) == term:
            self._trim()
            return True
        self._base, self._slots = Base(commit.index, term), []
        self._host.persist(encode(self._base))
        return False

    def durable(self) -> Durable:
        written = [Written(index, slot) for index, slot in enumerate(self._slots, self.base + 1)]
        records = [encode(record) for record in (Ballot(self.term, self.vote), self._base, *written)]
        open_slots = self.after(max(self.base, self._handed_over))
        return Durable(records, [entry for slot in open_slots for entry in slot.entries])

    def _trim(self) -> None:
        if self._handed_over >= self.base + 2 * HISTORY:
            index = self._handed_over - HISTORY
            self._base, self._slots = Base(index, self._slots[index - self.base - 1].term), self.after(index)
