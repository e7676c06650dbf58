"""What the contract asks of every engine, and what users expect of Simplex and Raft in simulated time."""

from collections import Counter

import pytest

from gauss.engines.raft import Raft
from gauss.engines.simplex import Simplex
from tests.engines.harness import Cluster

both = pytest.mark.parametrize(("engine", "size"), [(Simplex, 4), (Simplex, 7), (Raft, 3), (Raft, 5)])
WAN = {"latency": (0.05, 0.052), "sync_time": 0.005}

# Each shape of cluster, with the members that stay dead once the faults end.
SHAPES = {
    Simplex: [
        ({}, ()),
        ({}, (0,)),
        ({"twins": (0,)}, ()),
        ({"twins": (2,)}, ()),
        ({"weights": (1,)}, ()),
        ({"weights": (1, 1)}, ()),
        ({"weights": (3, 2, 1, 1)}, (1,)),
        ({"weights": (1,) * 6, "quorum": 5}, (2,)),
        ({"weights": (1,) * 7, "twins": (0,)}, (3,)),
        ({"latency": (0.02, 0.08), "sync_time": 0.005}, (2,)),
    ],
    Raft: [
        ({"weights": (1,)}, ()),
        ({"weights": (1, 1)}, ()),
        ({"weights": (1, 1, 1)}, ()),
        ({"weights": (1, 1, 1)}, (0,)),
        ({"weights": (1,) * 5}, (0, 3)),
        ({"weights": (3, 1, 1, 1, 1)}, (0,)),
        ({"weights": (1,) * 5, "faults": 1, "quorum": 4}, (1,)),
        ({"weights": (1, 1, 1), "latency": (0.02, 0.08), "sync_time": 0.005}, (2,)),
    ],
}
RARE_PATHS = {
    Simplex: "timeout leader_skipped nullify_joined empty_block indirect_commit block_fetched double_vote resend "
    "notarization_forwarded nullification_forwarded",
    Raft: "elected leader_lost stepped_down pre_vote_refused truncated gap resend follower_behind_log",
}


def pauses(cluster, requests):
    """How long each of a series of requests takes to be committed by members that a client believes."""
    taken = []
    for _ in range(requests):
        began, entry = cluster.now, cluster.submit()

        def answered(entry=entry):
            return cluster.config.vouches([node.key for node in cluster.running() if entry in node.done])

        assert cluster.run(60, answered)
        taken.append(cluster.now - began)
    return taken


@pytest.mark.parametrize("engine", SHAPES)
def test_commits_agree_through_random_faults_and_complete_after_them(engine):
    counts = Counter()
    for seed in range(120):
        options, dead = SHAPES[engine][seed % len(SHAPES[engine])]
        cluster = Cluster(engine, seed, **options)
        try:
            cluster.storm()
            cluster.settle(dead)
        except Exception as error:
            error.add_note(f"seed {seed} with {options}")
            raise
        counts += cluster.counts
    assert [path for path in RARE_PATHS[engine].split() if not counts[f"{engine.__name__.lower()}.{path}"]] == []


@pytest.mark.parametrize(
    ("engine", "weights", "heavy", "many"),
    [(Simplex, (5, 4, 1, 1, 1), [0, 1], [1, 2, 3, 4]), (Raft, (1, 1, 1, 2, 3), [3, 4], [0, 1, 2])],
)
def test_quorums_are_counted_by_weight(engine, weights, heavy, many):
    for side, commits in ((heavy, True), (many, False)):
        cluster = Cluster(engine, weights=weights)
        cluster.partition(side)
        cluster.submit(to=side)
        cluster.run(10)
        assert bool(cluster.log) == commits


@pytest.mark.parametrize("engine", SHAPES)
def test_a_majority_short_of_an_explicit_quorum_commits_nothing(engine):
    cluster = Cluster(engine, weights=(1,) * 7, faults=1, quorum=6)
    cluster.partition([5, 6])
    cluster.submit()
    cluster.run(10)
    assert not cluster.log
    cluster.settle(dead=[6])


@both
def test_a_new_instance_is_silent_and_then_serves_at_once_whoever_gets_the_request_last(engine, size):
    for late in range(size):
        cluster = Cluster(engine, weights=(1,) * size)
        cluster.check_quiet()
        assert cluster.activity()[1] == 0
        entry = cluster.submit(to=[number for number in range(size) if number != late])
        cluster.run(0.02)
        cluster.nodes[late].offer(entry)
        cluster.run(0.005)
        assert [len(node.log) for node in cluster.nodes] == [1] * size
        cluster.check_quiet()
        assert len(cluster.log) == 1


@both
def test_a_killed_member_costs_no_timeout(engine, size):
    for seed in range(2 * size):
        cluster = Cluster(engine, seed, weights=(1,) * size)
        pauses(cluster, 5)
        cluster.submit()
        cluster.run(cluster.random.uniform(0, 0.002))
        cluster.nodes[seed % size if engine is Simplex else 0].crash()
        assert max(pauses(cluster, 20)) < 0.08


@both
def test_a_frozen_member_costs_one_pause(engine, size):
    for seed in range(2 * size):
        cluster = Cluster(engine, seed, weights=(1,) * size)
        pauses(cluster, 5)
        frozen = cluster.nodes[seed % size if engine is Simplex else 0]
        frozen.frozen = True
        taken = pauses(cluster, 20)
        frozen.thaw()
        *others, longest = sorted(taken + pauses(cluster, 20))
        assert longest < 0.35
        assert max(others) < 0.04


@both
def test_default_settings_hold_steady_on_100_ms_round_trips(engine, size):
    cluster = Cluster(engine, weights=(1,) * size, **WAN)
    assert max(pauses(cluster, 30)) < 0.22
    assert not cluster.counts["simplex.timeout"] + cluster.counts["raft.leader_lost"]
    cluster.nodes[0].crash()
    assert max(pauses(cluster, 10)) < 0.6


@both
def test_timeouts_adapt_to_a_network_slower_than_they_are(engine, size):
    cluster = Cluster(engine, weights=(1,) * size, latency=(0.4, 0.5), sync_time=0.05)
    pauses(cluster, 10)
    cluster.counts.clear()
    pauses(cluster, 10)
    assert not cluster.counts["simplex.timeout"] + cluster.counts["raft.leader_lost"]


@both
def test_commits_that_every_member_forgot_are_made_again_identically(engine, size):
    cluster = Cluster(engine, weights=(1,) * size)
    pauses(cluster, 300 if size < 5 else 20)
    before = list(cluster.log)
    for node in cluster.nodes:
        node.crash(lose=len(before))
    cluster.skipping = False
    cluster.heal(dead=[1])
    assert cluster.run(60, lambda: all(node.log[: len(before)] == before for node in cluster.running()))


@both
def test_work_without_entries_gets_paced_empty_commits(engine, size):
    cluster = Cluster(engine, weights=(1,) * size)
    for node in cluster.nodes:
        node.has_work = lambda: True
    cluster.run(0.5)
    assert 10 < len(cluster.log) <= 100


@both
def test_batches_keep_to_their_limit(engine, size):
    cluster = Cluster(engine, weights=(1,) * size, settings={"batch_entries": 3})
    for _ in range(20):
        cluster.submit()
    cluster.settle()
    assert [entry for commit in cluster.log for entry in commit.entries] == cluster.submitted
    assert max(len(commit.entries) for commit in cluster.log) == 3
