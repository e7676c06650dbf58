from dataclasses import dataclass

import pytest

import gauss
from gauss.base.errors import MissingCode
from gauss.model.configuration import AppPin
from tests.execution.driver import Machine


@dataclass
class Pet:
    name: str


@dataclass
class AgedPet:
    name: str
    age: int = 0


class First(gauss.App):
    pets: gauss.Map[str, Pet]

    @gauss.command
    def adopt(self, ctx, name: str, remind: bool = False) -> None:
        self.pets[name] = Pet(name)
        if remind:
            ctx.schedule(name, ctx.time + 10, self.feed, name)

    @gauss.timer
    def feed(self, ctx, name: str) -> None:
        ctx.emit("fed", name)

    @gauss.query
    def show(self, ctx):
        return dict(self.pets)


class NewDefault(First):
    pets: gauss.Map[str, AgedPet]


class NewType(First):
    pets: gauss.Map[str, int]

    def migrate(self, ctx):
        for key, pet in self.previous("pets", gauss.Map[str, Pet]).items():
            self.pets[key] = len(pet.name)


class NewKeys(First):
    pets: gauss.Map[int, str]

    def migrate(self, ctx):
        old = self.previous("pets", gauss.Map[str, Pet])
        self.pets.update(enumerate(old))
        old.clear()


class Unconverted(First):
    pets: gauss.Map[str, int]


class Misspelt(gauss.App):
    pest: gauss.Map[str, Pet]


class NoTimer(gauss.App):
    pets: gauss.Map[str, Pet]


class Raises(First):
    extra: gauss.Value[int]

    def migrate(self, ctx):
        self.pets["rex"].name = "gone"
        del self.pets["tom"]
        self.extra.set(1)
        ctx.emit("migrated")
        ctx.cancel("rex")
        raise OSError(f"at {id(object())}")


@pytest.fixture
def machine():
    machine = Machine(First)
    machine.call("adopt", name="rex", remind=True)
    machine.call("adopt", name="tom")
    return machine


@pytest.mark.parametrize(
    ("cls", "shown"),
    [
        (NewDefault, {"rex": {"name": "rex", "age": 0}, "tom": {"name": "tom", "age": 0}}),
        (NewType, {"rex": 3, "tom": 3}),
        (NewKeys, {0: "rex", 1: "tom"}),
    ],
)
def test_a_migration_runs_once_as_one_command(machine, cls, shown):
    machine.upgrade(cls)
    assert (machine.executor.upgrade_error, machine.executor.position) == ("", 3)
    assert machine.call("show") == shown
    del machine.classes[machine.pin(First)]
    machine.restore()
    assert machine.call("show") == shown


@pytest.mark.parametrize(
    ("cls", "words"),
    [
        (Raises, "OSError: at "),
        (Unconverted, "does not fit its new type"),
        (Misspelt, "pets still holds data"),
        (NoTimer, "a timer is set for feed"),
    ],
)
def test_an_upgrade_that_fails_or_would_strand_data_leaves_the_old_application_whole(machine, cls, words):
    before, size = machine.call("show"), machine.executor.size
    machine.upgrade(cls)
    assert words in machine.executor.upgrade_error
    assert (machine.executor.pin.name, machine.call("show"), machine.executor.size) == ("app:First", before, size)
    parts = machine.snapshot()
    machine.restore(parts)
    assert machine.snapshot() == parts
    assert b"OSError: at" not in parts[0]
    machine.wait(10)
    assert machine.events() == [(4, "fed", "rex")]
    machine.upgrade(NewDefault)
    assert machine.executor.upgrade_error == ""


def test_missing_code_changes_nothing(machine):
    before = machine.snapshot()
    with pytest.raises(MissingCode):
        machine.executor.upgrade(AppPin("elsewhere:App", "1"))
    assert machine.snapshot() == before
