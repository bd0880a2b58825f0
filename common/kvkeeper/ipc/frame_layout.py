"""Where a frame's arrays lie. Server and worker derive the same layout from the cache's config.

A frame has one section for the whole batch and one for each micro-batch. All sections' host arrays
come first, so that one run of bytes is the frame's host copy.
"""

import hashlib
import math
from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

import numpy as np

from kvkeeper.config.geometry import round_up
from kvkeeper.config.limits import MAX_WORKERS

NUM_STEP_BUFFERS = 3
"""Frames for steps: the one that runs and two ahead."""
NUM_BUFFERS = NUM_STEP_BUFFERS + MAX_WORKERS
"""Each worker also has a frame for dummy batches."""

ALIGNMENT = 128
COMMON = -1
"""The group of the arrays that all groups share."""

SHAPE_FIELDS = (
    "num_requests",
    "num_tokens",
    "padded_requests",
    "padded_tokens",
    "num_decodes",
    "num_decode_tokens",
    "num_drafts",
    "max_query_len",
    "max_decode_query_len",
    "max_prefill_query_len",
    "num_embeddings",
    "num_parts",
    "first_request",
    "first_token",
)
"""These stay the same while the same requests decode."""
HEADER_FIELDS = *SHAPE_FIELDS, "max_seq_len", "max_decode_seq_len", "max_prefill_seq_len"
HEADER = np.dtype([(name, np.int32) for name in HEADER_FIELDS], align=True)


class Place(Enum):
    HOST = "host"
    """Written by the host, and readable on both the host and the device."""
    DEVICE = "device"
    """Written by the frame kernel."""
    PRIVATE = "private"
    """The server's memory of what a frame holds. Workers cannot reach it."""


class Array(NamedTuple):
    name: str
    shape: tuple[int, ...]
    place: Place = Place.HOST
    dtype: str = "int32"
    unknown: int = 0
    """What a private array holds while the frame's content is unknown."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class FrameLayout:
    def __init__(self, arrays: Iterable[tuple[int, Array]], num_sections: int) -> None:
        """Places each (group, array) once in every section."""
        self.num_sections = num_sections
        self.arrays: dict[tuple[int, str], Array] = {}
        self._offsets: dict[tuple[int, str], int] = {}
        self._section_bytes = dict.fromkeys(Place, 0)
        for group, array in arrays:
            self.arrays[group, array.name] = array
            self._offsets[group, array.name] = self._section_bytes[array.place]
            self._section_bytes[array.place] += round_up(array.nbytes, ALIGNMENT)
        self.host_bytes = num_sections * self._section_bytes[Place.HOST]
        self.nbytes = self.host_bytes + num_sections * self._section_bytes[Place.DEVICE]
        self.private_bytes = num_sections * self._section_bytes[Place.PRIVATE]

    def offset(self, section: int, group: int, name: str) -> int:
        """In bytes from the start of the frame, or of its host copy."""
        place = self.arrays[group, name].place
        start = self.host_bytes if place is Place.DEVICE else 0
        return start + section * self._section_bytes[place] + self._offsets[group, name]

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(
            repr((HEADER_FIELDS, NUM_BUFFERS, self.nbytes, self.arrays)).encode()
        ).digest()
