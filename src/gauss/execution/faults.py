"""Turns what a method raised into a failure that is the same on every node, and a note that need not be."""

import dis

from gauss.base import limits
from gauss.base.errors import Denied, Invalid, QuotaExceeded, Rejected
from gauss.execution.methods import BadArguments
from gauss.model.batches import Failure, Fault

# The errors whose message is part of the result.
_DELIBERATE = (
    (Rejected, Fault.REJECTED),
    (Invalid, Fault.INVALID),
    (Denied, Fault.DENIED),
    (QuotaExceeded, Fault.QUOTA),
)


class Hung(BaseException):
    """Raised by the runtime inside a command that runs too long. The executor is unusable afterwards."""


class QueryWrote(Exception):
    """A query changed the state, emitted an event or set a timer."""


class ResultTooLarge(Exception):
    """A result would not fit in a reply even alone."""


def is_local(error: BaseException) -> bool:
    """Whether this befell one node, and so must never become a result."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_local, error.exceptions))
    if isinstance(error, KeyboardInterrupt):
        return not _from_raise_statement(error)
    return isinstance(error, Hung | MemoryError)


def failure_of(error: BaseException) -> tuple[Failure, str]:
    if isinstance(error, BadArguments):
        return Failure(Fault.INVALID, _clipped(error.detail)), _clipped(error.note)
    try:
        text = _clipped(str(error))
    except BaseException as second:
        if is_local(second):
            raise
        text = ""
    for kind, fault in _DELIBERATE:
        if isinstance(error, kind):
            return Failure(fault, text), ""
    return Failure(Fault.FAILED, _clipped(type(error).__name__)), text


def _clipped(text: str) -> str:
    return text[: limits.MAX_MESSAGE_CHARS].encode(errors="replace").decode()


def _from_raise_statement(error: BaseException) -> bool:
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    return trace is not None and dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
