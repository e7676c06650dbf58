"""A short, seeded run of every target. `make fuzz` runs them for longer, guided by coverage."""

from random import Random

import pytest

from tests.fuzz.mutation import mutate
from tests.fuzz.targets import TARGETS
from tests.support.caps import memory_cap

ROUNDS = 400


@pytest.mark.parametrize("name", TARGETS)
def test_changed_input_raises_only_what_is_documented(name, tmp_path):
    target, random = TARGETS[name](tmp_path), Random(name)
    with memory_cap():
        for data in [*(mutate(random.choice(target.seeds), random) for _ in range(ROUNDS)), *target.seeds]:
            target.run(data[0], data[1:])
        if hasattr(target, "finish"):
            target.finish()
