"""What every request must show before any route sees it."""

import hmac
import ipaddress
import re
from collections.abc import Sequence

from starlette.datastructures import Headers, MutableHeaders
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gauss.base.crypto import digest
from gauss.gateway.problems import Unauthorized, WrongHost, refuse

_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:]+))(?::[0-9]+)?")


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _matches(routes: Sequence[BaseRoute], scope: Scope) -> bool:
    return any(route.matches(scope)[0] is Match.FULL for route in routes)


class Guard:
    def __init__(self, app: ASGIApp, token: str, guarded: Sequence[BaseRoute], public: Sequence[BaseRoute]) -> None:
        self._app = app
        # Digests are compared, so that the time taken does not show the token's length either.
        self._token = digest(token.encode())
        self._guarded, self._public = guarded, public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                marks = MutableHeaders(scope=message)
                marks["X-Content-Type-Options"] = "nosniff"
                marks.setdefault("Cache-Control", "no-store")
            await send(message)

        app = self._app if scope["type"] == "lifespan" else self._judge(scope)
        await app(scope, receive, send_marked)

    def _judge(self, scope: Scope) -> ASGIApp:
        headers = Headers(scope=scope)
        # A web page can make a name of its own resolve to loopback, but cannot change the Host that it sends.
        host = _HOST.fullmatch(headers.get("host", ""))
        if not host or not is_loopback(host[1] or host[2]):
            return refuse(WrongHost("the Host header must name localhost or a loopback address"))
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(digest(token.strip().encode()), self._token):
            return self._app
        # Guarded routes are tried first, so a page that is mounted above them must not open them.
        if _matches(self._public, scope) and not _matches(self._guarded, scope):
            return self._app
        return refuse(Unauthorized("send the gateway's token as `Authorization: Bearer TOKEN`"))
