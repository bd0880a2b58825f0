"""Times things, and prints what was found."""

import time
from typing import NamedTuple

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

now = time.perf_counter
"""One clock for all processes of a machine."""


class Spread(NamedTuple):
    """In microseconds."""

    median: float
    p99: float

    @classmethod
    def of(cls, seconds):
        return cls(*(float(value) * 1e6 for value in np.percentile(seconds, (50, 99))))

    def __str__(self):
        return f"{self.median:,.0f} µs (p99 {self.p99:,.0f})"


def timed(function, *arguments):
    began = now()
    function(*arguments)
    return now() - began


def repeat(function, times):
    return Spread.of([timed(function) for _ in range(times)])


def verdict(holds):
    return "met" if holds else "[red]missed[/red]"


def show(title, columns, rows):
    table = Table(*columns, title=title, box=box.SIMPLE_HEAD, title_justify="left")
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=120).print(table)
