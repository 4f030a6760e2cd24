"""List the packages that a job's environment really has, as the lines of packages.txt.

It is a requirements file. What pip cannot install by name stands in comments: Python, conda's packages, an image.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Iterator

from ..protocol import manifest
from ..protocol.records import LaunchPlan
from ..system import disk

_ASK = "import json, sys; print(json.dumps([sys.version.split()[0], sys.prefix, sys.path[1:]]))"


def installed(root: Path, plan: LaunchPlan) -> list[str]:
    """The lines of packages.txt.

    The answer is kept while the folders on Python's path are untouched, since starting it would slow every job.
    """
    variables = {name: value for name, value in {**os.environ, **plan["variables"]}.items() if value is not None}
    python = shutil.which("python", path=variables.get("PATH"))
    if not python:
        return []
    note = root / "envs" / f"{manifest.digest(repr([python, variables.get('PYTHONPATH')]).encode())[:16]}.packages"
    kept = disk.read_json(note)
    if not kept or kept["stamps"] != _stamps(kept["stamps"]):
        try:
            version, prefix, folders = json.loads(_output([python, "-c", _ASK], variables).rpartition("\n")[2])
        except ValueError:
            return []
        conda = sorted(path.stem.rsplit("-", 2) for path in Path(prefix).glob("conda-meta/*-*-*.json"))
        by_name = dict(line for folder in reversed(folders) for line in _distributions(Path(folder)))
        lines = [
            f"# python {version}",
            *(f"# conda {'='.join(each)}" for each in conda),
            *map(by_name.get, sorted(by_name)),
        ]
        kept = {"stamps": _stamps(dict.fromkeys([python, *folders], 0)), "lines": lines}
        note.parent.mkdir(exist_ok=True)
        disk.write_json(note, kept)
    return list(kept["lines"])


def _stamps(paths: dict[str, int]) -> dict[str, int]:
    return {path: os.stat(path).st_mtime_ns if os.path.exists(path) else 0 for path in paths}


def _output(command: list[str], variables: dict[str, str]) -> str:
    return subprocess.run(
        command, cwd="/", env=variables, capture_output=True, text=True, errors="replace"
    ).stdout.strip()


def _distributions(folder: Path) -> Iterator[tuple[str, str]]:
    for info in [*folder.glob("*-*.dist-info"), *folder.glob("*-*.egg-info")]:
        name, version = info.stem.split("-")[:2]
        name, origin = re.sub(r"[-_.]+", "-", name).lower(), disk.read_json(info / "direct_url.json")
        with contextlib.suppress(OSError):
            if (info / "INSTALLER").read_text().strip() == "conda":
                continue
        if vcs := origin.get("vcs_info"):
            below = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
            yield name, f"{name} @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}{below}"
        else:
            yield name, f"# from a file {name}=={version}" if origin else f"{name}=={version}"
