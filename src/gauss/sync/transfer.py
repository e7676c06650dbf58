"""Fetches one certified checkpoint, part by part, from all who hold it."""

from collections import Counter, deque
from collections.abc import Callable

from gauss import wire
from gauss.base.crypto import digest
from gauss.model.checkpoints import Certificate, Manifest, decode_manifest
from gauss.storage.checkpoints import CheckpointStore, Receiver
from gauss.sync.offers import Offers

PATIENCE = 2.0
_IN_FLIGHT_PER_PEER = 2
"""So few that a validator's clients never wait behind more than a moment's copying."""
_MAX_EARLY = 32
"""Parts that come this little ahead of their turn wait in memory. Others are read back from the disk."""


class Transfer:
    def __init__(
        self,
        certificate: Certificate,
        store: CheckpointStore,
        offers: Offers,
        peers: wire.Peers,
        load: Callable[[bytes], None],
    ) -> None:
        """`load` is given each verified part, in order."""
        self.certificate = certificate
        self.manifest: Manifest | None = None
        self._store, self._offers, self._peers, self._load = store, offers, peers, load
        self._receiver: Receiver | None = None
        self._unasked: deque[int | None] = deque([None])
        self._asked: dict[int | None, tuple[bytes, float]] = {}
        self._absent: set[int] = set()
        self._early: dict[int, bytes] = {}
        self._loaded = 0
        self._finished = False
        self._strikes: Counter[bytes] = Counter()

    @property
    def stranded(self) -> bool:
        """Whether parts are missing that nobody offers any more."""
        return bool(self._unasked) and not self._asked and not self._holders()

    @property
    def complete(self) -> bool:
        return self._finished and self.certificate.height in self._store.heights()

    def on_part(self, peer: bytes, part: wire.Part) -> None:
        if part.height != self.certificate.height or self._asked.get(part.index, (None,))[0] != peer:
            return
        del self._asked[part.index]
        if part.data is None or not self._take(part.index, part.data):
            self._offers.withdraw(peer, self.certificate)
            self._unasked.appendleft(part.index)

    def work(self, now: float) -> bool:
        """Ask for what is missing and load one part. Return whether more can be done at once."""
        for index, (peer, since) in list(self._asked.items()):
            if now - since > PATIENCE * (1 + self._strikes[peer]) or not self._peers.connected(peer):
                self._strikes[peer] += 1
                self._offers.withdraw(peer, self.certificate)
                del self._asked[index]
                self._unasked.appendleft(index)
        busy = Counter(peer for peer, _ in self._asked.values())
        for peer in self._holders():
            for _ in range(min(_IN_FLIGHT_PER_PEER - busy[peer], len(self._unasked))):
                index = self._unasked.popleft()
                self._asked[index] = (peer, now)
                self._peers.send((peer,), wire.WantPart(self.certificate.height, index))
        if self.manifest is None or self._receiver is None or self._finished or self._loaded in self._absent:
            return False
        if self._loaded < len(self.manifest.parts):
            self._load(self._early.pop(self._loaded, b"") or self._receiver.part(self._loaded))
            self._loaded += 1
        else:
            self._receiver.finish()
            self._finished = True
        return True

    def abandon(self) -> None:
        if self._receiver and not self._finished:
            self._receiver.abandon()

    def _holders(self) -> list[bytes]:
        """Those who have stalled are used only when there is nobody better."""
        holders = [peer for peer in self._offers.holders(self.certificate) if self._peers.connected(peer)]
        fewest = min((self._strikes[peer] for peer in holders), default=0)
        return [peer for peer in holders if self._strikes[peer] == fewest]

    def _take(self, index: int | None, data: bytes) -> bool:
        if index is None:
            return self._take_manifest(data)
        if self._receiver is None or not self._receiver.add(index, data):
            return False
        self._absent.discard(index)
        if index < self._loaded + _MAX_EARLY:
            self._early[index] = data
        return True

    def _take_manifest(self, data: bytes) -> bool:
        if digest(data) != self.certificate.manifest:
            return False
        self.manifest, self._receiver = decode_manifest(data), self._store.receive(data)
        self._absent = set(self._receiver.missing)
        self._unasked.extend(sorted(self._absent))
        return True
