"""Plays micro-batch cases on real caches.

A case's table and slots are arbitrary numbers that do not fit each other. So each has a group of
its own, the slots one with blocks of one token, and block ids stand in for the numbers.
"""

from itertools import chain, count, islice

from kvkeeper.client import Step
from kvkeeper.config.geometry import ceil_div
from tests.support.harness import attention, config


def replay_splits(stage, cases):
    """The micro-batches of each case, or None where the batch stays whole."""
    inputs, results = [case["input"] for case in cases], {}
    for shape in sorted(set(map(_shape, inputs))):
        alike = {i: case for i, case in enumerate(inputs) if _shape(case) == shape}
        with stage.cache([_config(*shape, alike.values())]) as scheduler:
            for index, case in alike.items():
                results[index] = _play(stage, scheduler, case)
    return [results[index] for index in range(len(inputs))]


def _shape(case):
    return case["num_ubatches"], len(case["block_table"][0])


def _config(parts, width, cases):
    block_size = ceil_div(max(max(case["seq_lens"]) for case in cases), width)
    requests = max(case["num_reqs_padded"] for case in cases)
    tokens = max(case["num_tokens_padded"] for case in cases)
    return config(
        attention(["slots"], block_size=1),
        attention(["table"], block_size=block_size),
        num_blocks=1 + tokens + requests * width,
        max_requests=requests,
        max_batch_tokens=tokens,
        max_model_len=block_size * width,
        micro_batching={"parts": parts},
    )


def _play(stage, scheduler, case):
    numbers = dict(enumerate([0, *chain(case["slot_mapping"], *case["block_table"])])) | {-1: -1}
    slot_blocks, table_blocks = count(1), count(1 + len(case["slot_mapping"]))
    tokens, admit, blocks = {}, {}, {}
    columns = case["num_scheduled_tokens"], case["seq_lens"], case["block_table"]
    for id_, (new, seq_len, row) in zip(
        map(str, count()), zip(*columns, strict=True), strict=False
    ):
        tokens[id_], admit[id_] = new, seq_len - new
        slots = [0] * admit[id_] + list(islice(slot_blocks, new))
        blocks[id_] = slots, list(islice(table_blocks, len(row)))
    size = case["split_point"]
    step = Step(
        tokens,
        admit=admit,
        blocks=blocks,
        release=list(scheduler.live),
        keep_order=True,
        padded_tokens=case["num_tokens_padded"],
        padded_requests=case["num_reqs_padded"],
        split_points=[] if size is None else [size * i for i in range(1, case["num_ubatches"])],
    )
    parts, _ = stage.run(scheduler, step, "read_parts", case["pad_metadata"])
    for metadata in (part["metadata"] for part in parts):
        metadata["slot_mapping"] = [numbers[slot] for slot in metadata["slot_mapping"]]
        metadata["block_table"] = [[numbers[b] for b in row] for row in metadata["block_table"]]
    return {key: [part[key] for part in parts] for key in parts[0]} if parts else None
