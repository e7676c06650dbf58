"""Four parties found a cluster, admit a fifth by three of four signatures, and expel one, all under load."""

import re

from tests.hosts.network import Network
from tests.hosts.parties import Federation
from tests.support.load import Load


def sign_in_turn(plan, holder, signers):
    """Pass a plan on from party to party, and return the last one."""
    for signer in signers:
        holder.send(plan, signer)
        signer.gauss("plan", "sign", plan)
        holder = signer
    return holder


def tell(root):
    with Federation(Network("abcde", root), root).showing_logs_on_failure() as federation:
        a, b, c, d = federation.found("abcd", approvals=3)
        with Load(federation.connect, clients=2) as load:
            load.progress()
            card = federation.newcomer("e", "e", sponsor=a)
            assert "--plan" in a.gauss("reconfigure", "--add", card, status=1).stderr
            a.gauss("reconfigure", "--add", card, "--plan", "admit.toml")
            a.gauss("reconfigure", "--remove", "b", "--faults", 0, "--plan", "stale.toml")
            sign_in_turn("stale.toml", a, [b, c, d])

            sign_in_turn("admit.toml", a, [b])
            assert re.search("sign|approv", b.gauss("plan", "apply", "admit.toml", status=1).stderr)
            sign_in_turn("admit.toml", b, [c, a])
            honest = (a.folder / "admit.toml").read_text()
            altered = honest.replace(b"10.77.0.6".hex(), b"10.77.0.7".hex())
            assert altered != honest
            (a.folder / "altered.toml").write_text(altered)
            assert "altered" in a.gauss("plan", "apply", "altered.toml", status=1).stderr.replace("altered.toml", "")
            assert a.json("status")["config"] == 0
            assert a.json("plan", "apply", "admit.toml")["config"] == 1
            load.progress()

            assert "configuration" in d.gauss("plan", "apply", "stale.toml", status=1).stderr
            a.gauss("reconfigure", "--remove", "d", "--plan", "expel.toml")
            assert sign_in_turn("expel.toml", a, [b, c, a]).json("plan", "apply", "expel.toml")["config"] == 2
            assert d.nodes.wait("node") == 0
            assert not d.nodes.home("node").key_file.exists()
            load.progress()
        load.verify()
        assert sorted(federation.agree()["validators"]) == ["a", "b", "c", "e"]
