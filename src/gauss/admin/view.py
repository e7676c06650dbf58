"""What may be believed of the nodes' reports: only that on which f+1 validators agree."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from gauss.client.core.nodes import Survey
from gauss.model.configuration import AppPin, Configuration
from gauss.model.control import ControlState
from gauss.wire import Report

T = TypeVar("T", bound=Hashable)


@dataclass(frozen=True)
class View:
    control: ControlState
    app: AppPin
    """The one that runs."""
    upgrade_error: str
    time: int
    """The validators' clock, in milliseconds."""
    silent: frozenset[bytes] = frozenset()
    """The nodes that did not answer us."""


def reached(config: Configuration, numbers: Mapping[bytes, int]) -> int | None:
    """The highest number that f+1 of these validators have reached, so that liars cannot raise it."""
    keys = set()
    for key in sorted(numbers, key=numbers.__getitem__, reverse=True):
        keys.add(key)
        if config.vouches(keys):
            return numbers[key]
    return None


def agreed(survey: Survey, claim: Callable[[Report], T | None]) -> T | None:
    """The most recent claim that f+1 validators make."""
    groups: dict[T, dict[bytes, int]] = {}
    for key, report in survey.reports.items():
        if (value := claim(report)) is not None:
            groups.setdefault(value, {})[key] = report.header.height
    heights = {value: at for value, group in groups.items() if (at := reached(survey.config, group)) is not None}
    return max(heights, key=heights.__getitem__, default=None)


def cluster_time(survey: Survey) -> int | None:
    """The median of the validators' clocks, by weight."""
    return survey.config.median({key: report.time for key, report in survey.reports.items()})


def view_of(survey: Survey) -> View | None:
    """None while too few answer alike, or while they are behind the verified chain."""
    state = agreed(survey, lambda report: (report.control, report.app, report.upgrade_error))
    if state is None or state[0].config.number < survey.config.number:
        return None
    return View(*state, cluster_time(survey) or 0, frozenset(survey.silent))


def absentees(survey: Survey) -> str:
    """The validators that do not serve, grouped by why not."""
    absent: dict[str, list[str]] = {}
    for member in survey.config.members:
        report = survey.reports.get(member.key)
        if why := survey.silent.get(member.key) or (report and report.halted and "halted"):
            absent.setdefault(why, []).append(member.name)
    return "; ".join(f"{', '.join(in_order(names))}: {why}" for why, names in absent.items())


def in_order(names: list[str]) -> list[str]:
    """Sorted, with v2 before v10."""
    return sorted(names, key=lambda name: (name.rstrip("0123456789"), len(name), name))


def names_of(config: Configuration) -> list[str]:
    return in_order([member.name for member in config.members])


def waiting_for(survey: Survey, control: ControlState) -> dict[str, str]:
    """The coming members that have not sent Ready, by name, each with the reason that it gives or that we see."""
    attempt = control.attempt
    if attempt is None or attempt.start:
        return {}
    waiting = {}
    for member in attempt.config.members:
        if member.key in attempt.ready:
            continue
        if report := survey.reports.get(member.key):
            heard = report.control.verdict(attempt.config.attempt)
            why = (report.halted and f"halted: {report.halted}") or report.obstacle
            waiting[member.name] = why[:300] or ("getting ready" if heard else "catching up")
        else:
            address = survey.members.get(member.key, member).address
            waiting[member.name] = f"unreachable at {address}: {survey.silent.get(member.key, 'no answer')}"
    return {name: waiting[name] for name in in_order(list(waiting))}
