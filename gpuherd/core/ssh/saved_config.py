"""The files that `fab ssh-config` saves for the user's SSH config to include."""

from pathlib import Path

from gpuherd.core.home import home_folder, write_atomically

_HEADING = "# Of the project "


def save(project: str, stack: str, config: str) -> Path:
    """Save a stack's config under its name. If another project's stack has that file, the project's name is added."""
    heading = f"{_HEADING}{project}\n"
    plain, qualified = home_folder("ssh") / stack, home_folder("ssh") / f"{stack}@{project}"
    present = plain.read_text(errors="replace") if plain.exists() else ""
    taken = present.startswith(_HEADING) and not present.startswith(heading)
    path = qualified if taken or qualified.exists() else plain
    write_atomically(path, heading + config)
    return path
