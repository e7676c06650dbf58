"""Algorithm 6 and the requests of Algorithm 3: pulling what is missing, and repeating what may have been lost.

The only timer of the broadcast layer is here. It decides when something is said again, never what is said.
"""

from collections import deque
from collections.abc import Callable, Iterable

from gauss.base import limits
from gauss.engine import Host, encode
from gauss.engines.dag.broadcast.committees import Committees
from gauss.engines.dag.broadcast.graph import Graph, Vertex, certified
from gauss.engines.dag.broadcast.messages import HORIZON, MAX_LISTED, Bundle, Certified, Want
from gauss.engines.dag.broadcast.reliable import Reliable
from gauss.engines.dag.broadcast.rounds import Rounds

LEAST_PATIENCE = 0.05
MOST_PATIENCE = 2.0
ANSWER_INTERVAL = 0.01
"""A peer gets at most one answer to `Want` in this many seconds, since a short request has a long answer."""
REPLY_BYTES = 1 * limits.MIB


class Transfer:
    def __init__(
        self,
        host: Host,
        committees: Committees,
        graph: Graph,
        rounds: Rounds,
        reliable: Reliable,
        flush: Callable[[], None],
    ) -> None:
        self._flush = flush
        self._host = host
        self._committees = committees
        self._graph = graph
        self._rounds = rounds
        self._reliable = reliable
        self._wants: dict[bytes, Want] = {}
        self._requests: dict[bytes, tuple[tuple[int, bytes], ...]] = {}
        self._answered: dict[bytes, float] = {}
        self._greet = dict(committees.known)
        self._asked: set[Vertex] = set()
        self._round = 0
        self._busy_since: float | None = None
        self._paces = deque([0.0], maxlen=8)
        self._patience = LEAST_PATIENCE
        self._due: float | None = None
        self._doubt = True

    def on_want(self, sender: bytes, want: Want) -> None:
        self._wants[sender] = want
        self.heard_of(want.round)

    def on_requests(self, sender: bytes, slots: tuple[tuple[int, bytes], ...]) -> None:
        self._requests[sender] = (self._requests.get(sender, ()) + slots)[: 4 * limits.MAX_MEMBERS]

    def heard_of(self, round: int) -> None:
        """A peer speaks of this round. If it is a later one, compare DAGs soon, even at rest."""
        self._doubt |= round > self._rounds.round

    def greet(self, peers: Iterable[bytes]) -> None:
        """Compare DAGs with these peers in the next step."""
        self._greet.update(dict.fromkeys(peers))

    def step(self, busy: bool) -> float | None:
        """Returns when to be called again."""
        now = self._host.now()
        self._watch(now, busy)
        if self._greet:
            want = self._want()
            peers = [peer for peer in self._greet if peer in self._committees.known]
            self._host.send(peers, encode(self._said(want.first, want=want)))
            self._greet = {}
        if self._reliable.unjudged or self._asked:
            self._request_parents()
        for peer, slots in self._requests.items():  # Algorithm 3, lines 40-41.
            found = [vertex for round, author in slots if (vertex := self._graph.layer(round).get(author))]
            if found:
                self._host.send([peer], encode(Bundle(certified=_reply(found))))
        self._requests = {}
        for peer in [peer for peer in self._wants if now >= self._answered.get(peer, now)]:
            self._answer(peer, self._wants.pop(peer))
            self._answered[peer] = now + ANSWER_INTERVAL
        times = [self._answered[peer] for peer in self._wants]
        return min(times if self._due is None else [*times, self._due], default=None)

    def forget_strangers(self) -> None:
        known = self._committees.known
        self._wants = {peer: want for peer, want in self._wants.items() if peer in known}
        self._answered = {peer: time for peer, time in self._answered.items() if peer in known}

    def _watch(self, now: float, busy: bool) -> None:
        """ContinueDownload, lines 14-19, for every member whose round has stalled, and once on coming to rest."""
        if self._round != self._rounds.round or (busy and self._busy_since is None):
            if self._busy_since is not None:
                self._paces.append(now - self._busy_since)
            self._round, self._busy_since, self._doubt = self._rounds.round, now, True
            self._patience = min(MOST_PATIENCE, max(LEAST_PATIENCE, 3 * min(self._paces)))
            self._due = None
        if not busy:
            self._busy_since = None
        if self._due is not None and now >= self._due:
            self.greet(self._committees.known)
            self._patience = min(MOST_PATIENCE, 1.5 * self._patience)
            self._due, self._doubt = None, False
        if self._due is None and (busy or (self._doubt and not self._rounds.departed)):
            self._due = now + self._patience

    def _want(self) -> Want:
        graph, rounds = self._graph, self._rounds
        waiting = [*graph.scheduled.values(), *self._reliable.unjudged.values()]
        gaps = [vertex.round - 1 for vertex in waiting if graph.missing_parents(vertex)]
        first = min([min(rounds.round, graph.top + 1) - 1, *gaps])
        if rounds.round <= rounds.passive or rounds.transition is not None:
            first = graph.floor + 1
        held = [vertex.digest for vertex in (*graph.since(first), *graph.scheduled.values())]
        return Want(rounds.round, self._committees.newest.number, first, tuple(held[:MAX_LISTED]))

    def _request_parents(self) -> None:
        """Algorithm 3, lines 33-36. A parent that was proposed here is not asked for: its votes will come."""
        waiting = self._reliable.unjudged.values()
        for vertex in waiting:
            if vertex in self._asked or vertex.round > self._graph.top + 2:
                continue
            self._doubt = True
            if vertex.mark > self._committees.newest.number:
                self._host.send([vertex.author], encode(Bundle(want=self._want())))
            elif slots := tuple(
                (vertex.round - 1, author)
                for author in self._graph.missing_parents(vertex)
                if not self._reliable.knows_parent(vertex, author)
            ):
                self._host.send([vertex.author], encode(Bundle(requests=slots)))
            self._asked.add(vertex)
        self._asked.intersection_update(waiting)

    def _answer(self, peer: bytes, want: Want) -> None:
        """Lines 23-26. The requester takes what it can check, so the reply is not cut at its configuration."""
        successor = self._committees.by_number.get(want.newest + 1)
        if successor and successor.issued and successor.issued.evidence:
            self._host.send([peer], encode(Bundle(evidence=successor.issued.evidence)))
        if want.round + HORIZON < self._graph.floor:
            return
        held = set(want.held)
        missing = [vertex for vertex in self._graph.since(want.first) if vertex.digest not in held]
        bundle = self._said(want.first, reply=_reply(missing) if missing else None)
        if bundle != Bundle():
            self._host.send([peer], encode(bundle))

    def _said(self, first: int, want: Want | None = None, reply: Certified | None = None) -> Bundle:
        """This member's proposals, echoes and votes that have not led to a certificate here."""
        self._flush()  # Nothing may be repeated before it is stored.
        slots = list(self._reliable.open_slots(first))
        echoed = [slot.proposal for slot in slots if slot.echoed and slot.proposal]
        own = [vertex.block for vertex in echoed if vertex.author == self._host.key]
        ballots = {slot.ballot.signature: slot.ballot for slot in slots if slot.ballot}
        echoes = tuple(vertex.ref for vertex in echoed)
        return Bundle(tuple(own[-8:]), echoes, tuple(ballots.values()), want=want, certified=reply)


def _reply(vertices: list[Vertex]) -> Certified:
    """As many of the first as fit in a message."""
    while len(encode(reply := certified(vertices))) > REPLY_BYTES and len(vertices) > 1:
        vertices = vertices[: len(vertices) // 2]
    return reply
