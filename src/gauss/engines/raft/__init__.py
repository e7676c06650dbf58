"""Raft, after "In Search of an Understandable Consensus Algorithm" by Diego Ongaro and John Ousterhout."""

from gauss.engines.raft.engine import Raft

__all__ = ["Raft"]
