"""Ask before something is ended or deleted."""

import sys

from .views import console


def ask(question: str) -> None:
    """Returns only if the answer is yes. No answer, as in a script, is no."""
    from ..operations.down import CalledOff

    console.say(f"{question} [y/N] ", end="" if sys.stdin.isatty() else "\n")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise CalledOff("Called off; nothing was ended or deleted.", "To go ahead without being asked, add --yes.")


def agreed(question: str) -> None:
    """Stands in for `ask` under `--yes`."""
