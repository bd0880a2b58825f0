"""Which users of this host are trusted, and who is at the other end of a connection."""

import contextlib
import grp
import ipaddress
import os
import pwd
import socket
import struct
from collections.abc import Collection

from kvkeeper.v1.errors import InvalidArgument

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_SO_PEERGROUPS = 59
_MOST_OPTION_BYTES = 1024  # Python's limit: 256 groups.

# From linux/netlink.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_DIAG_HEAD = struct.Struct("=IHH8xBB6x")  # length, type, flags, family, protocol
_DIAG_ID = struct.Struct("!HH16s16s4xq")  # both ports, both addresses, cookie
_DIAG_ANSWER = struct.Struct("=4xH11xB62xII")  # type, state, uid, inode
_ESTABLISHED = 1


class Users:
    """This process's own user, root, and the members of one group if it is named."""

    def __init__(self, group: str | None, source: str = "--socket-group") -> None:
        """`source` is the setting that an error names."""
        self.gid: int | None = None
        try:
            if group:
                self.gid = int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
        except KeyError:
            raise InvalidArgument(
                f"{source}: there is no group {group!r}; create it, or give a number"
            ) from None

    def include(self, uid: int, gids: Collection[int] | None) -> bool:
        """Without `gids`, the user database says which groups the user is in."""
        if uid in (0, os.geteuid()):
            return True
        return self.gid is not None and self.gid in (_groups_of(uid) if gids is None else gids)


def _groups_of(uid: int) -> list[int]:
    try:
        user = pwd.getpwuid(uid)
    except KeyError:
        return []
    return os.getgrouplist(user.pw_name, user.pw_gid)


def peer_ids(connection: socket.socket) -> tuple[int, ...]:
    """The process, user and group at the other end of a Unix socket."""
    options = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(options)


def unix_peer(connection: socket.socket) -> tuple[int, list[int] | None]:
    """The peer's user and groups, supplementary ones included, as they were when it connected."""
    _, uid, gid = peer_ids(connection)
    try:
        groups = connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, _MOST_OPTION_BYTES)
    except OSError:
        return uid, None
    return uid, [gid, *memoryview(groups).cast("I")]


def tcp_owner(source: tuple[str, int], target: tuple[str, int]) -> int | None:
    """The user whose socket on this host leads from `source` to `target`, if the kernel tells."""
    here, there = ipaddress.ip_address(source[0]), ipaddress.ip_address(target[0])
    family = socket.AF_INET if here.version == 4 else socket.AF_INET6
    length = _DIAG_HEAD.size + _DIAG_ID.size
    head = _DIAG_HEAD.pack(length, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, family, socket.IPPROTO_TCP)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(head + _DIAG_ID.pack(source[1], target[1], here.packed, there.packed, -1))
            kind, state, uid, inode = _DIAG_ANSWER.unpack_from(kernel.recv(4096))
    except (OSError, struct.error):
        return None
    # A socket that its owner has closed lingers without an inode, and shows as root's.
    return uid if (kind, state) == (_SOCK_DIAG_BY_FAMILY, _ESTABLISHED) and inode else None


def kernel_names_tcp_owners() -> bool:
    """gVisor does not, nor Linux built without CONFIG_INET_DIAG, nor one whose loopback is down."""
    with (
        contextlib.suppress(OSError),
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as connection,
    ):
        return tcp_owner(connection.getsockname(), connection.getpeername()) == os.geteuid()
    return False
