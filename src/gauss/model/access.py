"""Who may do what. Access changes in place, with no handover."""

from gauss.base import limits
from gauss.base.codec import Count, Key, Record
from gauss.base.crypto import Crypto
from gauss.base.errors import Invalid
from gauss.model.configuration import Member, check_member, check_name, split_address


class Grant(Record, frozen=True):
    """A client key and its role."""

    name: str
    key: Key
    write: bool = True
    prefixes: tuple[str, ...] = ()
    """If any are given, the only keys and event topics that it may touch."""
    methods: tuple[str, ...] = ()
    """If any are given, the only methods that it may call."""


class Operator(Record, frozen=True):
    name: str
    key: Key


class Access(Record, frozen=True):
    operators: tuple[Operator, ...]
    approvals: Count
    """How many operators must sign an order."""
    clients: tuple[Grant, ...] = ()
    followers: tuple[Member, ...] = ()
    moved: tuple[tuple[Key, str], ...] = ()
    """Validators whose address is no longer the one in their configuration."""

    def check(self, crypto: Crypto, known: "Access | None" = None) -> None:
        """Raise `Invalid` unless this can be put in force. Keys that are in `known` are not checked again."""
        if not 1 <= self.approvals <= len(self.operators):
            raise Invalid(f"{self.approvals} approvals cannot come from {len(self.operators)} operator keys")
        if len(self.operators) + len(self.clients) + len(self.followers) > limits.MAX_KEYS:
            raise Invalid(f"at most {limits.MAX_KEYS} client, operator and follower keys can be registered")
        checked = {holder.key for holder in known.operators} | {holder.key for holder in known.clients} if known else ()
        for role, holders in (("operator", self.operators), ("client", self.clients), ("follower", self.followers)):
            if not len({holder.name for holder in holders}) == len({holder.key for holder in holders}) == len(holders):
                raise Invalid(f"two {role}s have the same name or key")
            for holder in holders:
                check_name(holder.name)
                if holder.key not in checked and not crypto.valid_key(holder.key):
                    raise Invalid(f"the key of {role} {holder.name} is not a valid public key")
        for follower in self.followers:
            check_member(follower, crypto)
        for _, address in self.moved:
            split_address(address)
