"""The files that people see: cluster.toml, keys, cards, homes, the saved anchor and pinned application code."""
