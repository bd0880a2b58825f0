"""Which blocks of its row a request needs, for each kind of group."""

from dataclasses import dataclass

from kvkeeper.config.geometry import ceil_div, is_attention, row_width, tokens_per_block
from kvkeeper.kernels.rules import STATE_WINDOW
from kvkeeper.v1.config_pb2 import STATE_MODE_EXTERNAL, STATE_MODE_PER_REQUEST, CacheConfig, Group
from kvkeeper.v1.errors import InvalidArgument


@dataclass(frozen=True, slots=True)
class GroupRule:
    index: int
    tokens_per_block: int
    width: int
    """The most blocks that a row can have."""
    window: int
    """Tokens that a query sees, itself included. Zero means all."""
    recurrent: bool = False
    cacheable: bool = True
    lookahead: int = 0
    """Tokens that a step writes past its last."""
    spare: int = 0
    """Blocks after the one with the running state, for the states of drafts."""

    def last_use(self, block_index: int) -> int:
        """The position from which a row's block is no longer needed, in a group with a window."""
        return (block_index + 1) * self.tokens_per_block + self.window - 1

    def row_length(self, end: int) -> int:
        """The length of a row for a step that ends after `end` tokens."""
        return min(ceil_div(end + self.lookahead, self.tokens_per_block) + self.spare, self.width)

    def capacity(self, row_length: int) -> int:
        """The latest end for which a row of this length is surely enough."""
        return (row_length - self.spare) * self.tokens_per_block - self.lookahead

    def peak_blocks(self, length: int, chunk: int) -> int:
        """The most blocks that a request holds while it runs `length` tokens, `chunk` at a time."""
        whole = self.row_length(length)
        if self.recurrent:
            # It holds the states before and after a step, and the spare blocks of both.
            return min(whole, 2 * (1 + self.spare) + ceil_div(self.spare, self.tokens_per_block))
        return min(whole, self.row_length(self.window - 1 + chunk) + 1) if self.window else whole


def group_rule(config: CacheConfig, index: int, lookahead: int) -> GroupRule:
    group: Group = config.groups[index]
    size, width = tokens_per_block(config, group), row_width(config, group)
    spare = config.max_drafts
    if is_attention(group):
        window = group.attention.window
        return GroupRule(
            index, size, width, window and max(window, STATE_WINDOW), lookahead=lookahead
        )
    if group.recurrent.mode == STATE_MODE_EXTERNAL:
        raise InvalidArgument(
            f"groups[{index}] has STATE_MODE_EXTERNAL, whose blocks only its engine can allocate"
        )
    if group.recurrent.mode == STATE_MODE_PER_REQUEST:
        whole = config.max_model_len
        return GroupRule(index, whole, width, 0, recurrent=True, cacheable=False, spare=spare)
    return GroupRule(index, size, width, STATE_WINDOW, recurrent=True, spare=spare)
