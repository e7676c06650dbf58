"""Runs the outer log: the API that applications are written on, their state, sessions and snapshots."""
