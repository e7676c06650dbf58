"""`gauss backup`, `restore`, `audit` and `log`."""

import dataclasses
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click
import msgspec
from click.core import ParameterSource

from gauss.admin.archive.audit import audit as run_audit
from gauss.admin.archive.backup import backup_history, check_unused, write_backup
from gauss.admin.archive.history import BadHeight, History
from gauss.admin.archive.live import live_history
from gauss.admin.archive.log import LoggedCall, Row, rows
from gauss.admin.archive.restore import inherit
from gauss.admin.archive.stored import stored_history
from gauss.admin.wording import counted, moment, version
from gauss.base.errors import Invalid, Unverified
from gauss.cli.create import announce_cluster, layout_options
from gauss.cli.data import client_for
from gauss.cli.options import PATH, Target, cluster_options, json_option
from gauss.cli.output import print_json, say, warn
from gauss.cli.seed import fix_hash_seed
from gauss.folders.cluster import CLUSTER_FILE, find_cluster, read_genesis
from gauss.folders.code import find_source
from gauss.folders.home import Home
from gauss.model.genesis import Genesis
from gauss.runtime.founding import Layout, create_cluster

_PATIENCE = 30.0

HEIGHT = click.IntRange(0, 2**62)
home_option = click.option("--home", type=PATH, metavar="HOME", help="Read a stopped node's store, not the cluster.")


def _expected(cluster: Path | None) -> Genesis | None:
    return read_genesis(find_cluster(cluster)) if cluster else None


@contextmanager
def _reading(target: Target, home: Path | None, file: Path | None, certified_only: bool = False) -> Iterator[History]:
    if home and file:
        raise click.UsageError("give a backup file or --home, not both")
    with ExitStack() as stack:
        history: History
        if file:
            history = stack.enter_context(backup_history(file, _expected(target.cluster)))
        elif home:
            history = stack.enter_context(stored_history(Home.at(home), certified_only))
            if _expected(target.cluster) not in (None, history.genesis):
                raise Invalid(f"{home} belongs to another cluster than {target.cluster}")
        else:
            db = stack.enter_context(client_for(target, operator=True))
            history = stack.enter_context(live_history(db, target.folder, target.timeout or _PATIENCE))
        yield history
    for remark in history.remarks:
        warn(remark)
    if history.disputed:
        warn(f"the validators disagree from height {history.disputed} on, so this stops before it")


@click.command()
@click.argument("file", type=PATH)
@home_option
@cluster_options
def backup(file: Path, home: Path | None, target: Target) -> None:
    """Save the state in FILE, with its proof and the application's source. Nothing is overwritten.

    It needs an operator's key, or with --home none. The file holds all the data, unencrypted, and no private key.
    """
    check_unused(file)
    with _reading(target, home, None, certified_only=True) as history:
        size = write_backup(file, history)
    cluster, last = history.genesis.digest().hex(), history.last
    height, position = (last.height, last.position) if last else (0, 0)
    if target.json:
        print_json({"file": str(file), "bytes": size, "cluster": cluster, "height": height, "position": position})
    else:
        say(f"Saved cluster {cluster[:12]} at height {height}, position {position}, in {file} ({size:,} bytes).")


@click.command()
@click.argument("file", type=PATH)
@click.argument("folder", type=PATH, metavar="DIR")
@layout_options
@click.option("--cluster", type=PATH, metavar="DIR", help="Refuse the backup unless it is of this cluster.")
@click.option("--app", metavar="MODULE:CLASS", help="Mended code, which takes the state as it is.")
@click.option("--height", type=HEIGHT, help="Stop at this height. Default: the backup's last.")
@json_option
def restore(
    file: Path, folder: Path, layout: Layout, cluster: Path | None, app: str | None, height: int | None, as_json: bool
) -> None:
    """Verify the backup in FILE, and make a new cluster in DIR that starts from its state.

    The new cluster has its own identity and keys. This runs the application code that the backup holds, so give
    --cluster unless you trust the file.
    """
    fix_hash_seed()
    if os.path.lexists(folder / CLUSTER_FILE):
        raise Invalid(f"{folder / CLUSTER_FILE} exists already and is never overwritten; choose another folder")
    heritage = inherit(file, cluster=_expected(cluster), mended=find_source(app) if app else None, height=height)
    if click.get_current_context().get_parameter_source("quota") is ParameterSource.DEFAULT:
        layout = dataclasses.replace(layout, quota=heritage.quota)
    origin, position = heritage.origin, heritage.executor.position
    genesis = create_cluster(folder, layout, heritage.source, origin=origin, populate=heritage.populate)
    if as_json:
        print_json(
            {"cluster": genesis.digest().hex(), "folder": str(folder), "source": origin.cluster.hex()}
            | {"height": origin.height, "position": position, "digest": heritage.executor.digest.hex()}
        )
        return
    say(f"The backup is of cluster {origin.cluster.hex()}" + ("." if cluster else "; check that this is yours."))
    say(
        f"Restored its state at height {origin.height}, position {position} ({moment(origin.time)}), "
        f"under {version(heritage.source.pin)}."
    )
    announce_cluster(folder, layout, genesis, as_json=False)
    say(f"Clients need the new {CLUSTER_FILE} and new keys.")


