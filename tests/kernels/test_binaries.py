"""What Triton makes of the kernels. It needs no GPU. `make test-tritons` tries each version."""

import re

import pytest

from kvkeeper.kernels.triton import frame, moves
from kvkeeper.kernels.triton.cuda_executor import MOST_PARAMETERS

pytestmark = pytest.mark.parametrize("capability", [80, 90, 100], ids="sm_{}".format)


@pytest.mark.parametrize(
    ("compile_", "shape", "pointers"),
    [
        (frame.compile_frame_kernel, frame.GPU_SHAPE, 2),
        (moves.compile_move_kernel, moves.GPU_SHAPE, 3),
    ],
    ids=["frame", "move"],
)
def test_a_kernel_needs_only_what_our_launch_gives_it(capability, compile_, shape, pointers):
    kernel = compile_(capability, shape)
    ptx, metadata = kernel.asm["ptx"], kernel.metadata
    assert kernel.asm["cubin"].startswith(b"\x7fELF")

    kinds = re.findall(r"^\s*\.param \.(\w+)", ptx, re.MULTILINE)
    assert set(kinds) == {"u64"}
    assert len(kinds) <= MOST_PARAMETERS
    read = {int(number) for number in re.findall(r"ld\.param.*_param_(\d+)\]", ptx)}
    assert read == set(range(pointers))
    assert f".reqntid {32 * metadata.num_warps}" in ptx
    assert metadata.num_ctas == 1
    assert metadata.shared <= 48 << 10, "more has to be asked of the driver"


def test_aligned_copies_are_16_bytes_wide(capability):
    shape = moves.GPU_SHAPE
    ptx = moves.compile_move_kernel(capability, shape).asm["ptx"]
    # Each access of a thread, both in a plain run and in a tile of aligned cells.
    accesses = 2 * shape.accesses // (32 * shape.warps)
    assert ptx.count("ld.global.v4.b32") == ptx.count("st.global.v4.b32") == accesses
    assert "bar.sync" in ptx, "a shift within a block needs its barrier"
