"""`kvkeeper serve`, in which a test can make one call fail.

A file in the folder $FAULTS arms the fault of its name, and goes when that has struck.
A cache whose name starts with "watched" treats its workers as one on a GPU does.
"""

import os
import runpy
import sys
import threading
from pathlib import Path

from kvkeeper.server.session import (
    block_tables,
    frame_buffers,
    frames,
    recovery,
    responder,
    step,
    worker_calls,
)
from kvkeeper.server.store import index

FAULTS = Path(os.environ["FAULTS"])


def strike(name):
    if (FAULTS / name).exists():
        (FAULTS / name).unlink()
        raise RuntimeError(f"injected: {name}")


def faulty(function, stage):
    def call(*arguments):
        strike(f"before {stage}")
        result = function(*arguments)
        strike(f"after {stage}")
        return result

    return call


def patch(owner, name, stage):
    setattr(owner, name, faulty(getattr(owner, name), stage))


def faulty_entry(function, *examples, entry=block_tables.entry):
    return faulty(entry(function, *examples), function.__name__)


def faulty_launcher(*arguments, new_launcher=frame_buffers.FrameBuffers.new_launcher):
    launcher = new_launcher(*arguments)
    patch(launcher, "build_frame", "launch")
    patch(launcher, "move", "move")
    patch(launcher, "wait", "wait")
    return launcher


def faulty_start(thread, start=threading.Thread.start):
    strike(f"thread from {Path(sys._getframe(1).f_code.co_filename).stem}")
    start(thread)


def watching_init(self, name, *arguments, init=worker_calls.WorkerCalls.__init__):
    init(self, name, *arguments)
    self.watches_processes |= name.startswith("watched")


block_tables.entry = faulty_entry
frame_buffers.FrameBuffers.new_launcher = faulty_launcher
threading.Thread.start = faulty_start
worker_calls.WorkerCalls.__init__ = watching_init
patch(step.PendingStep, "parse", "parse")
patch(frames.FrameBuilder, "build", "frame")
patch(index.PrefixIndex, "add", "publish")
patch(responder, "done_response", "answer")
patch(index.PrefixIndex, "remove", "remove")
patch(recovery, "safe_tokens", "recovery")
runpy.run_module("kvkeeper.cli", run_name="__main__")
