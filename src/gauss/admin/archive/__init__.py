"""The history of a cluster, from its validators, a stopped home or a backup: to keep, restore, audit or read."""
