"""Stated limits, well above real use. Input past one is refused before anything is allocated."""

from kvkeeper.v1.errors import ResourceExhausted

MAX_MESSAGE_BYTES = 64 << 20
MAX_ATTACHMENT_BYTES = 16 << 20
MAX_NAME_BYTES = 256
"""The limit for cache names, layer names, request ids and fingerprints."""

MAX_CACHES = 64
MAX_GROUPS = 64
MAX_LAYERS = 4096
MAX_BLOCKS = 1 << 26
MAX_REQUESTS = 1 << 16
MAX_BATCH_TOKENS = 1 << 22
MAX_MODEL_LEN = 1 << 26
MAX_DRAFTS = 64
MAX_MICRO_BATCHES = 8
MAX_FRAME_BYTES = 4 << 30
MAX_ARENA_BYTES = 1 << 44
MAX_GRAPH_SIZES = 4096
MAX_CONTEXT_RANKS = 1024
MAX_KERNEL_BLOCKS = (1 << 31) - 1
"""Block tables are int32."""
MAX_STATES = 8
"""The most tensors that one recurrent layer may keep."""
MAX_CONV_ROWS = 4096
MAX_AXES = 8
MAX_BLOCK_PIECES = 1 << 17
"""Separate runs of bytes in one block, over all views."""

MAX_CONNECTIONS = 512
"""The limit on connections to the local socket, and also on gRPC calls in progress."""
MAX_STEPS_AHEAD = 16
MAX_WORKERS = 2
"""A cache has one worker that runs, and one standby."""

HASH_BYTES = 32
MAX_HASHES_PER_BLOCK = 256
"""Past this, a block's oldest entry leaves the index."""


def check_limit(what: str, value: int, limit: str) -> None:
    """Refuse a value past the limit of that name."""
    most = globals()[limit]
    if value > most:
        raise ResourceExhausted(f"{what} is {value}, past the limit {limit} = {most}")
