"""What a built-in engine's message commits its sender to. A correct member gives each slot one value, for ever."""

from collections.abc import Callable, Hashable, Iterable, Iterator

from gauss.engines.raft import messages as raft
from gauss.engines.simplex import messages as simplex
from gauss.sim import dag_checks

Statement = tuple[Hashable, Hashable]


def _simplex(data: bytes) -> Iterator[Statement]:
    for item in simplex.decode_messages(data):
        match item:
            case simplex.Proposal():
                yield ("the vote in view", item.block.view), item.block.ref().digest
            case simplex.Vote():
                yield ("the vote in view", item.block.view), item.block.digest
            case simplex.Finalize():
                yield ("the end of view", item.block.view), item.block.digest
            case simplex.Nullify():
                yield ("the end of view", item.view), "nullify"


def _raft(data: bytes) -> Iterator[Statement]:
    if isinstance(item := raft.decode_message(data), raft.Append):
        for index, slot in enumerate(item.slots, item.previous + 1):
            yield ("the slot of term and index", slot.term, index), slot


STATEMENTS: dict[str, Callable[[bytes], Iterable[Statement]]] = {
    "simplex": _simplex,
    "raft": _raft,
    "dag": dag_checks.statements,
}
