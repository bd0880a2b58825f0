"""How many kernels and copies a step takes, in the server and in the worker."""

from collections import Counter
from contextlib import closing
from itertools import islice
from unittest import mock

from benchmarks.decoding import cache_config, decode_steps
from benchmarks.gpu.inline import InlineServer
from benchmarks.gpu.report import measured, sized
from benchmarks.gpu.tracing import traced
from kvkeeper.client import Client
from kvkeeper.client.worker.worker import LAUNCHERS
from kvkeeper.demo.server_process import ServerProcess

_STEPS = sized(64, 3)
_CONFIG = cache_config(*sized((256, 2048), (8, 32)), 48, state_groups=3)


def _in_the_server():
    steps = decode_steps(_CONFIG)
    with closing(InlineServer(_CONFIG)) as server:
        server.run(next(steps))
        launcher = server.cache.session.parts.frames._launcher
        with mock.patch.object(launcher, "move", wraps=launcher.move) as move, traced() as work:
            for step in islice(steps, _STEPS):
                server.run(step)
    phases = sum(len(call.args[0]) > 0 for call in move.call_args_list)
    kernels = Counter(each.name for each in work if not each.is_copy)
    uploads = len(work) - kernels.total()
    expected = Counter(frame_kernel=_STEPS, move_kernel=phases)
    measured(
        "Server's launches per hybrid step",
        f"{kernels.total() / _STEPS:.2f} for a frame and {phases / _STEPS:.2f} phases; "
        f"{uploads / _STEPS:.2f} uploads",
        "1 each",
        kernels == expected,
    )
    return expected


def _in_the_worker(client, **options):
    steps = decode_steps(_CONFIG)
    client.create_cache("launches", _CONFIG)
    with (
        client.worker("launches", **options) as worker,
        client.scheduler("launches") as scheduler,
    ):
        scheduler.run(next(steps))
        with traced() as work:
            for step in islice(steps, _STEPS):
                pending, frame = scheduler.submit(step), worker.next_frame(timeout=60)
                attention, *recurrent = frame.groups
                views = [frame.positions, attention.slot_mapping, attention.block_table]
                views += [group.state_indices for group in recurrent]
                frame.done()
                pending.result()
    client.delete_cache("launches")
    return work


if __name__ == "__main__":
    expected = _in_the_server()
    with ServerProcess("--log-level", "warning") as server, Client(server.address) as client:
        for launcher in LAUNCHERS:
            work = _in_the_worker(client, cuda_graphs=True, launcher=launcher)
            kernels = Counter(each.name for each in work if not each.is_copy)
            copies = len(work) - kernels.total()
            measured(
                f"Worker's launches per hybrid step, {launcher} launches",
                f"{kernels.total() / _STEPS:.2f}; {copies / _STEPS:.2f} copies",
                *(
                    ("1 copy", not kernels and copies == _STEPS)
                    if launcher == "server"
                    else ("1 each", kernels == expected)
                ),
            )
