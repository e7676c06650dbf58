"""A watch: every validator sends its own stream of events, and an event is passed on once f+1 have it next."""

from collections import deque
from dataclasses import dataclass, field

from gauss.base import limits
from gauss.base.errors import Denied, GaussError, Invalid, Pruned, Unavailable
from gauss.client.core.core import Core
from gauss.client.core.errands import Stream
from gauss.client.core.roster import Peer
from gauss.model.batches import Event
from gauss.wire import Events, Message, Reason, Unwatch, Watch, WatchEnded

Place = tuple[int, int]
"""A position, and an index among the events there."""

BUFFER_BYTES = 2 * limits.MIB
"""For verified events that wait for the reader, and for each validator's that wait for the others'."""
RETRY = 0.25

_ERRORS: dict[Reason, type[GaussError]] = {Reason.PRUNED: Pruned, Reason.DENIED: Denied, Reason.INVALID: Invalid}


def _weigh(event: Event) -> int:
    return 200 + len(event.topic) + len(event.data)


@dataclass(eq=False)
class _Feed:
    """One subscription at one validator. It began at or before the cursor, so if true it leaves nothing out."""

    id: int
    peer: Peer
    start: Place
    events: deque[Event] = field(default_factory=deque)
    size: int = 0
    through: int = -1
    live: bool = True
    ended: WatchEnded | None = None
    retry_at: float = 0.0

    def quiet_through(self) -> int:
        return self.events[0].position - 1 if self.events else self.through


class Watching(Stream[Event]):
    """Retained events are replicated state, so the newest validators can serve and vouch for all of them."""

    def __init__(self, core: Core, prefix: str, start: Place) -> None:
        super().__init__(core)
        self._prefix = prefix
        self._cursor = start
        self._feeds: dict[bytes, _Feed] = {}
        self._size = 0

    def take(self) -> Event | None:
        if (event := super().take()) is not None:
            self._size -= _weigh(event)
            if self._size < BUFFER_BYTES <= self._size + _weigh(event) and not self.error:
                self._verify()
        return event

    def step(self, now: float) -> None:
        super().step(now)
        validators = self.core.roster.validators
        for key, feed in list(self._feeds.items()):
            if feed.peer not in validators:
                self._hang_up(self._feeds.pop(key))
        for peer in validators:
            old = self._feeds.get(peer.key)
            if old and (old.live or old.events):
                continue
            if old and now < old.retry_at:
                self.wake(old.retry_at)
                continue
            feed = _Feed(next(self.core.ids), peer, self._cursor)
            if old and old.start == feed.start:
                feed.ended = old.ended
            if self.core.send(peer.key, Watch(feed.id, self._prefix, *feed.start)):
                self._feeds[peer.key] = feed
            else:
                self.wake(now + RETRY)

    def on_message(self, key: bytes, message: Message) -> None:
        if not isinstance(message, Events | WatchEnded):
            return
        feed = self._feeds.get(key)
        if feed is None or feed.id != message.id or not feed.live:
            return
        if isinstance(message, Events):
            for event in message.events:
                # The copy lets go of the message, whose buffer may be reused and is not counted.
                feed.events.append(kept := Event(event.position, event.index, event.topic, event.data.copy()))
                feed.size += _weigh(kept)
            feed.through = message.through
            feed.ended = None
            self._verify()
            if feed.size > BUFFER_BYTES:
                self._hang_up(feed)
        else:
            feed.live, feed.ended, feed.retry_at = False, message, self.core.now() + RETRY
            self.wake(feed.retry_at)
            self._judge(message)

    def fail(self, error: GaussError) -> None:
        self._hang_up(*self._feeds.values())
        super().fail(error)

    def close(self) -> None:
        self._hang_up(*self._feeds.values())
        super().close()

    def _hang_up(self, *feeds: _Feed) -> None:
        for feed in feeds:
            if feed.live and self.core.roster.peers.get(feed.peer.key) is feed.peer:
                self.core.send(feed.peer.key, Unwatch(feed.id))
            feed.live = False

    def _verify(self) -> None:
        while self._size < BUFFER_BYTES and (event := self._agreed()) is not None:
            self._size += _weigh(event)
            self._cursor = (event.position, event.index + 1)
            self.items.append(event)
        self._discard_passed()
        # Moving over a quiet stretch keeps the cursor inside what the validators retain.
        config = self.core.chain.newest
        quiet: list[bytes] = []
        for feed in sorted(self._feeds.values(), key=_Feed.quiet_through, reverse=True):
            quiet.append(feed.peer.key)
            if config.vouches(quiet):
                self._cursor = max(self._cursor, (feed.quiet_through() + 1, 0))
                break
        self.notify()

    def _discard_passed(self) -> None:
        for feed in self._feeds.values():
            events = feed.events
            while events and (events[0].position, events[0].index) < self._cursor:
                feed.size -= _weigh(events.popleft())
            if not events and not feed.live:
                self.wake(feed.retry_at)

    def _agreed(self) -> Event | None:
        self._discard_passed()
        heads = {key: feed.events[0] for key, feed in self._feeds.items() if feed.events}
        for event in heads.values():
            if self.core.chain.newest.vouches([key for key, other in heads.items() if other == event]):
                return event
        return None

    def _judge(self, end: WatchEnded) -> None:
        """Give up once enough validators have refused to start at the very place where we stand."""
        same = {
            key
            for key, feed in self._feeds.items()
            if feed.ended and feed.ended.reason == end.reason and feed.start == self._cursor and not feed.events
        }
        if not self.core.chain.newest.overrules(same):
            return
        detail = end.detail
        if end.reason is Reason.PRUNED:
            detail = f"revision {self._cursor[0]} is no longer kept; read the present state and watch from there"
        self.fail(_ERRORS.get(end.reason, Unavailable)(detail))
