"""Break sentences between words, where a terminal would break them anywhere. What is to be pasted stays whole."""

import re

from gpuherd.agent.protocol.advice import COMMAND

_COMMANDS = rf"{COMMAND}(?: && {COMMAND})*"
_QUOTED = r"""`[^`]*`|(?<!\w)'[^']*'|"[^"]*\""""
_PHRASES = r"[^{=$]*, [^{=$]*$"
# As in "Run: pip install x". A sentence would have ended with a full stop.
_AFTER_A_COLON = rf"(?<=: )(?!{_PHRASES})(?:(?![.?] [A-Z]).)*[^.?]$"
_WORD = rf"{_AFTER_A_COLON}|(?:{_COMMANDS}|{_QUOTED}|\S)+"
_LONGEST_LINE = 2000


def wrapped(text: str, width: int, hang: int = 0) -> str:
    """Each line goes on under its own indent, or under column `hang`."""
    return "\n".join(_wrapped_line(line, width, hang) for line in text.split("\n"))


def _wrapped_line(line: str, width: int, hang: int) -> str:
    if not width < len(line) <= _LONGEST_LINE:
        return line
    indent = " " * (hang or len(line) - len(line.lstrip(" ")))
    lines, taken = [line[: len(indent)]], len(indent)
    for word in re.compile(_WORD).finditer(line, taken):
        longer = lines[-1] + line[taken : word.end()]
        if len(longer) <= width or len(lines[-1]) <= len(indent):
            lines[-1] = longer
        else:
            lines.append(indent + word[0])
        taken = word.end()
    return "\n".join(lines)
