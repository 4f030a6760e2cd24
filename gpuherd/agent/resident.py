"""A loaded agent that stays for as long as a kept login, so that later commands need not load one.

The bootstrap of a later session hands it the session's streams and variables, and it answers in a fork of itself.
It holds no state: it is forked before the first request is read.
"""

from __future__ import annotations

import array
import contextlib
import gc
import importlib
import marshal
import os
import select
import signal
import socket
import struct
from typing import Callable

from .protocol import credentials
from .system import process_runner, processes

_LOADED = ("dispatch.executor", "dispatch.daemons", "dispatch.scheduler", "dispatch.older_release", "guard.on_host")
"""The modules that a deploy needs."""
_STREAMS = 3
_LOOK_SECONDS = 0.5


def stay(address: str, main: Callable[..., None]) -> None:
    """Leave a resident at that abstract socket, unless there is one. `main` serves a session."""
    login = processes.inspect(os.getppid())
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        if login:
            process_runner.detach(lambda: _wait(listener, login, main), [listener.fileno()], os.devnull)


def _wait(listener: socket.socket, login: processes.Process, main: Callable[..., None]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while processes.is_alive(login):
        if select.select([listener], [], [], _LOOK_SECONDS)[0]:
            with listener.accept()[0] as caller:
                if _is_own(caller):
                    _load()
                    process_runner.fork(lambda: _serve(caller, main), [caller.fileno()])


def _is_own(caller: socket.socket) -> bool:
    """Any account on the machine can call an abstract socket."""
    _, uid, _ = struct.unpack("iII", caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(uid == os.getuid())


def _load() -> None:
    """Not before a second command has come, since many logins see only one."""
    if not gc.get_freeze_count():
        for name in _LOADED:
            importlib.import_module(f"{__package__}.{name}")
        for name in ("ssl", "encodings.idna"):
            importlib.import_module(name)
        credentials.is_credential("NAME", "value")  # Compiles the patterns that each job would.
        gc.freeze()  # Or every fork would copy the pages that a collection touches.


def _serve(caller: socket.socket, main: Callable[..., None]) -> None:
    """The caller waits for one byte, which says that its session has been taken over, and then for our end."""
    streams = array.array("i")
    _, extras, _, _ = caller.recvmsg(1, socket.CMSG_LEN(_STREAMS * streams.itemsize))
    streams.frombytes(extras[0][2])
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    with caller.makefile("rb") as incoming:
        folder, variables, arguments = marshal.loads(incoming.read())
    os.chdir(folder)
    os.environb.clear()
    os.environb.update(variables)
    caller.sendall(b"!")
    main(*arguments)
