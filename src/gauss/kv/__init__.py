"""The key-value store: the application that a cluster runs unless it is given another."""

from gauss.kv.store import Store
from gauss.model.configuration import AppPin

__all__ = ["STORE_PIN", "Store"]

STORE_PIN = AppPin("gauss.kv:Store", "1")
"""Any change to what the store writes or returns, its messages included, needs a new version."""
