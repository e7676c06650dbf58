"""What Raft members send and store. Every message begins with its sender's term."""

from typing import Annotated

from msgspec import Meta

from gauss.base.codec import Count, Digest, Key
from gauss.engine import Record, decoder

MAX_SLOT_ENTRIES = 4096
MAX_APPEND_SLOTS = 16


class Slot(Record, frozen=True):
    """One index of the log, which becomes one commit."""

    term: Count
    time: Count
    entries: Annotated[tuple[Digest, ...], Meta(max_length=MAX_SLOT_ENTRIES)]


class Append(Record, frozen=True, tag=0):
    term: Count
    previous: Count
    previous_term: Count
    slots: Annotated[tuple[Slot, ...], Meta(max_length=MAX_APPEND_SLOTS)]
    committed: Count
    round_trip_ms: Count
    """How long the leader's commits take, from which followers set their timeouts."""


class Ack(Record, frozen=True, tag=1):
    term: Count
    matched: Count
    asks: bool = False
    """It wants what follows `matched`, or at least a sign of life."""


class Resigned(Record, frozen=True, tag=2):
    """The sender does not lead in this term, and never will again."""

    term: Count


class Canvass(Record, frozen=True, tag=3):
    term: Count
    last_term: Count
    last: Count
    binding: bool
    """A request for a vote in `term`. Otherwise a pre-vote: would the receiver vote in the next term?"""


class Grant(Record, frozen=True, tag=4):
    term: Count
    binding: bool


class Ballot(Record, frozen=True, tag=5):
    term: Count
    vote: Key | None


class Written(Record, frozen=True, tag=6):
    """It replaces the log from its index on."""

    index: Count
    slot: Slot


class Base(Record, frozen=True, tag=7):
    """The log starts afresh after this committed index."""

    index: Count
    term: Count


Message = Append | Ack | Resigned | Canvass | Grant

decode_message = decoder(Message)
decode_stored = decoder(Ballot | Written | Base)
decode_term = decoder(int)
