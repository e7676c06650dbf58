"""Hosts in network namespaces, on a switch that can delay and partition them.

The process that makes them has a namespace of its own with no way out, and is the host named "desk".
"""

import os
import socket
import subprocess
import time
from pathlib import Path

from tests.support.cluster import wait_until

DESK = "desk"

ISOLATED = [
    "unshare",
    *(["--map-root-user"] if os.geteuid() else []),
    *["--net", "--mount-proc", "--pid", "--fork", "--kill-child"],
]
"""Runs a command in new namespaces. When it ends, so do all its processes, hosts and links."""


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


class Network:
    def __init__(self, names, folder: Path, delay_ms=0):
        """Each host's link to the switch is delayed by `delay_ms` in both directions."""
        routes = subprocess.check_output(["ip", "route", "show", "table", "all"])
        assert os.getpid() == 1 and not routes, "this must run in namespaces of its own"
        self.addresses = {name: f"10.77.0.{number}" for number, name in enumerate([DESK, *names], 1)}
        self._folder = folder
        self._holders, self._uplinks, self._filters = {}, {}, []
        ip("link set lo up")
        for switch in ("main", "island"):
            ip(f"link add {switch} up type bridge")
        for name in self.addresses:
            self._add_host(name)
            self._uplinks[name] = self._delay(name, delay_ms) if delay_ms else f"port-{name}"
        self.heal()

    def inside(self, name):
        """What to put before a command to run it on a host."""
        return [] if name == DESK else ["nsenter", f"--net=/proc/{self._holders[name].pid}/ns/net"]

    def cut_off(self, *names):
        """These hosts reach only each other. Nobody is told: packets just vanish."""
        for name in names:
            ip(f"link set {self._uplinks[name]} master island")

    def heal(self):
        for uplink in self._uplinks.values():
            ip(f"link set {uplink} master main up")

    def round_trip(self, name):
        """Seconds from the desk to a host and back: the time that it takes to refuse a connection."""
        times = []
        for _ in range(5):
            with socket.socket() as probe:
                probe.settimeout(10)
                began = time.monotonic()
                probe.connect_ex((self.addresses[name], 9))
                times.append(time.monotonic() - began)
        return sorted(times)[2]

    def _add_host(self, name):
        ip(f"link add port-{name} up type veth peer name eth-{name}")
        if name != DESK:
            holder = self._holders[name] = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
            wait_until(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
            ip(f"link set eth-{name} netns {holder.pid}")
        setup = f"link set lo up\nlink set eth-{name} up\naddress add {self.addresses[name]}/24 dev eth-{name}\n"
        subprocess.run([*self.inside(name), "ip", "-batch", "-"], input=setup.encode(), check=True)

    def _delay(self, name, delay_ms):
        """Pass a host's link through wirefilter, which needs no support from the kernel. Returns its far end."""
        near, far, hub = f"near-{name}", f"far-{name}", self._folder / f"hub-{name}"
        ip(f"link add stub-{name} up type bridge")
        for tap in (near, far):
            ip(f"tuntap add {tap} mode tap")
        for link in (near, f"port-{name}"):
            ip(f"link set {link} master stub-{name} up")
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run(["vde_switch", "--daemon", "--hub", "--tap", near, "--sock", hub], check=True, **quiet)
        wait_until((hub / "ctl").exists, "the hub")
        command = ["wirefilter", "-v", f"{hub}:tap://{far}", "-d", str(delay_ms)]
        self._filters.append(subprocess.Popen(command, stdin=subprocess.PIPE, **quiet))
        return far
