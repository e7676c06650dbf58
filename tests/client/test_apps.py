import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gauss
from tests.client.bank import Bank, Note
from tests.support.cluster import PATIENCE

TYPED = """
import gauss
from bank import Bank

def blocking(db: gauss.Client) -> None:
    total: int = db.app(Bank).deposit("ann", amount=5)
    db.app(Bank).deposit("ann", amount="5")  # wrong
    db.app(Bank).deposit("ann")  # wrong
    db.app(Bank).withdraw("ann", 5)  # wrong
    text: str = db.app(Bank).balance("ann")  # wrong
    value: bytes | None = db.get("k", timeout=1)
    db.put("k", "text")  # wrong
    text = db.incr("k")  # wrong
    with db.lock("l") as lock, db.watch("k") as watcher:
        db.put("k", b"v", fence=lock.fence)
        lock.wait_lost("soon")  # wrong
        for change in watcher:
            text = change.key
            text = change.revision  # wrong

async def on_a_loop() -> None:
    async with gauss.connect_async("DIR") as db:
        total: int = await db.app(Bank).deposit("ann", 5)
        await db.app(Bank).deposit(5, "ann")  # wrong
        total = db.app(Bank).balance("ann")  # wrong
        await db.put("k", "text")  # wrong
        async with db.lock("l") as lock:
            total = lock.token
        async for change in db.watch("k"):
            total = change.key  # wrong

gauss.conect("DIR")  # wrong
"""


def test_mypy_checks_both_clients_and_the_typed_proxy(tmp_path):
    (tmp_path / "bank.py").write_text(Path(__file__).with_name("bank.py").read_text())
    (tmp_path / "user.py").write_text(TYPED)
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "user.py"], cwd=tmp_path, capture_output=True, text=True
    )
    wrong = {("user.py", str(n)) for n, line in enumerate(TYPED.splitlines(), 1) if line.endswith("# wrong")}
    assert set(re.findall(r"(?m)^(\S+):(\d+): error", done.stdout)) == wrong, done.stdout + done.stderr


def test_calls_by_name_and_through_the_proxy_give_results_events_and_errors(bank, key):
    with bank.connect() as db, db.events(key) as events:
        assert db.call("deposit", account=key, amount=5) == 5
        assert db.app(Bank).deposit(key, 2) == 7
        assert db.app(Bank).reverse([Note("ab", b"\0\1")]) == [Note("ba", b"\1\0")]
        assert [(event.topic, event.data) for event in (next(events), next(events))] == [(key, 5), (key, 2)]
        with pytest.raises(gauss.Rejected, match="must be positive"):
            db.app(Bank).deposit(key, 0)
        with pytest.raises(gauss.CommandFailed, match=r"KeyError.*nobody"):
            db.call("balance", account="nobody")
        with pytest.raises(gauss.Invalid, match="int"):
            db.call("deposit", account=key, amount="5")

    async def run():
        async with gauss.connect_async(bank.folder, timeout=PATIENCE) as db:
            once = db.app(Bank, idempotency_key=key)
            return await once.deposit(key, 1), await once.deposit(key, 1), await once.balance(key)

    assert asyncio.run(run()) == (8, 8, 8)


def test_the_command_line_reads_arguments_by_their_annotations(bank):
    assert bank.gauss("call", "deposit", "account=007", "amount=5").stdout == "5\n"
    assert bank.json("call", "balance", "--file", "account=-", input="007") == {"result": 5}
    notes = 'notes=[{"text": "ab", "seal": "AAE="}]'
    assert bank.json("call", "reverse", notes, "label=null") == {"result": [{"text": "ba", "seal": "AQA="}]}
    assert bank.json("events", "007", "--from", 1, "--count", 1)["data"] == 5
    assert re.search(r"command deposit account amount +Pay in\.", bank.gauss("methods").stdout)
    for arguments, complaint in [
        (["deposti"], "it has "),
        (["deposit", "account=a", "amount=five"], "amount must be JSON of type integer"),
        (["deposit", "account=a", "amount=1", "timeout=1"], "no parameter 'timeout'"),
    ]:
        assert complaint in bank.gauss("call", *arguments, status=1).stderr


def test_the_command_line_saves_a_receipt_never_over_another_and_verifies_it(bank, make_cluster, tmp_path):
    file = tmp_path / "receipt.json"
    deposit = "call", "deposit", "account=rita", "amount=5", "--receipt", file
    bank.gauss(*deposit)
    assert "exists" in bank.gauss(*deposit, status=1).stderr
    with bank.connect() as db:
        assert db.app(Bank).balance("rita") == 5
    verified = bank.json("verify", file)
    assert (verified["arguments"], verified["result"]) == ({"account": "rita", "amount": 5}, 5)
    assert "another cluster" in make_cluster(start=False).gauss("verify", file, status=1).stderr
    file.write_text(json.dumps(json.loads(file.read_text()) | {"result": 500}))
    assert "'result' does not match" in bank.gauss("verify", file, status=1).stderr
