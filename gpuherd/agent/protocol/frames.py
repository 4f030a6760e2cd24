"""Frames, each a JSON object and some bytes: what the client and the nodes say to each other."""

from __future__ import annotations

import json
import struct
from typing import IO, Any, Dict, Mapping

from .errors import HerdError

Message = Dict[str, Any]
"""JSON that has not been given a type yet, or that one module keeps to itself."""
CHUNK = 1 << 20
"""The most file content in one frame."""
SSH_COMMAND = "exec python3 -Xutf8 -ISc 'import sys;exec(sys.stdin.buffer.raw.readline())' gpuherd-agent"
"""Runs the first line of its input, and reads no further. It means the same in sh, csh and fish.

Its last word is a label in `ps`.
"""
GREETING = b"gpuherd-agent-ready\n"
"""The agent's first line. Whatever comes before it was printed by the user's shell."""
LARGEST = 1 << 29
"""Of a frame's text or payload. A list of a million files is a fraction of it."""
_SIZES = struct.Struct("!II")
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Garbled(HerdError):
    code = "protocol"

    def __init__(self, cause: str = "What came over the connection is garbled.", remedy: str = "", code: str = ""):
        super().__init__(cause, remedy or "Try again. If it recurs, check what the node's shell prints.", code)


def send(stream: IO[bytes], message: Mapping[str, object], payload: bytes = b"") -> None:
    """Queue a frame on a buffered stream. The caller flushes."""
    text = _encode(message).encode()
    stream.write(_SIZES.pack(len(text), len(payload)) + text)
    stream.write(payload)


def receive(stream: IO[bytes]) -> tuple[Any, bytes]:
    """The next frame. Raises EOFError if the stream ends first."""
    text_size, payload_size = _SIZES.unpack(_exactly(stream, _SIZES.size))
    if max(text_size, payload_size) > LARGEST:
        raise Garbled
    try:
        message = json.loads(_exactly(stream, text_size).decode())
    except (ValueError, RecursionError):
        raise Garbled from None
    if not isinstance(message, dict):
        raise Garbled
    return message, _exactly(stream, payload_size)


def _exactly(stream: IO[bytes], size: int) -> bytes:
    pieces = []
    while size:
        pieces.append(stream.read(min(size, CHUNK)))
        if not pieces[-1]:
            raise EOFError
        size -= len(pieces[-1])
    return b"".join(pieces)
