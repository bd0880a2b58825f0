"""Compares what kvkeeper did with a recording, allowing for the differences in traces/README.md."""

import copy
import zlib

import numpy as np

from tests.replay.trace import with_rows


class Difference(AssertionError):
    pass


def require_equal(found, expected, where):
    """Raises at the first difference, with its path."""
    if found == expected:
        return
    if isinstance(found, dict) and isinstance(expected, dict) and found.keys() == expected.keys():
        for key in found:
            require_equal(found[key], expected[key], f"{where}.{key}")
    if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            require_equal(*pair, f"{where}[{index}]")
    raise Difference(f"{where} is {found}, but the recording has {expected}")


def compare_scenario(header, lines, results):
    for number, (found, (line, _, rows)) in enumerate(zip(results, with_rows(lines), strict=True)):
        found, expected = copy.deepcopy(found), copy.deepcopy(line["expect"])
        for phase in {"pre_copies", "post_copies"} & expected.keys():
            expected[phase] = [
                c for c in expected[phase] if c["src_block"] != c["dst_block"] or c["src_row"]
            ]
        for id_ in expected["requests"].keys() & found["requests"].keys():
            request, recorded = found["requests"][id_], expected["requests"][id_]
            recorded.pop("corrected", None)
            for index, group in enumerate(header["groups"]):
                if group["kind"] == "mamba":
                    for slots in recorded.get("slot_mapping_by_rank") or [recorded["slot_mapping"]]:
                        slots[index] = None
                table = request["block_table"][index]
                stale = _left_of_window(header, group, rows[id_][index], recorded["first_position"])
                where = f"step {number + 1}: {id_}'s table {index}, left of the window,"
                require_equal(table[: len(stale)], [0] * len(stale), where)
                request["block_table"][index] = _as_recorded(stale + table[len(stale) :])
        require_equal(found, expected, f"step {number + 1}: expect")


def _left_of_window(header, group, row, first_position):
    """The kernel blocks that the recording still has there."""
    if not group.get("window"):
        return []
    span = group["block_size"] * header["cp"]["dcp_world_size"] * header["cp"]["pcp_world_size"]
    split = group["block_size"] // group["kernel_block_size"]
    blocks = row[: max(first_position - group["window"] + 1, 0) // span]
    return [block * split + i for block in blocks for i in range(split)]


def _as_recorded(table):
    if len(table) <= 16:
        return table
    return {"len": len(table), "crc32": zlib.crc32(np.array(table, "<i4").tobytes())}


def compare_splits(cases, results):
    for number, (found, case) in enumerate(zip(results, cases, strict=True)):
        expected = copy.deepcopy(case["expect"]) if case["status"] == "ok" else None
        for metadata in expected["metadata"] if expected else ():
            metadata["block_table"] = np.maximum(metadata["block_table"], 0).tolist()
        require_equal(found, expected, f"case {number + 1}: expect")
