"""What describes and certifies a checkpoint."""

from gauss.base.codec import Count, Digest, Record, decoder, encode
from gauss.model.control import ControlState
from gauss.model.history import Commit, Header, Signatures


class Manifest(Record, frozen=True):
    """The whole replicated state at one height. It is named by the digest of its encoding."""

    header: Header
    control: ControlState
    commit: Commit | None
    """The running engine's last, with its resume point."""
    parts: tuple[Digest, ...]
    """The digests of the executor's snapshot, part by part."""


class Certificate(Record, frozen=True):
    """Signatures on a manifest. They may be too few yet."""

    height: Count
    config: Count
    manifest: Digest
    signatures: Signatures


def checkpoint_statement(height: int, config: int, manifest: bytes) -> bytes:
    """What validators sign. A joiner chooses by height before it has the manifest, so that is covered too."""
    return encode((height, config, manifest))


decode_manifest = decoder(Manifest)
