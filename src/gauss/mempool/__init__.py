"""Entries on their way to the log: those that wait here, and those that must be fetched."""
