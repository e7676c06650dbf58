"""The JSON forms of values, which the command line prints and the gateway serves.

A stored value appears twice: as `value`, which is text and may have lost bytes that are not UTF-8, and as `base64`,
which is exact. A value that is sent in gives one of the two.
"""

import base64
from collections.abc import Iterable
from typing import Any, Literal, Self

import msgspec

from gauss.base.codec import Count
from gauss.base.errors import Invalid
from gauss.client.values import Change, Event, Outcome
from gauss.execution.builtin import Description, Signature
from gauss.kv import types
from gauss.kv.types import Compare, Fence, Item, Lease, Operation, Transacted

JSON_TYPES: dict[type, str] = {
    str: "string",
    list: "array",
    dict: "object",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
}


class Document(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    pass


def _text(value: bytes | None) -> str | None:
    return None if value is None else value.decode(errors="replace")


class Entry(Document):
    """A key and what it holds. If it is not there, `value` and `base64` are null and `revision` is 0."""

    key: str
    value: str | None
    base64: bytes | None
    revision: int
    lease: int

    @classmethod
    def of(cls, key: str, item: Item | None) -> Self:
        value, revision, lease = (item.value, item.revision, item.lease) if item else (None, 0, 0)
        return cls(key=key, value=_text(value), base64=value, revision=revision, lease=lease)


class Changed(Entry):
    """A key was written or deleted. Resume after it from this `revision` and `index` + 1."""

    type: Literal["put", "delete"]
    index: int

    @classmethod
    def by(cls, change: Change) -> Self:
        return cls(
            key=change.key,
            value=_text(change.value),
            base64=change.value,
            revision=change.revision,
            lease=change.lease,
            type="delete" if change.value is None else "put",
            index=change.index,
        )


class Announced(Document):
    """An event of the application's. Resume after it from this `revision` and `index` + 1."""

    topic: str
    data: Any
    revision: int
    index: int

    @classmethod
    def by(cls, event: Event) -> Self:
        return cls(topic=event.topic, data=to_json(event.data), revision=event.revision, index=event.index)


class LeaseState(Document):
    """A lease. `ttl` is in seconds, and `expires` in milliseconds since 1970 by the cluster's clock."""

    lease: int
    owner: str
    ttl: float
    expires: int
    keys: int

    @classmethod
    def of(cls, lease: Lease) -> Self:
        return cls(lease=lease.id, owner=lease.owner, ttl=lease.ttl_ms / 1000, expires=lease.expires, keys=lease.keys)


class Settled(Document):
    """What became of a request. Whatever the status, it will not run later."""

    status: Literal["ran", "cancelled", "unknown"]
    result: Any
    error: str | None

    @classmethod
    def of(cls, outcome: Outcome) -> Self:
        error = f"{type(outcome.error).__name__}: {outcome.error}" if outcome.error else None
        return cls(status=outcome.status, result=to_json(outcome.value), error=error)


class Content(Document, kw_only=True):
    """A value, as text or as base64."""

    value: str | None = None
    base64: bytes | None = None

    def given(self) -> bytes | None:
        if self.value is not None and self.base64 is not None:
            raise Invalid("give `value` or `base64`, not both")
        return self.base64 if self.value is None else self.value.encode()

    def required(self) -> bytes:
        if (value := self.given()) is None:
            raise Invalid("give the value as `value` or `base64`")
        return value


class Comparison(Content, kw_only=True):
    """A test of a key's value, its revision, or both. A key that is not there has revision 0."""

    key: str
    revision: Count | None = None
    op: Literal["==", "!=", "<", "<=", ">", ">="] = "=="


class Action(Content, kw_only=True):
    """One step of a transaction. Only a put has a value and a lease."""

    op: Literal["put", "delete", "get"]
    key: str
    lease: Count = 0

    def operation(self) -> Operation:
        if self.op == "put":
            return types.Put(self.key, self.required(), self.lease)
        if self.lease or self.given() is not None:
            raise Invalid(f"a {self.op} takes no value and no lease")
        return types.Delete(self.key) if self.op == "delete" else types.Get(self.key)


class Committed(Document):
    """Whether every comparison held, and what each `get` of the branch that ran found."""

    succeeded: bool
    revision: int
    items: list[Entry]


class Transaction(Document, kw_only=True):
    """Runs `then` if every comparison in `when` holds, and `otherwise` if not, as one command."""

    when: tuple[Comparison, ...] = ()
    then: tuple[Action, ...] = ()
    otherwise: tuple[Action, ...] = ()
    fence: Fence | None = None

    def parts(self) -> tuple[list[Compare], list[Operation], list[Operation]]:
        return (
            [Compare(test.key, test.given(), test.revision, test.op) for test in self.when],
            [action.operation() for action in self.then],
            [action.operation() for action in self.otherwise],
        )

    def report(self, done: Transacted) -> Committed:
        ran = zip(self.then if done.succeeded else self.otherwise, done.items, strict=True)
        items = [Entry.of(action.key, item) for action, item in ran if action.op == "get"]
        return Committed(succeeded=done.succeeded, revision=done.revision, items=items)


def signature_of(description: Description, method: str, names: Iterable[str]) -> Signature:
    """Raises `Invalid` unless the application has this method, with parameters of these names."""
    signature = description.methods.get(method)
    if signature is None:
        raise Invalid(f"{description.app.name} has no method {method!r:.80}; it has {', '.join(description.methods)}")
    for name in names:
        if name not in signature.parameters:
            raise Invalid(f"{method} has no parameter {name!r:.80}; it has {', '.join(signature.parameters) or 'none'}")
    return signature


def shapes(schema: dict[str, Any], description: Description) -> list[dict[str, Any]]:
    """The alternatives that a schema allows, with references followed."""
    if reference := schema.get("$ref"):
        return shapes(description.definitions[reference.rpartition("/")[2]], description)
    return [shape for option in schema.get("anyOf", ()) for shape in shapes(option, description)] or [schema]


def _fits(value: Any, shape: dict[str, Any]) -> bool:
    if shape.get("type") != JSON_TYPES[type(value)]:
        return False
    if not isinstance(value, dict):
        return True
    # The alternatives of a union of records differ in a tag, which is a field with one possible value.
    return all(
        value[name] in field["enum"]
        for name, field in shape.get("properties", {}).items()
        if "enum" in field and name in value
    )


def from_json(value: Any, schema: dict[str, Any], description: Description) -> Any:
    """Turn base64 back into bytes wherever the schema asks for them. The validators check the rest."""
    shape = next((shape for shape in shapes(schema, description) if _fits(value, shape)), None)
    if shape is None:
        return value
    if shape.get("contentEncoding") == "base64":
        try:
            return base64.b64decode(value, validate=True)
        except ValueError:
            raise Invalid(f"{value[:40]!r} stands for bytes, so it must be base64") from None
    if isinstance(value, list):
        fixed, rest = shape.get("prefixItems", ()), shape.get("items") or {}
        return [from_json(item, fixed[i] if i < len(fixed) else rest, description) for i, item in enumerate(value)]
    if isinstance(value, dict):
        named, rest = shape.get("properties", {}), shape.get("additionalProperties") or {}
        return {key: from_json(item, named.get(key, rest), description) for key, item in value.items()}
    return value


def to_json(value: Any) -> Any:
    """A decoded result as plain JSON values. Bytes become base64, and keys that are not text become their JSON."""
    if isinstance(value, dict):
        keys = ((to_json(key), item) for key, item in value.items())
        return {key if isinstance(key, str) else msgspec.json.encode(key).decode(): to_json(item) for key, item in keys}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    return msgspec.to_builtins(value, enc_hook=repr)
