"""Where `backup`, `audit` and `log` read from: the running cluster, a stopped node's store, or a backup."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click

from gauss.admin.archive.backup import backup_history
from gauss.admin.archive.history import History
from gauss.admin.archive.live import live_history
from gauss.admin.archive.stored import stored_history
from gauss.base.errors import Invalid
from gauss.cli.options import PATH, Target
from gauss.cli.output import warn
from gauss.cli.using import client_for
from gauss.folders.cluster import find_cluster, read_genesis
from gauss.folders.home import Home
from gauss.model.genesis import Genesis

_PATIENCE = 30.0

home_option = click.option("--home", type=PATH, metavar="HOME", help="Read a stopped node's store, not the cluster.")


def expected_genesis(cluster: Path | None) -> Genesis | None:
    return read_genesis(find_cluster(cluster)) if cluster else None


@contextmanager
def reading(target: Target, home: Path | None, file: Path | None, certified_only: bool = False) -> Iterator[History]:
    if home and file:
        raise click.UsageError("give a backup file or --home, not both")
    with ExitStack() as stack:
        history: History
        if file:
            history = stack.enter_context(backup_history(file, expected_genesis(target.cluster)))
        elif home:
            history = stack.enter_context(stored_history(Home.at(home), certified_only))
            if expected_genesis(target.cluster) not in (None, history.genesis):
                raise Invalid(f"{home} belongs to another cluster than {target.cluster}")
        else:
            db = stack.enter_context(client_for(target, operator=True))
            history = stack.enter_context(live_history(db, target.folder, target.timeout or _PATIENCE))
        yield history
    for remark in history.remarks:
        warn(remark)
    if history.disputed:
        warn(f"the validators disagree from height {history.disputed} on, so this stops before it")
