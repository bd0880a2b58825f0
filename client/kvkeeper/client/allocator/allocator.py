"""Turns a scheduler's decisions into steps, and follows the steps until they are answered."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from kvkeeper.client.allocator.allocation import Allocation
from kvkeeper.client.allocator.prefix import Prefix
from kvkeeper.client.allocator.rows import Rows
from kvkeeper.client.index.snapshot import Index, as_index
from kvkeeper.client.index.table import EMPTY, EntryTable
from kvkeeper.client.step import IndexEntry, Step, StepResult
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.errors import FailedPrecondition, InvalidArgument

_Recorded = tuple[Allocation, list[IndexEntry], int]
"""A request, entries of its blocks, and the clock of the cached blocks just after their adding."""


@dataclass(slots=True)
class _Plan:
    """One step, while it is put together and until it is answered."""

    turns: dict[Allocation, tuple[int, int]] = field(default_factory=dict)
    """Each request's turn, which is its part of the step: its tokens, and how many are drafts."""
    blocks: dict[str, list[list[int]]] = field(default_factory=dict)
    release: list[str] = field(default_factory=list)
    entries: list[_Recorded] = field(default_factory=list)
    generation: int = 0
    """The generation of the index that the step was sent with."""


class Allocator:
    """Picks the blocks of one cache. It is not thread-safe.

    For each step: `open`, `schedule` and `release` requests, and submit `step()`. Hand each
    result to `complete`, in order, and each `EpochEnded` to `recover`.
    """

    def __init__(
        self,
        config: CacheConfig,
        index: Iterable[IndexEntry] = (),
        live: Iterable[str] = (),
        *,
        lookahead: int = 0,
        reads_ahead: bool | None = None,
    ) -> None:
        """Starts warm from a resolved config's `index`. The first step releases `live`.

        `reads_ahead` says that a layer makes each token's keys or state from the next token too,
        as EAGLE and MTP drafters do. It is assumed wherever there are drafts or a `lookahead`.
        """
        if reads_ahead is None:
            reads_ahead = bool(config.max_drafts or lookahead)
        self._rows = Rows(config, lookahead, reads_ahead)
        self._generation = 1
        """The generation of the cached blocks. It is 1 until an `Index` says otherwise."""
        self._current_generation: Callable[[], int] | None = None
        self._cached = self._rows.pool.cached
        self._rows.trust_only(self._adopt(index), [])
        self._fingerprint = config.model_fingerprint
        self._max_drafts = config.max_drafts
        self._lookahead = lookahead
        self._open: dict[str, Allocation] = {}
        self._next = _Plan(release=list(live))
        self._in_flight: deque[_Plan] = deque()
        self._answered = 0

    @property
    def free_blocks(self) -> int:
        """Blocks that no request holds, cached or not."""
        return self._rows.pool.num_free

    @property
    def has_step(self) -> bool:
        """Whether `step()` has anything to tell the server."""
        return bool(self._next.turns or self._next.release or self._next.entries)

    def peak_blocks(self, length: int, chunk: int) -> int:
        """Blocks that are enough to compute `length` tokens, in steps of at most `chunk`."""
        return sum(rule.peak_blocks(length, chunk) for rule in self._rows.rules)

    def prefix(self, tokens: list[int], salt: bytes = b"") -> Prefix:
        """Wraps a request's growing token list. Only requests with equal salt share blocks."""
        return Prefix(tokens, self._rows.unit, self._fingerprint, salt, self._rows.tokens_ahead)

    def open(self, request_id: str, prefix: Prefix) -> Allocation:
        """Holds the longest cached prefix for a request. Its first step admits it."""
        if request_id in self._open:
            raise InvalidArgument(f"request {request_id!r} is open already")
        self._notice_drop()
        allocation = Allocation(request_id, prefix, self._rows.hold_hit(prefix), self._generation)
        self._open[request_id] = allocation
        return allocation

    def chunk(self, allocation: Allocation, budget: int) -> int:
        """How many of the request's known tokens to run next, so that its states can be cached."""
        start, known = allocation.low, len(allocation.prefix.tokens)
        end = min(known, start + budget)
        if self._rows.recurrent and self._rows.caching:
            alignment = self._rows.alignment
            # The last boundary is the one that the same prompt can hit again.
            stops = (allocation.shared, min(end, known - 1) // alignment * alignment)
            end = min([end, *(stop for stop in stops if stop > start)])
        return max(end - start, 0)

    def schedule(self, allocation: Allocation, tokens: int, drafts: int = 0) -> bool:
        """Adds a request to the next step. If too few blocks are free, it only returns False."""
        plan = self._next
        if drafts or tokens < 1 or allocation.released or allocation in plan.turns:
            self._check_turn(allocation, tokens, drafts)
        if allocation.high + tokens > allocation.capacity:
            appended = self._rows.grow(allocation, tokens, drafts)
            if appended is None:
                return False
            plan.blocks[allocation.id] = appended
        plan.turns[allocation] = tokens, drafts
        allocation.low += tokens - drafts
        allocation.high += tokens
        return True

    def release(self, allocation: Allocation) -> None:
        """Ends a finished or preempted request, at any time. Its cached blocks stay for reuse."""
        if allocation.released:
            return
        allocation.released = True
        del self._open[allocation.id]
        self._next.turns.pop(allocation, None)
        self._next.blocks.pop(allocation.id, None)
        if allocation.admitted_in is not None:
            self._next.release.append(allocation.id)
        self._rows.drop(allocation)

    def step(self) -> Step:
        """All that was decided since the last step. Submit it before any later one."""
        self._notice_drop()
        plan, rows = self._next, self._rows
        generation = oldest = self._generation
        # A block may have been evicted since it was recorded, to be written by this very step.
        cached = self._cached
        publish = [
            e for _, late, at in plan.entries for e in late if cached.is_unchanged(e.block, at)
        ]
        tokens, drafts, admit = {}, {}, {}
        unit = rows.unit
        for allocation, (count, drafted) in plan.turns.items():
            tokens[allocation.id] = count
            if drafted:
                drafts[allocation.id] = drafted
            if allocation.admitted_in is None:
                allocation.admitted_in = self._answered + len(self._in_flight)
                admit[allocation.id] = allocation.computed
                plan.blocks[allocation.id] = [row.copy() for row in allocation.rows]
                if not allocation.computed:
                    allocation.generation = generation
                # If its blocks are from before a drop, the server must know, and end the epoch.
                oldest = min(oldest, allocation.generation)
            # Blocks are cached only now, so that no request hits a block that its own step writes.
            if allocation.low >= allocation.published + unit and self._may_publish(allocation):
                low, high = allocation.low, allocation.high
                state_at = rows.state_left(low, high) if high - low == drafted else 0
                early = rows.record(allocation, low, state_at if state_at == low else 0)
                plan.entries.append((allocation, early, cached.clock))
                publish += early
        plan.generation = oldest if self._current_generation else 0
        self._in_flight.append(plan)
        self._next = _Plan()
        return Step(
            tokens,
            admit,
            plan.blocks,
            plan.release,
            drafts,
            lookahead=self._lookahead,
            publish=publish,
            index_generation=plan.generation,
        )

    def complete(self, result: StepResult) -> None:
        """Takes the oldest unanswered step's result. Append its samples to the tokens first."""
        if not self._in_flight:
            raise FailedPrecondition("no step is waiting for a result")
        self._answered += 1
        for allocation, (tokens, drafts) in self._in_flight.popleft().turns.items():
            kept = 0
            if drafts:
                kept = result.accepted[allocation.id] - 1
                allocation.low += kept
                allocation.high -= drafts - kept
            allocation.computed += tokens - drafts + kept
            if allocation.computed >= allocation.next_review and not allocation.released:
                self._review(allocation, kept)

    def drop_explains(self, safe_tokens: Mapping[str, int], index: Iterable[IndexEntry]) -> bool:
        """Whether an epoch has ended because the index was dropped. Ask before `recover`."""
        if safe_tokens or not self._in_flight or not isinstance(index, Index):
            return False
        return 0 < self._in_flight[0].generation < index.generation

    def recover(
        self, safe_tokens: Mapping[str, int], index: Iterable[IndexEntry]
    ) -> list[Allocation]:
        """Fails every unanswered step. Give it the index as read after the epoch ended.

        Each open request stays open, and goes on from its `computed`. Those returned have
        lost their own blocks, and have a new prefix hit.
        """
        rows, table = self._rows, self._adopt(index)
        unsent = self._entries_that_survive(safe_tokens, bool(table.places.any()))
        restarted = []
        for allocation in self._open.values():
            if self._is_intact(allocation, safe_tokens.get(allocation.id, 0)):
                rows.rewind(allocation)
            else:
                rows.drop(allocation)
                restarted.append(allocation)
            allocation.admitted_in = None
        rows.trust_only(table, [entry.block for _, entries, _ in unsent for entry in entries])
        # Every hit is held before any block is handed out again.
        for allocation in restarted:
            allocation.restart(rows.hold_hit(allocation.prefix), self._generation)
        self._in_flight.clear()
        self._next = _Plan(entries=unsent)
        return restarted

    def _adopt(self, entries: Iterable[IndexEntry]) -> EntryTable:
        """Learns of drops through this index from now on. Returns its entries, if they count."""
        index = as_index(entries)
        self._notice_drop()
        if not index.generation:
            self._current_generation = None
            return index.table
        self._current_generation = index.current_generation
        self._notice_drop()
        return index.table if index.generation == self._generation else EMPTY

    def _notice_drop(self) -> None:
        if self._current_generation and (now := self._current_generation()) != self._generation:
            self._generation = now
            self._rows.trust_only(EMPTY, [])

    def _may_publish(self, allocation: Allocation) -> bool:
        # Whatever is computed from blocks of an older generation is as outdated as they are.
        return self._rows.caching and allocation.generation == self._generation

    def _review(self, allocation: Allocation, kept: int) -> None:
        rows, computed = self._rows, allocation.computed
        if self._may_publish(allocation):
            late = rows.record(allocation, computed, rows.state_left(computed - kept, computed))
            if late:
                self._next.entries.append((allocation, late, self._cached.clock))
        rows.trim(allocation)

    def _is_intact(self, allocation: Allocation, safe: int) -> bool:
        # Until its admission is answered, the server's count may be about other blocks.
        if allocation.admitted_in is None or allocation.admitted_in >= self._answered:
            return False
        if allocation.generation != self._generation:
            return False
        return safe == allocation.computed or (
            safe > allocation.computed and not self._rows.recurrent
        )

    def _entries_that_survive(
        self, safe_tokens: Mapping[str, int], index_survives: bool
    ) -> list[_Recorded]:
        """Entries for answered work that the server has not indexed, since their step failed."""
        survivors, is_unchanged = [], self._cached.is_unchanged
        for plan in (*self._in_flight, self._next):
            for allocation, entries, at in plan.entries:
                sound = allocation.computed
                if not index_survives:  # The memory itself may be new.
                    sound = min(sound, safe_tokens.get(allocation.id, 0))
                kept = [e for e in entries if e.num_tokens <= sound and is_unchanged(e.block, at)]
                if kept:
                    survivors.append((allocation, kept, at))
        return survivors

    def _check_turn(self, allocation: Allocation, tokens: int, drafts: int) -> None:
        if allocation.released:
            problem = "has been released"
        elif allocation in self._next.turns:
            problem = "has a turn in this step already"
        elif not 0 <= drafts <= self._max_drafts:
            problem = f"has {drafts} drafts, outside 0 to max_drafts = {self._max_drafts}"
        elif tokens <= drafts:
            problem = f"has {tokens} tokens, which must be more than its {drafts} drafts"
        elif self._rows.recurrent and (tokens > drafts + 1 or not allocation.low):
            problem = "has drafts on a prefill, which recurrent state cannot undo"
        else:
            return
        raise InvalidArgument(f"request {allocation.id!r} {problem}")
