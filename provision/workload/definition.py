"""A workload: its folder, its `workload.yaml`, and what the command line changes."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gpuherd.agent.protocol import arguments, manifest
from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import WorkloadError
from gpuherd.agent.protocol.records import BatchScript, JobDescription, StopEarly
from gpuherd.core import slurm_options
from gpuherd.core.errors import suggest
from gpuherd.core.units import parse_duration, parse_size

from ..progress import QUIET, Sink
from .yaml_file import Document, read_text, read_yaml

VERSION = 1
FILE_NAMES = ("workload.yaml", "workload.yml")
ENVIRONMENT_KINDS = ("rapids", "docker", "dockerfile", "apptainer", "pyproject")
RESERVED = frozenset(
    {"JOB_ID", "ATTEMPT", "OUTPUT_DIR", "CACHE_DIR", "NODE_RANK", "NUM_NODES", "GPUS_PER_NODE", "GPUHERD_JOB"}
)
_BLOCK = "To keep them as lines, write `{}: |` and start the script on the next one."
MAX_VALUE_BYTES = 130_000
"""Linux allows a little more in one variable."""


@dataclass(frozen=True)
class Workload:
    name: str
    folder: Path
    run: str = ""
    description: str = ""
    environment: str | dict[str, str] = ""
    vars: dict[str, str] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    """Absolute paths, or addresses."""
    secrets: tuple[str, ...] = ()
    nodes: Literal["all"] | int = "all"
    gpus: Literal["all"] | float | list[int] = "all"
    timeout: float | None = None
    retries: int = 0
    base: Path = field(default_factory=Path, compare=False)
    """Where the paths on its command line start."""
    metrics: dict[str, str] = field(default_factory=dict)
    file: str = field(default="", compare=False)
    """The name of its YAML file, if it has one."""
    own_command: bool = field(default=True, compare=False)
    job_name: str = ""
    setup: str = ""
    login: bool = False
    extras: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    hang_timeout: float | None = None
    concurrent: bool = False
    cpus: float = 1
    memory: int = 0
    stated: frozenset[str] = field(default=frozenset(), compare=False)
    """Which keys were given, since a concurrent job has other defaults."""
    sweep: dict[str, list[str]] = field(default_factory=dict)
    """For each swept name, its value in each job."""
    sample_seed: int | None = None
    """That from which those values were drawn, if they were."""
    args: tuple[str, ...] = ()
    rank_by: str = ""
    stop_early: StopEarly | None = None
    slurm: dict[str, str] = field(default_factory=dict)
    leave: tuple[str, ...] = ()
    batch_script: BatchScript | None = None
    """Set if `run` is the text of one."""


def bundled() -> dict[str, Path]:
    folder = Path(__file__).resolve().parents[2] / "workloads"
    return {path.parent.name: path.parent for path in sorted(folder.glob("*/workload.yaml"))}


def locate(word: str, base: Path = Path()) -> Path:
    """A workload's folder. A bare name is a bundled workload unless a workload of that name lies in `base`."""
    path = base / Path(word).expanduser()
    if _is_yaml(path):
        return path.resolve().parent
    if word in bundled() and not _file_in(path):
        return bundled()[word]
    if word and path.is_dir():
        return path.resolve()
    if path.is_file():
        if _is_batch_script(path):
            return path.parent.resolve()
        raise WorkloadError(
            f"{word} is a file with no #SBATCH lines at its top, and any other workload is a folder.",
            f"Run: {fab('deploy', 'FOLDER', command='SCRIPT')}",
        )
    nearby = [str(file.parent) for name in FILE_NAMES for file in path.parent.glob(f"*/{name}")]
    nearby += [str(Path(word).with_name(file.name)) for file in path.parent.glob("*.y*ml")] if path.suffix else []
    raise WorkloadError(
        f"There is no workload {word!r}.", f"{suggest(word, [*bundled(), *nearby])} See: {fab('workloads')}"
    )


def _is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and path.is_file()


def _is_batch_script(path: Path) -> bool:
    from gpuherd.core.batch_header import has_header

    return path.suffix.lower() in (".sbatch", ".slurm") or has_header(read_text(path))


