"""The frame kernel on the CPU. It runs fill ops straight from the server's block tables."""

from kvkeeper.kernels import rules
from kvkeeper.kernels.compiler.jit import helper, jit, quotient
from kvkeeper.kernels.fill_ops import BLOCK_INDICES, PAGES, RAMP32, RAMP64, TOKEN_SLOTS, FillOps
from kvkeeper.kernels.tables import Int32s, Int64s, Tables

owner_of = helper(rules.owner_of)
local_position = helper(rules.local_position)
slot_of = helper(rules.slot_of)
page_of = helper(rules.page_of)


@helper
def _ramp(out: Int32s | Int64s, start: int, step: int) -> None:
    for i in range(len(out)):
        out[i] = start + i * step


@helper
def _slots(out: Int64s, row: Int32s, start: int, block_size: int, tables: Tables) -> None:
    """Writes the slots of the positions from `start` on. `row` has the request's block ids."""
    world, interleave = tables.cp_world, tables.cp_interleave
    if len(out) == 1 and world == 1:  # A decode is common, and needs none of the loop's divisions.
        block_index = quotient(start, block_size)
        out[0] = slot_of(row[block_index], start - block_index * block_size, block_size)
        return
    done = 0
    while done < len(out):  # Each round writes one run of consecutive slots.
        position = start + done
        if world == 1:
            local, run, ours = position, block_size - position % block_size, True
        else:
            local = local_position(position, interleave, world)
            run = interleave - position % interleave
            ours = owner_of(position, interleave, world) == tables.cp_rank
        slot = slot_of(row[local // block_size], local, block_size) if ours else -1
        _ramp(out[done : done + run], slot, int(ours))
        done += run


@helper
def _pages(out: Int32s, row: Int32s, start: int, split: int) -> None:
    """Writes the pages from block index `start` on. Each block of `row` has `split` pages."""
    if split == 1:
        blocks = row[start:]
        for i in range(len(out)):
            out[i] = blocks[i]
        return
    done = 0
    while done < len(out):
        block_index = start + done
        run = split - block_index % split
        _ramp(out[done : done + run], page_of(row[block_index // split], block_index, split), 1)
        done += run


@jit
def run_fill_ops(
    tables: Tables,
    fill_ops: FillOps,
    words: Int32s,  # [frame bytes / 4] the frame
    wide_words: Int64s,  # [frame bytes / 8] the same bytes
) -> None:
    for index in range(fill_ops.used[0]):
        fill_op = fill_ops.items[index]
        target, start, count = fill_op.target, fill_op.start, fill_op.count
        if fill_op.op == RAMP64:
            _ramp(wide_words[target : target + count], start, fill_op.step)
            continue
        if fill_op.op == RAMP32:
            _ramp(words[target : target + count], start, fill_op.step)
            continue
        group = tables.groups[fill_op.group]
        row = tables.block_ids[group.table_start + fill_op.row * group.width :]
        if fill_op.op == TOKEN_SLOTS:
            _slots(wide_words[target : target + count], row, start, group.block_size, tables)
        elif fill_op.op == PAGES:
            out = words[target : target + count]
            low = min(max(fill_op.low - start, 0), count)
            high = min(max(fill_op.high - start, low), count)
            _ramp(out[:low], 0, 0)
            _pages(out[low:high], row, start + low, group.split)
            _ramp(out[high:], 0, 0)
        elif fill_op.op == BLOCK_INDICES:
            for block_index in range(start, start + count):
                page = page_of(row[block_index // group.split], block_index, group.split)
                words[target + page] = block_index
