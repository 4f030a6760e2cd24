"""The records of all of a node's jobs. Those that have ended are kept in one file, which is far quicker to read.

It is only a cache: an entry counts for as long as the job's own two files are as they were.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import sys
from pathlib import Path
from typing import Dict, Tuple

from ..jobs import job_folder
from ..protocol.damage import Damaged
from ..protocol.records import FINAL, JobRecord

_Stamp = Tuple[int, ...]
_Cache = Dict[str, Tuple[_Stamp, JobRecord]]
_WORTH_WRITING = 50
"""New entries."""
_VERSION = 1


def every_record(root: Path) -> list[JobRecord]:
    path = root / f"records.v{_VERSION}.{sys.implementation.cache_tag}"
    stamps = _stamps(root)
    kept = {name: entry for name, entry in _read(path).items() if entry[0] == stamps.get(name)}
    records = [record for _, record in kept.values()]
    read = job_folder.records(root, stamps.keys() - kept.keys())
    new = [job for job in read if job["state"] in FINAL and job.get("cause") != Damaged.code and stamps.get(job["id"])]
    if len(new) >= _WORTH_WRITING:
        kept.update({job["id"]: (stamps[job["id"]], job) for job in new})
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        with contextlib.suppress(OSError):
            draft.write_bytes(marshal.dumps(kept))
            os.replace(draft, path)
        draft.unlink(missing_ok=True)
    return records + read


def _read(path: Path) -> _Cache:
    try:
        found = marshal.loads(path.read_bytes())
    except (OSError, EOFError, ValueError, TypeError):
        return {}
    return found if isinstance(found, dict) else {}


def _stamps(root: Path) -> dict[str, _Stamp]:
    """Taken before the records are read, so that one which changes meanwhile is read again next time."""
    stamps: dict[str, _Stamp] = {}
    with contextlib.suppress(FileNotFoundError):
        folder = os.open(root / "jobs", os.O_RDONLY | os.O_DIRECTORY)
        for name in os.listdir(folder):
            try:
                state = os.stat(f"{name}/state.json", dir_fd=folder)
                request = os.stat(f"{name}/request.json", dir_fd=folder)
                stamps[name] = state.st_ino, state.st_ctime_ns, state.st_size, request.st_ctime_ns, request.st_size
            except OSError:
                stamps[name] = ()
        os.close(folder)
    return stamps
