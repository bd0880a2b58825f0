"""Retries after temporary failures, such as a server that is not up yet or a rank that died."""

import contextlib
import logging
import time
from collections.abc import Iterator

from kvkeeper.v1.errors import Aborted, DeadlineExceeded, NotFound, Unavailable

logger = logging.getLogger(__name__)

_LEAST_SECONDS = 0.1
"""The shortest time from the start of one attempt to the next."""


def attempts() -> Iterator[contextlib.AbstractContextManager[None]]:
    """Yields contexts without end. Each catches such a failure, and logs it if it is new."""
    last = ""

    @contextlib.contextmanager
    def attempt() -> Iterator[None]:
        nonlocal last
        began = time.monotonic()
        try:
            yield
        except (Aborted, DeadlineExceeded, NotFound, Unavailable) as error:
            if str(error) != last:
                last = str(error)
                logger.warning("Trying again: %s", last)
            time.sleep(max(began + _LEAST_SECONDS - time.monotonic(), 0))

    while True:
        yield attempt()
