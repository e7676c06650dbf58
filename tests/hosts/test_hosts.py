import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.hosts.network import ISOLATED


def tell(story, *tools):
    for tool in ("unshare", "nsenter", "ip", *tools):
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")
    trial = subprocess.run([*ISOLATED, "ip", "link", "add", "trial", "type", "bridge"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"this user may not make network namespaces: {trial.stderr.strip()}")
    subprocess.run([sys.executable, "-m", "tests.hosts", story], cwd=Path(__file__).parents[2], check=True)


def test_parties_who_share_no_secret_found_a_cluster_admit_a_fifth_and_expel_one():
    tell("governance")


@pytest.mark.timeout(400)
def test_distant_hosts_bear_a_partition_and_change_members_and_engines_on_default_settings():
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        pytest.skip("this user may not make tap devices")
    tell("distance-short", "vde_switch", "wirefilter")