def _as_batch_script(workload: Workload, path: Path) -> Workload:
    """The script takes the place of `run` and of the resources in workload.yaml. The other keys still count."""
    from gpuherd.core import batch_header

    text = read_text(path)
    try:
        script = BatchScript(file=path.name, options=batch_header.read(text))
    except batch_header.HeaderError as error:
        raise WorkloadError(f"{path}, line {error.line}: {error}.", error.remedy) from None
    stated = workload.stated - {"nodes", "gpus", "cpus", "memory"}
    return replace(workload, run=text, batch_script=script, nodes="all", gpus="all", stated=stated)


def _file_in(folder: Path) -> Path | None:
    found = [path for path in folder.glob("[wW]*") if path.name.lower() in FILE_NAMES]
    if len(found) > 1:
        raise WorkloadError(f"{folder} has both {found[0].name} and {found[1].name}.", "Keep one of the two.")
    return found[0] if found else None


def load(
    word: str,
    settings: Sequence[str] = (),
    inputs: Sequence[str] = (),
    command: str = "",
    *,
    to_run: bool = True,
    base: Path = Path(),
    sink: Sink = QUIET,
    args: Sequence[str] = (),
) -> Workload:
    """Read a workload. `settings` and `inputs` are `NAME=VALUE` words, as `--set` and `--input` take them."""
    folder = locate(word, base)
    given = base / Path(word).expanduser()
    file = given.resolve() if _is_yaml(given) else _file_in(folder)
    workload = Workload(folder.name or "root", folder, base=base)
    if file:
        workload = replace(workload, **_read(read_yaml(file), sink))
    if given.is_file() and not _is_yaml(given) and folder == given.parent.resolve():
        if command:
            raise WorkloadError(f"{word} is a batch script, and --command would run in its place.", "Keep one of them.")
        workload = _as_batch_script(workload, given)
    workload = replace(workload, run=command or workload.run, own_command=not command, file=file.name if file else "")
    if to_run and not workload.run.strip():
        cause = f"{file} has no `run`." if file else f"{folder} has no workload.yaml."
        raise WorkloadError(
            cause, "Write a line like `run: python train.py` in it, or pass --command 'python train.py'."
        )
    return override(with_args(workload, args), settings, inputs, any_name=not file, sink=sink)


def of_job(job: JobDescription) -> Workload:
    """The command, values and secrets that a job ran with."""
    return Workload(
        job["workload"],
        Path(job["source"]),
        job["command"],
        vars=job["vars"],
        args=tuple(job.get("args", ())),
        secrets=tuple(job["secrets"]),
        batch_script=job.get("batch_script"),
    )


def override(
    workload: Workload,
    settings: Sequence[str],
    inputs: Sequence[str],
    any_name: bool = False,
    sink: Sink = QUIET,
    flag: str = "--set",
) -> Workload:
    values, places = _pairs(flag, settings), _pairs("--input", inputs)
    known = {*workload.vars, *workload.inputs, *re.findall(r"\$\{?([A-Za-z_]\w*)", workload.run)} - RESERVED
    known |= arguments.placeholders(workload.args) - RESERVED
    for name in sorted((values.keys() | places.keys()) & set(workload.secrets)):
        raise WorkloadError(f"{name} is a secret, and a command line is no place for one.", f"Run: export {name}=...")
    for name in sorted(values.keys() & places.keys()):
        raise WorkloadError(f"{name} is given by both --set and --input.", "Keep one of the two.")
    for name in () if any_name else sorted(arguments.variables(values).keys() - known):
        remedy = f"{suggest(name, sorted(known))} A new one goes under `vars` in workload.yaml."
        remedy += f" For an argument of Hydra's with no dot, write ++{name}." * name.islower()
        raise WorkloadError(f"{workload.name} has no variable {name}.", remedy.strip())
    for name in sorted(places.keys() - known):
        _check_unlisted_input(workload, name, places[name], sorted(known))
    kept = {name: place for name, place in workload.inputs.items() if name not in values}
    return replace(
        workload,
        vars={name: value for name, value in {**workload.vars, **values}.items() if name not in {*kept, *places}},
        inputs=kept | {name: _place(place, workload.base) for name, place in places.items()},
    )


