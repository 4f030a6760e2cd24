"""Files and cache folders that appear whole or not at all, whenever the writer is killed."""

import fcntl
import http.client
import json
import os
import shutil
import tarfile
import tempfile
import urllib.request
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from .errors import UserError

DAMAGED = (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile, tarfile.TarError)


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """A place beside `path` to write to, which takes its name once it is complete."""
    partial = path.with_name(path.name + ".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(path)
        folder = os.open(path.parent, os.O_RDONLY)
        os.fsync(folder)
        os.close(folder)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as the second
        raise UserError(
            f"Could not write {path}: {error}. Check that the disk has room and that you may write there."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def whole_file(path: Path) -> Iterator[IO[bytes]]:
    with writing(path) as partial, partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_json(path: Path, content: object) -> None:
    with whole_file(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")


@contextmanager
def locked(folder: Path, name: str = "") -> Iterator[None]:
    """Let one process at a time fill a cache; the others then find the work done."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cached(folder: Path, fill: Callable[[Path], None]) -> Path:
    """Fill `folder` once."""
    with locked(folder.parent, folder.name):
        if not folder.exists():
            with writing(folder) as partial:
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                fill(partial)
    return folder


@contextmanager
def downloaded(url: str, mirror: str, scratch: Path) -> Iterator[IO[bytes]]:
    """A temporary copy of an archive. Its own checksums show damage while the caller unpacks it."""
    if mirror:
        url = f"{mirror.rstrip('/')}/{url.rpartition('/')[2]}"
    print(f"Downloading {url}", flush=True)
    try:
        # Some hosts refuse Python's own user agent.
        request = urllib.request.Request(url, headers={"User-Agent": "gpuherd-workload"})
        with tempfile.TemporaryFile(dir=scratch) as file:
            with urllib.request.urlopen(request, timeout=60) as response:
                shutil.copyfileobj(response, file)
            file.seek(0)
            yield file
    except (*DAMAGED, http.client.HTTPException) as error:
        raise UserError(
            f"Could not download and unpack {url}: {error}. Try again, set DATA_MIRROR to a server "
            "that has the file, or bring a folder of your own with --input DATA=FOLDER."
        ) from error
