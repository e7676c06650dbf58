from gauss.engine import digest
from gauss.engines.dag.broadcast.committees import Committees
from gauss.engines.dag.broadcast.graph import Graph, Vertex
from gauss.engines.dag.broadcast.messages import Block, Payload
from gauss.engines.dag.sequencer import DEPTH, Sequencer
from tests.engines.dag.cluster import DagCluster


def entry(round, member):
    return digest(b"%d %d" % (round, member))


class Drawn:
    """A DAG of four members, built by hand."""

    def __init__(self):
        config = DagCluster().config
        self.keys = list(config.weights)
        committees = Committees(config, ())
        self.graph = Graph(committees)
        self.sequencer = Sequencer(committees, self.graph, 0)

    def at(self, round, member):
        return self.graph.layer(round)[self.keys[member]]

    def add(self, round, member, parents=(0, 1, 2), entries=None, time=0):
        cited = tuple((self.keys[it], self.at(round - 1, it).digest) for it in parents if round > 1)
        payload = Payload(time, (entry(round, member),) if entries is None else entries)
        self.graph.schedule(Vertex(Block(round, self.keys[member], 0, (0,), False, cited, payload)))

    def finalize(self, *slots):
        return list(self.sequencer.finalize([self.at(*slot) for slot in slots]))


def commits_of_a_long_straggler(together):
    """Nobody cites the fourth member's chain of blocks until round 25, which is a leader's."""
    dag = Drawn()
    for round in range(1, 26):
        for member in range(4):
            dag.add(round, member, (0, 1, 3) if member == 3 or round == 25 else (0, 1, 2))
    return dag.finalize((21, 0), (25, 0)) if together else dag.finalize((21, 0)) + dag.finalize((25, 0))


def test_commits_do_not_depend_on_how_leaders_were_grouped_and_stop_at_the_floor():
    first, second = commits_of_a_long_straggler(together=True)
    assert [first, second] == commits_of_a_long_straggler(together=False)
    assert entry(21 - DEPTH + 1, 3) in second.entries
    assert entry(21 - DEPTH, 3) not in second.entries
    assert not set(first.entries) & set(second.entries)


def test_a_commit_lists_its_leaders_new_history_by_round_and_then_by_member():
    dag = Drawn()
    for round in range(1, 6):
        for member in range(3):
            dag.add(round, member)
    first, second = dag.finalize((1, 1), (5, 2))
    assert first.entries == (entry(1, 1),)
    between = [entry(round, member) for round in (2, 3, 4) for member in range(3)]
    assert second.entries == (entry(1, 0), entry(1, 2), *between, entry(5, 2))
    assert (first.may_issue, second.may_issue) == (0, 6)


def test_what_a_leader_ordered_is_left_out_of_its_siblings_but_can_be_ordered_again_later():
    dag, lone = Drawn(), (entry(0, 0),)
    for round in range(1, 10):
        for member in range(3):
            dag.add(round, member, entries=lone if round in (1, 7) else ())
    assert [commit.entries for commit in dag.finalize((1, 0), (5, 0), (9, 0))] == [lone, (), lone]


def test_one_clock_that_is_far_ahead_does_not_move_the_time():
    dag = Drawn()
    for round in range(1, 6):
        for member, time in enumerate((100, 10**12, 200)):
            dag.add(round, member, time=time)
    assert dag.finalize((5, 1))[0].time == 200
