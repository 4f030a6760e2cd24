"""An EC2 node's NVMe disk, for what can be downloaded again. It beats the root volume, but a stop erases it."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

MOUNT = Path("/opt/dlami/nvme")
"""Where the Deep Learning AMIs mount it, some time after the boot."""
_FOR_ENVIRONMENTS = "scratch-for-environments"


def offer(root: Path, mount: Path = MOUNT, for_environments: bool = False) -> None:
    """Only nodes that we rent are offered one. On the user's own hosts nothing is written outside `root`.

    It is also `for_environments` on a node that is seldom stopped, or that keeps no disk through a stop anyway.
    """
    with contextlib.suppress(OSError):
        root.mkdir(mode=0o700, exist_ok=True)
        if for_environments:
            (root / _FOR_ENVIRONMENTS).touch()
        else:
            (root / _FOR_ENVIRONMENTS).unlink(missing_ok=True)
        (root / "scratch").symlink_to(mount / "gpuherd")


def folder(root: Path) -> Path | None:
    """Ours on that disk, if it is mounted."""
    with contextlib.suppress(OSError):
        ours = Path(os.readlink(root / "scratch"))
        if os.path.ismount(ours.parent):
            ours.mkdir(mode=0o700, exist_ok=True)
            return ours
    return None


def place(root: Path, name: str) -> Path:
    """Where the folder `name` is or should be. It goes on the disk with more room, so all that fitted still does."""
    fast, lasting = folder(root), root / name
    if fast is None:
        return lasting
    if (fast / name).exists():
        return fast / name
    if (lasting.is_dir() and any(lasting.iterdir())) or shutil.disk_usage(fast).free < shutil.disk_usage(root).free:
        return lasting
    (fast / name).mkdir(parents=True, exist_ok=True)
    return fast / name


def cache(root: Path, setup: object = None) -> Path:
    """`CACHE_DIR`. An environment's `setup` script is not run again after a stop, so what it cached must last."""
    return root / "cache" if setup else place(root, "cache")


def for_builds(root: Path) -> Path:
    """The folder that has `envs` and the installers' `downloads`, which share files. They stay where they began."""
    fast = folder(root)
    if fast is None or any(root.glob("envs/*.json")):
        return root
    return fast if (root / _FOR_ENVIRONMENTS).exists() or (fast / "envs").exists() else root


def both(root: Path, name: str) -> list[Path]:
    return [base / name for base in (root, folder(root)) if base]
