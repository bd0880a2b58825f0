"""Element types by their torch names, without importing torch."""

from kvkeeper.v1.errors import InvalidArgument

ITEM_SIZES = {
    "float64": 8,
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e4m3fnuz": 1,
    "float8_e5m2": 1,
    "float8_e5m2fnuz": 1,
    "int64": 8,
    "int32": 4,
    "int16": 2,
    "int8": 1,
    "uint8": 1,
}


def item_size(dtype: str, field: str = "dtype") -> int:
    """Bytes per element. `field` says where the name came from, should it be unknown."""
    if dtype not in ITEM_SIZES:
        raise InvalidArgument(f"{field} is {dtype[:40]!r}; use one of {', '.join(ITEM_SIZES)}")
    return ITEM_SIZES[dtype]
