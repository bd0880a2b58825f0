"""The queues of unfinished requests. No operation goes through all requests."""

from bisect import bisect_left, insort
from collections import OrderedDict
from heapq import heappop, heappush
from operator import attrgetter

from kvkeeper.client.batcher.request import Request

_admission = attrgetter("admission")


class WaitingQueue:
    """The requests without blocks that want to run, in order of arrival."""

    def __init__(self) -> None:
        self._by_arrival: dict[int, Request] = {}
        # An arrival number stays in the heap after its request has left, until it is the least.
        self._heap: list[int] = []

    def add(self, request: Request) -> None:
        self._by_arrival[request.arrival] = request
        heappush(self._heap, request.arrival)
        if len(self._heap) > 2 * len(self._by_arrival):
            self._heap = sorted(self._by_arrival)

    def discard(self, request: Request) -> None:
        self._by_arrival.pop(request.arrival, None)

    def first(self) -> Request | None:
        heap = self._heap
        while heap and heap[0] not in self._by_arrival:
            heappop(heap)
        return self._by_arrival[heap[0]] if heap else None


class RunningQueue:
    """The requests with blocks that want to run, in order of admission."""

    def __init__(self) -> None:
        self._in_order: list[Request] = []
        self._members: set[Request] = set()

    def __len__(self) -> int:
        return len(self._members)

    def add(self, request: Request) -> None:
        self._members.add(request)
        insort(self._in_order, request, key=_admission)

    def discard(self, request: Request) -> None:
        if request in self._members:
            self._members.remove(request)
            del self._in_order[bisect_left(self._in_order, request.admission, key=_admission)]

    def oldest(self, count: int) -> list[Request]:
        return self._in_order[:count]

    def youngest(self, but: Request | None = None) -> Request | None:
        return next((other for other in reversed(self._in_order) if other is not but), None)


class Queues:
    """A request waits, runs, or is paused with blocks. If paused without any, it is in no queue."""

    def __init__(self) -> None:
        self.waiting, self.running = WaitingQueue(), RunningQueue()
        self.steps = 0
        """How many steps have been scheduled. Pauses are measured in them."""
        self._paused_at: OrderedDict[Request, int] = OrderedDict()

    @property
    def num_admitted(self) -> int:
        return len(self.running) + len(self._paused_at)

    def place(self, request: Request) -> None:
        """Moves a request to the queue that its pause and its allocation call for."""
        if request.paused and request in self._paused_at and request.allocation:
            return
        self.remove(request)
        if not request.paused:
            (self.running if request.allocation else self.waiting).add(request)
        elif request.allocation:
            self._paused_at[request] = self.steps

    def remove(self, request: Request) -> None:
        self.waiting.discard(request)
        self.running.discard(request)
        self._paused_at.pop(request, None)

    def longest_paused(self, least_steps: int = 0) -> Request | None:
        """The request with blocks that has been paused longest, if for at least this many steps."""
        request = next(iter(self._paused_at), None)
        return request if request and self.steps - self._paused_at[request] >= least_steps else None
