"""Puts into words why validation has refused a step."""

from collections.abc import Mapping

import numpy as np

from kvkeeper.kernels.validate.staged import NO_ROW, Fault
from kvkeeper.v1.codec.steps import Field
from kvkeeper.v1.errors import InvalidArgument

_REASONS = {
    Fault.LENGTH: "has length {value}, where the other fields and the config call for {bound}",
    Fault.NO_SUCH_ROW: "row {value} is out of range: max_requests is {bound}",
    Fault.FREE_ROW: "unknown request: row {value} is free",
    Fault.REPEATED: "the request is listed twice",
    Fault.BELOW: "{value} is below the least allowed, {bound}",
    Fault.ABOVE: "{value} is above the most allowed, {bound}",
    Fault.NO_SUCH_BLOCK: "block {value} is out of range: num_blocks is {bound}",
    Fault.ROW_FULL: "a row would have {value} blocks, and max_model_len allows {bound}",
    Fault.TOO_FEW_BLOCKS: "too few blocks: a row has {value}, and the step needs {bound}",
    Fault.NULL_WRITE: "names the null block 0 as one to be written",
    Fault.NULL_READ: "its state would be read from the null block, at or after block index {value}",
    Fault.TWO_WRITERS: "block {value} has two writers: it is also written by {other}",
    Fault.READS_A_WRITE: "its state is read from block {value}, which {other} writes in this step",
    Fault.COPIED_TWICE: "block {value} has two writers: it is the target of two copies",
    Fault.COPY_CHAIN: "block {value} is read by one copy and written by one",
    Fault.TOO_LONG: "the request would reach {value} tokens, past max_model_len {bound}",
    Fault.TOO_MANY_TOKENS: "{value} tokens are past max_batch_tokens {bound}",
    Fault.STATE_ELSEWHERE: "it cannot start at {value}: its recurrent state is at {bound}",
    Fault.DRAFTS_IN_PREFILL: (
        "recurrent state allows drafts only on a decode that comes before every prefill"
    ),
    Fault.NOT_SCHEDULED: "the request does not run in this step",
    Fault.TOO_MUCH_CONTEXT: "the sequences add up to {value} tokens, past the limit of {bound}",
}


def refusal(result: np.void, ids: Mapping[int, str]) -> InvalidArgument:
    """`ids` has the request in each row."""

    def name(row: int) -> str:
        return f"request {ids[row]!r}" if row in ids else f"row {row}"

    row, value, bound = int(result["row"]), int(result["value"]), int(result["bound"])
    reason = _REASONS[Fault(result["fault"])].format(value=value, bound=bound, other=name(bound))
    subject = "" if row == NO_ROW else f"{name(row)}: "
    return InvalidArgument(f"{subject}{Field(result['field']).name.lower()}: {reason}")
