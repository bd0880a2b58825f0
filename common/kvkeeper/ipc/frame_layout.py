"""Where a frame's arrays lie. Server and worker derive the same layout from the cache's config.

A *frame* holds one step's attention metadata, in one of a few shared *frame buffers* that are used
in turn. It has one *section* for the whole batch and one for each micro-batch, all with the same
arrays. The host arrays of all sections come first, so one copy takes them to the device.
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
"""The buffers for steps: one for the step that runs, and two for steps prepared ahead."""
NUM_BUFFERS = NUM_STEP_BUFFERS + MAX_WORKERS
"""Each worker also has a buffer for dummy batches."""

_VERSION = 2
"""It grows when a worker must map the memory differently, though the arrays are the same."""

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
"""The header's fields that make up a batch's *shape*. They stay while the same requests decode."""
HEADER_FIELDS = *SHAPE_FIELDS, "max_seq_len", "max_decode_seq_len", "max_prefill_seq_len"
HEADER = np.dtype([(name, np.int32) for name in HEADER_FIELDS], align=True)


class Place(Enum):
    HOST = "host"
    """Written by the host, and readable on both the host and the device."""
    DEVICE = "device"
    """Written by the frame kernel."""
    PRIVATE = "private"
    """The server's notes on what a frame buffer already holds. Workers cannot reach them."""


class Array(NamedTuple):
    name: str
    shape: tuple[int, ...]
    place: Place = Place.HOST
    dtype: str = "int32"
    unknown: int = 0
    """The value that fills a private array whenever the buffer's content is unknown."""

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
        """An array's byte offset in the frame or, for a private array, in the server's notes."""
        place = self.arrays[group, name].place
        start = self.host_bytes if place is Place.DEVICE else 0
        return start + section * self._section_bytes[place] + self._offsets[group, name]

    @property
    def digest(self) -> bytes:
        """A worker compares this with the server's, to be sure that they agree on the layout."""
        return hashlib.sha256(
            repr((_VERSION, HEADER_FIELDS, NUM_BUFFERS, self.nbytes, self.arrays)).encode()
        ).digest()
