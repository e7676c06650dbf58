"""Seeded runs through a chain of seamless changes."""

from gauss.sim.dag_attacks import spoil_dealing
from tests.engines.dag.cluster import DagCluster


def in_window(cluster):
    return any(node.engine.broadcast.rounds.transition is not None for node in cluster.running())


def change(cluster, keep=(), **options):
    """Prepare one addition or removal that leaves between four and seven members."""
    members = cluster.members()
    if len(members) == 4 or (len(members) < 7 and cluster.random.random() < 0.5):
        cluster.add(**options)
    else:
        cluster.remove(cluster.random.choice([node for node in members if node not in keep]), **options)


def retained(cluster):
    return {node.key for node in cluster.members() if node.correct and node.engine}


def run_delayed(seed, changes=3):
    """Correct members, under a scheduler that keeps changing which links are slow."""
    cluster = DagCluster(seed, size=4 + seed % 2)
    cluster.skipping = False
    for _ in range(changes):
        change(cluster)
        for _ in range(2000):
            cluster.shuffle_delays()
            cluster.submit()
            if cluster.run(0.02, lambda: not cluster.changing):
                break
    cluster.skipping = True
    cluster.settle()
    return cluster


def run_byzantine(seed, attack="", changes=2, size=None):
    """One member deals bad shares, and turns Byzantine or dies once the first window has opened."""
    cluster = DagCluster(seed, size=size or 4 + seed % 3)
    random = cluster.random
    traitor = random.choice(cluster.nodes)

    def tamper(author, data):
        return spoil_dealing(data, [seed % 4]) if author == traitor.key else data

    for _ in range(changes):
        change(cluster, tamper=tamper, keep=[traitor] if seed % 4 else ())
        cluster.shuffle_delays()
        if traitor.correct:
            assert cluster.run(60, lambda: in_window(cluster))
            cluster.run(random.uniform(0, 0.01))
        for _ in range(2000):
            share = random.choice((0.4, 0.7, 1))
            traitor.corrupt([node for node in cluster.nodes if random.random() < share], attack)
            cluster.shuffle_delays()
            cluster.submit()
            if cluster.run(0.03, lambda: not cluster.changing):
                break
        assert not cluster.changing, "the change does not complete"
    cluster.settle()
    return cluster


def run_stormy(seed, changes=2):
    """Crashes, power cuts, partitions and loss, which begin inside each window."""
    cluster = DagCluster(seed, size=4 + seed % 2)
    for _ in range(changes):
        change(cluster)
        cluster.shuffle_delays()
        cluster.run(60, lambda: in_window(cluster) or not cluster.changing)
        for _ in range(4):
            cluster.run(cluster.random.uniform(0, 0.005))
            cluster.fault()
        cluster.storm(8)
        cluster.heal()
        cluster.complete()
    cluster.settle(dead=[cluster.random.choice(cluster.members()).number])
    return cluster
