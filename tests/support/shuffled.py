"""Triton's interpreter with its programs in random order, so that a race between them shows.

`python -m tests.support.shuffled ARGUMENTS` is `kvkeeper ARGUMENTS` run that way.
"""

import itertools
import random
from contextlib import contextmanager
from unittest import mock

from triton.runtime.interpreter import interpreter_builder


@contextmanager
def shuffled_programs(seed=0):
    rng = random.Random(seed)
    set_dim, set_index = interpreter_builder.set_grid_dim, interpreter_builder.set_grid_idx
    waiting = []

    def start_launch(*grid):
        waiting[:] = itertools.product(*map(range, grid))
        rng.shuffle(waiting)
        set_dim(*grid)

    def start_program(*_):
        set_index(*waiting.pop())

    with mock.patch.multiple(
        interpreter_builder, set_grid_dim=start_launch, set_grid_idx=start_program
    ):
        yield


if __name__ == "__main__":
    from kvkeeper.cli.main import main

    with shuffled_programs():
        main(prog_name="kvkeeper")
