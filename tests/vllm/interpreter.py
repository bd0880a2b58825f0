"""Mends Triton 3.9's interpreter, which vLLM's kernels run in when there is no GPU."""

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_binary_op = InterpreterBuilder.binary_op


def _with_boolean_results(builder, left, right, op):
    """It gives a comparison's result its operands' type, so `scalar < n & mask` fails."""
    result = _binary_op(builder, left, right, op)
    return TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool else result


InterpreterBuilder.binary_op = _with_boolean_results
