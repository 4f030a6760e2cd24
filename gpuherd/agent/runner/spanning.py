"""Make the usual launchers span a job's nodes, and notice when the nodes never talk."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import ipaddress
import os
import socket
import struct
import time
from pathlib import Path
from typing import Iterable

from ..protocol.records import Outcome
from ..system import processes, sockets

_SIOCGIFADDR = 0x8915
_LISTENING = "0A"
ALONE = Outcome(
    "succeeded",
    0,
    "Warning: its nodes never talked to each other, so each ran the script alone.",
    "For one training run, start it with torchrun, and give Lightning num_nodes=$NUM_NODES. Or set `nodes: 1`.",
    cause="alone",
)


def launcher_variables(nodes: int, cards: int, own_address: str) -> dict[str, str]:
    """Defaults for a job on several nodes. `own_address` is where the others reach this one."""
    found = {"PL_TRAINER_NUM_NODES": str(nodes), "LT_NUM_NODES": str(nodes)}
    if not cards:  # Or Accelerate and the Hugging Face Trainer take no notice of the other ranks.
        found["ACCELERATE_USE_CPU"] = "true"
    # Debian and Ubuntu give the host's name the address 127.0.1.1, which gloo and torchrun would tell the others.
    if own_address and not _address(own_address).is_loopback and not _name_reaches_others():
        found["PET_LOCAL_ADDR"] = str(_address(own_address))
        for name in _interfaces_of(own_address):
            found["GLOO_SOCKET_IFNAME"] = name
    return {name: value for name, value in found.items() if name not in os.environ}


def _address(text: str | bytes) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(text.partition("%")[0] if isinstance(text, str) else text)
    return getattr(address, "ipv4_mapped", None) or address


def _name_reaches_others() -> bool:
    try:
        return not _address(str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])).is_loopback
    except OSError:
        return False


def _interfaces_of(text: str) -> list[str]:
    address = _address(text)
    if address.version == 6:
        rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
        return [row[-1] for row in rows if row[0] == address.packed.hex()]
    found = []
    for _, name in socket.if_nameindex():
        with contextlib.suppress(OSError), socket.socket() as probe:
            if fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", os.fsencode(name)))[20:24] == address.packed:
                found.append(name)
    return found


class ContactWatch:
    """Looks, ever less often, for a TCP connection between a job on its first node and any of the others."""

    def __init__(self, family: processes.NewFamily, port: int, others: Iterable[socket.socket]) -> None:
        """`port` is MASTER_PORT, and `others` the supervisor's own connections to them."""
        self.family, self.port = family, port
        self.peers = set()
        for each in others:
            with contextlib.suppress(OSError):  # The listener has no peer.
                self.peers.add(_address(each.getpeername()[0]))
        self.seen = not self.peers
        self._due, self._pause = time.monotonic() + 0.3, 0.3

    def look(self, now: bool = False) -> bool:
        """Whether one has been seen. A closed connection to `port` stays in the kernel's table for a minute."""
        if not self.seen and (now or time.monotonic() >= self._due):
            self._pause = min(self._pause * 1.1, 10)
            self._due = time.monotonic() + self._pause
            self.seen = self._connected()
        return self.seen

    def _connected(self) -> bool:
        rows = []
        for table in ("/proc/net/tcp", "/proc/net/tcp6"):
            with contextlib.suppress(OSError):
                rows += [line.split() for line in Path(table).read_text().splitlines()[1:]]
        ends = [(_end(row[1]), _end(row[2]), row[9]) for row in rows if row[3] != _LISTENING]
        ends = [(near, far, inode) for near, far, inode in ends if far[0] in self.peers]
        if any(self.port in (near[1], far[1]) for near, far, _ in ends):
            return True
        held = sockets.held_by(process.pid for process in self.family.members())
        own = {(near, far) for near, far, inode in ends if int(inode) in held}
        return any((far, near) not in own for near, far in own)


def _end(text: str) -> tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]:
    words, port = text.split(":")
    return _host(words), int(port, 16)


@functools.lru_cache(maxsize=1024)
def _host(words: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """The kernel prints an address as 32-bit words in this machine's byte order."""
    packed = b"".join(struct.pack("=I", int(words[at : at + 8], 16)) for at in range(0, len(words), 8))
    return _address(packed)
