"""A server's state as tables for people, or as JSON for programs."""

from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from kvkeeper.config.geometry import ceil_div
from kvkeeper.config.sizes import format_size
from kvkeeper.config.text import printable
from kvkeeper.v1.cache_pb2 import (
    BLOCK_USE_CACHED,
    BLOCK_USE_LIVE,
    BLOCK_USE_UNSPECIFIED,
    Cache,
    ListCachesResponse,
)

_LOOKS: dict[int, tuple[str, str, str]] = {
    BLOCK_USE_LIVE: ("live", "█", "green"),
    BLOCK_USE_CACHED: ("cached", "▒", "cyan"),
    BLOCK_USE_UNSPECIFIED: ("free", "·", "dim"),
}
_PICTURE_COLUMNS = 128
_PICTURE_ROWS = 8


def as_dict(server: ListCachesResponse) -> dict[str, Any]:
    return {
        "version": server.version,
        "device": server.device,
        "free_bytes": server.free_bytes,
        "caches": [_cache_as_dict(cache) for cache in server.caches],
    }


def _cache_as_dict(cache: Cache) -> dict[str, Any]:
    status = cache.status
    fields = {name: getattr(status, name) for name in status.DESCRIPTOR.fields_by_name}
    del fields["header"]
    return {
        "name": cache.name,
        "incarnation": f"{status.header.incarnation:016x}",
        "epoch": status.header.epoch,
        "blocks": cache.config.num_blocks - 1,
        **fields,
        "occupancy": "".join(map(str, status.occupancy)),
    }


def as_tables(address: str, server: ListCachesResponse, width: int) -> RenderableType:
    title = (
        f"kvkeeper {server.version} on {address}: {server.device}, "
        f"{format_size(server.free_bytes)} free"
    )
    parts: list[RenderableType] = [Text(printable(title), "bold")]
    if not server.caches:
        return Group(*parts, "No caches yet. An engine creates one, or `kvkeeper serve --model`.")
    figures = "Memory", "Requests", "Queued", "Steps", "Epoch", "Workers"
    table = Table(
        Column("Cache", overflow="fold"),
        *(Column(name, justify="right") for name in figures),
        "Scheduler",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    for cache in server.caches:
        status = cache.status
        counts = status.live_requests, status.queued_steps, status.next_step - 1
        table.add_row(
            Text(printable(cache.name)),
            format_size(status.memory_bytes),
            *(f"{count:,}" for count in (*counts, status.header.epoch, status.workers)),
            "connected" if status.has_scheduler else "none",
        )
    parts.append(table)
    for cache in server.caches:
        parts += _blocks(cache, min(width, _PICTURE_COLUMNS))
    legend = (Text(f"{mark} {name}", style) for name, mark, style in _LOOKS.values())
    return Group(*parts, Text("  ").join(legend))


def _blocks(cache: Cache, columns: int) -> Iterator[Text]:
    status, blocks = cache.status, cache.config.num_blocks - 1
    yield Text.assemble(
        (printable(cache.name), "bold"),
        f": {status.blocks_in_use:,} of {blocks:,} blocks in use"
        f" ({status.blocks_in_use / max(blocks, 1):.0%}), {status.blocks_indexed:,} indexed",
    )
    if status.waiting_for:
        yield Text(printable(f"Steps are waiting for {status.waiting_for}."), "yellow")
    runs = status.occupancy
    size = max(ceil_div(len(runs), columns * _PICTURE_ROWS), 1)
    cells = [runs[start : start + size] for start in range(0, len(runs), size)]
    looks = [_LOOKS[max(_LOOKS, key=cell.count)][1:] for cell in cells]
    for start in range(0, len(looks), columns):
        yield Text.assemble(*looks[start : start + columns])
    yield Text()
