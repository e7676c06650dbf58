"""Draws the two plots of docs/performance.md from fresh runs of Gauss and etcd."""

import time
from pathlib import Path

import peers
from matplotlib import pyplot, ticker

from gauss.bench.load import Load, measure
from gauss.bench.pause import Writer
from gauss.bench.rig import rig

IMAGES = Path(__file__).parent.parent / "docs" / "images"
COLOURS = {"simplex": "#2563eb", "dag": "#7c3aed", "raft": "#0d9488", "etcd": "#6b7280"}
IN_FLIGHT = (1, 8, 64, 256, 1024, 4096)
SECONDS = 1.5
BETWEEN = 3.0
BIN = 0.05


def curve(system):
    loads = [Load(in_flight=count) for count in IN_FLIGHT]
    with peers.etcd() if system == "etcd" else rig(system) as cluster:
        if system == "etcd":
            return [cluster.measure(load, SECONDS) for load in loads]
        return [measure(cluster.folder, load, SECONDS) for load in loads]


def latency_against_throughput():
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    for system, colour in COLOURS.items():
        points = curve(system)
        axes.plot([p.rate for p in points], [p.median * 1000 for p in points], "o-", color=colour, label=system)
    axes.set(xlabel="single writes a second", ylabel="median latency, ms", yscale="log")
    axes.set_title(f"One client with {', '.join(map(str, IN_FLIGHT))} writes in flight", fontsize=11)
    axes.yaxis.set_major_formatter(ticker.ScalarFormatter())
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(IMAGES / "latency.png", dpi=110)


def play(steps):
    """Take one step every few seconds, and return when each began."""
    start, marks = time.monotonic(), {}
    for turn, (name, step) in enumerate(steps.items()):
        time.sleep(max(0, start + 1 + turn * BETWEEN - time.monotonic()))
        marks[name] = time.monotonic() - start
        step()
    time.sleep(BETWEEN)
    return marks


def through_changes_on_gauss():
    with rig(spares=1) as cluster, Writer(cluster.folder, 512) as writer:
        joiner = cluster.start_spares(1)
        start = writer.wait()
        marks = play(
            {
                "add a member": lambda: cluster.change(joiner, []),
                "remove one": lambda: cluster.change([], cluster.validators[:1]),
                "kill -9 one": lambda: cluster.nodes.kill(cluster.validators[0]),
            }
        )
        return [at - start for at in writer.completions], marks


def through_changes_on_etcd():
    """The client talks to a member that does not lead at the start. If it comes to lead, another one is killed."""
    with peers.etcd() as cluster:
        leader, marks = cluster.leader(), {}
        through = next(member for member in cluster.members if member != leader)

        def kill():
            leads = cluster.leader()
            cluster.kill(leads if leads != through else cluster.members[-1])
            marks["whom"] = "the leader" if leads != through else "a follower"

        steps = {"add a member": cluster.add, "remove the leader": lambda: cluster.remove(leader), "kill -9": kill}
        times, _ = cluster.record(lambda: marks.update(play(steps)), through, 0)
        marks[f"kill -9 {marks.pop('whom')}"] = marks.pop("kill -9")
        return times, marks


def completions_over_time():
    runs = {"simplex": through_changes_on_gauss(), "etcd": through_changes_on_etcd()}
    figure, rows = pyplot.subplots(2, figsize=(7, 4.4), sharex=True, layout="constrained")
    bins = [BIN * number for number in range(round((1 + 3 * BETWEEN) / BIN) - 4)]
    for axes, (system, (times, marks)) in zip(rows, runs.items(), strict=True):
        axes.hist(times, bins, weights=[1 / BIN] * len(times), color=COLOURS[system])
        axes.set(ylabel=f"{system}, writes a second", ylim=(0, 1.2 * axes.get_ylim()[1]))
        for name, at in marks.items():
            axes.axvline(at, color="black", linewidth=0.8, linestyle="--")
            axes.text(at + 0.08, 0.88, name, transform=axes.get_xaxis_transform())
    rows[0].set_title("One client that waits for each write", fontsize=11)
    rows[1].set_xlabel("seconds")
    figure.savefig(IMAGES / "changes.png", dpi=110)


if __name__ == "__main__":
    latency_against_throughput()
    completions_over_time()
