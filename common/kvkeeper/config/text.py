"""Keeps users' text harmless in logs and terminals."""


def printable(text: str) -> str:
    """With escapes for whatever could break a line or steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
