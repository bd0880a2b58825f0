"""Tokens and certificates, read in the same way by servers and clients."""

import os
import re
from pathlib import Path

from kvkeeper.v1.errors import InvalidArgument

TOKEN_HEADER = "authorization"
_TOKEN = re.compile(r"[!-~]{16,4096}")


def read_file(path: str | os.PathLike[str], what: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InvalidArgument(f"cannot read {what} {os.fspath(path)!r}: {error.strerror}") from None


def find_token(file: str | os.PathLike[str] | None) -> str | None:
    """From the file, or else from KVKEEPER_TOKEN."""
    if file:
        text = read_file(file, "the token file").decode("utf-8-sig", "replace")
        return checked_token(text, f"the token file {os.fspath(file)!r}")
    # An empty variable is a secret that failed to arrive, and must not turn the check off.
    if (variable := os.environ.get("KVKEEPER_TOKEN")) is not None:
        return checked_token(variable, "KVKEEPER_TOKEN")
    return None


def checked_token(text: str, source: str) -> str:
    if not _TOKEN.fullmatch(token := text.strip()):
        raise InvalidArgument(
            f"{source} must hold one token of 16 to 4096 ASCII characters without spaces, "
            "in UTF-8: `openssl rand -hex 32` makes one"
        )
    return token


def bearer(token: str) -> str:
    """The value of TOKEN_HEADER."""
    return f"Bearer {token}"
