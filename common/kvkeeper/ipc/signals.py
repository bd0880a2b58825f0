"""What a server and a worker say to each other after the handshake.

Each message is a SIGNAL, (kind, value, step number), and then a payload.
"""

import struct

from kvkeeper.config.limits import MAX_BATCH_TOKENS, check_limit
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.errors import InvalidArgument, KvkeeperError

SIGNAL = struct.Struct("<IIQ")

# From the server. A worker that launches for itself may get LAUNCH in place of READY.
READY = 1  # value: the frame's buffer index; payload: the step's attachment
LAUNCH = 9  # like READY; payload: the launches' size as uint32, the launches, the attachment
DUMMY_READY = 2  # value: the frame's buffer index
DISMISSED = 3  # value: a status code; payload: the reason, in UTF-8
BOUND = 7  # answers BIND; value: 1 if the frames that the worker has not taken yet are void
KERNELS = 10  # answers WANT_KERNELS; payload: a Kernels message, or none if the server has none

# From the worker.
DONE = 4  # value: how many accepted counts; payload: those as int32, then an attachment
DUMMY = 5  # payload: DUMMY_SHAPE
GOODBYE = 6  # the worker is leaving on purpose
BIND = 8  # step number: that of the last frame taken; payload: the model's digest, in UTF-8
WANT_KERNELS = 11  # it launches from now on; value: 1 if it never holds two frames at once

_MOST_CONTEXT = 2**31 - 1 - MAX_BATCH_TOKENS
"""The most tokens that a batch's sequences may add up to, since `seq_start_loc` is int32."""

DUMMY_SHAPE = struct.Struct("<III")
"""Requests, tokens and sequence length."""


def dismissal(error: KvkeeperError) -> bytes:
    return SIGNAL.pack(DISMISSED, error.code.value[0], 0) + str(error).encode()


def check_digest(digest: bytes) -> None:
    check_limit("the size of a model's digest", len(digest), "MAX_NAME_BYTES")


def check_dummy_shape(
    config: CacheConfig, num_requests: int, num_tokens: int, seq_len: int
) -> None:
    most_tokens = min(config.max_batch_tokens, num_requests * config.max_model_len)
    for name, value, least, most in (
        ("num_requests", num_requests, 1, config.max_requests),
        ("num_tokens", num_tokens, num_requests, most_tokens),
        ("seq_len", seq_len, 0, min(config.max_model_len, _MOST_CONTEXT // max(num_requests, 1))),
    ):
        if not least <= value <= most:
            raise InvalidArgument(f"a dummy frame's {name} must be {least} to {most}, not {value}")
