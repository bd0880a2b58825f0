"""The processes that the soak disturbs. Each exits with status 1 on a wrong value."""

import contextlib
import ctypes
import logging
import os
import random
import time
from functools import partial

from kvkeeper.client import Client
from kvkeeper.client.batcher import Batcher, drive
from kvkeeper.v1.errors import Aborted, FailedPrecondition, ResourceExhausted, Unavailable
from tests.support import toy_engine

_REQUESTS_AT_ONCE = 3


class Board(ctypes.Structure):
    """Shared with the supervisor. It has no lock, which a killed process could leave held."""

    _fields_ = (
        ("steps", ctypes.c_int64),
        ("requests", ctypes.c_int64),
        ("scheduler", ctypes.c_int64),  # The last to have got an answer.
        ("worker", ctypes.c_int64),  # The last to have got a frame.
        ("attached", ctypes.c_int64),  # The last worker to have attached.
        ("first_frame_at", ctypes.c_double),
        ("epoch_ended_at", ctypes.c_double),
        ("server_gone_at", ctypes.c_double),
        ("last_words", ctypes.c_char * 500),
    )


@contextlib.contextmanager
def _until_gone_or_fenced(board):
    logging.disable(logging.WARNING)
    try:
        yield
    except (Unavailable, FailedPrecondition) as error:
        board.last_words = str(error).encode()[:500]
        if isinstance(error, Unavailable):
            board.server_gone_at = time.monotonic()
        elif "another scheduler" not in str(error):
            raise


def work(board, folder, cache):
    pid = os.getpid()
    with _until_gone_or_fenced(board), Client(folder) as client:
        while True:
            # Dismissed for being late; or the server has yet to notice that another has died.
            with contextlib.suppress(Aborted, ResourceExhausted), client.worker(cache) as worker:
                engine, board.attached = toy_engine.ToyEngine(worker), pid
                for frame in worker:
                    if board.worker != pid:
                        board.first_frame_at, board.worker = time.monotonic(), pid
                    frame.done(*engine.run(frame))
            time.sleep(0.005)


class _TimedScheduler:
    """Notes when the scheduler hears of a failure: `drive` reads the index at once."""

    def __init__(self, scheduler, board):
        self.submit, self._scheduler, self._board = scheduler.submit, scheduler, board

    @property
    def live(self):
        return self._scheduler.live

    def index(self):
        self._board.epoch_ended_at = time.monotonic()
        return self._scheduler.index()


def schedule(board, folder, cache, local, seed):
    rng, pid = random.Random(seed), os.getpid()
    with (
        _until_gone_or_fenced(board),
        Client(folder) as client,
        client.scheduler(cache, local=local) as scheduler,
    ):
        drafter = toy_engine.random_drafter(rng) if rng.random() < 0.5 else None
        batcher = Batcher(scheduler.config, scheduler.index(), scheduler.live, drafter=drafter)
        for id_ in range(_REQUESTS_AT_ONCE):
            _add_request(batcher, str(id_), rng)
        encode = partial(toy_engine.encode, batcher)
        timed = _TimedScheduler(scheduler, board)
        for outputs in drive(batcher, timed, encode, toy_engine.decode, ahead=rng.randint(0, 2)):
            board.steps += 1
            board.scheduler = pid
            for request, _ in outputs:
                if request.finished:
                    _check(request)
                    board.requests += 1
                    _add_request(batcher, request.id, rng)
        raise AssertionError("the batcher has stopped with requests unfinished")


def _add_request(batcher, id_, rng):
    """Prompts share prefixes, also with those of earlier schedulers."""
    shared = [rng.randrange(3)] * rng.choice([0, 9, 17])
    own = [rng.randrange(toy_engine.VOCABULARY) for _ in range(rng.randint(1, 12))]
    batcher.add(id_, shared + own, rng.randint(1, 48))


def _check(request):
    assert not request.error, f"an innocent {request.error}"
    prompt = request.tokens[: request.prompt_length]
    expected = toy_engine.generate(prompt, request.max_new_tokens).tolist()
    assert request.tokens == expected, f"{request.tokens} is not {expected}"
