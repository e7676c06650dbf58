"""Joins what one step produces into one record and one message."""

from collections.abc import Iterable

from gauss.engine import Host, encode
from gauss.engines.dag.broadcast.graph import Vertex, certified
from gauss.engines.dag.broadcast.messages import Ballot, Block, Bundle, Note, Reached, Ref


class Outbox:
    def __init__(self, host: Host) -> None:
        self._host = host
        self.proposals: list[Block] = []
        self.echoes: list[Ref] = []
        self.ballots: list[Ballot] = []
        self.notes: list[Note] = []
        self.inserted: list[Vertex] = []
        """Nothing depends on these being stored until this member next speaks, so they cost no sync of their own."""
        self.urgent = False
        """Otherwise what is here can wait for the next message."""
        self._reached: Reached | None = None

    def flush(self, peers: Iterable[bytes], reached: Reached) -> None:
        notes, self.urgent = self.notes, False
        if not notes and not self.inserted:
            return
        if self.inserted:
            notes.append(certified(self.inserted))
        if reached != self._reached:
            notes.append(reached)
        self._host.persist(encode(notes))
        if self.echoes or self.ballots:
            self._host.send(peers, encode(Bundle(tuple(self.proposals), tuple(self.echoes), tuple(self.ballots))))
        self.proposals, self.echoes, self.ballots, self.notes, self.inserted = [], [], [], [], []
        self._reached = reached
