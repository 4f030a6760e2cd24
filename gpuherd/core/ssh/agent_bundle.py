"""The agent as one file to send to a node."""

import functools
import io
import zipfile
from pathlib import Path

import gpuherd.agent


@functools.cache
def bundle() -> bytes:
    """A zip of the package `gpuherd_agent`. The same source always gives the same bytes."""
    buffer = io.BytesIO()
    folder = Path(gpuherd.agent.__file__).parent
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in sorted(folder.rglob("*.py")):
            member = zipfile.ZipInfo(f"gpuherd_agent/{path.relative_to(folder).as_posix()}")
            member.external_attr = 0o644 << 16
            archive.writestr(member, path.read_bytes(), zipfile.ZIP_DEFLATED, compresslevel=1)
    return buffer.getvalue()
