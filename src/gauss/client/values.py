"""What the client hands to its user."""

from typing import Any, Literal

import msgspec

from gauss.base.codec import decoder
from gauss.base.errors import GaussError, Invalid, Malformed
from gauss.client.core.core import decode_any
from gauss.kv.types import Item
from gauss.model import batches

decode_item = decoder(Item | None)


class Change(msgspec.Struct, frozen=True):
    """A key was written, or deleted if `value` is None. The changes of one command share a revision."""

    key: str
    value: bytes | None
    revision: int
    index: int
    lease: int

    @classmethod
    def of(cls, event: batches.Event) -> "Change":
        try:
            item = decode_item(event.data)
        except Malformed:
            raise Invalid("this application is not the key-value store; follow it with `events`") from None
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
