"""A client with a registered key that keeps none of the rules."""

from collections.abc import Sequence
from random import Random
from typing import TYPE_CHECKING

from gauss import wire
from gauss.base.codec import encode
from gauss.base.crypto import Signer
from gauss.model.batches import Batch
from gauss.model.entries import BATCH, CONTROL, HEAD_BYTES, seal
from gauss.model.orders import Approved, Ready
from gauss.sim.network import Port

if TYPE_CHECKING:
    from gauss.sim.cluster import Cluster


class Rogue:
    def __init__(self, cluster: "Cluster", signer: Signer) -> None:
        self._cluster, self._signer = cluster, signer
        self._random = Random(cluster.random.getrandbits(64))
        self.port = Port(cluster.network, "rogue", signer.key, None, self)
        self.tricks = (self.forge, self.leave_gap, self.conflict, self.whisper, self.flood, self.babble)
        self.follow()

    def follow(self) -> None:
        """Dial the present validators."""
        self.port.dial({member.key: (member.address,) for member in self._cluster.config.members})

    def forge(self) -> None:
        """A batch with a bad signature, over its author's own connection."""
        entry = self._batch(self._session(), 0)
        self._send([entry[: HEAD_BYTES - 1] + bytes([entry[HEAD_BYTES - 1] ^ 1]) + entry[HEAD_BYTES:]])

    def leave_gap(self) -> None:
        session = self._session()
        self._send([self._batch(session, sequence) for sequence in (3, 0, 2)])

    def conflict(self) -> None:
        """Another batch with the same number for each validator."""
        session = self._session()
        for connection in self.port.ends:
            self._send([self._batch(session, 0), self._batch(session, 1)], [connection])

    def whisper(self) -> None:
        """A batch for one validator alone, so that the others must get it from that one."""
        if self.port.ends:
            self._send([self._batch(self._session(), 0)], [self._random.choice(list(self.port.ends))])

    def flood(self, batches: int = 40, size: int = 100, first: int = 0) -> None:
        """Many batches at once. Those from a `first` above 0 can never run."""
        session = self._session()
        self._send([self._batch(session, first + sequence, size) for sequence in range(batches)])

    def babble(self) -> None:
        """What only validators or operators may say, a batch that does not decode, and what nobody says."""
        notary, attempt = self._cluster.notary, self._cluster.ledger.state.attempt
        claims = (Ready(attempt.config.attempt if attempt else bytes(16)), Approved(b"\x90", ()))
        body = encode(Batch(self._session(), 0, 0, (), memoryview(b"\x01")))
        self._send([seal(notary, self._signer, BATCH, body)])
        self._send([seal(notary, self._signer, CONTROL, encode(claim)) for claim in claims])
        for connection in self.port.ends:
            self.port.send(connection, [encode(wire.Follow(0, True)), self._random.randbytes(20)])

    def opened(self, connection: int, key: bytes, is_node: bool, guide: bool) -> None:
        pass

    def received(self, connection: int, messages: Sequence[bytes]) -> None:
        pass

    def closed(self, connection: int) -> None:
        pass

    def _session(self) -> bytes:
        return self._cluster.clock.time.to_bytes(8, "big") + self._random.randbytes(8)

    def _batch(self, session: bytes, sequence: int, size: int = 8) -> bytes:
        calls = encode([("put", {"key": "rogue", "value": self._random.randbytes(size)}, None)])
        return seal(
            self._cluster.notary, self._signer, BATCH, encode(Batch(session, sequence, 0, (), memoryview(calls)))
        )

    def _send(self, entries: Sequence[bytes], connections: Sequence[int] | None = None) -> None:
        for connection in self.port.ends if connections is None else connections:
            for entry in entries:
                self.port.send(connection, [encode(wire.Submit(entry))])
