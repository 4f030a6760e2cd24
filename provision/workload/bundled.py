"""A copy of a bundled workload that stands alone."""

import shutil
from pathlib import Path

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import WorkloadError
from gpuherd.core.errors import suggest

from .definition import bundled

_LEFT_BY_RUNS = shutil.ignore_patterns("__pycache__", "outputs", ".venv")


def copy_bundled(name: str, into: Path = Path()) -> Path:
    """Copy a workload to a new folder of its name. What a link leads to, such as the harness, is copied too."""
    found = bundled()
    if name not in found:
        raise WorkloadError(
            f"There is no bundled workload {name!r}.", f"{suggest(name, found)} See: {fab('workloads')}"
        )
    try:
        return Path(shutil.copytree(found[name], into / name, ignore=_LEFT_BY_RUNS))
    except FileExistsError:
        raise WorkloadError(f"{into / name} already exists.", "Rename it, or remove it.") from None
