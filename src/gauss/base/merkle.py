"""Merkle trees over 32-byte leaves. A leaf must be the hash of something that does not begin with `_INNER`."""

from collections.abc import Sequence

from gauss.base.crypto import digest

_INNER = b"\x01"
_EMPTY = bytes(32)


def leaf(data: bytes) -> bytes:
    return digest(b"\x00" + data)


def root(leaves: Sequence[bytes]) -> bytes:
    while len(leaves) > 1:
        leaves = _parents(leaves)
    return leaves[0] if leaves else _EMPTY


def path(leaves: Sequence[bytes], index: int) -> tuple[tuple[bool, bytes], ...]:
    """The siblings from a leaf up to the root, each with whether it stands on the left."""
    siblings = []
    while len(leaves) > 1:
        if index ^ 1 < len(leaves):
            siblings.append((bool(index & 1), leaves[index ^ 1]))
        leaves, index = _parents(leaves), index // 2
    return tuple(siblings)


def climb(node: bytes, siblings: Sequence[tuple[bool, bytes]]) -> bytes:
    """The root that a leaf and its path lead to."""
    for on_left, sibling in siblings:
        node = digest(_INNER + sibling + node if on_left else _INNER + node + sibling)
    return node


def _parents(level: Sequence[bytes]) -> list[bytes]:
    parents = [digest(_INNER + level[i] + level[i + 1]) for i in range(0, len(level) - 1, 2)]
    if len(level) % 2:
        parents.append(level[-1])
    return parents
