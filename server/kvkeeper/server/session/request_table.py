"""Which request is in which row. Only this part of a step's validation knows of ids."""

from google.protobuf.message import DecodeError

from kvkeeper.config.limits import MAX_NAME_BYTES, check_limit
from kvkeeper.server.session.step import PendingStep
from kvkeeper.v1.codec.steps import Field
from kvkeeper.v1.errors import InvalidArgument
from kvkeeper.v1.step_pb2 import StreamStepsRequest

_RELEASED_ROWS, _ADMITTED_ROWS = Field.RELEASED_ROWS.value, Field.ADMITTED_ROWS.value
_ALWAYS_FITS = MAX_NAME_BYTES // 4
"""An id of this many characters is within the limit, as each takes at most 4 bytes."""


def admitted_ids(step: PendingStep) -> dict[int, str]:
    """The requests that a step admits, by row."""
    if not step.sizes[_ADMITTED_ROWS]:
        return {}
    try:
        ids = StreamStepsRequest.FromString(step.message).step.admitted_ids[:]
    except DecodeError:
        raise InvalidArgument("admitted_ids: an id is not UTF-8") from None
    return dict(zip(step.values(_ADMITTED_ROWS).tolist(), ids, strict=False))


class RequestTable:
    def __init__(self) -> None:
        self.ids: dict[int, str] = {}
        """The request in each occupied row."""
        self._rows: dict[str, int] = {}

    def update(self, step: PendingStep) -> None:
        """Releases and admits. A live id must be admitted in its own row, and a new one in a free
        row. If that is not so, it raises and changes nothing.
        """
        ids, rows, newcomers = self.ids, self._rows, admitted_ids(step)
        released = set(step.values(_RELEASED_ROWS).tolist())
        admitted: dict[str, int] = {}
        for row, id_ in newcomers.items():
            if len(id_) > _ALWAYS_FITS:
                what = f"request {id_[:32]!r}...: admitted_ids: its size"
                check_limit(what, len(id_.encode()), "MAX_NAME_BYTES")
            old_row = rows.get(id_, row)
            if id_ in admitted:
                problem = "admitted_ids: the request is listed twice"
            elif old_row != row and old_row not in released:
                problem = (
                    f"admitted_rows: it is live in row {old_row}; admit it there or release it"
                )
            elif row not in released and ids.get(row, id_) != id_:
                problem = f"admitted_rows: row {row} holds request {ids[row]!r}"
            else:
                admitted[id_] = row
                continue
            raise InvalidArgument(f"request {id_!r}: {problem}")
        for row in released:
            del rows[ids.pop(row)]
        ids |= newcomers
        rows |= admitted

    def clear(self) -> None:
        self.ids.clear()
        self._rows.clear()
