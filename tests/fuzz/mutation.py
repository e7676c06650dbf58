"""Changes an input: one byte that selects its use, and then a payload that is usually MessagePack."""

import msgspec

from gauss.base.codec import encode
from gauss.model.entries import HEAD_BYTES

_NUMBERS = (0, 1, 2, 127, 128, 255, 4096, 2**31, 2**32, 2**53, 2**62 - 1, 2**62, 2**63 - 1, 2**64 - 1, -1, -(2**63))
_VALUES = (None, True, 0.5, "", "\0\x1b[2J", "é" * 5000, b"", bytes(16), bytes(32), bytes(64), [], {}, [[]] * 300)
_SPLICES = (b"\xdd\x7f\xff\xff\xff", b"\xdf\x7f\xff\xff\xff", b"\xc6\xff\xff\xff\xff", b"\x91" * 5000, b"[" * 5000)
_SPLICES += (b"\xd7\xff" + b"\xff" * 8, b"\xa2\xc0\x80", b"\xff" * 4, bytes(4), b"9" * 5000, b"\\ud800", b"\n")
_UNDECODABLE = (msgspec.DecodeError, ValueError, RecursionError, OverflowError, TypeError)


def mutate(data, random):
    selector, payload = data[:1], data[1:]
    if not selector or random.random() < 0.1:
        selector = random.randbytes(1)
    for _ in range(random.choice((1, 1, 2, 4))):
        payload = _encoded(payload, random) if random.random() < 0.8 else _spliced(payload, random)
    return selector + payload


def _encoded(data, random):
    """Keep it well-formed if it is, so that it gets past the decoder. Entries have a head before their body."""
    for start in (0, HEAD_BYTES):
        try:
            return data[:start] + encode(_value(msgspec.msgpack.decode(data[start:]), random))
        except _UNDECODABLE:
            continue
    return _spliced(data, random)


def _spliced(data, random):
    at = random.randint(0, len(data))
    new = random.choice((random.randbytes(1), random.randbytes(1), b"", b"0", random.choice(_SPLICES)))
    return data[:at] + new + data[at + random.choice((0, 1, len(new), len(new), len(data))) :]


def _value(value, random):
    if random.random() < 0.04:
        return random.choice(_VALUES + _NUMBERS)
    match value:
        case bool():
            return not value
        case int():
            return random.choice((value + 1, value - 1, value + 1000, random.choice(_NUMBERS)))
        case bytes():
            return _encoded(value, random)
        case str():
            return random.choice((value[:-1], value + "/", value[:8] * 2000, ""))
        case list([_, *_]):
            at = random.randrange(len(value))
            if random.random() < 0.12:
                copies = random.choice((0, 2, 200 if len(encode(value[at])) < 300 else 3))
                return value[:at] + [value[at]] * copies + value[at + 1 :]
            return [*value[:at], _value(value[at], random), *value[at + 1 :]]
        case dict() if value:
            key = random.choice(list(value))
            return value | {key: _value(value[key], random)}
    return random.choice(_VALUES + _NUMBERS)
