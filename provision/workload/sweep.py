"""The values of a sweep, and what each concurrent job of a workload needs."""

import itertools
import math
import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

from gpuherd.agent.protocol import early_stopping
from gpuherd.agent.protocol.batches import MOST_JOBS
from gpuherd.agent.protocol.errors import WorkloadError
from gpuherd.agent.protocol.records import Needs, StopEarly

from .definition import Workload, override

Grid = Mapping[str, Iterable[object]] | Sequence[str]
"""Names with their values, or `NAME=a,b,c` words."""
_CALL = re.compile(r"\s*(\w*(?:uniform|range|randint|interval))\s*\(([^()]*)\)\s*", re.IGNORECASE)
_NUMBER = re.compile(r"\s*[-+]?(\d{1,30}\.?\d{,30}|\.\d{1,30})([eE][-+]?\d{1,2})?\s*", re.ASCII)
_FORMS = "Write uniform(LOW,HIGH), loguniform(LOW,HIGH) or range(START,STOP,STEP), like: LR=loguniform(1e-5,1e-2)"


@dataclass(frozen=True)
class _Choices:
    """The values in a list."""

    values: list[str]

    @property
    def count(self) -> int:
        return len(self.values)

    def at(self, index: int) -> str:
        return self.values[index]


@dataclass(frozen=True)
class _Range:
    """As Python's `range`, but also of decimals."""

    start: Decimal
    step: Decimal
    count: int

    def at(self, index: int) -> str:
        return f"{self.start + index * self.step:f}"


@dataclass(frozen=True)
class _Interval:
    """`uniform` or `loguniform`."""

    low: float
    high: float
    logarithmic: bool

    def _at(self, share: float) -> float:
        if self.logarithmic:
            return float(self.low * (self.high / self.low) ** share)
        return self.low + (self.high - self.low) * share

    def draw(self, part: int, parts: int, dice: random.Random) -> str:
        """A value in one of so many equal parts, with no more digits than it takes to stay there."""
        low, value, high = (self._at((part + share) / parts) for share in (0, dice.random(), 1))
        rounded = (float(f"{value:.{digits}g}") for digits in range(3, 17))
        return repr(next((each for each in rounded if low <= each < high), value))


_Axis = _Choices | _Range | _Interval


