"""One line for each event, on standard error, as text or as JSON."""

import json
import logging
from datetime import UTC, datetime

from gauss.base.text import printable
from gauss.folders.home import Settings


class _Format(logging.Formatter):
    def __init__(self, node: str, as_json: bool) -> None:
        super().__init__()
        self._node = node
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        level, message = record.levelname.lower(), record.getMessage()
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            fields = {"time": time, "level": level, "node": self._node, "message": message}
            return json.dumps(fields | ({"trace": trace} if trace else {}))
        line = f"{time} {level:<7} {printable(message)}"
        return "\n".join([line, *(f"    {printable(each)}" for each in trace.splitlines())])


def configure_logs(node: str, settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Format(node, settings.log_format == "json"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("gauss").setLevel(settings.log_level.upper())
