"""The agent as one file to send to a node."""

import contextlib
import functools
import io
import os
import zipfile
from pathlib import Path

import gpuherd.agent
from gpuherd.agent.protocol import manifest
from gpuherd.agent.system import disk
from gpuherd.core.home import home_folder, write_atomically

_FOLDER = Path(gpuherd.agent.__file__).parent


@functools.cache
def sources() -> dict[str, int]:
    """The agent's modules in order, each with the time at which it was last touched."""
    found = disk.walk(_FOLDER, lambda folder: not folder.endswith("__pycache__"))
    return dict(sorted((path, status.st_ctime_ns) for path, status in found if path.endswith(".py")))


@functools.cache
def bundle() -> bytes:
    """A zip of the package `gpuherd_agent`. The same source always gives the same bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in sources():
            member = zipfile.ZipInfo(f"gpuherd_agent/{path}")
            member.external_attr = 0o644 << 16
            archive.writestr(member, (_FOLDER / path).read_bytes(), zipfile.ZIP_DEFLATED, compresslevel=1)
    return buffer.getvalue()


@functools.cache
def cached_bundle() -> bytes:
    """The same, kept between commands for as long as no source file is touched."""
    with contextlib.suppress(OSError):
        kept = home_folder("cache", "agent") / manifest.digest(os.fsencode(_FOLDER))
        key, _, code = kept.read_bytes().partition(b"\n") if kept.exists() else (b"", b"", b"")
        if key == _key(code):
            return code
        write_atomically(kept, _key(bundle()) + b"\n" + bundle())
    return bundle()


def _key(code: bytes) -> bytes:
    return manifest.digest(repr(sources()).encode() + code).encode()
