"""Parties on separate hosts. Each has a folder of its own, and they exchange only public files."""

import json
import shutil
from contextlib import contextmanager

import gauss
from gauss.runtime.local import LocalCluster
from tests.hosts.network import DESK
from tests.support.cluster import PATIENCE, agreed, run_gauss


class Party:
    """Its folder holds its keys, what it was sent, and its node's home, `node`."""

    def __init__(self, name, host, network, root):
        self.name, self.host, self.folder = name, host, root / name
        self._network = network
        self.folder.mkdir()
        self.nodes = LocalCluster(self.folder)

    def gauss(self, *arguments, **options):
        return run_gauss(*arguments, cwd=self.folder, prefix=self._network.inside(self.host), **options)

    def json(self, *arguments, **options):
        return json.loads(self.gauss(*arguments, "--json", **options).stdout)

    def send(self, file, receiver, name=None):
        text = (self.folder / file).read_text()
        for key in self.folder.rglob("*.key"):
            assert key.read_text().split('"')[1] not in text
        return shutil.copy(self.folder / file, receiver.folder / (name or file))

    def make_home(self, receiver):
        """Returns the path of the receiver's copy of the card."""
        self.gauss("home", "node", "--name", self.name, "--address", f"{self._network.addresses[self.host]}:7100")
        return self.send("node/card.toml", receiver, f"node-{self.name}.toml")

    def make_key(self, file, role, receiver):
        self.gauss("keygen", f"{file}.key", "--name", self.name, "--role", role)
        return self.send(f"{file}.card.toml", receiver, f"{role}-{self.name}.toml")

    def join(self, sender, cluster):
        sender.send("cluster.toml", self)
        self.gauss("adopt", "cluster.toml", "node", "--id", cluster)
        self.nodes.start(wait=False, prefix=self._network.inside(self.host))


class Federation:
    """The desk gathers the cards. It holds a client's key, and an operator's only if the parties hold none."""

    def __init__(self, network, root):
        self.network, self._root = network, root
        self.parties = {}
        self.desk = Party(DESK, DESK, network, root)

    def found(self, hosts, approvals=None):
        founders = [self._party(host, host) for host in hosts]
        cards = [party.make_home(self.desk) for party in founders]
        cards += [party.make_key("admin", "operator", self.desk) for party in (founders if approvals else [self.desk])]
        cards += [self.desk.make_key("client", "client", self.desk)]
        self.cluster = self.desk.json("found", ".", *cards, "--approvals", approvals or 1)["cluster"]
        for party in founders:
            party.join(self.desk, self.cluster)
        return founders

    def newcomer(self, name, host, sponsor):
        """Start one more party's node, and return the sponsor's copy of its card."""
        party = self._party(name, host)
        card = party.make_home(sponsor)
        party.join(sponsor, self.cluster)
        return card

    def connect(self):
        return gauss.connect(self.desk.folder, timeout=PATIENCE)

    def agree(self):
        return agreed(lambda: self.desk.json("status", status=None))

    @contextmanager
    def showing_logs_on_failure(self):
        try:
            yield self
        except BaseException:
            for name, party in self.parties.items():
                if party.nodes.processes:
                    print(f"--- {name}", *party.nodes.log("node").splitlines()[-12:], sep="\n")
            raise

    def _party(self, name, host):
        self.parties[name] = Party(name, host, self.network, self._root)
        return self.parties[name]
