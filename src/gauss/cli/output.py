"""Printing. Text from users or nodes goes through `printable`, so that it cannot drive the terminal."""

import json
import sys

import click

from gauss.base.text import printable

__all__ = ["print_json", "print_value", "printable", "say", "warn"]


def say(line: str = "") -> None:
    """One line on standard output, flushed."""
    click.echo(printable(line))


def warn(message: str) -> None:
    """One line on standard error."""
    click.echo(f"gauss: {printable(' '.join(message.splitlines()))}", err=True)


def print_json(value: object) -> None:
    """One line of JSON, in ASCII."""
    click.echo(json.dumps(value))


def print_value(value: bytes, newline: bool) -> None:
    """A stored value: exact into a pipe or a file, and escaped on a terminal, where it always ends its line."""
    if sys.stdout.isatty():
        click.echo(printable(value.decode(errors="backslashreplace"), keep="\n\t"))
    else:
        click.echo(value, nl=newline)
