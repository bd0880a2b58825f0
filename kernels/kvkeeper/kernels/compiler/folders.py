"""What an operator is told when compiled kernels cannot be written."""

import contextlib
from collections.abc import Iterator

from kvkeeper.v1.errors import FailedPrecondition


@contextlib.contextmanager
def writing_kernels(folder: str, variable: str) -> Iterator[None]:
    """Turns a failed write into an error that names the environment variable to set."""
    try:
        yield
    except OSError as error:
        raise FailedPrecondition(
            f"cannot keep compiled kernels in {folder!r} ({error.strerror}): "
            f"set {variable} to a writable folder"
        ) from None