def _check_unlisted_input(workload: Workload, name: str, place: str, known: list[str]) -> None:
    """Refuse a name that nothing reads, since the job would run on its default data."""
    from .mentions import is_mentioned

    hint = suggest(name, known)
    # A script finds an input that lies in its folder by path, and with no names listed a library may read this one.
    may_be_meant = Path(_place(place, workload.base)).is_relative_to(workload.folder) or not (
        workload.vars or workload.inputs
    )
    if (hint.startswith("Did") or not may_be_meant) and not is_mentioned(name, workload.folder):
        remedy = f"{hint} A new one goes under `inputs` or `vars` in workload.yaml."
        raise WorkloadError(f"{workload.name} has no input {name}.", remedy.strip())


def with_args(workload: Workload, args: Sequence[str]) -> Workload:
    """The workload with the words after `--`. Of arguments that it has already, those that they name are replaced."""
    try:
        words = [_text(word) for word in args]
    except ValueError as error:
        raise WorkloadError(f"Cannot use an argument: {error}.") from None
    if not workload.args:
        return replace(workload, args=tuple(words))
    named = arguments.by_name(words)
    values = {
        name: value for name, value in workload.vars.items() if name not in named or not arguments.is_override(name)
    }
    return replace(workload, args=tuple(arguments.changed(workload.args, words)), vars=values)


def arguments_of(workload: Workload) -> list[str]:
    """All that its script is given. Refuses a `run` that has no place for them."""
    args = arguments.with_overrides(workload.args, workload.vars)
    if not workload.batch_script:
        arguments.script_with(workload.run, args)
    return args


def for_one_run(workload: Workload, env: Sequence[str], timeout: str, name: str) -> Workload:
    """The workload with `--env`, `--timeout` and `--name`. Unlike `--set`, `--env` takes any variable's name."""
    if not name.isprintable() or len(name) > 100 or "/" in name:
        raise WorkloadError(f"A job cannot be named {name[:120]!r}.", "Use up to 100 printable characters, and no /.")
    workload = replace(override(workload, env, (), any_name=True, flag="--env"), job_name=name)
    try:
        return replace(workload, timeout=_timeout(timeout)) if timeout else workload
    except ValueError as error:
        raise WorkloadError(f"Cannot use --timeout: {error}.", "For example: --timeout 12h") from None


def with_resources(workload: Workload, nodes: str, gpus: str) -> Workload:
    """The workload with `--nodes` and `--gpus`, either of which makes it concurrent."""
    for key, text in (("nodes", nodes), ("gpus", gpus)):
        read, _ = _READERS[key]
        try:
            given: dict[str, Any] = {key: read(text), "concurrent": True} if text else {}
        except ValueError as error:
            raise WorkloadError(f"Cannot use --{key}: {error}.", f"For example: --{key} 2, or --{key} all") from None
        workload = replace(workload, **given, stated=workload.stated | given.keys())
    return workload


def _pairs(flag: str, words: Sequence[str]) -> dict[str, str]:
    pairs = {}
    for word in words:
        name, equals, value = word.partition("=")
        try:
            if not equals:
                raise ValueError("it has no `=`")
            if flag == "--input" and not value:
                raise ValueError("it has no path")
            is_argument = flag in ("--set", "--sweep") and arguments.is_override(name)
            pairs[name if is_argument else _name(name)] = _text(value)
        except ValueError as error:
            raise WorkloadError(f"Cannot use {flag} {word[:80]!r}: {error}.", f"Write: {flag} NAME=VALUE") from None
    return pairs


def _place(text: str, base: Path) -> str:
    return text if re.match(r"node:|job:|\w+://", text) else str((base / Path(text).expanduser()).resolve())


