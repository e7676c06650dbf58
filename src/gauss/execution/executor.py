"""Runs the outer log's batches and the application's timers, the same way on every node."""

import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from blake3 import blake3
from msgspec import Raw
from msgspec.structs import astuple

from gauss.base import limits
from gauss.base.codec import decoder, encode
from gauss.base.errors import Denied, Invalid, Malformed, QuotaExceeded
from gauss.execution import builtin, snapshot
from gauss.execution.app import App
from gauss.execution.context import Context
from gauss.execution.faults import Hung, QueryWrote, ResultTooLarge, failure_of, is_local
from gauss.execution.history import History
from gauss.execution.idempotency import Idempotency
from gauss.execution.methods import Compiled, printable
from gauss.execution.nesting import shallow
from gauss.execution.program import Program
from gauss.execution.sessions import Recalled, Session, Sessions
from gauss.execution.state import State
from gauss.execution.table import Table
from gauss.execution.timers import Timers
from gauss.execution.values import encode_any
from gauss.model.access import Grant
from gauss.model.batches import Batch, Call, Event, Failure, Fault, Results, decode_calls
from gauss.model.configuration import AppPin
from gauss.model.history import Fate

__all__ = ["EXPIRED", "Executed", "Executor", "Hung", "Recalled", "Restorer"]

log = logging.getLogger("gauss")

LoadApp = Callable[[AppPin], type[App]]

_NIL = builtin.NIL
_AGAIN = Failure(Fault.AGAIN, "")
_CANCELLED = Failure(Fault.CANCELLED, "it was cancelled when its outcome was asked for")
_MAX_NOTES = 128

# What is left for values and messages when every call of a full batch has a failure.
_ROOM = limits.MAX_RESULT_BYTES - 16 * limits.MAX_BATCH_CALLS

_decode_calls: Callable[[bytes | memoryview], list[Call]] = decode_calls
_decode_request = decoder(builtin.Request)


class Executed(NamedTuple):
    fate: Fate
    results: bytes
    notes: dict[int, str]
    calls: int


def _whole(fault: Fault, detail: str) -> bytes:
    return encode(Results([], {-1: Failure(fault, detail)}))


EXPIRED = _whole(Fault.EXPIRED, "the session has expired")
"""The results for a batch of a session for which `expected` gives None."""
_UNKNOWN_KEY = _whole(Fault.DENIED, "this key is not registered as a client; ask an operator to grant it")
_AHEAD = _whole(Fault.CANCELLED, "the session was opened in the future; set this machine's clock")
_OUT_OF_WINDOW = _whole(Fault.INVALID, f"a session may have at most {limits.SESSION_WINDOW} unacknowledged batches")
_MALFORMED = _whole(Fault.INVALID, f"a batch must hold a list of at most {limits.MAX_BATCH_CALLS} calls")


class _NoRoom(BaseException):
    """The batch's results are full."""


