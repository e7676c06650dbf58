"""Durable writes, and the one reader for every file that people edit."""

import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec

from gauss.base import limits
from gauss.base.errors import Invalid

T = TypeVar("T", bound=msgspec.Struct)

Hex = Annotated[str, msgspec.Meta(pattern=r"^([0-9a-fA-F]{2})*\Z")]
Hex16 = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-fA-F]{32}\Z")]
Hex32 = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-fA-F]{64}\Z")]

_MAX_FILE_BYTES = 32 * limits.MIB


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A table of a TOML file."""


def read_settings(path: Path, kind: type[T]) -> T:
    """Read a TOML file as `kind`, or raise `Invalid` naming the file and the fault."""
    try:
        with path.open("rb") as stream:
            data = stream.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise Invalid(f"{path} is larger than {_MAX_FILE_BYTES // limits.MIB} MiB, so it is not the right file")
        table = tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise Invalid(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Invalid(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise Invalid(f"{path} is not valid TOML: {error}") from None
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        raise Invalid(f"{path}: {next(_misspellings(table, kind), None) or _plainly(error)}") from None


def _plainly(error: msgspec.ValidationError) -> str:
    text = re.sub(r"`str` matching regex '\^\[.*\{(\d+)\}.*'", r"\1 hexadecimal digits", str(error))
    return re.sub(r"`str` matching regex '.*'", "pairs of hexadecimal digits", text).replace("`$.", "`")


def _misspellings(value: object, kind: Any, name: str = "") -> Iterator[str]:
    import difflib

    if isinstance(value, dict) and isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        fields = {field.encode_name: field.type for field in msgspec.structs.fields(kind)}
        for key, inner in value.items():
            if key in fields:
                yield from _misspellings(inner, fields[key], key)
            else:
                [nearest] = difflib.get_close_matches(key[:80].lower(), fields, n=1, cutoff=0)
                yield f"unknown key {key[:80]!r}; the nearest valid one is {nearest!r}"
    elif get_origin(kind) is Literal:
        if isinstance(value, str) and value not in get_args(kind):
            hint = "write a number without quotes; " if value.strip().isdecimal() else ""
            words = ", ".join(map(repr, get_args(kind)))
            yield f"{name} cannot be {value[:80]!r}; {hint}the words that it takes are {words}"
    else:
        for argument in get_args(kind):
            for item in value if isinstance(value, list) else [value]:
                yield from _misspellings(item, argument, name)


def render(table: msgspec.Struct, comment: str) -> bytes:
    """A TOML file that `read_settings` reads back."""
    import tomli_w

    heading = "".join(f"# {line}".rstrip() + "\n" for line in comment.splitlines())
    return f"{heading}\n{tomli_w.dumps(msgspec.to_builtins(table))}".encode()


def write_new(path: Path, data: bytes, mode: int = 0o644) -> None:
    """Write a file durably. Raises `Invalid` rather than overwrite."""
    try:
        _write(path, data, mode)
    except FileExistsError:
        raise Invalid(f"{path} exists already and is never overwritten; choose another path") from None
    sync_folder(path.parent)


def write_atomically(path: Path, data: bytes) -> None:
    """Write or replace a file, so that readers see all of it or none."""
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    _write(draft, data, 0o644)
    try:
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)


def _write(path: Path, data: bytes, mode: int) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(descriptor)
    except OSError:
        path.unlink()
        raise


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
