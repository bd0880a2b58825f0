"""Network addresses as people type them."""

import ipaddress
from pathlib import Path
from urllib.parse import quote

from kvkeeper.v1.errors import InvalidArgument


def split_address(address: str) -> tuple[str, int]:
    """The host, without an IPv6 address's brackets, and the port."""
    host, _, port = address.rpartition(":")
    if not host or not (port.isdecimal() and len(port) <= 5 and int(port) < 1 << 16):
        raise InvalidArgument(f"{address!r} is not HOST:PORT, such as 127.0.0.1:7411 or [::1]:7411")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    """Names other than localhost are not looked up: the answer could change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def unix_address(path: Path) -> str:
    """gRPC reads it as a URI."""
    return f"unix:{quote(bytes(path))}"