@click.command()
@click.argument("file", type=PATH, metavar="[BACKUP]", required=False)
@home_option
@cluster_options
def audit(file: Path | None, home: Path | None, target: Target) -> None:
    """Verify the chain of configurations and the log that is kept, run the log again, and name the first bad height.

    It reads the running cluster, a stopped node's store, or a BACKUP file, and runs the application code found there.
    """
    fix_hash_seed()
    try:
        with _reading(target, home, file) as history:
            found = run_audit(history)
    except Unverified as error:
        if target.json:
            bad = next((each.height for each in (error, error.__cause__) if isinstance(each, BadHeight)), None)
            print_json({"ok": False, "bad_height": bad, "error": str(error)})
        raise
    cluster, last = history.genesis.digest().hex(), found.last
    if target.json:
        print_json(
            {"ok": True, "bad_height": None, "cluster": cluster, "links": found.links, "from": found.after}
            | {"height": last.height, "position": last.position, "digest": last.state.hex()}
            | {"checkpoints": found.checkpoints}
        )
        return
    say(f"Cluster {cluster[:12]}: the genesis and {counted(found.links, 'link')} hold.")
    start = f"the checkpoint at height {found.after}" if history.checkpoint else "the genesis"
    say(f"Ran {counted(last.height - found.after, 'height')} again from {start}, and every header is the same.")
    say(f"No fault up to height {last.height}, position {last.position}, digest {last.state.hex()[:16]}.")


@click.command()
@click.option("--inner", is_flag=True, help="Also what was ordered and not executed, marked with the reason.")
@click.option("--from", "first", type=HEIGHT, metavar="HEIGHT", help="Default: the oldest that is kept.")
@click.option("--to", "last", type=HEIGHT, metavar="HEIGHT", help="Default: the newest.")
@click.option("--tail", type=click.IntRange(1), metavar="N", help="Only the last N heights.")
@home_option
@click.option("--backup", "file", type=PATH, metavar="FILE", help="Read a backup, not the cluster.")
@cluster_options
def log(
    inner: bool,
    first: int | None,
    last: int | None,
    tail: int | None,
    home: Path | None,
    file: Path | None,
    target: Target,
) -> None:
    """Print the outer log: the calls that were executed, in order.

    The inner log is all that the engines ordered: control entries, repeats and the tail that a handover dropped too.
    """
    if first is not None and last is not None and first > last:
        raise click.UsageError("--from is after --to")
    with _reading(target, home, file) as history:
        end = history.head if last is None else min(last, history.head)
        after = max((first or 1) - 1, end - tail if tail else 0)
        if after < history.floor:
            warn(f"the heights up to {history.floor} are not kept")
        history.begin_after(after)
        (_print_array if target.json else _print_rows)(rows(history, inner, end))


def _print_array(found: Iterable[Row]) -> None:
    """One JSON array, a row to a line, printed as it is read."""
    separator = "["
    for row in found:
        click.echo(separator + json.dumps(_plain(row)), nl=False)
        separator = ",\n"
    click.echo("[]" if separator == "[" else "]")


def _plain(row: Row) -> object:
    try:
        return msgspec.json.decode(msgspec.json.encode(row))
    except (TypeError, ValueError, RecursionError):  # A client's arguments need not have a form in JSON.
        return _plain(msgspec.structs.replace(row, calls=[LoggedCall(call.method, None) for call in row.calls]))


def _print_rows(found: Iterable[Row]) -> None:
    say(f"{'HEIGHT':>8} {'CONFIG':>6}  {'FATE':<8}  {'ENTRY':<8}  {'AUTHOR':<10}  WHAT")
    for row in found:
        lead = f"{row.height:>8} {row.config:>6}  {row.fate:<8}  {row.entry[:8]}  {row.author or '-':<10}"
        for what in list(map(str, row.calls)) or [f"{row.kind} {row.detail}".rstrip()]:
            say(f"{lead}  {what}")
        if row.boundary:
            say(f"{'':>8} {'':>6}  -------- configuration {row.config} ends here")
