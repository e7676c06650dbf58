"""A node's store: the journal and the checkpoints, on any `Disk`."""
