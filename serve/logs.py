"""Log lines as text or JSON, on stderr. Pass `extra={"request_id": ...}` to tag one."""

import io
import json
import logging
import sys
from datetime import UTC, datetime

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "_ray_timestamp_ns"}


def _extras(record: logging.LogRecord) -> dict[str, object]:
    return {
        key: value for key, value in vars(record).items() if key not in _STANDARD and value != ""
    }


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_extras(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class TextFormatter(logging.Formatter):
    """Further lines of a message are indented, and control characters are spelt out.

    So text from a client can neither pass for a log line nor drive the terminal.
    """

    def format(self, record: logging.LogRecord) -> str:
        extras = _extras(record)
        text = record.getMessage()
        if subject := extras.get("replica") or extras.get("model"):
            text = f"[{subject}] {text}"
        if "request_id" in extras:
            text += f" (request {extras['request_id']})"
        if record.exc_info:
            text += "\n" + self.formatException(record.exc_info)
        text = "\n    ".join(map(_printable, text.split("\n")))
        return f"{self.formatTime(record, '%H:%M:%S')} {record.levelname:<7} {text}"


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class _Stderr(logging.Handler):
    """Looks stderr up for each line, so that lines print above a live progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


class DebugStream(io.StringIO):
    """Stands in for stdout, to turn what a library prints into debug lines."""

    def write(self, text: str) -> int:
        if text.strip():
            logging.getLogger(__name__).debug("%s", text.strip())
        return len(text)


def configure(format: str = "text", level: str = "info") -> None:
    """Our own packages log at `level`, and libraries only their warnings."""
    handler = _Stderr(level.upper())
    handler.setFormatter(JsonFormatter() if format == "json" else TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in ("quant", "serve"):
        logging.getLogger(package).setLevel(level.upper())
