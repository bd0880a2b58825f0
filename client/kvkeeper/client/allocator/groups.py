"""Which columns of its row a request needs, for each kind of group."""

from dataclasses import dataclass

from kvkeeper.config.geometry import ceil_div, is_attention, row_width, tokens_per_block
from kvkeeper.v1.config_pb2 import STATE_MODE_EXTERNAL, STATE_MODE_PER_REQUEST, CacheConfig, Group
from kvkeeper.v1.errors import InvalidArgument

_LAST_TOKEN = 2
"""The window that sees one earlier token. A state is read as that token would be."""


@dataclass(frozen=True, slots=True)
class GroupRule:
    index: int
    span: int
    """Tokens per column."""
    width: int
    window: int
    """Tokens that a query sees, itself included. Zero means all."""
    recurrent: bool = False
    cacheable: bool = True
    lookahead: int = 0
    """Tokens that a step writes past its last."""
    spare: int = 0
    """Columns after the running one, for the states of drafts."""

    def first_column(self, position: int) -> int:
        """The first column that a request still needs after `position` tokens."""
        return max(position - self.window + 1, 0) // self.span if self.window else 0

    def last_use(self, column: int) -> int:
        """The position from which `first_column` is past this column, in a group with a window."""
        return (column + 1) * self.span + self.window - 1

    def columns(self, end: int) -> int:
        """The length of a row for a step that ends after `end` tokens."""
        return min(ceil_div(end + self.lookahead, self.span) + self.spare, self.width)

    def capacity(self, columns: int) -> int:
        """The latest end for which a row of this length is surely enough."""
        return (columns - self.spare) * self.span - self.lookahead

    def peak_blocks(self, length: int, chunk: int) -> int:
        """Most blocks that `length` tokens hold at once, in steps of `chunk` run one by one."""
        whole = self.columns(length)
        if self.recurrent:
            # The state before the step and the one after it, with their spares.
            return min(whole, 2 * (1 + self.spare) + ceil_div(self.spare, self.span))
        return min(whole, self.columns(self.window - 1 + chunk) + 1) if self.window else whole


def group_rule(config: CacheConfig, index: int, lookahead: int) -> GroupRule:
    group: Group = config.groups[index]
    span, width, spare = (
        tokens_per_block(config, group),
        row_width(config, group),
        config.max_drafts,
    )
    if is_attention(group):
        window = group.attention.window
        return GroupRule(
            index, span, width, window and max(window, _LAST_TOKEN), lookahead=lookahead
        )
    if group.recurrent.mode == STATE_MODE_EXTERNAL:
        raise InvalidArgument(
            f"groups[{index}] has STATE_MODE_EXTERNAL, whose blocks only its engine can allocate"
        )
    if group.recurrent.mode == STATE_MODE_PER_REQUEST:
        whole = config.max_model_len
        return GroupRule(index, whole, width, 0, recurrent=True, cacheable=False, spare=spare)
    return GroupRule(index, span, width, _LAST_TOKEN, recurrent=True, spare=spare)
