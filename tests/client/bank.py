from dataclasses import dataclass

import gauss


@dataclass(frozen=True)
class Note:
    text: str
    seal: bytes


class Bank(gauss.App):
    balances: gauss.Map[str, int]

    @gauss.command
    def deposit(self, ctx: gauss.Context, account: str, amount: int) -> int:
        """Pay in."""
        if amount <= 0:
            raise gauss.Rejected("amount must be positive")
        self.balances[account] = self.balances.get(account, 0) + amount
        ctx.emit(account, amount)
        return self.balances[account]

    @gauss.query
    def balance(self, ctx: gauss.Context, account: str) -> int:
        return self.balances[account]

    @gauss.query
    def reverse(self, ctx: gauss.Context, notes: list[Note], label: str | None = None) -> list[Note]:
        return [Note(label or note.text[::-1], note.seal[::-1]) for note in notes]
