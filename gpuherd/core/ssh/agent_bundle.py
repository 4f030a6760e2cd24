"""The agent as one file to send to a node."""

import functools
import io
import zipfile
from pathlib import Path

import gpuherd.agent

_FOLDER = Path(gpuherd.agent.__file__).parent


@functools.cache
def sources() -> list[Path]:
    return sorted(_FOLDER.rglob("*.py"))


@functools.cache
def bundle() -> bytes:
    """A zip of the package `gpuherd_agent`. The same source always gives the same bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in sources():
            member = zipfile.ZipInfo(f"gpuherd_agent/{path.relative_to(_FOLDER).as_posix()}")
            member.external_attr = 0o644 << 16
            archive.writestr(member, path.read_bytes(), zipfile.ZIP_DEFLATED, compresslevel=1)
    return buffer.getvalue()
