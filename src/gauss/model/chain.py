"""The chain of configurations, from a trusted anchor through verified links."""

from collections.abc import Collection, Container, Iterator

from gauss.base.crypto import Notary
from gauss.base.errors import Unverified
from gauss.model.configuration import Configuration
from gauss.model.history import HEADER, Link, Signatures


def signers(
    notary: Notary, members: Container[bytes], purpose: bytes, data: bytes, signatures: Signatures
) -> set[bytes]:
    """The members whose signature on `data` is good. Each key is tried once."""
    return {
        key
        for key, signature in dict(signatures).items()
        if key in members and notary.verify(key, purpose, data, signature)
    }


def check_link(notary: Notary, ended: Configuration, link: Link) -> None:
    header = link.header
    if header.config != ended.number or link.config.number != ended.number + 1:
        raise Unverified(f"the link does not follow configuration {ended.number}")
    if header.successor != link.config.digest:
        raise Unverified(f"the last header of configuration {ended.number} names another successor")
    # Links are kept, passed on and put in the log as they are, so padding would make them too large to send.
    if len(link.signatures) > len(ended.members):
        raise Unverified(f"the link has more signatures than configuration {ended.number} has members")
    if not ended.is_quorum(signers(notary, ended.weights, HEADER, header.digest(), link.signatures)):
        raise Unverified(f"the link is not signed by a quorum of configuration {ended.number}")


class Chain:
    def __init__(self, notary: Notary, anchor: Configuration) -> None:
        self.notary = notary
        self.anchor = anchor
        self.newest = anchor
        self.links: list[Link] = []

    def extend(self, link: Link) -> bool:
        """Add the link if it is the next one, and say whether it was. Raises `Unverified` for a forgery."""
        if link.config.number != self.newest.number + 1:
            return False
        check_link(self.notary, self.newest, link)
        self.adopt(link)
        return True

    def adopt(self, link: Link) -> None:
        """Add the next link, verified earlier."""
        self.links.append(link)
        self.newest = link.config

    def config(self, number: int) -> Configuration:
        offset = number - self.anchor.number
        return self.links[offset - 1].config if offset else self.anchor

    def after(self, number: int) -> list[Link]:
        """The links to the configurations after this one."""
        return self.links[max(0, number - self.anchor.number) :]

    def witnesses(self, number: int, height: int) -> Iterator[Configuration]:
        """The configurations whose word counts for a height of configuration `number`: that one and all later.

        Later members have executed the height too. Retired ones are not heard past their link.
        """
        for later in range(max(number, self.anchor.number), self.newest.number):
            if height <= self.links[later - self.anchor.number].header.height:
                yield self.config(later)
        if number <= self.newest.number:
            yield self.newest

    def vouched(self, number: int, height: int, keys: Container[bytes]) -> Configuration | None:
        """The first configuration of which f+1 are among `keys`, all of whom say the same about this height."""
        return next((config for config in self.witnesses(number, height) if config.vouches(keys)), None)

    def certified(
        self, number: int, height: int, purpose: bytes, data: bytes, signatures: Signatures
    ) -> Configuration | None:
        """As `vouched`, for signatures that are yet to be checked."""
        members: Collection[bytes] = {key for config in self.witnesses(number, height) for key in config.weights}
        return self.vouched(number, height, signers(self.notary, members, purpose, data, signatures))
