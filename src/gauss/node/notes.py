"""The topics of the notes that a node keeps in its journal."""

from gauss.base.codec import Count, Key, Record, Signature, decoder
from gauss.model.configuration import Configuration
from gauss.model.history import Commit, Link
from gauss.wire import Evidence

LINK = b"link"
"""A verified `Link`. All of them, in order, follow each rebase."""
SIGNATURE = b"signature"
"""A `Seen`: what lets a stopped node prove its last certified state."""
EVIDENCE = b"evidence"
"""An `Evidence` against a member."""
ENGINE = b"engine"
"""The start of the topic of an engine's own records: see `engine_topic`."""
UNAPPLIED = b"unapplied"
"""After an engine's topic: a `Commit` that it had handed over and that the node had not applied."""


class Seen(Record, frozen=True):
    """A peer's signature on this node's own header at that height. It has not been verified."""

    key: Key
    height: Count
    signature: Signature


def engine_topic(config: Configuration) -> bytes:
    return ENGINE + config.epoch.to_bytes(8, "big") + config.instance


def epoch_of(topic: bytes) -> int:
    return int.from_bytes(topic[len(ENGINE) : len(ENGINE) + 8], "big")


decode_commit = decoder(Commit)
decode_link = decoder(Link)
decode_seen = decoder(Seen)
decode_evidence = decoder(Evidence)
