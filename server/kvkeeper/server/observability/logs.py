"""Log lines, as text or JSON. One record is one line, whatever a user has put into a name."""

import contextlib
import json
import logging
import threading
import time
from collections.abc import Iterator
from datetime import UTC, datetime

from kvkeeper.config.text import printable

logger = logging.getLogger(__name__)

_QUICK_SECONDS = 2
_REMINDER_SECONDS = 10


def _time_of(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(f"{_time_of(record)} {record.levelname:<7} {super().format(record)}")


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": _time_of(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": super().format(record),
            "event": record.msg,
            "values": record.args,
        }
        return json.dumps(fields, default=str)


FORMATS = {"text": _Text, "json": _Json}


def set_up_logging(level: str, format_name: str) -> None:
    """Other libraries log only their warnings and errors."""
    handler = logging.StreamHandler()
    handler.setFormatter(FORMATS[format_name]())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("kvkeeper").setLevel(level.upper())
    logging.captureWarnings(True)
    threading.excepthook = _log_uncaught


def _log_uncaught(failure: threading.ExceptHookArgs) -> None:
    logger.error("a thread has failed", exc_info=failure.exc_value)


@contextlib.contextmanager
def progress(work: str) -> Iterator[None]:
    """Says what is going on, if it takes long."""
    began, finished = time.monotonic(), threading.Event()

    def remind() -> None:
        delay = _QUICK_SECONDS
        while not finished.wait(delay):
            logger.info("%s: %d s so far", work, round(time.monotonic() - began))
            delay = _REMINDER_SECONDS

    with contextlib.suppress(RuntimeError):  # The work needs no thread of ours.
        threading.Thread(target=remind, name="progress", daemon=True).start()
    try:
        yield
    finally:
        finished.set()
    if (seconds := time.monotonic() - began) > _QUICK_SECONDS:
        logger.info("%s: done in %.1f s", work, seconds)
