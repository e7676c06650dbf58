"""Nodes as real processes: sockets, disk, clock and signals."""
