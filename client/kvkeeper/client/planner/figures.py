"""A plan, and the figures that follow from its config."""

from dataclasses import dataclass
from typing import Any

from google.protobuf.json_format import MessageToDict

from kvkeeper.config.geometry import (
    ceil_div,
    content_bytes,
    is_attention,
    token_bytes,
    tokens_per_block,
)
from kvkeeper.v1.config_pb2 import STATE_MODE_PER_REQUEST, CacheConfig, Group
from kvkeeper.v1.errors import InvalidArgument


def blocks_per_request(config: CacheConfig, group: Group, length: int) -> int:
    """Most blocks that a request of this length holds in a group while it decodes."""
    block_tokens = tokens_per_block(config, group)
    blocks = ceil_div(length, block_tokens)
    if not is_attention(group):
        # An aligned state needs a second block while it crosses a boundary.
        running = 1 if group.recurrent.mode == STATE_MODE_PER_REQUEST else min(blocks, 2)
        return running + config.max_drafts
    if window := group.attention.window:
        return min(blocks, ceil_div(window - 1 + config.max_drafts, block_tokens) + 1)
    return blocks


def overhead_bytes(config: CacheConfig) -> int:
    """What a server allocates beside the arena: frames and tables."""
    # Imported here, since it loads Numba.
    from kvkeeper.kernels.footprint import overhead_bytes

    return overhead_bytes(config)


@dataclass(frozen=True)
class Plan:
    """All figures are for one rank's cache."""

    model_type: str
    config: CacheConfig
    """It has every default filled in, and is ready to create a cache with."""

    @property
    def bytes_per_token(self) -> int:
        """The keys and values of one token in all attention layers, without padding."""
        groups = filter(is_attention, self.config.groups)
        return sum(len(group.layers) * token_bytes(group.attention) for group in groups)

    @property
    def bytes_per_state(self) -> int:
        """One sequence's state over all recurrent layers, without padding."""
        return sum(_held_bytes(group) for group in self.config.groups if not is_attention(group))

    @property
    def bytes_per_block(self) -> int:
        return max(
            (len(group.layers) * group.page_bytes for group in self.config.groups), default=0
        )

    @property
    def shortest_hit(self) -> int:
        """The fewest tokens that a prefix hit can have, or 0 if there can be none."""
        config = self.config
        if any(group.recurrent.mode == STATE_MODE_PER_REQUEST for group in config.groups):
            return 0
        tokens = max((tokens_per_block(config, group) for group in config.groups), default=0)
        return tokens if tokens < config.max_model_len else 0

    @property
    def overhead_bytes(self) -> int:
        return overhead_bytes(self.config)

    @property
    def total_bytes(self) -> int:
        return self.config.arena_bytes + self.overhead_bytes

    def group_padding(self, group: Group) -> float:
        """The share of a block that holds nothing while this group has it."""
        return 1 - _held_bytes(group) / self.bytes_per_block

    def padding(self, length: int) -> float:
        """The share of a request's blocks that is padding."""
        blocks = self._blocks(length)
        shares = map(self.group_padding, self.config.groups)
        return sum(n * share for n, share in zip(blocks, shares, strict=True)) / (sum(blocks) or 1)

    def requests_that_fit(self, length: int) -> int:
        """How many decoding requests the blocks can hold, if they share no prefix."""
        blocks = sum(self._blocks(length))
        return (self.config.num_blocks - 1) // blocks if blocks else self.config.max_requests

    def to_dict(self, length: int) -> dict[str, Any]:
        """The figures for JSON. `config` is in protobuf's JSON form, which CreateCache takes."""
        return {
            "model_type": self.model_type,
            "bytes_per_token": self.bytes_per_token,
            "bytes_per_state": self.bytes_per_state,
            "bytes_per_block": self.bytes_per_block,
            "shortest_hit": self.shortest_hit,
            "num_blocks": self.config.num_blocks,
            "arena_bytes": self.config.arena_bytes,
            "overhead_bytes": self.overhead_bytes,
            "length": length,
            "padding": self.padding(length),
            "requests_that_fit": self.requests_that_fit(length),
            "config": MessageToDict(self.config, preserving_proto_field_name=True),
        }

    def _blocks(self, length: int) -> list[int]:
        if not 0 < length <= self.config.max_model_len:
            raise InvalidArgument(
                f"length is {length}, outside 1 to max_model_len = {self.config.max_model_len}"
            )
        return [blocks_per_request(self.config, group, length) for group in self.config.groups]


def _held_bytes(group: Group) -> int:
    return len(group.layers) * content_bytes(group)
