"""Projects latency, bandwidth and the pause to clusters larger than this machine can run. Prints Markdown tables.

The model has one free factor, by which work is slower in a real process than in a tight loop. It is fitted to the real
latency of four validators on Simplex, and the model is then checked against real runs of other sizes and engines.
"""

import gc
import os
import sys
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import click
import costs
from timed_cluster import Meter, TimedCluster

from gauss.bench import changes
from gauss.bench.load import Load, measure
from gauss.bench.pause import longest_pause
from gauss.bench.rig import rig

ROUND_TRIPS_MS = (
    (1, 70, 90, 115, 150),  # The east of North America, where the client is.
    (70, 1, 150, 175, 100),  # The west of North America.
    (90, 150, 1, 205, 230),  # Europe.
    (115, 175, 205, 1, 260),  # South America.
    (150, 100, 230, 260, 1),  # East Asia.
)
GIGABIT = 125e6
SIZES = (4, 13, 31, 100)
"""The DAG takes the last only when asked to, since one wave of it then takes minutes to simulate."""


class Projection(NamedTuple):
    latency: float
    sent: float
    cpu: float
    """These two are the busiest validator's, for one write."""
    pause: float | None


def distance(sender, receiver, _):
    one, other = (int(name[1:]) % len(ROUND_TRIPS_MS) if name[0] == "v" else 0 for name in (sender, receiver))
    return ROUND_TRIPS_MS[one][other] / 2000


def simulate(meter, engine, size, writes, joiners=0, seed=0, **setting):
    """One client writes without stopping, first in calm and then while validators are added by a handover."""
    gc.collect()
    gc.disable()  # Its pauses would be charged to whichever node was running.
    cluster = TimedCluster(meter, seed=seed, engine=engine, validators=size, spares=joiners, **setting)
    client, times, value = cluster.writer(), [], os.urandom(changes.VALUE_BYTES)

    def write(call=None):
        if call:
            call.result()
            times.append(cluster.clock.now)
        client.submit("put", {"key": "key", "value": value}, then=write)

    def run(count):
        count += len(times)
        cluster.run_until(lambda: len(times) >= count)

    cluster.run(2)
    write()
    run(2)
    cluster.sent.clear()
    cluster.cpu.clear()
    run(writes)
    latency = median(later - earlier for earlier, later in pairwise(times[1:]))
    sent, cpu = (max(totals[name] for name in cluster.nodes) / writes for totals in (cluster.sent, cluster.cpu))
    pause = None
    if joiners:
        start = cluster.clock.now
        cluster.operator.reconfigure(add=list(cluster.nodes)[size:])
        end = cluster.clock.now
        run(2)
        pause = longest_pause(times, start, end)
    gc.enable()
    return Projection(latency, sent, cpu, pause)


def real_latency(engine, size):
    with rig(engine, size) as cluster:
        return measure(cluster.folder, Load(blocking=True), 2).median


def fit(measured, latency):
    slowness = 1.0
    for _ in range(3):
        slowness *= latency / simulate(Meter(measured, slowness), "simplex", 4, 100, cores=os.cpu_count()).latency
    return slowness


def check(meter, engines, fitted):
    print("\n| On this machine, ms | Latency: real | Model | Pause while three join: real | Model |")
    print("|---|--:|--:|--:|--:|")
    for engine in engines:
        for size in (4, 7, 10, 13):
            grows = engine == "simplex" and size < 13
            real = fitted if (engine, size) == ("simplex", 4) else real_latency(engine, size)
            writes = 5 if engine == "dag" else 50
            model = simulate(meter, engine, size, writes, 3 * grows, cores=os.cpu_count())
            pauses = f"{next(changes.growth(engine, size, 3)).value:.0f} | {model.pause * 1e3:.0f}" if grows else "|"
            print(f"| {engine}, {size} | {real * 1e3:.1f} | {model.latency * 1e3:.1f} | {pauses} |", flush=True)


def project(meter, engines, sizes):
    print(
        "\n| Projected | Latency, ms | Pause while one joins, ms | Sent for a write, KiB | Processor for a write, ms |"
    )
    print("|---|--:|--:|--:|--:|")
    for engine in engines:
        for size in sizes or SIZES[: 3 if engine == "dag" else None]:
            got = simulate(meter, engine, size, 5, 1, distance=distance, bandwidth=GIGABIT)
            figures = got.latency * 1e3, got.pause * 1e3, got.sent / 1024, got.cpu * 1e3
            print(f"| {engine}, {size} | {' | '.join(f'{figure:,.0f}' for figure in figures)} |", flush=True)


@click.command(help=__doc__)
@click.option("--engine", "engines", multiple=True, default=("simplex", "raft", "dag"), show_default=True)
@click.option("--validators", "sizes", multiple=True, type=int, help="In place of the usual sizes.")
@click.option("--check/--no-check", "checking", default=True, help="Whether to compare the model with real runs.")
def main(engines, sizes, checking):
    measured, latency = costs.measure(), real_latency("simplex", 4)
    slowness = fit(measured, latency)
    print(f"{measured}, and a factor of {slowness:.2f}", file=sys.stderr)
    meter = Meter(measured, slowness)
    if checking:
        check(meter, engines, latency)
    project(meter, engines, sizes)


if __name__ == "__main__":
    main()
