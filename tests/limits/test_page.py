import importlib
import re
from pathlib import Path

from gauss.base import limits

_UNITS = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "s": 1}
_UNITS |= {"ms": 1, "min": 60_000, "h": 3_600_000, "d": 86_400_000}


def test_the_page_gives_every_limit_with_its_value():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    rows = re.findall(r"\| ([\d,]+) ?(\w*) \|.*\| `([\w.]+)` \|$", page, re.MULTILINE)
    assert len(rows) == page.count("` |\n")
    for number, unit, name in rows:
        module, _, constant = name.rpartition(".")
        value = getattr(importlib.import_module(f"gauss.{module or 'base.limits'}"), constant)
        assert int(number.replace(",", "")) * _UNITS[unit] == value, name
    assert {name for name in vars(limits) if name.isupper()} - {name for *_, name in rows} == {"KIB", "MIB"}