class Executor:
    def __init__(self, pin: AppPin, load_app: LoadApp) -> None:
        self.pin = pin
        self.position = 0
        self.digest = bytes(32)
        self.upgrade_error = ""
        self._load_app = load_app
        self._time = 0
        self._quota = limits.DEFAULT_QUOTA_BYTES
        self._method: str | None = None
        self._state = State()
        self._timers = Timers(self._state)
        self._context = Context(self._state, self._timers)
        self._program = Program(pin, load_app(pin), self._state, self._context)
        self._sessions = Sessions()
        self._idempotency = Idempotency()
        self._history = History()
        # The part of `upgrade_error` that all nodes agree on.
        self._upgrade_failure = ""

    @property
    def size(self) -> int:
        """The bytes that count against the quota."""
        return self._state.meter.size

    @property
    def running(self) -> tuple[int, str] | None:
        """The position and name of the method that is running, or that was when `Hung` was raised."""
        return None if self._method is None else (self._context.position, self._method)

    @property
    def last_event(self) -> int:
        return self._history.last

    def deadline(self) -> int | None:
        """When the earliest timer is due. It is in the past if the last commit could not run all that were."""
        return self._timers.deadline()

    def expected(self, author: bytes, session: bytes) -> int | None:
        record = self._sessions.find(author, session)
        return None if record is None else record.next

    def recall(self, author: bytes, session: bytes, sequence: int) -> Recalled | None:
        return self._sessions.recall(author, session, sequence)

    def events(self, prefix: str, position: int, index: int, max_bytes: int) -> tuple[list[Event], int]:
        """The next events that match, at least one if there is any; and the position that they are complete through."""
        found, cut = self._history.read(prefix, position, index, max_bytes)
        return found, self.position if cut is None else cut - 1

    def advance(self, time: int, quota: int) -> None:
        self._quota = quota
        self._time = self._context.time = time = max(time, self._time)
        self._sessions.advance(time)
        self._idempotency.advance(time)
        fired = 0
        while (at := self._timers.deadline()) is not None and at <= time and fired < limits.MAX_TIMERS_PER_COMMIT:
            self._fire()
            fired += 1

    def upgrade(self, pin: AppPin) -> None:
        """Switch to another application. Its migration is one command, whether or not it succeeds."""
        program = Program(pin, self._load_app(pin), self._state, self._context)
        failure, note = self._run_alone("migrate", encode(pin), lambda: program.migrate(self._program, self._timers))
        if failure is None:
            self.pin, self._program = pin, program
            self.upgrade_error = self._upgrade_failure = ""
        else:
            self._upgrade_failure = f"the migration to {pin.name} failed: {failure.detail}"
            self.upgrade_error = f"{self._upgrade_failure}: {note}" if note else self._upgrade_failure

    def execute(
        self, entry_id: bytes, author: bytes, grant: Grant | None, batch: Batch, config: int, height: int
    ) -> Executed:
        sessions = self._sessions
        session = sessions.find(author, batch.session)
        if session is not None and batch.sequence < session.next:
            return Executed(Fate.REPEATED, b"", {}, 0)
        if session is None:
            return Executed(Fate.REFUSED, EXPIRED, {}, 0)
        if grant is None:
            return Executed(Fate.REFUSED, _UNKNOWN_KEY, {}, 0)
        if session.barred:
            sessions.save(author, batch.session, session)
            sessions.trim(author)
            return Executed(Fate.REFUSED, _AHEAD, {}, 0)
        if not 0 <= batch.sequence - batch.acknowledged < limits.SESSION_WINDOW:
            return Executed(Fate.REFUSED, _OUT_OF_WINDOW, {}, 0)
        if batch.sequence > session.next:
            return Executed(Fate.EARLY, b"", {}, 0)
        try:
            calls = _open(batch.calls)
        except Malformed:
            return Executed(Fate.REFUSED, _MALFORMED, {}, 0)
        results, kept, notes = self._run(entry_id, author, grant, batch, session, calls)
        sessions.complete(author, batch, session, (entry_id, config, height, kept))
        return Executed(Fate.EXECUTED, results, notes, len(calls))

    def freeze(self) -> Iterator[bytes]:
        """A snapshot as of now, produced as it is read."""
        return self._snapshot(self.pin, self._upgrade_failure, self._sessions.tables)

    def exported(self, pin: AppPin | None = None) -> Iterator[bytes]:
        """A snapshot to found a new cluster on. With `pin`, that code takes the state as it is, with no migration."""
        return self._snapshot(pin or self.pin, "", ())

    def _snapshot(self, pin: AppPin, upgrade_failure: str, sessions: tuple[Table, ...]) -> Iterator[bytes]:
        tables = sorted([*self._state.tables.values(), *self._idempotency.tables, *sessions], key=lambda t: t.name)
        rows = sum(table.count for table in tables)
        head = snapshot.Head(pin, self.position, self.digest, self._time, upgrade_failure, self._history.floor, rows)
        frozen = [(table.name, table.freeze()) for table in tables]
        return snapshot.parts(head, [(snapshot.EVENTS, self._history.freeze()), *frozen])

    def _run(
        self, entry_id: bytes, author: bytes, grant: Grant, batch: Batch, session: Session, calls: list[Call]
    ) -> tuple[bytes, bytes, dict[int, str]]:
        """Returns the results, the same without those of queries, and the notes."""
        state, context, program, quota = self._state, self._context, self._program, self._quota
        meter, undo, borrowed, writes, topics = state.meter, state.undo, state.borrowed, state.writes, state.topics
        app, methods = program.app, program.methods
        if not grant.write or grant.methods or grant.prefixes:
            methods = {name: method for name, method in methods.items() if not self._forbids(grant, name)}
        context.caller, context.prefixes = grant.name, grant.prefixes
        cancelled = self._sessions.cancelled(author, batch) if session.cancels else ()
        values: list[Raw] = []
        failures: dict[int, Failure] = {}
        notes: dict[int, str] = {}
        reads: list[int] = []
        ends: list[int] = []  # The number of events after each command.
        position, room = self.position, _ROOM

        for call in calls:
            name = call.method
            method = methods.get(name)
            written, emitted, size, started = len(writes), len(topics), meter.size, False
            try:
                if cancelled and len(values) in cancelled:
                    failures[len(values)] = _CANCELLED
                    values.append(_NIL)
                    continue
                if method is None:
                    value = self._run_own(author, grant, batch, call, position)
                    if len(value) > room and room < _ROOM:
                        raise _NoRoom
                    room -= len(value)
                    reads.append(len(values))
                    values.append(Raw(value))
                    continue
                self._method = name
                try:
                    arguments = astuple(method.decode(call.arguments))
                except BaseException as error:
                    raise error if is_local(error) else method.explain(bytes(call.arguments)) from None
                key = call.idempotency_key
                if key is not None and method.writes:
                    asked = encode_any((name, arguments))
                    if (known := self._idempotency.find(author, key, asked)) is not None:
                        if len(known) > room:
                            raise _NoRoom
                        room -= len(known)
                        values.append(Raw(known))
                        continue
                started = method.writes
                context.position = position + started
                value = method.encode(method.call(app, context, *arguments))
                if borrowed:
                    state.settle()
                if len(value) > room:
                    raise _NoRoom if len(value) <= _ROOM else _too_large(len(value))
                if started:
                    if meter.size > quota and meter.size > size:
                        raise _over_quota(quota)
                    undo.clear()
                elif undo or len(topics) > emitted:
                    raise QueryWrote(f"{name} is a query, but it changed something; make it a command")
            except BaseException as error:
                if is_local(error):
                    raise
                state.roll_back(written, emitted)
                failure, note = failure_of(error)
                room -= len(failure.detail.encode())
                if isinstance(error, _NoRoom) or room < 0:
                    # The rest are put off too, so that none runs ahead of an earlier one.
                    rest = range(len(values), len(calls))
                    failures.update({index: _CANCELLED if index in cancelled else _AGAIN for index in rest})
                    values += [_NIL] * len(rest)
                    break
                if note and len(notes) < _MAX_NOTES:
                    notes[len(values)] = note
                failures[len(values)] = failure
                values.append(_NIL)
                if started:
                    position += 1
                    ends.append(emitted)
                continue
            if started:
                position += 1
                ends.append(len(topics))
                if key is not None:
                    self._idempotency.remember(author, key, asked, value)
            else:
                reads.append(len(values))
            room -= len(value)
            values.append(Raw(value))

        self._method = None
        kept = results = encode((values, failures))
        if ends:
            self._seal(entry_id + results, ends)
        if reads:
            for index in reads:
                values[index], failures[index] = _NIL, _AGAIN
            kept = encode((values, failures))
        return results, kept, notes

    def _forbids(self, grant: Grant, name: str) -> str:
        """Why this role may not call this method, if it may not."""
        if grant.methods and name not in grant.methods:
            return f"{grant.name} may call only {', '.join(grant.methods)}"
        if not grant.write and self._program.methods[name].writes:
            return f"{grant.name} may only read, and {name} is a command"
        if grant.prefixes and not self._program.cls.checks_prefixes:
            return f"{grant.name} is limited to key prefixes, which {self.pin.name} does not check; grant by method"
        return ""

    def _run_own(self, author: bytes, grant: Grant, batch: Batch, call: Call, position: int) -> bytes:
        """Run one of Gauss's own methods, or raise the reason why this call cannot run."""
        if call.method == builtin.POSITION:
            return encode(position)
        if call.method == builtin.DESCRIBE:
            return encode_any(self._program.description)
        if call.method == builtin.OUTCOME:
            try:
                request = _decode_request(call.arguments)
            except Malformed:
                raise Invalid("that is not the id of a request") from None
            if request.session == batch.session and request.sequence >= batch.sequence:
                raise Invalid("a batch cannot ask about itself, or about later ones of its session")
            return encode(self._sessions.outcome(author, request))
        if call.method in self._program.methods:
            raise Denied(self._forbids(grant, call.method))
        known = ", ".join(self._program.methods) or "none"
        raise Invalid(f"{self.pin.name} has no method {printable(call.method)}; it has {known}")

    def _fire(self) -> None:
        timer = self._timers.take()
        self._state.undo.clear()

        def run() -> None:
            method: Compiled = self._program.timers[timer.method]
            method.call(self._program.app, self._context, *astuple(method.decode(timer.arguments)))

        failure, note = self._run_alone(timer.method, encode(timer), run)
        if failure is not None:
            log.warning("the timer %s failed at position %d: %r %r", timer.method, self.position, failure.detail, note)

    def _run_alone(self, name: str, cause: bytes, action: Callable[[], None]) -> tuple[Failure | None, str]:
        """Run a command that no client sent."""
        state, context = self._state, self._context
        context.caller, context.prefixes, context.position = "", (), self.position + 1
        written, size = len(state.writes), state.meter.size
        failure, note = None, ""
        self._method = name
        try:
            action()
            state.settle()
            if state.meter.size > max(self._quota, size):
                raise _over_quota(self._quota)
            state.undo.clear()
        except BaseException as error:
            if is_local(error):
                raise
            state.roll_back(written, 0)
            failure, note = failure_of(error)
        self._method = None
        self._seal(encode((cause, failure)), [len(state.topics)])
        return failure, note

    def _seal(self, cause: bytes, ends: list[int]) -> None:
        """Take a run of commands into the digest, the history and the position."""
        state = self._state
        hasher = blake3(encode((self.digest, cause, state.meter.size, state.writes)))
        state.writes.clear()
        if state.topics:
            hasher.update(self._history.record(self.position + 1, ends, state.topics, state.payloads))
            state.topics.clear()
            state.payloads.clear()
        self.digest = hasher.digest()
        self.position += len(ends)


