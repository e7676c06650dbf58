"""The node: events go in, and writes, messages and a time to be woken come out."""

from collections import Counter
from collections.abc import Sequence
from math import inf

from msgspec.structs import replace

from gauss import wire
from gauss.base import limits
from gauss.base.codec import encode
from gauss.base.errors import Malformed, MissingCode
from gauss.execution.executor import Executor, Hung
from gauss.model.checkpoints import Manifest
from gauss.model.control import ControlState
from gauss.model.genesis import Genesis
from gauss.model.history import Commit, Fate
from gauss.node import diagnosis, notes
from gauss.node.catchup import CatchUp
from gauss.node.checkpointer import Checkpointer
from gauss.node.context import Context, log
from gauss.node.desk import Desk
from gauss.node.instances import Instances
from gauss.node.intake import Intake
from gauss.node.outbox import Connection
from gauss.node.preparation import Preparation
from gauss.node.reception import Reception
from gauss.node.replica import Applied
from gauss.node.roster import Roster
from gauss.node.succession import Succession
from gauss.node.ticker import Ticker
from gauss.node.watches import Watches
from gauss.node.world import World
from gauss.sync.feed import Feed

_STEP_COST = 2 * limits.MIB
"""About how much is executed before the node looks at its connections again."""


class Node:
    def __init__(self, genesis: Genesis, world: World) -> None:
        self.context = context = Context(genesis, world)
        self._now, self._outbox, self._replica = world.now, context.outbox, context.replica
        self.counters: Counter[str] = context.counters
        self.retired: str | None = None
        self.instances = Instances(context)
        self._feed = Feed(context.history, self._outbox.reply, self._outbox.unsent, self._may_read, self._offer)
        self.checkpointer = Checkpointer(context, self._feed.needed_from)
        self._desk = Desk(context)
        self._watches = Watches(context)
        self._intake = Intake(context, self._desk)
        self._preparation = Preparation(context, self.instances, self._intake)
        self._succession = Succession(context, self.instances, self._intake, self._review)
        self._ticker = Ticker(context, self._intake)
        self._obstacle = ""
        self._waiting = False
        self._retry_at = self._maintain_at = 0.0
        self._recover()
        self._catchup = CatchUp(context, self.checkpointer, self._install)
        self._reception = Reception(context, self._met)
        self._parts = (
            self._succession,
            self._feed,
            self._watches,
            self._preparation,
            self._reception,
            context.supply,
            self._catchup,
            self._ticker,
            self.checkpointer,
        )
        self._review()

    @property
    def running(self) -> tuple[int, str] | None:
        return self._replica.executor.running

    # Events

    def on_open(self, connection: int, key: bytes, is_node: bool) -> None:
        self._reception.opened(Connection(connection, key, is_node, self._now()))

    def on_close(self, connection_id: int) -> None:
        if connection := self._outbox.connections.get(connection_id):
            self._reception.closed(connection)
            self._desk.closed(connection)
            self._watches.closed(connection)
            self._feed.unfollow(connection_id)
            self.checkpointer.closed(connection_id)

    def on_message(self, connection_id: int, data: bytes | memoryview) -> None:
        if (connection := self._outbox.connections.get(connection_id)) is None:
            return
        try:
            message = wire.decode_message(data)
            if connection.is_node:
                self._from_node(connection, message, len(data))
            elif connection.greeted:
                self._from_client(connection, message)
        except Malformed as error:
            self.counters["malformed"] += 1
            log.debug("closing the connection of %s: %s", connection.key.hex()[:8], error)
            self._outbox.reply(connection_id, wire.Refused(b"", wire.Reason.INVALID, str(error)[:200]))
            self._outbox.close(connection)

    def step(self) -> float | None:
        instances, outbox, now = self.instances, self._outbox, self._now()
        instances.step()
        # Peers can get on with the next round while this node executes.
        outbox.flush()
        height = self._replica.header.height
        more = self._advance(now)
        if now >= self._retry_at:
            self._retry(now)
        wake = now if more else self._retry_at
        ticked = False
        for part in self._parts:
            if part.due <= now:
                part.tick(now)
                ticked = True
        if ticked or height != self._replica.header.height:
            instances.step()
            if instances.next_commit() and not self._waiting:
                wake = now
        if self._intake.slowing and self._intake.resume():
            wake = min(wake, now + 0.01)
        outbox.flush()
        self.context.journal.flush()
        if now >= self._maintain_at or height != self._replica.header.height:
            self._maintain_at = now + 0.01 if self.context.journal.maintain() else inf
        wake = min(wake, instances.due, self._maintain_at, *[part.due for part in self._parts])
        return None if wake == inf else max(wake, now)

    def close(self) -> None:
        self.context.journal.put_note(notes.BARRIER, b"")
        self.context.journal.flush()
        self.context.journal.close()

    def report(self, request: int = 0, operator: bool = True, engine: bool = False) -> wire.Report:
        context, replica, state = self.context, self._replica, self._replica.state
        access = state.access if operator else replace(state.access, clients=())
        attempt = state.attempt and replace(state.attempt, setup=())
        fetching = "fetching a checkpoint" if self._catchup.transferring else ""
        current = self.instances.current
        return wire.Report(
            id=request,
            header=replica.header,
            control=replace(state, setup=(), access=access, attempt=attempt),
            app=replica.executor.pin,
            upgrade_error=replica.executor.upgrade_error,
            state_bytes=replica.executor.size,
            pending=len(context.pool.items),
            checkpoint=self.checkpointer.newest,
            floor=context.journal.floor,
            connected=tuple(key for key in context.roster.insiders if self._outbox.connected(key)),
            time=context.world.time(),
            halted=context.halted,
            obstacle=self._catchup.obstacle
            or fetching
            or replica.lacks
            or self._obstacle
            or self.instances.missing
            or self._preparation.obstacle,
            evidence=tuple(context.evidence.values()),
            facts=context.world.facts(),
            engine=current.engine.inspect() if engine and operator and current else b"",
        )

    # Messages

    def _from_node(self, connection: Connection, message: wire.Message, size: int) -> None:
        context, peer = self.context, connection.key
        if peer in context.roster.insiders:
            if type(message) is wire.EngineMessage:
                self.instances.receive(peer, message)
                return
            if peer in context.roster.validators and self._from_validator(peer, message, size):
                return
            match message:
                case wire.Submit():
                    self._intake.from_node(connection, message.entry)
                case wire.Offer():
                    self._intake.on_offer(connection, message)
                case wire.Want():
                    context.supply.serve(peer, message.entries)
                case wire.Endorse():
                    self._succession.on_endorse(peer, message)
                case wire.Frontier():
                    self._on_frontier(peer, message)
        match message:
            case wire.Links():
                self._succession.on_links(connection.id, message)
            case wire.WantLinks() if connection.greeted:
                self._outbox.reply(connection.id, self._reception.links(message.after))
            case _:
                self._from_reader(connection, message)

    def _from_validator(self, peer: bytes, message: wire.Message, size: int) -> bool:
        match message:
            case wire.Vouch():
                self.context.witness.hear(peer, message)
                self._catchup.heard(self._now())
                self._check_agreement()
            case wire.Feed():
                self._catchup.learner.on_feed(peer, message.step, size)
            case wire.Bodies():
                self._catchup.learner.on_bodies(peer, message.entries)
            case wire.Checkpoints():
                self.checkpointer.hear(peer, message)
                self._catchup.on_checkpoints(peer, message)
            case wire.Part():
                self._catchup.on_part(peer, message)
            case _:
                return False
        return True

    def _from_client(self, connection: Connection, message: wire.Message) -> None:
        match message:
            case wire.Submit():
                self._intake.from_client(connection, message.entry)
            case wire.Attach():
                self._desk.attach(connection, message.session)
            case wire.WantLinks():
                self._outbox.reply(connection.id, self._reception.links(message.after))
            case wire.WantProof():
                self._desk.prove(connection, message)
            case wire.Watch():
                self._watches.add(connection, message)
            case wire.Unwatch():
                self._watches.remove(connection, message.id)
            case wire.Inspect():
                self._outbox.reply(
                    connection.id, self.report(message.id, self._may_read(connection.id), message.engine)
                )
            case _ if self._may_read(connection.id):
                self._from_reader(connection, message)
            case _:
                refusal = wire.Refused(b"history", wire.Reason.DENIED, "only an operator's key may read the log")
                self._outbox.reply(connection.id, refusal)

    def _from_reader(self, connection: Connection, message: wire.Message) -> None:
        match message:
            case wire.Follow():
                self._feed.follow(connection.id, message)
            case wire.Followed():
                self._feed.followed(connection.id, message.height)
            case wire.Unfollow():
                self._feed.unfollow(connection.id)
            case wire.WantCheckpoints() if self._may_read(connection.id):
                self._outbox.reply(connection.id, self._offer())
            case wire.WantPart() if self._may_read(connection.id):
                self.checkpointer.on_want_part(connection.id, message)

    def _may_read(self, connection_id: int) -> bool:
        connection, roster = self._outbox.connections[connection_id], self.context.roster
        return connection.key in (roster.insiders if connection.is_node else roster.operators)

    def _offer(self, missing: int = 0) -> wire.Checkpoints:
        return self.checkpointer.offer(missing)

    def _on_frontier(self, peer: bytes, frontier: wire.Frontier) -> None:
        self.context.witness.reached(peer, frontier.height)
        self._catchup.heard(self._now())
        self._succession.on_frontier(peer, frontier)
        self._check_release()
        if frontier.fresh:
            self.instances.reconnected(peer)
            self._succession.resend(peer)

    def _met(self, peer: bytes) -> None:
        self._catchup.reconnected(peer)
        if self._outbox.connected(peer):
            self.instances.reconnected(peer)
            self._succession.resend(peer)

    # The log

    def _advance(self, now: float) -> bool:
        """Apply the commits that are at hand, from the engine or from the feed. Return whether there may be more."""
        context, replica, catchup = self.context, self._replica, self._catchup
        cost, self._waiting = 0, False
        while not (context.halted or replica.lacks or self._obstacle):
            if cost >= _STEP_COST:
                return True
            commit = self.instances.next_commit()
            lesson = catchup.learner.next(replica.state.config, now) if catchup.following else None
            if commit and (entries := context.supply.gather(commit.entries)) is not None:
                applied = self._apply(commit, entries, now)
                catchup.advanced(now, by_engine=True)
            elif lesson:
                applied = self._apply(lesson.step.commit, lesson.entries, now, vouched=lesson.step.header.digest())
                catchup.advanced(now, by_engine=False)
            else:
                self._waiting = commit is not None
                return False
            cost += applied.cost if applied else 0
        self._waiting = True
        return False

    def _apply(self, commit: Commit, entries: Sequence[bytes], now: float, vouched: bytes = b"") -> Applied | None:
        context, replica, before = self.context, self._replica, self._replica.state
        if (applied := self._execute(commit, entries, self.instances.take_late())) is None:
            return None
        for entry_id, entry in zip(commit.entries, entries, strict=True):
            context.journal.put_entry(entry_id, entry)
        context.journal.put_step(applied.step)
        context.history.append(replica.header, replica.digest)
        context.witness.advanced()
        if vouched and vouched != replica.digest:
            self._halt(diagnosis.diverged(context, replica.header.height, "the validators"))
            return None
        self._desk.answer(applied)
        self._settle(applied)
        self.instances.applied(commit, replica.state if replica.commit else before)
        if replica.state is not before:
            self._changed(before)
        if replica.take_checkpoint(context.world.checkpoint_bytes):
            self._rebase()
            self.checkpointer.take()
        self._check_agreement()
        self._reception.advanced(now)
        for part in (self._feed, self._watches, self._preparation, self._ticker):
            part.advanced()
        return applied

    def _execute(self, commit: Commit, entries: Sequence[bytes], late: tuple[Commit, ...] = ()) -> Applied | None:
        try:
            return self._replica.apply(commit, entries, late)
        except MissingCode as error:
            log.warning("waiting for code: %s", error)
            self._obstacle, self._retry_at = str(error), self._now() + 1
        except Hung:
            self.context.halt(diagnosis.hung(*(self.running or (self._replica.executor.position, "?"))))
            self._replica.executor.running = None
            self._retry_at = 0
        return None

    def _settle(self, applied: Applied) -> None:
        """Take out of the pool what has had its turn. The dropped tail stays, and so is proposed again."""
        pool, executor, step = self.context.pool, self._replica.executor, applied.step
        for entry_id, request, executed in applied.outcomes:
            session = (request.author, request.batch.session)
            if executed.fate is Fate.EXECUTED:
                pool.settle(session, request.batch.sequence + 1)
            elif executed.fate is Fate.REFUSED:
                pool.discard(entry_id)
            else:
                pool.settle(session, executor.expected(*session))
        for entry_id, fate in zip(step.commit.entries, step.fates, strict=True):
            if fate == Fate.DROPPED:
                self.counters["dropped_tail"] += 1
            elif fate != Fate.EARLY:
                self._intake.finished(entry_id)

    def _changed(self, before: ControlState) -> None:
        state = self._replica.state
        for verdict in state.verdicts:
            if verdict is not before.verdict(verdict.order) and verdict.status != "complete":
                self.counters[f"order_{verdict.status}"] += 1
                log.info(
                    "order %s is %s%s",
                    verdict.order.hex()[:8],
                    verdict.status,
                    verdict.reason and f": {verdict.reason}",
                )
        self._review()
        if state.config is not before.config:
            config = state.config
            self.counters["handover" if config.epoch != before.config.epoch else "seamless"] += 1
            log.info(
                "configuration %d is in force after height %d: %s on %s, tolerating %d %s faults",
                config.number,
                self._replica.header.height,
                config.engine,
                ", ".join(sorted(member.name for member in config.members)),
                config.faults,
                config.tolerates,
            )
            self._intake.resubmit()

    def _review(self) -> None:
        """Bring every part into line with the control state and the chain."""
        context = self.context
        context.roster = roster = Roster(context.me, self._replica.state, context.chain)
        context.supply.validators = roster.validators
        context.witness.retain(roster.insiders)
        context.seen = {key: seen for key, seen in context.seen.items() if key in roster.insiders}
        self._intake.review()
        self._preparation.review()
        self.instances.reconcile(self._preparation.can_start)
        self._succession.review()
        self._reception.review()
        self._check_release()
        for part in (self._feed, self._watches, self._ticker):
            part.advanced()
        self._catchup.due = 0
        if self.instances.missing or not context.whole:
            self._retry_at = min(self._retry_at, self._now() + 1)

    def _retry(self, now: float) -> None:
        """Look again for code that was missing, and notice a state that has become whole."""
        self._obstacle, self._retry_at = "", inf
        if self._replica.lacks:
            self._replica.retry()
            self.context.history.restart(self._replica.header)
        self._review()

    def _check_agreement(self) -> None:
        witness = self.context.witness
        if witness.differs and (height := witness.overruled_at(self._replica.state.config)) is not None:
            self._halt(diagnosis.diverged(self.context, height, "the other validators"))

    def _halt(self, reason: str) -> None:
        if not self.context.halted:
            # The others need these headers to find out whether they, too, stand alone.
            self._reception.announce()
            self.context.halt(reason)
            self._retry_at = 0

    def _check_release(self) -> None:
        if self.retired is None and self._succession.released():
            self.retired = f"removed in configuration {self.context.roster.leaves_at}, and no longer needed"

    # Checkpoints and recovery

    def _rebase(self) -> None:
        """Write again all that must outlive the log before this height."""
        context = self.context
        if context.history.height <= context.journal.base:
            return
        records, entries = self.instances.durable()
        records += [(notes.LINK, encode(link)) for link in context.chain.links]
        records += [(notes.EVIDENCE, encode(evidence)) for evidence in context.evidence.values()]
        records += [(notes.SIGNATURE, encode(seen)) for seen in context.seen.values()]
        held = [entry_id for entry_id in dict.fromkeys(entries) if context.journal.entry_size(entry_id)]
        context.journal.rebase(context.history.height, records, held)

    def _install(self, manifest: Manifest, executor: Executor) -> None:
        context, replica = self.context, self._replica
        replica.restore(manifest, executor)
        context.history.restart(replica.header)
        context.witness.jumped()
        for session in context.pool.sessions():
            context.pool.settle(session, executor.expected(*session))
        if replica.commit:
            self.instances.applied(replica.commit, replica.state)
        self._obstacle = ""
        self._review()
        self._rebase()
        self._reception.advanced(self._now())
        self.counters["state_transfer"] += 1
        log.info("restored the checkpoint at height %d, position %d", replica.header.height, replica.header.position)

    def _recover(self) -> None:
        context, replica, journal = self.context, self._replica, self.context.journal
        for topic, data in journal.take_notes():
            if topic == notes.LINK:
                context.chain.adopt(notes.decode_link(data))
            elif topic == notes.EVIDENCE:
                evidence = notes.decode_evidence(data)
                context.evidence[evidence.key] = evidence
            elif topic == notes.SIGNATURE:
                seen = notes.decode_seen(data)
                context.seen[seen.key] = seen
            elif topic.startswith(notes.ENGINE):
                self.instances.dormant[topic].append(data)
        self.checkpointer.load()
        context.history.restart(replica.header)
        while not replica.lacks and (step := journal.step(replica.header.height + 1)):
            entries = [entry for entry in journal.bodies(step.header.height) if entry is not None]
            if len(entries) < len(step.commit.entries):
                log.warning("the log is damaged at height %d; fetching the rest from peers", step.header.height)
                break
            if self._execute(step.commit, entries) is None:
                break
            context.history.append(step.header, step.header.digest())
            if replica.header != step.header:
                context.halt(diagnosis.diverged(context, step.header.height, "this node's own earlier run"))
                break
            if replica.take_checkpoint(context.world.checkpoint_bytes):
                self.checkpointer.take()
