"""Sizes as people type and read them."""

import re
from collections.abc import Callable
from fractions import Fraction

from kvkeeper.v1.errors import InvalidArgument

_PREFIXES = "kmgtp"
_SIZE = re.compile(
    r"(?P<number>\d{1,20}\.?\d{0,20}|\.\d{1,20})\s*"
    r"(?P<unit>%|b|bytes?|(?P<prefix>[kmgtp])(?P<binary>i)?b?)?"
)


def parse_size(size: str | float, free_bytes: int | Callable[[], int] | None = None) -> int:
    """Bytes from "40GiB", "40 GB" or a count. "0.9" and "90%" are shares of `free_bytes`.

    `free_bytes` may be a function, which is called only for a share.
    """
    match = _SIZE.fullmatch(str(size).strip().lower())
    if not match:
        raise InvalidArgument(
            f"{str(size)[:40]!r} is not a size; write it like 40GiB, 1.5 GB, 0.9 or 90%"
        )
    number = Fraction(match["number"])
    if match["prefix"]:
        base = 1024 if match["binary"] else 1000
        return int(number * base ** (_PREFIXES.index(match["prefix"]) + 1))
    if match["unit"] == "%":
        return _share_of(number / 100, free_bytes, size)
    if (not match["unit"] and "." in match["number"]) or match[0] == "1":
        return _share_of(number, free_bytes, size)
    return int(number)


def _share_of(
    share: Fraction, free_bytes: int | Callable[[], int] | None, size: str | float
) -> int:
    if share > 1:
        raise InvalidArgument(
            f"{size!r} is more than all free memory; give a share up to 1, or a unit such as GiB"
        )
    if free_bytes is None:
        raise InvalidArgument(f"{size!r} is a share of free memory, so free_bytes is required")
    return int(share * (free_bytes() if callable(free_bytes) else free_bytes))


def format_size(size: int) -> str:
    """Such as "512 B", "128 KiB" or "1.53 GiB"."""
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    number = f"{size / 1024**power:.2f}".rstrip("0").rstrip(".")
    return f"{number} {_PREFIXES[power - 1].upper()}iB" if power else f"{size} B"
