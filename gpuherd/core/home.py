"""`GPUHERD_HOME`: the folder of keys, local nodes and caches on the caller's machine."""

import os
import tempfile
from pathlib import Path

from gpuherd.agent.protocol.errors import SetupError, VersionError

LAYOUT_VERSION = 1


def home() -> Path:
    """The folder, made on first use and readable by its owner alone."""
    root = Path(os.environ.get("GPUHERD_HOME") or "~/.gpuherd").expanduser().absolute()
    stamp = root / "version"
    try:
        if not stamp.exists():
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(stamp, f"{LAYOUT_VERSION}\n")
        found = stamp.read_text(errors="replace").strip()
    except OSError as error:
        raise SetupError(
            f"Cannot use {root}: {error.strerror}.", "Set GPUHERD_HOME to a folder that you can write to."
        ) from error
    if found.isdecimal() and found != str(LAYOUT_VERSION):  # Anything else is damage, and must not stop `fab down`.
        raise VersionError(
            f"{root} has layout version {found}; this gpuherd reads version {LAYOUT_VERSION}.",
            "Upgrade gpuherd, or set GPUHERD_HOME to another folder.",
        )
    return root


def home_folder(*parts: str) -> Path:
    folder = home().joinpath(*parts)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace a file whole. Readers see the old file or the new one, never half of it. Only the owner may read it."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as file:
        file.write(content.encode() if isinstance(content, str) else content)
    os.replace(file.name, path)
