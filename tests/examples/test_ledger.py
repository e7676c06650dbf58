import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gauss
from examples.ledger.ledger import Ledger, LedgerWithCredit
from tests.support.cluster import wait_until

FOLDER = Path(__file__).parents[2] / "examples" / "ledger"


def test_organisations_spend_only_their_own_money_and_get_credit_after_the_upgrade(gauss_cluster):
    cluster = gauss_cluster(Ledger)
    treasury, acme, bolt = (cluster.connect(name).app(LedgerWithCredit) for name in ("treasury", "acme", "bolt"))
    acme.open("acme")
    bolt.open("bolt")
    treasury.issue("acme", 1000)
    number = acme.transfer("acme", "bolt", 300)
    for refused in (
        lambda: bolt.transfer("acme", "bolt", 1),
        lambda: bolt.transfer("bolt", "acme", -1),
        lambda: bolt.transfer("bolt", "nobody", 1),
        lambda: bolt.transfer("bolt", "acme", 301),
        lambda: bolt.issue("bolt", 1),
    ):
        with pytest.raises(gauss.Rejected):
            refused()
    assert [(key, transfer.amount) for key, transfer in bolt.history().items()] == [(number, 300)]
    cluster.upgrade(LedgerWithCredit)
    bolt.transfer("bolt", "acme", 330)
    assert (bolt.balance("bolt"), bolt.limit("bolt"), bolt.balanced()) == (-30, 30, True)


def test_the_ledger_is_upgraded_under_load_and_a_later_member_reaches_the_same_digest(make_cluster, monkeypatch):
    monkeypatch.chdir(FOLDER)
    cluster = make_cluster(app="ledger:Ledger", spares=1, start=False)
    cluster.start("v1", "v2", "v3", "v4")
    cluster.gauss("keygen", key := cluster.folder / "treasury.key")
    cluster.gauss("grant", cluster.folder / "treasury.card.toml", "--role", "write")
    numbers, stopping = [], threading.Event()

    def pay(ledger):
        while not stopping.wait(0.005):
            numbers.append(ledger.transfer("a", "b", 1))

    def progress():
        goal = len(numbers) + 20
        wait_until(lambda: len(numbers) >= goal or any(payer.done() for payer in payers), "transfers")

    with cluster.connect(key=key) as db, ThreadPoolExecutor() as threads:
        ledger = db.app(LedgerWithCredit)
        ledger.open("a")
        ledger.open("b")
        ledger.issue("a", 1_000_000)
        payers = [threads.submit(pay, ledger) for _ in range(3)]
        try:
            progress()
            cluster.gauss("reconfigure", "--app", "ledger:LedgerWithCredit")
            progress()
            cluster.start("v5")
            cluster.gauss("reconfigure", "--add", "v5")
            progress()
        finally:
            stopping.set()
        assert [payer.result() for payer in payers] == [None] * 3
        assert ledger.balance("b") == len(numbers) == len(set(numbers))
        assert 0 < ledger.limit("a") < 100_000
        assert ledger.balanced()
    assert cluster.agree()["validators"] == ["v1", "v2", "v3", "v4", "v5"]
