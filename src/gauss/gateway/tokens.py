"""The token that callers of the gateway must show."""

import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

from gauss.base.errors import Invalid

_TOKEN = re.compile(r"[!-~]{16,512}")


def check_token(token: str, where: object) -> str:
    if not _TOKEN.fullmatch(token):
        raise Invalid(f"the token in {where} must be 16 to 512 ASCII characters without spaces")
    return token


def load_token(path: Path) -> str:
    """The token in this file, which is made, for its owner's eyes only, if it is not there."""
    with suppress(FileExistsError), open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(secrets.token_urlsafe(32) + "\n")
    return check_token(path.read_text("utf-8-sig", errors="replace").strip(), path)