def _read(document: Document, sink: Sink) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in document.sections(list(_READERS)).items():
        if key != "run" and value in ("null", "~"):
            continue
        read, example = _READERS[key]
        try:
            fields[key] = read(value)
        except ValueError as error:
            where = (key, error.item) if isinstance(error, _BadItem) else (key,)
            raise document.error(where, f"{key}: {error}.", f"For example: {example}") from None
    if isinstance(fields.get("gpus"), float) and not fields.setdefault("concurrent", True):
        raise document.error(("concurrent",), "a job with a share of a GPU is concurrent.", "Take this line out.")
    fields["stated"] = frozenset(fields)
    if isinstance(fields.get("environment"), _Project):
        fields["environment"], fields["extras"], fields["groups"] = fields["environment"]
    for key in {"run", "setup"} & {
        place[0].lower() for place in document.joined if place and isinstance(place[0], str)
    }:
        joined = document.error((key,), f"YAML joins the lines of `{key}` into: {fields[key]}", _BLOCK.format(key))
        if "\\ " in fields[key]:
            raise joined
        sink.warn(str(joined))
    if fields.pop("version", VERSION) > VERSION:
        raise document.error(("version",), f"this gpuherd reads version {VERSION}.", "Upgrade gpuherd.")
    for name in fields.get("secrets", ()):
        if name in fields.get("vars", ()) or name in fields.get("inputs", ()):
            raise document.error(("secrets",), f"{name} is a secret, but is given a value too.", "Remove the value.")
    for name, place in fields.get("inputs", {}).items():
        if not place:
            raise document.error(("inputs", name), f"inputs: {name} has no path.", "Give one, or move it to `vars`.")
        fields["inputs"][name] = _place(place, document.path.parent)
    return fields


class _BadItem(ValueError):
    def __init__(self, item: str, cause: object) -> None:
        super().__init__(str(cause))
        self.item = item


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("expected text; put a value with brackets or braces in quotes, or several lines after `|`")
    if "\0" in value or len(value.encode(errors="replace")) > MAX_VALUE_BYTES:
        raise ValueError(f"a value holds no NUL and at most {MAX_VALUE_BYTES:,} bytes; pass more as an input")
    return value


def _name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(f"{name!r} is not a variable name, which has letters, digits and _, and no digit first")
    if name in RESERVED:
        raise ValueError(f"{name} is set by gpuherd")
    return name


def _variables(value: object) -> dict[str, str]:
    if not isinstance(value, dict):
        raise ValueError("expected `NAME: value` pairs")
    for name, text in value.items():
        try:
            _name(name)
            _text(text)
        except ValueError as error:
            raise _BadItem(name, error) from None
    return dict(value)


def _names(value: object) -> tuple[str, ...]:
    if isinstance(value, dict):
        raise ValueError("list only names; the values come from your environment")
    return tuple(map(_name, value if isinstance(value, list) else _text(value).replace(",", " ").split()))


def _globs(value: object) -> tuple[str, ...]:
    globs = tuple(_text(each).strip() for each in (value if isinstance(value, list) else [value] if value else []))
    if not all(globs) or any(each.startswith("/") for each in globs):
        raise ValueError("each is a name, or a path among the results")
    return globs


def _whole(value: object, least: int = 0) -> int:
    if not isinstance(value, str) or not re.fullmatch("[0-9]{1,6}", value.strip()) or int(value) < least:
        raise ValueError(f"{value!r} is not a whole number from {least} up")
    return int(value)


def _is(value: object, word: str) -> bool:
    return isinstance(value, str) and value.strip().lower() == word


def _amount(value: object) -> float:
    if not isinstance(value, str) or not re.fullmatch(r"[0-9]{1,6}(\.[0-9]*)?|\.[0-9]+", value.strip()):
        raise ValueError(f"{value!r} is not a number like 2 or 0.5")
    return int(amount) if (amount := float(value)).is_integer() else amount


def _gpus(value: object) -> str | float | list[int]:
    if _is(value, "all"):
        return "all"
    if not isinstance(value, list):
        if isinstance(amount := _amount(value), float) and not 0.01 <= amount < 1:
            raise ValueError(f"{value!r} is neither a whole number nor a share of one GPU, from 0.01 up")
        return amount
    if len(set(indices := [_whole(index) for index in value])) < len(indices):
        raise ValueError("an index is repeated")
    return indices or 0


def _timeout(value: object) -> float | None:
    return None if _is(value, "none") else parse_duration(_text(value))


def _hang_timeout(value: object) -> float:
    """`none` is 0, since a job that sets nothing has the default."""
    return _timeout(value) or 0


