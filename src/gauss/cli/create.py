"""The commands that make clusters, homes and keys, and that put code in homes."""

import dataclasses
import functools
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import click

from gauss.base import limits
from gauss.cli.options import PATH, address, assignment, cluster_option, json_option
from gauss.cli.output import print_json, say
from gauss.folders import code
from gauss.folders.cluster import CLUSTER_FILE, find_cluster, read_genesis
from gauss.folders.home import Home
from gauss.folders.keys import Card, new_seed, write_card, write_key
from gauss.model.configuration import Configuration, check_name
from gauss.model.genesis import Genesis
from gauss.runtime.founding import Layout, complete_home, create_cluster, create_home

Command = Callable[..., None]

app_option = click.option("--app", metavar="MODULE:CLASS", help="The application. Default: the key-value store.")


def rule_options(command: Command) -> Command:
    """The options that set a first configuration's rules."""
    count = click.IntRange(0, 2**62)
    for option in reversed(
        [
            click.option("--engine", default=Layout.engine, show_default=True, help="simplex, dag, raft or a plug-in."),
            click.option("--faults", type=count, metavar="F", help="Default: the most that the validators can bear."),
            click.option("--quorum", type=count, metavar="Q", help="Default: the engine's rule."),
            click.option("--weight", "weights", type=assignment, multiple=True, metavar="NAME=W", help="Default: 1."),
            click.option("--set", "settings", type=assignment, multiple=True, metavar="NAME=N", help="Engine setting."),
            click.option(
                "--quota", type=count, default=limits.DEFAULT_QUOTA_BYTES, metavar="BYTES", help="The state's limit."
            ),
        ]
    ):
        command = option(command)
    return command


def layout_options(command: Command) -> Command:
    """Add the options that lay out a cluster on this machine, and pass them as `layout: Layout`."""

    @click.option("--validators", type=click.IntRange(1), default=Layout.validators, show_default=True)
    @click.option("--spares", type=click.IntRange(0), default=0, help="More nodes, which wait to be added.")
    @click.option("--base-port", type=int, default=Layout.base_port, show_default=True, help="The first of 200 ports.")
    @click.option("--host", default=Layout.host, show_default=True, help="The name or address of this machine.")
    @rule_options
    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        given = {field.name: arguments.pop(field.name) for field in dataclasses.fields(Layout)}
        given |= {name: dict(given[name]) for name in ("weights", "settings")}
        command(layout=Layout(**given), **arguments)

    return wrapper


def describe_rules(config: Configuration) -> str:
    kind = "Byzantine" if config.tolerates == "byzantine" else "crash-only"
    return f"{config.engine}, tolerating f = {config.faults} {kind} faults, with a quorum of {config.quorum}"


def announce_cluster(folder: Path, layout: Layout, genesis: Genesis, as_json: bool) -> None:
    names = [f"v{number + 1}" for number in range(layout.validators + layout.spares)]
    validators, spares, cluster = names[: layout.validators], names[layout.validators :], genesis.digest().hex()
    if as_json:
        print_json({"cluster": cluster, "folder": str(folder), "validators": validators, "spares": spares})
        return
    say(f"Made cluster {cluster[:12]} in {folder}: {describe_rules(genesis.config)}.")
    say(f"Validators: {' '.join(validators)}" + (f". Spares: {' '.join(spares)}" if spares else ""))
    say(f"Start it with: gauss up {shlex.quote(str(folder))}")


@click.command()
@click.argument("folder", type=PATH, metavar="DIR")
@layout_options
@app_option
@json_option
def init(folder: Path, layout: Layout, app: str | None, as_json: bool) -> None:
    """Make a cluster in DIR: fresh keys, cluster.toml, and a home for each node. Nothing is overwritten.

    This machine sees every key. Separate parties use `gauss found` instead.
    """
    announce_cluster(folder, layout, create_cluster(folder, layout, code.find_source(app)), as_json)


@click.command()
@click.argument("path", type=PATH)
@click.option("--name", required=True, help="The node's name in the cluster.")
@click.option("--address", "dialled", type=address, required=True, metavar="HOST:PORT", help="Where others reach it.")
@click.option(
    "--listen", type=address, metavar="HOST:PORT", help="Default: that address if loopback, else every interface."
)
@click.option("--metrics", type=address, metavar="HOST:PORT", help="Where to serve metrics and health. Default: off.")
@cluster_option
@json_option
def home(
    path: Path, name: str, dialled: str, listen: str | None, metrics: str | None, cluster: Path | None, as_json: bool
) -> None:
    """Make a home for one more node at PATH, with a fresh key and a public card, PATH/card.toml.

    It is for the cluster named by --cluster or GAUSS_CLUSTER, else the one in the folder above PATH or in the
    current one. With none, its node waits until `gauss adopt` gives it one.
    """
    if cluster or os.environ.get("GAUSS_CLUSTER"):
        cluster = find_cluster(cluster)
    else:
        cluster = next((each for each in (path.absolute().parent, Path()) if (each / CLUSTER_FILE).is_file()), None)
    cluster_id = read_genesis(cluster).digest().hex() if cluster else None
    made = create_home(path, name, dialled, listen=listen, metrics=metrics or "")
    if cluster:
        complete_home(made, cluster)
    if as_json:
        print_json({"home": str(path), "card": str(made.card_file), "key": made.card().key, "cluster": cluster_id})
        return
    say(f"Made the home of {name} in {path}. Its public card is {made.card_file}.")
    if cluster_id:
        say(f"It is for cluster {cluster_id[:12]}. Start it, and give the card to `gauss reconfigure --add`.")
    else:
        say("It has no cluster yet. Give the card to `gauss found` or `gauss reconfigure --add`, then `gauss adopt`.")


@click.command()
@click.argument("file", type=PATH)
@click.option("--name", help="The name to register it under. Default: the file's.")
@click.option("--role", type=click.Choice(["client", "operator"]), default="client", show_default=True)
@json_option
def keygen(file: Path, name: str | None, role: Literal["client", "operator"], as_json: bool) -> None:
    """Make a private key in FILE, such as ann.key, and its public card beside it, ann.card.toml."""
    name, card_file = name or file.stem, file.parent / f"{file.stem}.card.toml"
    check_name(name)
    card = Card(role, name, write_key(file, new_seed()).key.hex())
    try:
        write_card(card_file, card)
    except BaseException:
        file.unlink()
        raise
    if as_json:
        print_json({"file": str(file), "card": str(card_file), "key": card.key})
    else:
        say(f"Made the {role} key of {name} in {file}. Keep it secret, and hand out {card_file}.")


@click.command()
@click.argument("app", metavar="MODULE:CLASS")
@click.argument("folders", type=PATH, metavar="HOME...", nargs=-1, required=True)
@json_option
def install(app: str, folders: tuple[Path, ...], as_json: bool) -> None:
    """Put the present source of an application in each HOME, or in a cluster's folder.

    This is the consent of a home's operator to run that code. Nothing runs it until a configuration names it.
    """
    for folder in folders:
        if not (folder / CLUSTER_FILE).is_file():
            Home.at(folder)
    source = code.find_source(app)
    for folder in folders:
        code.install(source, folder)
    if as_json:
        print_json({"app": source.pin.name, "version": source.pin.version})
    else:
        say(f"Installed {source.pin.name} at version {source.pin.version}.")
