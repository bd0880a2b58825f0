"""How much host memory this process can take. Past it the kernel kills, and returns no error."""

import resource
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MARGIN_BYTES = 64 << 20
_ADDRESS_MARGIN_BYTES = 256 << 20
_PAGE_TABLE_SHARE = 128
"""Each process that maps a page spends 1/512 of it on page tables; leave room for four."""


def host_free_bytes(proc: Path = Path("/proc")) -> int:
    """The least of what the machine and each cgroup around this process can give, less a margin."""
    machine = _counters(proc / "meminfo")["MemAvailable:"] << 10
    free = min([machine, *(room for group in _cgroups(proc) for room in _rooms(group))])
    return max(free - free // _PAGE_TABLE_SHARE - _MARGIN_BYTES, 0)


def free_address_space() -> int:
    """What this process may still map under `ulimit -v`, less a margin for its heap and threads."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return sys.maxsize
    mapped = int(_text(Path("/proc/self/statm")).split()[0]) * resource.getpagesize()
    return max(limit - mapped - _ADDRESS_MARGIN_BYTES, 0)


def _cgroups(proc: Path) -> Iterator[Path]:
    """The folders of this process's memory cgroups, v1 and v2, and of their visible ancestors."""
    own: dict[str, PurePosixPath] = {}
    for line in _text(proc / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            own["cgroup2"] = PurePosixPath(path)
        elif "memory" in controllers.split(","):
            own["cgroup"] = PurePosixPath(path)
    for line in _text(proc / "self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        root, mount_point = mount.split(" ")[3:5]
        group = own.get(filesystem.partition(" ")[0])
        if group is not None and group.is_relative_to(root):
            below = group.relative_to(root)
            yield from (Path(mount_point, folder) for folder in (below, *below.parents))


def _rooms(group: Path) -> Iterator[int]:
    """What is left under each of a cgroup's limits. Cached files give way; shared memory not."""
    stat = _counters(group / "memory.stat")
    if usage := _text(group / "memory.current"):
        cached = stat.get("active_file", 0) + stat.get("inactive_file", 0)
        # Past memory.high, a process whose memory cannot be reclaimed is throttled for good.
        limits = [_text(group / name).strip() for name in ("memory.max", "memory.high")]
        yield from (int(limit) - int(usage) + cached for limit in limits if limit.isdigit())
    elif usage := _text(group / "memory.usage_in_bytes"):
        cached = stat.get("total_active_file", 0) + stat.get("total_inactive_file", 0)
        limit = int(_text(group / "memory.limit_in_bytes"))
        # This one also counts ancestors that a container cannot see.
        yield min(limit, stat.get("hierarchical_memory_limit", limit)) - int(usage) + cached


def _counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _text(path).splitlines())}


def _text(path: Path) -> str:
    """A file's text; none where this kernel or container does not show it."""
    try:
        return path.read_text(errors="surrogateescape")
    except (FileNotFoundError, PermissionError):
        return ""