class Restorer:
    """Rebuilds an executor from the parts of a snapshot, which the caller has verified."""

    def __init__(self, load_app: LoadApp) -> None:
        self._load_app = load_app
        self._executor: Executor | None = None
        self._rows = 0

    def add(self, part: bytes) -> None:
        if self._executor is None:
            self._executor = self._begin(snapshot.decode_head(part))
            return
        executor = self._executor
        name, keys, values = snapshot.decode_part(part)
        if name == snapshot.EVENTS:
            executor._history.extend(keys, values)
            return
        self._rows -= len(keys)
        owner: Any
        for owner in (executor._sessions, executor._idempotency):
            for table in owner.tables:
                if table.name == name:
                    owner.accounts.extend(table, keys, values)
                    return
        executor._state.table(name).extend(keys, values)

    def finish(self) -> Executor:
        if self._executor is None or self._rows:
            raise Malformed("the snapshot is incomplete")
        return self._executor

    def _begin(self, head: snapshot.Head) -> Executor:
        executor = Executor(head.pin, self._load_app)
        executor.position, executor.digest = head.position, head.digest
        executor.upgrade_error = executor._upgrade_failure = head.upgrade_error
        executor._time = executor._context.time = executor._sessions.time = executor._idempotency.time = head.time
        executor._history.floor = head.floor
        self._rows = head.rows
        return executor


def _open(calls: memoryview) -> list[Call]:
    try:
        return _decode_calls(calls)
    except Malformed:
        # It may only have been too deep for this stack. What is cut lies deeper than any call's arguments may.
        return _decode_calls(shallow(bytes(calls), limits.MAX_NESTING + 8))


def _too_large(size: int) -> ResultTooLarge:
    return ResultTooLarge(f"a result of {size} bytes; the limit is {_ROOM}, so return it in pages")


def _over_quota(quota: int) -> QuotaExceeded:
    return QuotaExceeded(f"the state would grow past its quota of {quota} bytes; delete something, or raise the quota")
