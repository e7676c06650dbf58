"""Sets must iterate alike wherever an application runs, and Python takes its hash seed only at the start."""

import os
import sys


def fix_hash_seed() -> None:
    """Start this command again under the nodes' seed, unless it already has it. Call it before doing anything."""
    if sys.flags.hash_randomization:
        command = [sys.executable, "-P", "-m", "gauss", *sys.argv[1:]]
        os.execve(sys.executable, command, os.environ | {"PYTHONHASHSEED": "0"})
