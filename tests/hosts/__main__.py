"""python -m tests.hosts governance|distance|distance-short"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.hosts import distance, governance
from tests.hosts.network import ISOLATED

STORIES = {
    "governance": governance.tell,
    "distance": distance.tell,
    "distance-short": partial(distance.tell, short=True),
}

if len(sys.argv) < 2 or sys.argv[1] not in STORIES:
    sys.exit(__doc__)
if sys.argv[2:] != ["--isolated"]:
    os.execvp(ISOLATED[0], [*ISOLATED, sys.executable, "-m", "tests.hosts", sys.argv[1], "--isolated"])
with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
    STORIES[sys.argv[1]](Path(root))
