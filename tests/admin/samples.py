"""States and reports for the tests that need no processes."""

from gauss.base.crypto import ED25519, digest
from gauss.client.core.nodes import Survey
from gauss.folders.configure import make_configuration
from gauss.folders.keys import node_card
from gauss.model.access import Access, Operator
from gauss.model.configuration import AppPin
from gauss.model.control import ControlState
from gauss.model.history import Header
from gauss.wire import Report

APP = AppPin("bank:Bank", "1" * 64)
CLUSTER = digest(b"cluster")
NOW = 1_800_000_000_000


def signer(name):
    return ED25519.signer(digest(name.encode()))


def member(name, seed=None):
    return node_card(name, f"{name}.test:7100", signer(seed or name)).member()


def state_of(validators=4, engine="simplex", **rules):
    config = make_configuration([member(f"v{n + 1}") for n in range(validators)], engine, APP, **rules)
    return ControlState(config, (), Access((Operator("ann", signer("ann").key),), 1))


def report(control, height=10, position=10, **fields):
    header = Header(height, control.config.number, position, NOW, *[bytes(32)] * 5)
    usual = {
        "id": 1,
        "app": APP,
        "upgrade_error": "",
        "state_bytes": 0,
        "pending": 0,
        "checkpoint": 0,
        "floor": 0,
        "connected": tuple(control.config.weights),
        "time": NOW,
        "halted": "",
        "obstacle": "",
        "evidence": (),
        "facts": {},
        "engine": b"",
    }
    return Report(header=header, control=control, **usual | fields)


def survey(config, **reports):
    members = {each.key: each for each in config.members}
    silent = {key: "no answer" for key, each in members.items() if each.name not in reports}
    return Survey(config, {signer(name).key: each for name, each in reports.items()}, silent, members)
