"""State moves of Qwen3-Next-80B's size, beside a plain memcpy of as many bytes."""

import numpy as np

from benchmarks.timing import repeat, show, verdict
from kvkeeper.client.planner import plan
from kvkeeper.config.geometry import is_attention
from kvkeeper.config.resolve import resolve
from kvkeeper.config.segments import state_segments
from kvkeeper.kernels.cpu.moves import CpuMover

_MODEL = "tests/models/qwen3-next-80b.json"


def run():
    config = resolve(plan(_MODEL, num_blocks=49).config)
    groups = [index for index, group in enumerate(config.groups) if not is_attention(group)]
    arena = np.ones(config.arena_bytes, np.uint8)
    mover, rows = CpuMover(arena, [state_segments(config, index) for index in groups]), []
    for requests in (1, 8):
        sources = 1 + 2 * np.arange(requests * len(groups))
        sets = np.arange(len(sources)) % len(groups)
        moves = np.stack([sets, sources, sources, sources + 1, 0 * sets], 1).astype(np.int32)
        nbytes = mover.run(moves)
        ours = repeat(lambda moves=moves: mover.run(moves), 20).median
        plain = repeat(lambda n=nbytes: np.copyto(arena[-n:], arena[:n]), 20).median
        speeds = (f"{nbytes / time / 1e3:.1f} GB/s" for time in (ours, plain))
        share = plain / ours
        rows.append(
            (requests, f"{nbytes >> 20} MiB", *speeds, f"{share:.0%}", verdict(share >= 0.8))
        )
    mover.close()
    show("State copies (target 80%)", ("Requests", "Moved", "Ours", "memcpy", "Ratio", ""), rows)
