"""This machine's end of a tunnel: a port on loopback that serves the user's own account and no other."""

import asyncio
import contextlib
import os
import socket
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from gpuherd.agent.system import tls

_PIECE = 1 << 18


@contextlib.contextmanager
def relaying(listener: socket.socket, target: Path, certificate: str = "") -> Iterator[None]:
    """Pass connections on to the Unix socket `target`. With `certificate`, over TLS to the server that holds it."""
    context = tls.client_context(certificate) if certificate else None
    loop, stop = asyncio.new_event_loop(), asyncio.Event()

    async def join(incoming: asyncio.StreamReader, outgoing: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(outgoing):
            if is_from_another_account(outgoing.get_extra_info("socket")):
                return
            name = "" if context else None
            answers, requests = await asyncio.open_unix_connection(target, ssl=context, server_hostname=name)
            with contextlib.closing(requests):
                await asyncio.gather(_copy(incoming, requests), _copy(answers, outgoing))

    async def serve() -> None:
        with contextlib.closing(await asyncio.start_server(join, sock=listener)):
            await stop.wait()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(serve())

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()


async def _copy(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    while data := await source.read(_PIECE):
        target.write(data)
        await target.drain()
    if target.can_write_eof():
        target.write_eof()
    else:
        target.close()


def is_from_another_account(connection: socket.socket) -> bool:
    """By Linux's table of sockets. Other systems have none, and under WSL a Windows browser is not in it.

    root is let in, since it could read everything anyway, and WSL passes connections on as root.
    """
    ends = connection.getpeername(), connection.getsockname()
    for table, prefix in (("tcp", b""), ("tcp6", bytes(10) + b"\xff\xff")):
        wanted = [_as_listed(prefix + socket.inet_aton(address), port) for address, port in ends]
        with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{table}") as rows:
            for row in map(str.split, rows):
                if row[1:3] == wanted:
                    owner, inode = int(row[7]), int(row[9])
                    return owner not in (0, os.geteuid()) or not inode  # A closed socket has no inode, nor an owner.
    connection.getpeername()  # It raises if the caller has left the table by a reset.
    return False


def _as_listed(address: bytes, port: int) -> str:
    words = (int.from_bytes(address[at : at + 4], sys.byteorder) for at in range(0, len(address), 4))
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"
