"""The worker's time limit. A pause of the server itself does not count against the worker."""

from time import perf_counter


class Deadline:
    """Counts only the time that the server has seen pass. Call it ten times or more per limit."""

    def __init__(self) -> None:
        self._asked_at = self._since = self._waited = 0.0

    def has_passed(self, since: float, seconds: float) -> bool:
        """Whether a wait that began at `since` has lasted for more than `seconds`."""
        if since != self._since:
            self._asked_at, self._since, self._waited = since, since, 0.0
        # The verdict is one call behind, so that a report that came during a pause gets read.
        now, has_passed = perf_counter(), self._waited > seconds
        self._waited += min(now - self._asked_at, seconds / 5)
        self._asked_at = now
        return has_passed
