"""Frames, each a JSON object and some bytes: what the client and the nodes say to each other."""

from __future__ import annotations

import json
import struct
from typing import IO, Any, Dict, Mapping

Message = Dict[str, Any]
"""JSON that has not been given a type yet, or that one module keeps to itself."""
CHUNK = 1 << 20
"""The most file content in one frame."""
GREETING = b"gpuherd-agent-ready\n"
"""The agent's first line. Whatever comes before it was printed by the user's shell."""
_SIZES = struct.Struct("!II")


def send(stream: IO[bytes], message: Mapping[str, object], payload: bytes = b"") -> None:
    """Queue a frame on a buffered stream. The caller flushes."""
    text = json.dumps(message, separators=(",", ":")).encode()
    stream.write(_SIZES.pack(len(text), len(payload)) + text)
    stream.write(payload)


def receive(stream: IO[bytes]) -> tuple[Any, bytes]:
    """The next frame. Raises EOFError if the stream ends first."""
    text_size, payload_size = _SIZES.unpack(_exactly(stream, _SIZES.size))
    return json.loads(_exactly(stream, text_size)), _exactly(stream, payload_size)


def _exactly(stream: IO[bytes], size: int) -> bytes:
    data = b""
    while len(data) < size:
        more = stream.read(size - len(data))
        if not more:
            raise EOFError
        data += more
    return data
