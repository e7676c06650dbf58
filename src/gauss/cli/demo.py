"""`gauss demo`."""

import signal
import sys
import time

import click

from gauss.admin.view import names_of
from gauss.bench.demo import SCENES, start_demo
from gauss.cli.options import json_option
from gauss.cli.output import print_json, say

_TITLE = max(len(scene.title) for scene in SCENES) + 2


@click.command()
@json_option
def demo(as_json: bool) -> None:
    """Start a real cluster in a temporary folder, and change everything about it while a client writes.

    It audits the result and cleans up. It exits with 1 if anything was lost or done twice.
    """

    def tell(text: str, end: bool = True) -> None:
        if not as_json:
            click.echo(text, nl=end)

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    began, changes = time.monotonic(), []
    tell("Starting 4 validators on Simplex, and some spares: one process each, with TLS and a synced log.")
    with start_demo() as running:
        tell(f"One client now adds 1 to a counter without stopping, and checks every sum. Folder: {running.folder}\n")
        tell(f"{'':{_TITLE}}{'':18}{'longest pause':>18}")
        tell(f"{'change':{_TITLE}}{'route':10}{'took':>8}{'during':>10}{'calm':>8}{'writes':>9}  now running")
        for scene in SCENES:
            tell(scene.title.ljust(_TITLE), end=False)
            try:
                played = running.play(scene)
            except BaseException:
                tell("")
                raise
            config = played.config
            tell(
                f"{played.via:10}{played.seconds:6.2f} s{played.pause * 1000:7.0f} ms{played.calm * 1000:5.0f} ms"
                f"{played.writes:9}  {config.engine}, f = {config.faults}: {' '.join(names_of(config))}"
            )
            changes.append(
                {
                    "change": scene.title,
                    "config": config.number,
                    "epoch": config.epoch,
                    "via": played.via,
                    "engine": config.engine,
                    "validators": names_of(config),
                    "seconds": played.seconds,
                    "pause": played.pause,
                    "calm_pause": played.calm,
                }
            )
        checked = running.check()
    audit = checked.audit
    if as_json:
        print_json({"changes": changes, "writes": checked.writes, "digest": checked.digest, "links": audit.links})
        return
    say()
    say(f"{checked.writes} writes were acknowledged, and the counter says so too: none lost, none done twice.")
    say(f"{', '.join(checked.validators)} agree on the digest {checked.digest[:12]} at position {checked.position}.")
    say(
        f"The audit verified {audit.links} links from the genesis, "
        f"and ran heights {audit.after + 1} to {audit.last.height} again with the same results."
    )
    say(
        f"Cleaned up, after {time.monotonic() - began:.0f} s. For a cluster of your own: gauss init DIR && gauss up DIR"
    )
