"""Help with errors on the caller's machine: misspelt names, and trouble with files."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from gpuherd.agent.protocol.errors import HerdError


def suggest(name: str, known: Iterable[str]) -> str:
    """A remedy for an unknown name: the nearest known one, else the choices."""
    by_folded = {option.casefold(): option for option in known}
    if close := difflib.get_close_matches(name.casefold(), by_folded):
        swapped = (each for each in close if sorted(each) == sorted(name.casefold()))  # difflib rates those too low.
        return f"Did you mean {by_folded[next(swapped, close[0])]}?"
    return f"Choose from: {', '.join(by_folded.values())}." if by_folded else ""


@contextmanager
def explained(stack: str = "") -> Iterator[None]:
    """Turns trouble with this machine's files into a HerdError, and aims the advice of any HerdError at `stack`."""
    try:
        yield
    except HerdError as error:
        error.address(stack)
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise HerdError("This machine's disk is full.", "Free some space and try again.", "disk-full") from None
        if error.filename is None:
            raise
        raise HerdError(f"{error.filename}: {error.strerror}.", "Put that right and try again.", "system") from None
