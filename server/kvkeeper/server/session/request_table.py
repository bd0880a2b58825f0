"""Which request is in which row. Only this part of a step's check knows of ids."""

from google.protobuf.message import DecodeError

from kvkeeper.config.limits import MAX_NAME_BYTES, check_limit
from kvkeeper.kernels.parsed_step import Field
from kvkeeper.server.session.scanner import Scanner
from kvkeeper.v1.errors import InvalidArgument
from kvkeeper.v1.step_pb2 import StreamStepsRequest

_RELEASED_ROWS, _ADMITTED_ROWS = Field.RELEASED_ROWS.value, Field.ADMITTED_ROWS.value
_ADMITTED_POSITIONS = Field.ADMITTED_POSITIONS.value
_ALWAYS_FITS = MAX_NAME_BYTES // 4
"""Characters, which take up to 4 bytes each."""


class RequestTable:
    """Each method's `message` is the one that the scanner holds."""

    def __init__(self, scanner: Scanner) -> None:
        self.ids: dict[int, str] = {}
        """The request in each occupied row."""
        self.prefix_hit_tokens = 0
        self._rows: dict[str, int] = {}
        self._scanner = scanner

    def newcomers(self, message: bytes) -> dict[int, str]:
        """The requests that a step admits, by row."""
        if not (rows := self._scanner.column(_ADMITTED_ROWS)):
            return {}
        try:
            ids = StreamStepsRequest.FromString(message).step.admitted_ids[:]
        except DecodeError:
            raise InvalidArgument("admitted_ids: an id is not UTF-8") from None
        return dict(zip(rows, ids, strict=False))

    def update(self, message: bytes) -> None:
        """The last check: a live id is admitted in its own row, and a new one in a free row.

        Then it releases and admits. If it raises, nothing has changed.
        """
        ids, rows, newcomers = self.ids, self._rows, self.newcomers(message)
        released = set(self._scanner.column(_RELEASED_ROWS))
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
        self.prefix_hit_tokens += sum(self._scanner.column(_ADMITTED_POSITIONS))

    def clear(self) -> None:
        self.ids.clear()
        self._rows.clear()