def _axis(given: object) -> _Axis:
    """Raises `ValueError` with the reason."""
    if isinstance(given, str) and (call := _CALL.fullmatch(given)):
        return _called(call[1], call[2].split(","))
    if isinstance(given, range) and given:
        return _Range(Decimal(given.start), Decimal(given.step), (given[-1] - given[0]) // given.step + 1)
    if isinstance(given, str):
        values = _split(given) if given else []
    else:
        values = list(map(str, itertools.islice(given, MOST_JOBS + 1))) if isinstance(given, Iterable) else []
    if not values:
        raise ValueError("it has no values")
    if isinstance(given, str) and any(map(_CALL.fullmatch, values)):
        raise ValueError("a range or a distribution stands alone, with no other values")
    return _Choices(values)


def _split(text: str) -> list[str]:
    """At each comma that is outside brackets and has no backslash before it."""
    values, depth, start = [], 0, 0
    for found in re.finditer(r"(?<!\\),|[][(){}]", text):
        if found[0] != ",":
            depth = depth + 1 if found[0] in "([{" else max(0, depth - 1)
        elif not depth:
            values.append(text[start : found.start()])
            start = found.end()
    if depth and re.search(r"(?<!\\),", text[start:]):
        raise ValueError(f"a bracket in {text[start:][:40]!r} is not closed")
    return [value.replace("\\,", ",") for value in (*values, text[start:])]


def _called(function: str, words: list[str]) -> _Range | _Interval:
    if function not in ("uniform", "loguniform", "range"):
        raise ValueError(f"there is no {function}")
    if len(words) not in ((2, 3) if function == "range" else (2,)) or not all(map(_NUMBER.fullmatch, words)):
        raise ValueError(f"{function} takes {'two or three' if function == 'range' else 'two'} numbers")
    low, high, *rest = map(Decimal, words)
    if function == "range":
        step = rest[0] if rest else Decimal(1)
        if not step or (high - low) / step <= 0:
            raise ValueError("that range has no values")
        return _Range(low, step, math.ceil((high - low) / step))
    if low >= high:
        raise ValueError("the lower number comes first")
    if function == "loguniform" and low <= 0:
        raise ValueError("loguniform takes the values themselves, which are above 0, and not their exponents")
    return _Interval(float(low), float(high), function == "loguniform")


def with_sweep(
    workload: Workload,
    given: Grid,
    fixed: Sequence[str],
    stop_early: StopEarly | None,
    samples: int | str = "",
    sample_seed: int | str = "",
) -> Workload:
    """`fixed` are the words that give a variable one value. With `samples`, so many runs are drawn at random."""
    axes: dict[str, _Axis] = {}
    words = [given] if isinstance(given, str) else given
    for name, each in words.items() if isinstance(words, Mapping) else (word.partition("=")[::2] for word in words):
        if name in axes or any(each.partition("=")[0] == name for each in fixed):
            raise WorkloadError(f"{name} is given twice.", f"Put all its values in one: --sweep {name}=a,b,c")
        if name in workload.inputs:
            raise WorkloadError(f"{name} is an input, which a sweep's jobs share.", "Sweep a path within it instead.")
        try:
            axes[name] = _axis(each)
        except ValueError as error:
            remedy = _FORMS if isinstance(each, str) and _CALL.search(each) else "Write: --sweep NAME=a,b,c"
            raise WorkloadError(f"Cannot sweep {name[:80]!r}: {error}.", remedy) from None
    if (samples != "" and not axes) or (sample_seed != "" and samples == ""):
        raise WorkloadError("--samples goes with --sweep, and --sample-seed with both.", _FORMS)
    seed = None
    if samples != "":
        seed = _whole("--sample-seed", sample_seed, 0) if sample_seed != "" else random.SystemRandom().randrange(10**6)
        rows = _sampled(list(axes.values()), _at_most(_whole("--samples", samples, 1)), random.Random(seed))
    else:
        grid = [_all_of(name, axis) for name, axis in axes.items()]
        _at_most(math.prod(map(len, grid)))
        rows = list(_mixed(grid) if stop_early else itertools.product(*grid))
    if stop_early and len(rows) <= early_stopping.FEWEST_OTHERS:
        fewest = early_stopping.FEWEST_OTHERS + 1
        raise WorkloadError("--stop-early compares the runs of a sweep.", f"Give --sweep {fewest} or more values.")
    columns = dict(zip(axes, map(list, zip(*rows, strict=True)), strict=True))
    for name, values in columns.items():
        for value in dict.fromkeys(reversed(values)):
            workload = override(workload, [f"{name}={value}"], (), any_name=not workload.file, flag="--sweep")
    concurrent = workload.concurrent or bool(axes)
    return replace(workload, sweep=columns, sample_seed=seed, stop_early=stop_early, concurrent=concurrent)


def runs(workload: Workload) -> list[dict[str, str]]:
    """The swept values of each job, in the order in which they start. In a plain grid the last name changes fastest."""
    rows = zip(*workload.sweep.values(), strict=True)
    return [dict(zip(workload.sweep, row, strict=True)) for row in rows] or [{}]


def _whole(flag: str, given: int | str, least: int) -> int:
    if not re.fullmatch("[0-9]{1,18}", str(given).strip()) or int(given) < least:
        raise WorkloadError(f"{flag} takes a whole number from {least} up.", f"For example: {flag} 20")
    return int(given)


def _at_most(count: int) -> int:
    if count > MOST_JOBS:
        remedy = "Try fewer values, or draw some at random with: --samples 100"
        raise WorkloadError(f"That is over {MOST_JOBS:,} jobs, the most that a sweep has.", remedy)
    return count


def _all_of(name: str, axis: _Axis) -> list[str]:
    if isinstance(axis, _Interval):
        raise WorkloadError(f"{name} is drawn at random, and nothing says how often.", "Add, for example: --samples 20")
    return [axis.at(index) for index in range(_at_most(axis.count))]


def _sampled(axes: list[_Axis], count: int, dice: random.Random) -> list[Sequence[str]]:
    """A Latin hypercube: each name's range is cut into `count` equal parts, and each part is tried once.

    No combination of listed values comes twice, so a grid with no more than `count` is run whole.
    """
    sizes = [axis.count for axis in axes if not isinstance(axis, _Interval)]
    columns: list[list[int]] = []
    for axis in axes:
        size = count if isinstance(axis, _Interval) else axis.count
        shift = dice.randrange(size)
        columns.append(dice.sample([(part * size + shift) // count for part in range(count)], count))
    rows = list(zip(*columns, strict=True))
    if len(sizes) == len(axes):
        rows = _without_repeats(rows, sizes, dice)
    return [
        [
            axis.draw(index, count, dice) if isinstance(axis, _Interval) else axis.at(index)
            for axis, index in zip(axes, row, strict=True)
        ]
        for row in rows
    ]


def _without_repeats(rows: list[tuple[int, ...]], sizes: list[int], dice: random.Random) -> list[tuple[int, ...]]:
    distinct = dict.fromkeys(rows)
    while len(distinct) < min(len(rows), math.prod(sizes)):
        distinct[tuple(map(dice.randrange, sizes))] = None
    return list(distinct)


def _mixed(axes: list[list[str]]) -> Iterator[Sequence[str]]:
    """The grid along its diagonals, so that the first few runs try all of each name's range.

    A run is judged by those before it. In a grid that goes from bad values to good ones, none would ever be behind.
    """
    axes = [_from_the_middle(values) for values in axes]
    for digits in itertools.product(*(range(len(values)) for values in reversed(axes))):
        places = itertools.accumulate(reversed(digits))
        yield [values[place % len(values)] for values, place in zip(axes, places, strict=True)]


def _from_the_middle(values: list[str]) -> list[str]:
    """In steps of the golden ratio, which keep each value far from the last few."""
    turns = sorted(range(len(values)), key=lambda turn: (0.5 + turn * 0.618034) % 1)
    return [value for _, value in sorted(zip(turns, values, strict=True))]


def needs(workload: Workload, cluster_size: int) -> Needs:
    """Unless the workload says more, a job takes one node and one GPU. On several nodes it takes all their GPUs."""
    nodes = 1 if "nodes" not in workload.stated else cluster_size if workload.nodes == "all" else workload.nodes
    gpus = "one" if "gpus" not in workload.stated and nodes == 1 else workload.gpus
    return Needs(nodes=nodes, gpus=gpus, cpus=workload.cpus, memory=workload.memory)
