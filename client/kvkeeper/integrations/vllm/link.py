"""One rank's connection to its cache. The rank is both that cache's scheduler and its worker."""

from collections import deque
from collections.abc import Mapping
from itertools import chain
from typing import Any

from kvkeeper.client import Client, Pending, Step
from kvkeeper.client.worker.frame import Frame
from kvkeeper.config.geometry import is_attention
from kvkeeper.integrations.vllm.bounds import ShortIds
from kvkeeper.integrations.vllm.reporter import Reporter
from kvkeeper.integrations.vllm.steps import step_from
from kvkeeper.v1.errors import DeadlineExceeded, FailedPrecondition

_REFUSAL_CHECK_SECONDS = 0.1


class Link:
    """For each output: `submit`, then, if it has tokens, `frame` and `finish`."""

    def __init__(self, client: Client, cache: str, fingerprint: str) -> None:
        self._client, self._cache = client, cache
        self._scheduler = client.scheduler(cache, model_fingerprint=fingerprint)
        # A caller's prompt can make a step of any length, and vLLM has its own timeout.
        self._worker = client.worker(cache, model_fingerprint=fingerprint, deadline=False)
        # Any live request is left over from the engine before this one.
        self._scheduler.run(Step(release=list(self._scheduler.live)))
        # Another model drops the index, which must happen before vLLM's scheduler reads it.
        self._worker.bind_model(fingerprint)
        self.arena = self._worker.arena
        self.is_publishing = True
        groups = self._worker.config.groups
        self._state_groups = [i for i, group in enumerate(groups) if not is_attention(group)]
        self._states: dict[str, list[int]] = {}
        self._pending: deque[Pending] = deque()
        self._is_running = False
        self._frame: Frame | None = None
        self._short_ids = ShortIds()
        self._reporter = Reporter(self.arena.device)

    def submit(self, output: Any, tokens: Mapping[str, int]) -> None:
        """`tokens` is in batch order. Nothing may write to the arena until `frame` has returned."""
        if self._is_running:  # vLLM's workers go on to the next output after an exception.
            raise FailedPrecondition("the step before this one has failed")
        self._is_running = bool(tokens)
        step = step_from(output)
        if self._state_groups:
            self._follow_states(step)
        if tokens:
            # vLLM zeroes and copies in its own stream, which spares the GPU a pause between steps.
            writes = [*step.writes, *step.zero, *(target for _, target in step.copies)]
            if self._state_groups:
                writes += chain.from_iterable(map(self._states.__getitem__, tokens))
            step = step._replace(tokens=tokens, keep_order=True, writes=writes, zero=(), copies=())
        else:  # There is no frame to report vLLM's moves with, so the server makes them.
            output.new_block_ids_to_zero = output.kv_cache_block_copies = None
        if self.is_publishing and output.kvkeeper.publish:
            step = step._replace(publish=output.kvkeeper.publish)
        self._pending.append(self._scheduler.submit(self._short_ids.apply(step)))
        self._raise_failures()

    def _follow_states(self, step: Step) -> None:
        """Without drafts, a request runs in the last block of each recurrent row."""
        states = self._states
        for id_ in step.release:
            states.pop(id_, None)
        for id_, blocks in step.blocks.items():
            running = states.setdefault(id_, [0] * len(self._state_groups))
            for index, group in enumerate(self._state_groups):
                if blocks[group]:
                    running[index] = blocks[group][-1]

    def _raise_failures(self) -> None:
        self._reporter.raise_failure()
        pending = self._pending
        while pending and pending[0].done():
            pending.popleft().result()

    def frame(self) -> Frame:
        """Waits for the step's frame. By then the index offers no block that the step writes."""
        while self._frame is None:
            try:
                self._frame = self._worker.next_frame(_REFUSAL_CHECK_SECONDS)
            except DeadlineExceeded:
                self._raise_failures()
        return self._frame

    def finish(self) -> None:
        """Call it when the step's last kernel is launched. Another thread waits for that kernel."""
        frame = self.frame()
        self._frame, self._is_running = None, False
        self._reporter.report(frame)

    def drop_index(self) -> None:
        while self._pending:
            self._pending.popleft().result()
        self._client.drop_index(self._cache)

    def close(self) -> None:
        self._reporter.close()
        self._scheduler.close()
        self._worker.close()
