"""Read the `#SBATCH` lines of a batch script as sbatch reads them, and say what they ask for. Pure functions."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpuherd.agent.protocol.batches import MOST_JOBS
from gpuherd.core.slurm_options import NEED_A_VALUE, SHORT, SWITCHES, Options

_DIRECTIVE = re.compile(r"#SBATCH|#SLURM")
_WORD = re.compile(r"""\s*((?:\\.|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^\s"'#\\])+)""")
_PIECE = re.compile(r"""\\(.)|"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'""")
_ALIASES = {"cluster": "clusters", "tasks-per-node": "ntasks-per-node"}
_ABOUT_THE_CALL = ("wait", "parsable", "quiet", "verbose", "output", "error", "open-mode")
"""These say what sbatch itself prints, and where the job's output goes. gpuherd follows the job and keeps its log."""
_NO_JOB = ("test-only", "wrap", "help", "usage", "version")


class HeaderError(ValueError):
    """A header that sbatch would refuse, or that gpuherd cannot follow."""

    def __init__(self, line: int, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.line, self.remedy = line, remedy


class _Word(NamedTuple):
    text: str
    line: int


def has_header(script: str) -> bool:
    return any(_directives(script))


def _directives(script: str) -> Iterator[tuple[int, str]]:
    """The number and the rest of each `#SBATCH` line. sbatch stops reading at the first command."""
    for number, line in enumerate(script.split("\n"), 1):
        if found := _DIRECTIVE.match(line):
            yield number, line[found.end() :]
        elif line.strip() and not line.lstrip().startswith("#"):
            return


def _words(number: int, line: str) -> Iterator[_Word]:
    """Unlike a shell, sbatch expands nothing, and starts a comment even in the middle of a word."""
    position = 0
    while found := _WORD.match(line, position):
        position = found.end()
        yield _Word(_PIECE.sub(_unquoted, found[1]), number)
    if line[position:].lstrip().startswith(("'", '"')):
        raise HeaderError(number, "a quote is not closed", "Close it on the same line.")


def _unquoted(piece: re.Match[str]) -> str:
    return piece[1] or re.sub(r"\\(.)", r"\1", piece[2] or piece[3] or "")


def read(script: str) -> Options:
    """The options that the job is to be submitted with. Of one that is given twice, the later counts."""
    words = [word for number, line in _directives(script) for word in _words(number, line)]
    options: Options = {}
    while words:
        line = words[0].line
        name, value = _take(words)
        if name in _NO_JOB:
            raise HeaderError(line, f"with --{name}, sbatch would not run the script", "Take it out.")
        if name == "mail-type" and name in options:  # These add up.
            value = f"{options[name]},{value}"
        options[name] = value
        if name in _ABOUT_THE_CALL or (name in NEED_A_VALUE and not value):
            del options[name]
    return options


def _take(words: list[_Word]) -> tuple[str, str]:
    """Remove the first option from `words` as getopt does, and return its long name and its value."""
    text, line = words.pop(0)
    if text.lower() in ("hetjob", "packjob", ":"):
        raise HeaderError(line, "gpuherd cannot follow a heterogeneous job", "Ask for one kind of node.")
    if not re.match(r"--?[A-Za-z]", text):
        remedy = "Write options like --time=1:00:00, with plain dashes and no space around the `=`."
        raise HeaderError(line, f"{text[:80]!r} is not an option", remedy)
    if text.startswith("--"):
        written, equals, value = text[2:].partition("=")
        name = _in_full(written, line)
        has_value = bool(equals)
    elif text[1] in SHORT:
        name, value = SHORT[text[1]], text[2:]
        if value and name in SWITCHES:  # Several switches behind one dash.
            words.insert(0, _Word(f"-{value}", line))
            value = ""
        has_value = bool(value)
    else:
        raise HeaderError(line, f"sbatch has no option {text[:2]}", "Write its long name, with two dashes.")
    if has_value or name in SWITCHES:
        return name, value
    if name in NEED_A_VALUE and not words:
        raise HeaderError(line, f"--{name} has no value", f"Write --{name}=VALUE.")
    # An option that is not Slurm's own comes from a site's plugin, and only what follows it can tell.
    if name in NEED_A_VALUE or (words and not words[0].text.startswith("-")):
        value = words.pop(0).text
    return name, value


def _in_full(name: str, line: int) -> str:
    """The option that `name` is, or is the start of. An unknown one is for sbatch to judge."""
    known = {*NEED_A_VALUE, *SWITCHES, *_ALIASES}
    meant = [name] if name in known else [each for each in known if each.startswith(name)]
    meant = sorted({_ALIASES.get(each, each) for each in meant})
    if len(meant) > 1:
        raise HeaderError(line, f"--{name} is ambiguous", f"Write one of: --{', --'.join(meant)}.")
    return meant[0] if meant else name


def _number(text: str, default: int = 0) -> int:
    """The number that a value starts with, as the least of `2-4`."""
    found = re.match(r"\d{1,9}", text)
    return int(found[0]) if found else default


def _cards(text: str) -> int:
    """The cards in a list like `a100:2,v100:1`. A type with no count is one."""
    counts = (item.rpartition(":")[2] for item in text.split(","))
    return sum(int(count) if count.isdecimal() else 1 for count in counts)


class Resources(NamedTuple):
    """What a header asks for at the least. Cards, cores and memory are those of one node."""

    nodes: int
    tasks: int
    gpus: int | None
    """None if it names none."""
    cpus: int
    memory: int
    """In bytes."""


def resources(options: Options) -> Resources:
    nodes, tasks = _number(options.get("nodes", "")), _number(options.get("ntasks", ""))
    tasks_per_node = _number(options.get("ntasks-per-node", ""))
    if not nodes and tasks and tasks_per_node:
        nodes = math.ceil(tasks / tasks_per_node)
    nodes = nodes or 1
    tasks = tasks or nodes * (tasks_per_node or 1)
    gpus = _gpus_per_node(options, nodes, math.ceil(tasks / nodes))
    if "ntasks-per-gpu" in options and "ntasks" not in options:
        tasks = nodes * (gpus or 1) * _number(options["ntasks-per-gpu"], 1)
    cpus = math.ceil(tasks / nodes) * _number(options.get("cpus-per-task", ""), 1)
    cpus = max(1, cpus, (gpus or 0) * _number(options.get("cpus-per-gpu", "")))
    shares = {"mem": 1, "mem-per-cpu": cpus, "mem-per-gpu": gpus or 0}
    memory = max(count * _bytes(options.get(name, "")) for name, count in shares.items())
    return Resources(nodes, tasks, gpus, cpus, memory)


def _gpus_per_node(options: Options, nodes: int, tasks_per_node: int) -> int | None:
    in_gres = [item for item in options.get("gres", "").split(",") if item.split(":")[0] == "gpu"]
    if in_gres:
        return _cards(",".join(in_gres))
    for name, times in (("gpus-per-node", 1), ("gpus-per-task", tasks_per_node), ("gpus-per-socket", 1)):
        if name in options:
            return times * _cards(options[name])
    return math.ceil(_cards(options["gpus"]) / nodes) if "gpus" in options else None


def _bytes(text: str) -> int:
    """Slurm counts in powers of 1,024, and in megabytes unless told otherwise."""
    found = re.fullmatch(r"(\d{1,15})(?:([kmgt])i?b?)?", text.lower())
    return int(found[1]) << 10 * ("kmgt".index(found[2] or "m") + 1) if found else 0


def array_indices(text: str) -> list[int]:
    """The tasks of an `--array` like `0-15:4,20%2`, in order. Raises ValueError."""
    indices: set[int] = set()
    for item in text.partition("%")[0].strip("[]").split(","):
        found = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?", item)
        tasks = range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1)) if found else range(0)
        if not tasks:
            raise ValueError(f"{item[:40]!r} is neither a number nor a range like 0-15 or 0-15:4")
        indices.update(tasks[: MOST_JOBS + 1])
        if len(indices) > MOST_JOBS:
            raise ValueError(f"it has over {MOST_JOBS:,} tasks, the most that a sweep has")
    return sorted(indices)