def _metrics(value: object) -> dict[str, str]:
    from gpuherd.agent.telemetry.metric_logs import check_pattern

    if not isinstance(value, dict):
        raise ValueError("expected `NAME: pattern` pairs")
    for name, pattern in value.items():
        try:
            check_pattern(_text(pattern))
        except ValueError as error:
            raise _BadItem(name, f"the pattern for {name} cannot be used: {error}") from None
    return dict(value)


def _switch(value: object) -> bool:
    if not any(_is(value, word) for word in ("true", "yes", "on", "false", "no", "off")):
        raise ValueError(f"{value!r} is neither true nor false")
    return any(_is(value, word) for word in ("true", "yes", "on"))


class _Project(NamedTuple):
    file: str
    extras: tuple[str, ...]
    groups: tuple[str, ...]


def _project(value: dict[str, object]) -> _Project:
    keys = ("pyproject", "extras", "groups")
    for key in value:
        if key.lower() not in keys:
            raise _BadItem(key, f"{key!r} does not go with pyproject. {suggest(key, keys).rstrip('.?')}")
    file, *chosen = ({key.lower(): each for key, each in value.items()}.get(key, "") for key in keys)
    lists = (each if isinstance(each, list) else _text(each).replace(",", " ").split() for each in chosen)
    return _Project(_text(file).strip() or "pyproject.toml", *(tuple(_text(e).strip() for e in each) for each in lists))


def _environment(value: object) -> str | dict[str, str] | _Project:
    if not isinstance(value, dict):
        return "host" if _is(value, "host") else _text(value).strip()
    if {"pyproject", "extras", "groups"} & {key.lower() for key in value}:
        return _project(value)
    if len(value) != 1:
        raise ValueError(f"give exactly one of {', '.join(ENVIRONMENT_KINDS)}")
    ((kind, detail),) = value.items()
    if kind.lower() not in ENVIRONMENT_KINDS:
        raise _BadItem(kind, f"unknown kind {kind!r}. {suggest(kind, ENVIRONMENT_KINDS).rstrip('.?')}")
    if not _text(detail).strip():
        raise _BadItem(kind, f"{kind} has no value")
    return {kind.lower(): detail.strip()}


_READERS: dict[str, tuple[Callable[[object], object], str]] = {
    "run": (_text, "run: python train.py"),
    "description": (_text, "description: Fine-tune on my data"),
    "environment": (_environment, 'environment: requirements.txt, or environment: {rapids: "26.10"}'),
    "setup": (_text, "setup: pip install -e ."),
    "login": (_switch, "login: true"),
    "vars": (_variables, "vars: {LR: 3e-4}"),
    "inputs": (_variables, "inputs: {DATA: ../corpus}"),
    "secrets": (_names, "secrets: [HF_TOKEN]"),
    "nodes": (lambda value: "all" if _is(value, "all") else _whole(value, 1), "nodes: 2, or nodes: all"),
    "gpus": (_gpus, "gpus: 1, gpus: 0.25, gpus: [0, 2] or gpus: all"),
    "concurrent": (_switch, "concurrent: true"),
    "cpus": (_amount, "cpus: 4"),
    "memory": (lambda value: parse_size(_text(value)), "memory: 16GB"),
    "timeout": (_timeout, "timeout: 12h"),
    "hang_timeout": (_hang_timeout, "hang_timeout: 45m"),
    "retries": (_whole, "retries: 2"),
    "metrics": (_metrics, "metrics: {loss: 'loss ([0-9.]+)'}"),
    "rank_by": (lambda value: _text(value).strip(), "rank_by: val_accuracy, or rank_by: val_wobble:min:best"),
    "leave": (_globs, "leave: ['*.pt', checkpoints]"),
    "slurm": (slurm_options.parse, "slurm: partition=gpu constraint=a100"),
    "version": (lambda value: _whole(value, 1), "version: 1"),
}
"""For each key of workload.yaml, the function that reads its value, and an example."""


def checkout_name(workload: Workload) -> str:
    """The name of its folder on a node."""
    label = re.sub(r"[^A-Za-z0-9_-]+", "-", workload.name).strip("-")[:40]
    return f"{label}-{manifest.digest(os.fsencode(workload.folder))[:6]}".lstrip("-")
