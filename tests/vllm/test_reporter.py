"""The thread that reports steps done, with a stand-in for CUDA's state per thread."""

import threading
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch

from kvkeeper.client.worker.frame import Frame
from kvkeeper.integrations.vllm import reporter
from kvkeeper.integrations.vllm.reporter import Reporter
from tests.vllm.test_any_moment import Engine, setting  # noqa: F401


class Cuda(threading.local):
    """As in CUDA, each thread starts on GPU 0, and makes a context wherever it works."""

    device, current_stream = torch.device("cuda:0"), "default"

    def __init__(self, log):
        self._log = log

    def work(self, what):
        self._log.append((what, self.device.index, self.current_stream))

    def set_device(self, device):
        self.device = device

    def set_stream(self, stream):
        self.current_stream = stream

    def Stream(self, _):
        self.work("new stream")
        return "idle"

    def Event(self, blocking):
        return SimpleNamespace(
            record=lambda: self.work("record"), synchronize=lambda: self.work("wait")
        )


def test_it_works_only_on_its_ranks_gpu_and_in_an_idle_stream():
    log, device = [], torch.device("cuda:3")
    with patch.object(torch, "cuda", Cuda(log)) as cuda:
        cuda.set_device(device)
        reporting = Reporter(device)
        reporting.report(SimpleNamespace(done=lambda: cuda.work("done")))
        reporting.close()
    reporting.raise_failure()
    assert ("record", 3, "default") in log
    assert log[-2:] == [("wait", 3, "idle"), ("done", 3, "idle")]
    assert {index for _, index, _ in log} == {3}


def test_its_failure_is_logged_and_ends_the_engine(setting, dense, monkeypatch):  # noqa: F811
    engine = Engine(*setting(dense, ["full"]))
    monkeypatch.setattr(Engine, "may_die", Mock())
    monkeypatch.setattr(Frame, "done", Mock(side_effect=RuntimeError("an illegal address")))
    monkeypatch.setattr(reporter, "logger", Mock())
    with pytest.raises(RuntimeError, match="an illegal address"):  # noqa: PT012
        while True:
            engine.step()
    engine.link.close()
    reporter.logger.exception.assert_called()
