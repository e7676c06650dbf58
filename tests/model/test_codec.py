from typing import Any

import pytest

from gauss.base.codec import decoder
from gauss.base.errors import Malformed

UNDECODABLE = {
    "a map as a key": b"\x81\x81\x01\x02\x03",
    "an extension as a key": b"\x81\xd4\x01\x01\x01",
    "a time that rounds to the year 10000": b"\xc7\x0c\xff" + (999_999_999).to_bytes(4) + (253_402_300_799).to_bytes(8),
    "text that is not UTF-8": b"\xa1\xff",
}


@pytest.mark.parametrize("data", UNDECODABLE.values(), ids=UNDECODABLE)
def test_what_python_cannot_hold_is_malformed(data):
    with pytest.raises(Malformed):
        decoder(Any)(data)
