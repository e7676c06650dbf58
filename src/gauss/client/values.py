"""What the client hands to its user, and how values cross to and from JSON."""

import base64
from typing import Any, Literal

import msgspec

from gauss.base.codec import decoder
from gauss.base.errors import GaussError, Invalid
from gauss.client.core.core import decode_any
from gauss.execution.builtin import Description
from gauss.kv.types import Item
from gauss.model import batches

decode_item = decoder(Item | None)

_JSON_TYPES: dict[type, str] = {str: "string", list: "array", dict: "object"}


class Change(msgspec.Struct, frozen=True):
    """A key was written, or deleted if `value` is None. The changes of one command share a revision."""

    key: str
    value: bytes | None
    revision: int
    index: int
    lease: int

    @classmethod
    def of(cls, event: batches.Event) -> "Change":
        item = decode_item(event.data)
        return cls(event.topic, item.value if item else None, event.position, event.index, item.lease if item else 0)


class Event(msgspec.Struct, frozen=True):
    """Something that an application announced. `revision` is the position of the command that did."""

    topic: str
    data: Any
    revision: int
    index: int

    @classmethod
    def of(cls, event: batches.Event) -> "Event":
        return cls(event.topic, decode_any(event.data), event.position, event.index)


class Outcome(msgspec.Struct, frozen=True):
    """What became of a request. Whatever the status, it will not run later."""

    status: Literal["ran", "cancelled", "unknown"]
    """A cancelled request changed nothing. It is unknown if the cluster no longer remembers."""
    value: Any = None
    error: GaussError | None = None
    """Set if it ran and failed, in which case it changed nothing."""


def to_json(value: Any) -> Any:
    """A decoded result as plain JSON values. Bytes become base64, and keys that are not text become their JSON."""
    if isinstance(value, dict):
        keys = ((to_json(key), item) for key, item in value.items())
        return {key if isinstance(key, str) else msgspec.json.encode(key).decode(): to_json(item) for key, item in keys}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    return msgspec.to_builtins(value, enc_hook=repr)


def from_json(value: Any, schema: dict[str, Any], description: Description) -> Any:
    """Turn base64 back into bytes wherever the schema asks for them. The validators check the rest."""
    if reference := schema.get("$ref"):
        schema = description.definitions[reference.rpartition("/")[2]]
    if isinstance(value, str) and schema.get("contentEncoding") == "base64":
        try:
            return base64.b64decode(value, validate=True)
        except ValueError:
            raise Invalid(f"{value[:40]!r} stands for bytes, so it must be base64") from None
    if options := schema.get("anyOf"):
        tags = schema.get("discriminator")
        if tags and isinstance(value, dict) and (tagged := tags["mapping"].get(str(value.get(tags["propertyName"])))):
            return from_json(value, {"$ref": tagged}, description)
        kind = _JSON_TYPES.get(type(value))
        for option in options:
            shape = description.definitions[option["$ref"].rpartition("/")[2]] if "$ref" in option else option
            if "anyOf" in shape or shape.get("type") == kind:
                return from_json(value, shape, description)
    if isinstance(value, list):
        fixed, rest = schema.get("prefixItems", ()), schema.get("items") or {}
        return [from_json(item, fixed[i] if i < len(fixed) else rest, description) for i, item in enumerate(value)]
    if isinstance(value, dict):
        named, rest = schema.get("properties", {}), schema.get("additionalProperties") or {}
        rest = rest if isinstance(rest, dict) else {}
        return {key: from_json(item, named.get(key, rest), description) for key, item in value.items()}
    return value
