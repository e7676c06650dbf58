"""`gauss node` and `gauss up`."""

from pathlib import Path

import click

from gauss.base.errors import GaussError, Invalid
from gauss.cli.hash_seed import fix_hash_seed
from gauss.cli.options import PATH, endpoint_option
from gauss.cli.output import say


@click.command()
@click.argument("home", type=PATH)
@endpoint_option
@click.option("--supervised", is_flag=True, hidden=True, help="Stop when standard input closes.")
def node(home: Path, endpoints: tuple[str, ...], supervised: bool) -> None:
    """Run the node that lives in HOME, in the foreground.

    SIGTERM stops it cleanly. A validator that was removed exits with 0 once it is no longer needed.
    """
    fix_hash_seed()
    from gauss.runtime.process import run_node

    run_node(home, endpoints, supervised)


@click.command()
@click.argument("folder", type=PATH, metavar="[DIR]", required=False)
def up(folder: Path | None) -> None:
    """Run every node in DIR, one process each, in the foreground. Ctrl-C stops them all.

    Homes that are added to DIR later are started too. If one node fails, the others carry on.
    """
    from gauss.folders.cluster import find_cluster
    from gauss.folders.home import homes_in
    from gauss.runtime.supervisor import Supervisor

    folder = find_cluster(folder)
    if not (homes := homes_in(folder)):
        raise Invalid(f"{folder} holds no homes; `gauss node HOME` runs a single one")
    width = max(len(home.path.name) for home in homes)
    supervisor = Supervisor(folder, lambda name, line: say(f"{name:<{width}} | {line}"))
    supervisor.run()
    if supervisor.failed:
        raise GaussError(f"{', '.join(supervisor.failed)} failed; the lines above say why")
