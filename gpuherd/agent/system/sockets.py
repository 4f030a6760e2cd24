"""The TCP sockets of a set of processes, and what they have carried. Linux only."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
from typing import Iterable, Iterator

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, _INET_DIAG_INFO = 4, 20, 0x301, 2
_MESSAGE = struct.Struct("=IHHII")
_REQUEST = struct.Struct("=BBBxI48x")
_SOCKET = struct.Struct("=68xI")
"""An `inet_diag_msg`, of which we need the inode."""
_ATTRIBUTE = struct.Struct("=HH")
_COUNTS = struct.Struct("=120xQQ")
"""A `tcp_info`, as far as the bytes that were acknowledged and received."""
_ALL_STATES = 0xFFFFFFFF


def held_by(pids: Iterable[int]) -> set[int]:
    """The inodes of the sockets that these processes have open."""
    held = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            for name in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    target = os.readlink(f"/proc/{pid}/fd/{name}")
                    if target.startswith("socket:["):
                        held.add(int(target[len("socket:[") : -1]))
    return held


def bytes_carried() -> dict[int, int]:
    """For each TCP socket's inode, the bytes that it has sent and received, as `ss --info` shows them."""
    carried = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        for message in _dump(family):
            at = _SOCKET.size
            while at < len(message):
                size, kind = _ATTRIBUTE.unpack_from(message, at)
                if kind == _INET_DIAG_INFO and size - _ATTRIBUTE.size >= _COUNTS.size:
                    carried[_SOCKET.unpack_from(message)[0]] = sum(_COUNTS.unpack_from(message, at + _ATTRIBUTE.size))
                at += _aligned(size)
    return carried


def _dump(family: int) -> Iterator[bytes]:
    """The kernel's message about each TCP socket of an address family."""
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), _ALL_STATES)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as link:
        link.settimeout(5)
        link.send(_MESSAGE.pack(_MESSAGE.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0) + request)
        while True:
            data, at = link.recv(1 << 16), 0
            while at < len(data):
                size, kind, *_ = _MESSAGE.unpack_from(data, at)
                body = data[at + _MESSAGE.size : at + size]
                if kind != _SOCK_DIAG_BY_FAMILY:  # The end, or a refusal. Both start with an error number.
                    if error := -struct.unpack_from("=i", body)[0]:
                        raise OSError(error, os.strerror(error))
                    return
                yield body
                at += _aligned(size)


def _aligned(size: int) -> int:
    return (size + 3) & ~3
