"""Gets the journal's next segment ready in the background.

Syncing blocks that were written before is several times quicker than syncing a file that has grown, which waits for
the file system's own journal. So a segment is a pruned one, or else a file full of zeros.
"""

from gauss.storage import segment
from gauss.storage.disk import Disk, Publication, Task, publish
from gauss.storage.segment import Label

_FRESH = "spare"
_HURRIED = "segment.new"


class Spares:
    def __init__(self, disk: Disk, owner: bytes, number: int) -> None:
        self._disk = disk
        self._owner = owner
        self._number = number
        self._free: list[str] = []
        self._filling: tuple[str, Task] | None = None
        self._naming: tuple[Label, Publication] | None = None
        self.ready: Label | None = None
        self.keep = 8
        """How many pruned files are worth keeping."""
        self.recycle([name for name in disk.names() if name == _FRESH])

    def recycle(self, names: list[str]) -> None:
        """Take files that are durably known to be pruned."""
        self._free += names

    def prepare(self, size: int) -> None:
        if self.ready or self._filling or self._naming:
            return
        if not self._free:
            self._disk.create(_FRESH)
            self._free.append(_FRESH)
        name = self._free.pop()
        self._filling = name, self._disk.fill_later(name, size)

    def poll(self) -> bool:
        """Move on, and say whether anything is unfinished."""
        if self._filling and self._filling[1].done():
            name, self._filling = self._filling[0], None
            label = segment.write_label(self._disk, name, self._owner, self._number)
            self._naming = label, Publication(self._disk, name, segment.name_of(self._number), self._disk.size(name))
        elif self._naming and self._naming[1].done():
            self.ready, self._naming = self._naming[0], None
        elif len(self._free) > self.keep:
            self._disk.delete(self._free.pop(0))
        return bool(self._filling or self._naming) or len(self._free) > self.keep

    def take(self) -> Label:
        """The next segment, durably labelled and named. If none is ready it is an empty file."""
        if self.ready:
            label = self.ready
        elif self._naming:
            label = self._naming[0]
            self._naming[1].force()
        else:
            label = make_segment(self._disk, self._owner, self._number)
        self.ready = self._naming = None
        self._number += 1
        return label


def make_segment(disk: Disk, owner: bytes, number: int) -> Label:
    disk.create(_HURRIED)
    label = segment.write_label(disk, _HURRIED, owner, number)
    publish(disk, _HURRIED, segment.name_of(number))
    return label
