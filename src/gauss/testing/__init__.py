"""Test an application on a cluster that runs the real node and client code in one process, in virtual time."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gauss.testing.cluster import Cluster
    from gauss.testing.determinism import NotDeterministic

__all__ = ["Cluster", "NotDeterministic"]

# Every pytest run imports this package for its plugin, so the simulator is loaded only on first use.
if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'gauss.testing' has no attribute {name!r}")
        return getattr(importlib.import_module("gauss.testing.cluster"), name)
