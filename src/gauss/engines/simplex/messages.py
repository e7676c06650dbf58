"""What Simplex members send, sign and store."""

from typing import Annotated

from msgspec import Meta

from gauss.base.codec import Count, Digest, Key, Signature
from gauss.base.limits import MAX_MEMBERS
from gauss.engine import Record, decoder, digest, encode

VOTE = b"vote"
NULLIFY = b"nullify"

MAX_BLOCK_ENTRIES = 4096
MAX_FETCHED_BLOCKS = 16
MAX_FORWARDED_VIEWS = 64

Signatures = Annotated[tuple[tuple[Key, Signature], ...], Meta(max_length=MAX_MEMBERS)]


class Ref(Record, frozen=True):
    """Names a block. Its encoding is what a vote signs, and a commit's resume point."""

    view: Count
    digest: Digest


GENESIS = Ref(0, bytes(32))


class Block(Record, frozen=True):
    view: Count
    parent: Ref
    time: Count
    entries: Annotated[tuple[Digest, ...], Meta(max_length=MAX_BLOCK_ENTRIES)]

    def ref(self) -> Ref:
        return Ref(self.view, digest(encode(self)))


class Proposal(Record, frozen=True, tag=0):
    """A block with a vote for it: the leader's on the wire, a member's own in its records."""

    block: Block
    signature: Signature


class Vote(Record, frozen=True, tag=1):
    block: Ref
    signature: Signature


class Nullify(Record, frozen=True, tag=2):
    view: Count
    signature: Signature


class Finalize(Record, frozen=True, tag=3):
    """Unsigned: it is never forwarded, and the link names its sender."""

    block: Ref


class Notarization(Record, frozen=True, tag=4):
    block: Ref
    signatures: Signatures


class Nullification(Record, frozen=True, tag=5):
    view: Count
    signatures: Signatures


class Status(Record, frozen=True, tag=6):
    """Where the sender stands. It asks for whatever the receiver has beyond that."""

    committed: Count
    tip: Count
    lacks: Count
    """The first view for which it needs a certificate."""
    is_answer: bool = False


class Fetch(Record, frozen=True, tag=7):
    """Asks for a block and its ancestors in views after `committed`."""

    block: Ref
    committed: Count


class Blocks(Record, frozen=True, tag=8):
    """Each is the parent of the one before."""

    blocks: Annotated[tuple[Block, ...], Meta(max_length=MAX_FETCHED_BLOCKS)]


Stored = Proposal | Nullify | Notarization | Nullification
Message = Stored | Vote | Finalize | Status | Fetch | Blocks

decode_messages = decoder(list[Message])
decode_stored = decoder(Stored)
decode_ref = decoder(Ref)
