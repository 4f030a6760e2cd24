"""Whether a node's user has written files in their home folder, which the mirror does not copy."""

from __future__ import annotations

import filecmp
import os
from pathlib import Path

_SKELETON = Path("/etc/skel")
_DISPENSABLE = {
    # Caches, and what programs note by themselves.
    ".cache", ".nv", ".triton", ".cupy", ".npm", ".conda/pkgs", ".conda/environments.txt", ".vscode-server",
    ".ipython/profile_default/history.sqlite", ".ipython/profile_default/startup/README",
    ".local/share/jupyter/runtime", ".local/share/jupyter/nbsignatures.db", ".local/share/jupyter/notebook_secret",
    ".jupyter/lab/workspaces", ".jupyter/migrated", ".config/htop", ".config/procps", ".docker/buildx",
    ".bash_history", ".python_history", ".lesshst", ".viminfo", ".wget-hsts", ".sudo_as_admin_successful",
    ".Xauthority", ".ssh/authorized_keys", ".ssh/known_hosts",
}  # fmt: skip


def first_own_file(home: Path, root: Path, since: float) -> str:
    """The path in `home` of a file that was made or changed after `since`, or nothing if there is none.

    gpuherd's own folder `root` is left out. A folder that cannot be read counts, since it may hold anything.
    """
    folders = [home]
    while folders:
        folder = folders.pop()
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:
            return str(folder.relative_to(home))
        for entry in entries:
            path = Path(entry.path)
            name = str(path.relative_to(home))
            if path == root or name in _DISPENSABLE or entry.name == "__pycache__":
                continue
            if entry.is_dir(follow_symlinks=False):
                folders.append(path)
            # By the time of its inode, since `cp -p` and `tar` give a new file an old date.
            elif entry.is_file(follow_symlinks=False) and entry.stat().st_ctime >= since and not _is_stock(path, name):
                return name
    return ""


def _is_stock(path: Path, name: str) -> bool:
    """Whether it is as every new account gets it, like `.bashrc`."""
    try:
        return filecmp.cmp(path, _SKELETON / name, shallow=False)
    except OSError:
        return False
