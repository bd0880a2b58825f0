"""Plays a scenario, and describes each step in the shape of its `expect`."""

from operator import itemgetter

from tests.replay.trace import has_states, rank_configs, step_of


def replay_scenario(stage, header, lines):
    with stage.cache(rank_configs(header, lines)) as scheduler:
        if has_states(header):
            stage.ask("mark")
        for line in lines:
            yield _play(stage, scheduler, header, line)


def _play(stage, scheduler, header, line):
    step = step_of(line)
    ids, requests, before = list(step.tokens), {}, []
    if ids:
        accepted = [line["accepted"][id_] for id_ in ids]
        (ranks, before), result = stage.run(scheduler, step, "read", accepted)
        rows = {request.id: request.blocks for request in scheduler.requests()}
        for id_, seen in zip(ids, zip(*ranks, strict=True), strict=True):
            requests[id_] = _describe(header["groups"], rows[id_], seen)
    else:
        scheduler.run(step)
    if not has_states(header):
        return {"requests": requests}

    before, after = _named(before, ids), _named(stage.ask("copies_after") if ids else [], ids)
    for id_, request in requests.items():
        # The count says how far into its block the state lies, and a shift in place lessens that.
        shifts = (
            c["src_row"] for c in after if (c["req"], c["src_block"]) == (id_, c["dst_block"])
        )
        request["num_accepted_after_post"] = result.accepted.get(id_, 1) - max(shifts, default=0)
    return {"requests": requests, "pre_copies": before, "post_copies": after}


def _named(copies, ids):
    named = (copy | {"req": ids[copy["req"]]} for copy in copies)
    return sorted(named, key=itemgetter("req", "group", "state"))


def _describe(groups, rows, seen):
    """`rows` is what the server reads back, and `seen` what each rank's frame held."""
    slots = [[group.pop("slots", None) for group in rank["groups"]] for rank in seen]
    own = _agreed(seen, "the ranks")
    request = {"first_position": own["first_position"], "seq_len": own["seq_len"]}
    request |= {"slot_mapping_by_rank": slots} if len(seen) > 1 else {"slot_mapping": slots[0]}
    tables, states = [], []
    for spec, row, group in zip(groups, rows, own["groups"], strict=True):
        if spec["kind"] == "mamba":
            tables.append(row)
            states.append((_column_of(group["states"], row), group["accepted"]))
        else:
            used = len(row) * spec["block_size"] // spec["kernel_block_size"]
            tables.append(group["table"] + [0] * (used - len(group["table"])))
    request["block_table"] = tables
    if states:
        column, accepted = _agreed(states, "the recurrent groups")
        request["state_index"] = column
        request["state_blocks"] = [group.get("states") for group in own["groups"]]
        request["num_accepted_after_pre"] = accepted
    return request


def _column_of(blocks, row):
    """The last place where the row lists these blocks: earlier ones are stale."""
    return max((i for i in range(len(row)) if row[i : i + len(blocks)] == blocks), default=None)


def _agreed(values, who):
    if any(value != values[0] for value in values):
        raise AssertionError(f"{who} disagree: {values}")
    return values[0]
