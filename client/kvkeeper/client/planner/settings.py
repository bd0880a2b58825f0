"""Checked access to the fields of a config.json."""

from collections.abc import Mapping
from reprlib import repr as brief
from typing import Any

from kvkeeper.v1.errors import InvalidArgument


class Settings:
    """A field that the file leaves out takes its family's default. One set to null does not.

    A field can go by several names, and the first that is set wins.
    """

    def __init__(self, values: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self._values, self._defaults = values, defaults

    def get(self, *names: str) -> Any:
        """None for a field that is not set."""
        return self._find(names)[1]

    def optional(self, *names: str) -> int:
        """A whole number, or 0 for a field that is not set."""
        name, value = self._find(names)
        return 0 if value is None else _whole(name, value)

    def count(self, *names: str) -> int:
        """A number that the cache cannot be planned without."""
        name, value = self._find(names)
        if value is None:
            raise InvalidArgument(f"the model's config has no {name}")
        return _whole(name, value, least=1)

    def flag(self, name: str) -> bool:
        return bool(self.typed(bool, name))

    def indices(self, name: str) -> set[int]:
        return {_whole(f"an entry of {name}", value) for value in self.typed(list, name) or ()}

    def typed(self, kind: type, *names: str) -> Any:
        name, value = self._find(names)
        if value is not None and not isinstance(value, kind):
            raise InvalidArgument(
                f"{name} in the model's config is {brief(value)}, not a {kind.__name__}"
            )
        return value

    def _find(self, names: tuple[str, ...]) -> tuple[str, Any]:
        """A dot in a name steps into an object."""
        for name in names:
            outer, _, inner = name.rpartition(".")
            values = (self.typed(dict, outer) or {}) if outer else self._values
            if values.get(inner) is not None:
                return name, values[inner]
        return names[0], None if names[0] in self._values else self._defaults.get(names[0])


def _whole(name: str, value: Any, least: int = 0) -> int:
    if type(value) not in (int, float) or not least <= value < 1 << 32 or value % 1:
        raise InvalidArgument(
            f"{name} in the model's config is {brief(value)}, "
            f"not a whole number from {least} to 2^32 - 1"
        )
    return int(value)
