"""Keeping up without an engine: vouching for headers, the feed that learners follow, and state transfer."""
