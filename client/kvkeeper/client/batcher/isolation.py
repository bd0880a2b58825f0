"""Finds a request that crashes the worker, without blaming those that only ran beside it.

Each request in a crash's unanswered steps gets a crash record, until it is past that work.
One crash changes nothing else, since workers also die for reasons of their own. A request that is
in a second one is isolated: it gets trials, which are steps that it has to itself.

Isolated requests are tried one by one, and not by halves: a step takes milliseconds, and a crash
takes a worker's restart. So finding a request costs the same few crashes in a batch of any size.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from kvkeeper.client.batcher.request import Request

MAX_FAILED_TRIALS = 3
"""A request fails when this many of its trials in a row have crashed on the same token."""


@dataclass(slots=True)
class _CrashRecord:
    until: int
    """The record is dropped once the request has computed this many tokens."""
    isolated: bool = False
    deferred: bool = False
    failed_trials: int = 0
    positions: range = range(0)
    """The tokens that all those trials were to compute."""


class Isolation:
    def __init__(self) -> None:
        self.crash_records: dict[Request, _CrashRecord] = {}
        """The requests that were in a crash, and are not past that work yet. Read only."""
        self._to_try: OrderedDict[Request, None] = OrderedDict()

    def next_to_try(self) -> Request | None:
        """The isolated request whose trial is next. While there is one, no other may run."""
        while self._to_try:
            request = next(iter(self._to_try))
            if not request.paused:
                return request
            del self._to_try[request]
        return None

    def resume(self, request: Request) -> None:
        """Puts a request back in the queue for trials, if it was paused while it was isolated."""
        if request in self.crash_records and self.crash_records[request].isolated:
            self._to_try[request] = None

    def blame(self, requests: Collection[Request]) -> Request | None:
        """Takes the distinct requests of a crash's failed steps. Returns one that must fail."""
        for request in requests:
            if request.finished:
                continue
            record = self.crash_records.get(request)
            if record is None:
                self.crash_records[request] = _CrashRecord(request.furthest)
                continue
            record.until = request.furthest
            if record.isolated and len(requests) == 1:
                return request if self._fail_trial(request, record) else None
            record.isolated = True
            self._to_try[request] = None
        return None

    def clear_those_past(self, requests: Iterable[Request]) -> None:
        """Takes the requests of an answered step."""
        for request in requests:
            record, allocation = self.crash_records.get(request), request.allocation
            if record and allocation and allocation.computed >= record.until:
                self.forget(request)

    def forget(self, request: Request) -> None:
        self.crash_records.pop(request, None)
        self._to_try.pop(request, None)

    def _fail_trial(self, request: Request, record: _CrashRecord) -> bool:
        """Counts a crash of a trial. Returns whether the request has had its last one."""
        allocation = request.allocation
        if allocation is None:
            return False
        if not record.deferred and len(self._to_try) > 1:
            # The others go first, so that they wait less. If the worker crashes on every step,
            # that also delays the first failure.
            record.deferred = True
            self._to_try.pop(request, None)
            self._to_try[request] = None
            return False
        before, now = record.positions, range(allocation.computed, allocation.low)
        shared = range(max(before.start, now.start), min(before.stop, now.stop))
        record.failed_trials = record.failed_trials + 1 if shared else 1
        record.positions = shared or now
        return record.failed_trials == MAX_FAILED_TRIALS
