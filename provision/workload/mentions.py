"""Whether a workload's code names a variable, which then need not be listed in workload.yaml."""

import os
import re
from pathlib import Path

from gpuherd.agent.files.checkout import is_cache
from gpuherd.agent.system import disk

_SOURCES = (".py", ".sh", ".bash", ".yaml", ".yml", ".toml", ".cfg", ".gin", ".ipynb", ".R", ".jl", ".c", ".cpp", ".cu")


def is_mentioned(name: str, folder: Path) -> bool:
    word = re.compile(rf"\b{name}\b".encode())

    def is_code(path: str) -> bool:
        return os.path.basename(path) not in (".git", "runs") and not is_cache(f"{folder}/{path}")

    for path, status in disk.walk(folder, is_code):
        file = folder / path
        if path.endswith(_SOURCES) and status.st_size < 1 << 20 and file.is_file() and word.search(file.read_bytes()):
            return True
    return False
