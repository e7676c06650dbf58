"""A cap on this process's memory, so that a blow-up is a failure and not a slow machine."""

import resource
from contextlib import contextmanager
from pathlib import Path

_STATM = Path("/proc/self/statm")


@contextmanager
def memory_cap(more=768 << 20):
    """Allow this much address space beyond what is in use. Only Linux enforces it."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    if _STATM.exists() and before[0] == resource.RLIM_INFINITY:
        used = int(_STATM.read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + more, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
