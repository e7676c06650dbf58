"""What operators do: look at a cluster, change it, and keep copies of it.

with gauss.admin.connect("DIR") as admin:
    admin.reconfigure(add=["v5"], remove=["v1"], engine="dag")
    admin.status()["config"]
"""

from gauss.admin.console import Admin, Result, connect
from gauss.admin.orders import NotApplied
from gauss.admin.plans import Plan

__all__ = ["Admin", "NotApplied", "Plan", "Result", "connect"]
