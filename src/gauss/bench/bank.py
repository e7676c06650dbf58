"""A user's application, for timing the App API."""

import gauss


class Bank(gauss.App):
    balances: gauss.Map[str, int]

    @gauss.command
    def deposit(self, ctx: gauss.Context, account: str, amount: int) -> int:
        if amount <= 0:
            raise gauss.Rejected("amount must be positive")
        self.balances[account] = balance = self.balances.get(account, 0) + amount
        return balance
