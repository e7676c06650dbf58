"""Simplex, after "Simplex Consensus: A Simple and Fast Consensus Protocol" by Benjamin Chan and Rafael Pass."""

from gauss.engines.simplex.engine import Simplex

__all__ = ["Simplex"]
