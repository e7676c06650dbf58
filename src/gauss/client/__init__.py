"""The verifying client: a core that does no I/O, drivers that give it sockets and time, and the API on top."""
