"""Authenticated connections that carry messages, for nodes and clients alike, on any asyncio loop."""

from gauss.net.hub import Handler, Hub, raise_file_limit

__all__ = ["Handler", "Hub", "raise_file_limit"]
