"""Seeded damage to protobuf messages, and plausible steps to start from."""

from kvkeeper.v1.step_pb2 import Step

_NUMBERS = [0, 1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 31, 32, 33, 63, 64, 65, 95, 96, 97, 255, 257]
_EXTREMES = [-1, -2, -(2**31), 2**16, 2**26, 2**31 - 1, 2**31, 2**32 - 1, 2**44, 2**63, 2**64 - 1]
_TEXTS = [
    *("", "0", "layer0", "layer1", "../x", "\x00", "é" * 200),
    *("float32", "float8_e4m3fn", "int64", "flashinfer", "flex", "mamba2", "gdn"),
]


def _value(rng, field):
    if field.type == field.TYPE_STRING:
        return rng.choice(_TEXTS)
    if field.type == field.TYPE_BYTES:
        return rng.randbytes(rng.choice([0, 1, 31, 32, 64]))
    if field.type == field.TYPE_BOOL:
        return rng.random() < 0.5
    return rng.choice(_EXTREMES if rng.random() < 0.3 else _NUMBERS)


def mutate(rng, message):
    """Changes one value, at any depth."""
    while True:
        try:
            return _mutate(rng, message)
        except ValueError:  # Out of the field's range.
            continue


def _mutate(rng, message):
    present = [field for field, _ in message.ListFields()]
    field = rng.choice(present if present and rng.random() < 0.5 else message.DESCRIPTOR.fields)
    target = getattr(message, field.name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        target[rng.choice(_TEXTS)] = rng.choice(_TEXTS)
    elif not hasattr(target, "extend"):
        if field.message_type:
            _mutate(rng, target)
        else:
            setattr(message, field.name, _value(rng, field))
    elif not target:
        target.add() if field.message_type else target.append(_value(rng, field))
    elif (choice := rng.random()) < 0.1:
        del target[rng.randrange(len(target))]
    elif choice < 0.2:
        target.append(rng.choice(target))
    elif field.message_type:
        _mutate(rng, rng.choice(target))
    else:
        value = rng.choice(target) if choice < 0.35 else _value(rng, field)
        target[rng.randrange(len(target))] = value


def corrupt(rng, encoded):
    """Cuts, overwrites or inserts bytes."""
    at, noise = rng.randint(0, len(encoded)), rng.randbytes(rng.randint(0, 6))
    return encoded[:at] + noise + encoded[rng.choice([at, at + len(noise), len(encoded)]) :]


def plausible_step(rng, num_groups, width, live_rows):
    """Admits rows 0 and 1 with blocks of their own, or runs them. It takes 4 further blocks."""
    spare = 1 + 2 * num_groups * width
    if rng.random() < 0.5:
        step = Step(rows=[0, 1], num_tokens=[3, 1], num_drafts=[2, 0])
    else:
        step = Step(
            released_rows=live_rows,
            admitted_ids=["0", "1"],
            admitted_rows=[0, 1],
            admitted_positions=[rng.choice([0, 4]), 0],
            appended_rows=[0, 1],
            appended_counts=[width] * 2 * num_groups,
            appended_blocks=range(1, spare),
            rows=[0, 1],
            num_tokens=[rng.randint(1, 8), rng.randint(1, 8)],
        )
    extras = [
        Step(zeroed_blocks=[spare], copy_sources=[1, 2], copy_targets=[spare + 1, spare + 2]),
        Step(published_groups=[0], published_blocks=[1], published_tokens=[4]),
        Step(embedding_rows=[0, 1], embedding_positions=[0, 1], embedding_lengths=[2, 3]),
        Step(positions=[-1, -1], lookahead=1, written_blocks=[spare + 3]),
        Step(padded_tokens=20, padded_requests=4, split_points=[1]),
    ]
    extras[1].published_hashes = rng.randbytes(32)
    for extra in rng.sample(extras, rng.randint(0, 2)):
        step.MergeFrom(extra)
    return step
