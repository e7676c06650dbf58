"""What other validators say that their headers are: the ground for trusting a feed, and for finding divergence."""

from collections.abc import Callable, Collection
from operator import itemgetter

from gauss import wire
from gauss.model.chain import Chain
from gauss.model.configuration import Configuration
from gauss.sync.history import History

WINDOW = 4 * wire.MAX_IDS
"""Claims are kept for this many heights above our own."""


class Witness:
    def __init__(
        self, history: History, chain: Chain, peers: wire.Peers, keep: Callable[[bytes, int, bytes], None]
    ) -> None:
        """`keep(key, height, signature)` stores a peer's signature on one of our own headers."""
        self._history, self._chain, self._peers, self._keep = history, chain, peers, keep
        self._ahead: dict[int, dict[bytes, tuple[bytes, bytes]]] = {}
        self.differs: dict[bytes, int] = {}
        """For each peer whose headers are not ours, the first height where that was seen."""
        self.heights: dict[bytes, int] = {}

    def reached(self, peer: bytes, height: int) -> None:
        if height >= self.heights.get(peer, 0):
            self.heights[peer] = height

    def hear(self, peer: bytes, vouch: wire.Vouch) -> None:
        own, last = self._history.height, vouch.first + len(vouch.headers) - 1
        self.reached(peer, last)
        for height, digest in enumerate(vouch.headers, vouch.first):
            signature = vouch.signature if height == last else b""
            if height <= own:
                self._compare(peer, height, digest, signature)
            elif height <= own + WINDOW:
                self._ahead.setdefault(height, {}).setdefault(peer, (digest, signature))

    def advanced(self) -> None:
        """Call after each new header of our own."""
        if claims := self._ahead.pop(self._history.height, None):
            for peer, (digest, signature) in claims.items():
                self._compare(peer, self._history.height, digest, signature)

    def jumped(self) -> None:
        self._ahead = {height: claims for height, claims in self._ahead.items() if height > self._history.height}

    def vouched(self, config: Configuration, height: int, digest: bytes) -> bool:
        """Whether f+1 say that this is the header at a height above our own, at which `config` is in force."""
        agreeing = [peer for peer, claim in self._ahead.get(height, {}).items() if claim[0] == digest]
        return config.vouches(agreeing) or self._chain.vouched(config.number + 1, height, agreeing) is not None

    def head(self, config: Configuration) -> int | None:
        """A height that some correct validator has reached, or None if too few have spoken."""
        # Those who sign a link and leave announce nothing more, so the link must speak for them.
        heads = [link.header.height for link in self._chain.after(config.number)[-1:]]
        for witnesses in (config, self._chain.newest):
            weight = 0
            for peer, height in sorted(self.heights.items(), key=itemgetter(1), reverse=True):
                if (weight := weight + witnesses.weights.get(peer, 0)) > witnesses.liars:
                    heads.append(height)
                    break
        return max(heads, default=None)

    def overruled_at(self, config: Configuration) -> int | None:
        """The height from which so many differ from us that not all of them can be at fault."""
        differing: list[bytes] = []
        for peer, height in sorted(self.differs.items(), key=lambda item: item[1]):
            differing.append(peer)
            if config.overrules(differing):
                return height
        return None

    def retain(self, peers: Collection[bytes]) -> None:
        self.heights = {peer: height for peer, height in self.heights.items() if peer in peers}
        self.differs = {peer: height for peer, height in self.differs.items() if peer in peers}

    def _compare(self, peer: bytes, height: int, digest: bytes, signature: bytes) -> None:
        if (own := self._history.recent(height)) is None:
            return
        if own == digest:
            if signature:
                self._keep(peer, height, signature)
        elif peer not in self.differs:
            self.differs[peer] = height
            # Whichever of us is wrong can then prove the last state that we share, and export it.
            if shared := self._history.vouch(max(height - 1, 0), height - 1):
                self._peers.send((peer,), shared)
