"""The simulated network promises what the real one does, and no more."""

from random import Random

import pytest

from gauss.sim.clock import Clock
from gauss.sim.network import Internet, Port


class Host:
    def __init__(self, internet, name):
        self.port = Port(internet, name, name.encode(), f"{name}:1", self)
        self.open, self.got = [], []

    def opened(self, connection, key, is_node, guide):
        self.open.append(connection)

    def received(self, connection, messages):
        self.got += messages

    def closed(self, connection):
        self.open.remove(connection)

    def send(self, messages):
        for message in messages:
            self.port.send(self.open[0], [message])


MESSAGES = [b"%d" % number for number in range(50)]


def connected(seed=0):
    internet = Internet(Clock(), Random(seed))
    a, b = Host(internet, "a"), Host(internet, "b")
    a.port.dial({b"b": ["b:1"]})
    internet.clock.run(1)
    return internet, a, b


def test_messages_keep_their_order_whatever_their_delays():
    internet, a, b = connected()
    internet.delay = lambda *_: internet.random.random()
    a.send(MESSAGES)
    internet.clock.run(3)
    assert b.got == MESSAGES


@pytest.mark.parametrize("stall", ["partition", "pause", "freeze"])
def test_a_stall_loses_nothing_and_shows_as_backlog(stall):
    internet, a, b = connected()
    internet.window = 10
    if stall == "partition":
        internet.partition("a", "b")
    elif stall == "pause":
        b.port.pause(b.open[0], True)
    else:
        b.port.freeze()
    a.send(MESSAGES)
    internet.clock.run(10)
    assert (b.got, a.port.backlog(a.open[0])) == ([], sum(map(len, MESSAGES)) - 10)
    internet.heal()
    b.port.pause(b.open[0], False)
    b.port.thaw()
    internet.clock.run(11)
    assert (b.got, a.port.backlog(a.open[0])) == (MESSAGES, 0)


def test_a_broken_connection_delivers_a_prefix_and_is_dialled_again():
    lengths = set()
    for seed in range(20):
        internet, a, b = connected(seed)
        first = a.open[0]
        a.send(MESSAGES)
        internet.sever("a")
        internet.clock.run(2)
        assert b.got == MESSAGES[: len(b.got)]
        assert len(a.open) == len(b.open) == 1
        assert a.open != [first]
        lengths.add(len(b.got))
    assert len(lengths) > 5


def test_what_was_sent_before_a_close_arrives():
    internet, a, b = connected()
    a.send(MESSAGES)
    a.port.dial({})
    a.port.close(a.open[0])
    internet.clock.run(5)
    assert (b.got, a.open, b.open) == (MESSAGES, [], [])


def test_only_the_right_key_at_the_right_address_is_reached():
    internet, a, _ = connected()
    c = Host(internet, "c")
    a.port.dial({b"c": ["b:1"], b"d": ["c:1"]})
    internet.clock.run(5)
    assert (len(a.open), c.open) == (1, [])
