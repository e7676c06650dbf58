import socket
from contextlib import ExitStack

import pytest

from gauss.gateway.endpoints import MAX_WAIT_SECONDS
from gauss.gateway.server import MAX_REQUESTS
from gauss.net import raise_file_limit
from tests.gateway.test_gateway import serving


@pytest.fixture
def _capped():
    """The cap would pass to the processes that this starts."""


def test_callers_that_never_finish_a_request_keep_nobody_out_and_a_wait_is_bounded(make_cluster):
    raise_file_limit()
    cluster = make_cluster(validators=1)
    with serving(cluster) as api, ExitStack() as held:
        host, port = api.address.split(":")
        for _ in range(2 * MAX_REQUESTS):
            held.enter_context(socket.create_connection((host, int(port)))).send(b"GET /v1/clu")
        assert api.curl("PUT", "/v1/keys/k", data=b'{"value": "v"}')[0] == 200
        assert api.curl("POST", "/v1/call/grant_lease", data=b'{"ttl_ms": 600000}')[0] == 200
        for wait, status in ((MAX_WAIT_SECONDS, 200), (MAX_WAIT_SECONDS + 1, 400), (10**30, 400)):
            assert api.curl("PUT", "/v1/locks/l", data=b'{"lease": 2, "wait": %d}' % wait)[0] == status
