"""A scheduler, a worker and a standby on one cache, and every way to disturb them."""

import contextlib
import os
import signal
import time

from tests.soak import roles
from tests.support.subprocesses import start, stop
from tests.support.wire import TIMEOUT

WORKER_TIMEOUT = 0.25


class Engine:
    def __init__(self, server, proxy, cache, board, rng, timings):
        self._server, self._proxy, self._cache = server, proxy, cache
        self._board, self._rng, self._timings = board, rng, timings
        self._fenced = []
        self._workers = [self._start_worker(), self._start_worker()]
        self._start_scheduler()

    def wait_for(self, condition, what):
        """Fails if it does not come, or if any process that should run has ended."""
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            for process in (self._scheduler, *self._workers):
                assert process.is_alive(), f"status {process.exitcode}: {self._board.last_words}"
            assert time.monotonic() < deadline, f"a hang, while waiting for {what}"
            time.sleep(0.004)

    def run_until(self, steps):
        """At least one more step, by the present scheduler and a present worker."""
        board, pids = self._board, [worker.pid for worker in self._workers]
        self.wait_for(lambda: board.scheduler == self._scheduler.pid, "a new scheduler's step")
        self.wait_for(lambda: board.worker in pids, "a new worker's frame")
        while True:
            self.wait_for(lambda before=board.steps: board.steps > before, "a step")
            if board.steps >= steps:
                break
        while self._fenced:
            self._await_exit(self._fenced.pop())

    # Faults

    def kill_worker(self):
        board, (active, standby) = self._board, self._by_turn()
        has_standby = board.attached == standby.pid
        killed_at = time.monotonic()
        self._replace(active)
        self.wait_for(lambda: board.worker != active.pid, "the standby's first frame")
        if has_standby and killed_at < board.epoch_ended_at < board.first_frame_at:
            self._timings["the scheduler hears"].append(board.epoch_ended_at - killed_at)
            self._timings["the standby's first frame"].append(board.first_frame_at - killed_at)

    def kill_standby(self):
        self._replace(self._by_turn()[1])

    def kill_both_workers(self):
        for worker in self._by_turn():
            self._replace(worker)

    def hang_worker(self):
        """Past its deadline. Then it is killed, or goes on with the frames that it has."""
        active = self._by_turn()[0]
        stop(active.pid)
        time.sleep(1.3 * WORKER_TIMEOUT)
        if self._rng.random() < 0.5:
            self._replace(active)
        else:
            os.kill(active.pid, signal.SIGCONT)

    def pause_a_process(self):
        pid = self._rng.choice([self._server.process, self._scheduler, *self._workers]).pid
        os.kill(pid, signal.SIGSTOP)
        time.sleep(self._rng.random() * 0.05)
        os.kill(pid, signal.SIGCONT)

    def kill_scheduler(self):
        self._kill(self._scheduler)
        self._start_scheduler()

    def fence_scheduler(self):
        """The old one is stopped meanwhile, or keeps sending."""
        old = self._scheduler
        if self._rng.random() < 0.5:
            stop(old.pid)
        self._start_scheduler()
        self.wait_for(lambda: self._board.scheduler == self._scheduler.pid, "the fence")
        with contextlib.suppress(ProcessLookupError):  # One that kept sending may have ended.
            os.kill(old.pid, signal.SIGCONT)
        self._fenced.append(old)

    def cut_link(self):
        self._lose_messages()
        self._proxy.cut()

    def kill_worker_during_a_cut(self):
        self._lose_messages()
        self._replace(self._by_turn()[0])
        time.sleep(self._rng.random() * 0.01)
        self._proxy.cut()

    def kill_scheduler_and_worker(self):
        self._replace(self._by_turn()[0])
        self.kill_scheduler()

    def faults(self):
        """Those that are possible now. Only a link through the proxy can be cut."""
        cuts = [self.cut_link] * 5 + [self.kill_worker_during_a_cut] * 2
        return [
            *[self.kill_worker] * 4,
            *[self.kill_scheduler] * 2,
            self.kill_standby,
            self.kill_both_workers,
            self.hang_worker,
            self.pause_a_process,
            self.fence_scheduler,
            self.kill_scheduler_and_worker,
            *(cuts if self._is_proxied else []),
        ]

    def kill_server(self):
        """Every client must report it, and end. Behind a proxy, it would look like a cut."""
        while self._is_proxied:
            self.kill_scheduler()
            self.run_until(0)
        killed_at = time.monotonic()
        self._server.process.kill()
        for process in (*self._workers, self._scheduler):
            self._await_exit(process)
        assert self._board.server_gone_at > killed_at
        self._timings["the last client hears of a dead server"].append(
            self._board.server_gone_at - killed_at
        )

    def close(self):
        for process in (self._scheduler, *self._workers, *self._fenced):
            process.kill()
            process.join()

    def _lose_messages(self):
        self._proxy.loses = self._rng.choice(["steps", "answers", None])
        time.sleep(self._rng.random() * 0.005)

    def _by_turn(self):
        return sorted(self._workers, key=lambda worker: worker.pid != self._board.worker)

    def _start_worker(self):
        return start(roles.work, self._board, str(self._server.folder), self._cache)

    def _start_scheduler(self):
        self._is_proxied = self._rng.random() < 0.3
        folder = self._proxy.folder if self._is_proxied else self._server.folder
        local, seed = not self._is_proxied or self._rng.random() < 0.5, self._rng.random()
        self._scheduler = start(roles.schedule, self._board, str(folder), self._cache, local, seed)

    def _replace(self, worker):
        self._kill(worker)
        self._workers.remove(worker)
        self._workers.append(self._start_worker())

    @staticmethod
    def _kill(process):
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL, f"it had ended with status {process.exitcode}"

    @staticmethod
    def _await_exit(process):
        process.join(TIMEOUT)
        process.kill()
        assert process.exitcode == 0, f"a process that should end has status {process.exitcode}"
