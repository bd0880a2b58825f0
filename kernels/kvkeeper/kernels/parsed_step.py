"""How compiled code reads the fields of a parsed step."""

from kvkeeper.kernels.compiler.jit import slicer
from kvkeeper.kernels.tables import Int32s
from kvkeeper.v1.codec.steps import Field, ParsedStep


@slicer
def values_of(step: ParsedStep, field: Field) -> Int32s:
    """The values of a `repeated sfixed32` field."""
    start = step.starts[field.value]
    return step.words[start : start + step.sizes[field.value]]


@slicer
def size(step: ParsedStep, field: Field) -> int:
    """The length of a repeated field, or the value of a number."""
    return step.sizes[field.value]  # type: ignore[no-any-return]
