"""A ledger that several organisations share. Each has a key, and no one of them has to be trusted to keep the books."""

from dataclasses import dataclass

import gauss

ISSUER = "treasury"


@dataclass
class Account:
    owner: str
    balance: int = 0


@dataclass(frozen=True)
class Transfer:
    source: str
    target: str
    amount: int
    time: int


class Ledger(gauss.App):
    accounts: gauss.Map[str, Account]
    transfers: gauss.Map[int, Transfer]
    issued: gauss.Value[int]

    @gauss.command
    def open(self, ctx: gauss.Context, account: str) -> None:
        """Open an account that belongs to the caller."""
        if account in self.accounts:
            raise gauss.Rejected(f"{account} is taken")
        self.accounts[account] = Account(ctx.caller)

    @gauss.command
    def issue(self, ctx: gauss.Context, account: str, amount: int) -> int:
        """Create money. Only the treasury may."""
        if ctx.caller != ISSUER:
            raise gauss.Rejected(f"only {ISSUER} may issue")
        self._credit(account, amount)
        self.issued.set(self.issued.get(0) + amount)
        return self.accounts[account].balance

    @gauss.command
    def transfer(self, ctx: gauss.Context, source: str, target: str, amount: int) -> int:
        """Pay from one of the caller's accounts. Returns the transfer's number."""
        payer = self._owned(ctx, source)
        payer.balance -= amount
        if payer.balance < -self._overdraft(source):
            raise gauss.Rejected(f"{source} cannot pay {amount}")  # This also undoes the line above.
        self._credit(target, amount)
        self.transfers[ctx.position] = record = Transfer(source, target, amount, ctx.time)
        ctx.emit(f"paid/{target}", record)
        return ctx.position

    @gauss.query
    def balance(self, ctx: gauss.Context, account: str) -> int:
        return self._find(account).balance

    @gauss.query
    def history(self, ctx: gauss.Context, after: int = 0) -> dict[int, Transfer]:
        """The next hundred transfers, by number."""
        return dict(item for item, _ in zip(self.transfers.scan(after + 1), range(100), strict=False))

    @gauss.query
    def balanced(self, ctx: gauss.Context) -> bool:
        """Whether the accounts add up to what was issued."""
        return sum(account.balance for account in self.accounts.values()) == self.issued.get(0)

    def _find(self, account: str) -> Account:
        if account not in self.accounts:
            raise gauss.Rejected(f"there is no account {account}")
        return self.accounts[account]

    def _owned(self, ctx: gauss.Context, account: str) -> Account:
        if (found := self._find(account)).owner != ctx.caller:
            raise gauss.Rejected(f"{account} belongs to {found.owner}")
        return found

    def _credit(self, account: str, amount: int) -> None:
        if amount <= 0:
            raise gauss.Rejected("the amount must be positive")
        self._find(account).balance += amount

    def _overdraft(self, account: str) -> int:
        return 0


class LedgerWithCredit(Ledger):
    """The second version: accounts may be overdrawn, up to a limit that the treasury sets."""

    limits: gauss.Map[str, int]

    def migrate(self, ctx: gauss.Context) -> None:
        """Each account starts with a limit of a tenth of its balance."""
        for name, account in self.accounts.items():
            self.limits.setdefault(name, max(account.balance, 0) // 10)

    @gauss.command
    def set_limit(self, ctx: gauss.Context, account: str, limit: int) -> None:
        if ctx.caller != ISSUER:
            raise gauss.Rejected(f"only {ISSUER} may set limits")
        if limit < 0:
            raise gauss.Rejected("the limit cannot be negative")
        self._find(account)
        self.limits[account] = limit

    @gauss.query
    def limit(self, ctx: gauss.Context, account: str) -> int:
        return self._overdraft(account)

    def _overdraft(self, account: str) -> int:
        return self.limits.get(account, 0)
