"""Read `sbatch` options as people write them: `partition=gpu`, `--partition gpu`, `-p gpu` or `#SBATCH` lines."""

import json
import re
import shlex

from gpuherd.agent.protocol.advice import fab, set_config

Options = dict[str, str]
"""Long names without their dashes. A switch has an empty value."""

SHORT = {
    "A": "account",
    "a": "array",
    "B": "extra-node-info",
    "b": "begin",
    "C": "constraint",
    "c": "cpus-per-task",
    "D": "chdir",
    "d": "dependency",
    "e": "error",
    "F": "nodefile",
    "G": "gpus",
    "H": "hold",
    "i": "input",
    "J": "job-name",
    "k": "no-kill",
    "L": "licenses",
    "M": "clusters",
    "m": "distribution",
    "N": "nodes",
    "n": "ntasks",
    "O": "overcommit",
    "o": "output",
    "p": "partition",
    "Q": "quiet",
    "q": "qos",
    "S": "core-spec",
    "s": "oversubscribe",
    "t": "time",
    "v": "verbose",
    "W": "wait",
    "w": "nodelist",
    "x": "exclude",
}
SWITCHES = {
    *("contiguous", "exclusive", "get-user-env", "help", "hold", "ignore-pbs", "nice", "no-kill", "no-requeue"),
    *("overcommit", "oversubscribe", "parsable", "propagate", "quiet", "requeue", "spread-job"),
    *("test-only", "usage", "use-min-nodes", "verbose", "version", "wait"),
}
"""These take a value only after `=`, if at all."""
NEED_A_VALUE = {
    *({*SHORT.values()} - SWITCHES),
    *("acctg-freq", "batch", "bb", "bbf", "cluster-constraint", "comment", "container", "cores-per-socket"),
    *("cpu-freq", "cpus-per-gpu", "deadline", "delay-boot", "export", "export-file", "gpu-bind", "gpu-freq"),
    *("gpus-per-node", "gpus-per-socket", "gpus-per-task", "gres", "gres-flags", "hint", "kill-on-invalid-dep"),
    *("mail-type", "mail-user", "mcs-label", "mem", "mem-bind", "mem-per-cpu", "mem-per-gpu", "mincpus", "network"),
    *("ntasks-per-core", "ntasks-per-gpu", "ntasks-per-node", "ntasks-per-socket", "open-mode", "prefer", "priority"),
    *("profile", "reservation", "signal", "sockets-per-node", "switches", "thread-spec", "threads-per-core"),
    *("time-min", "tmp", "wait-all-nodes", "wckey", "wrap"),
}
_OURS = {
    "nodes": f"write `nodes` in workload.yaml, or run: {set_config('nodes', 2)}",
    "array": f"use {fab('deploy', sweep='NAME=a,b')}",
    "wrap": "write `run` in workload.yaml",
    **dict.fromkeys(("ntasks", "ntasks-per-node"), "the script runs once on each node, and torchrun starts the rest"),
    **dict.fromkeys(("output", "error", "input", "open-mode"), "the logs come to runs/"),
    **dict.fromkeys(("chdir", "signal", "wait", "test-only", "parsable"), "leave it out"),
}
# What word processors and web pages put in place of dashes, quotes and spaces.
_TYPESET = {r"(?<!\S)[\u2013\u2014\u2212]-?": "--", "[\u201c\u201d]": '"', "[\u2018\u2019]": "'", "[\xa0\ufeff]": " "}
_NEXT_OPTION = re.compile(rf",(?=(?:--)?(?:{'|'.join(sorted(NEED_A_VALUE))})=)")


def parse(given: object) -> Options:
    """From text, a list of options or a mapping. Raises ValueError. Unknown names are for sbatch to judge."""
    if isinstance(given, str) and given.lstrip().startswith(("[", "{")):  # As `pulumi config set --path` gives it.
        given = json.loads(given, parse_int=str, parse_float=str)
    if isinstance(given, dict):
        pairs = [(_long(_plain(str(key)).strip()), _switched(value)) for key, value in given.items()]
        return dict(_checked(name, value) for name, value in pairs if value is not None)
    texts = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("write options like partition=gpu account=nlp")
    words = [word for text in texts for word in _words(str(text))]
    found: Options = {}
    while words and words != ["none"]:
        found.update([_checked(*_take(words))])
    return found


def _plain(text: str) -> str:
    for pattern, plain in _TYPESET.items():
        text = re.sub(pattern, plain, text)
    return text


def _words(text: str) -> list[str]:
    lines = re.sub(r"\\\r?\n", " ", _plain(text)).splitlines()
    try:
        split = [shlex.split(re.sub(r"^\s*(#SBATCH|sbatch)\b|^\s*#.*|\s#\s.*", "", line)) for line in lines]
    except ValueError:
        raise ValueError("a quote is not closed") from None
    words = (word.removesuffix(",") for line in split for each in line for word in _NEXT_OPTION.split(each))
    return [word for word in words if word not in ("", "--")]


def _long(word: str) -> str:
    """Sites' plugins add options with underscores, so only Slurm's own names get dashes in their place."""
    name = word.lstrip("-")
    dashed = name.lower().replace("_", "-")
    if dashed == "cluster":
        return "clusters"
    return SHORT.get(name, dashed if dashed in NEED_A_VALUE | SWITCHES else name.lower())


def _take(words: list[str]) -> tuple[str, str]:
    """Remove the first option from `words`, and return its name and value."""
    word = words.pop(0)
    is_short = re.match(r"-[^-].", word) and SHORT.get(word[1]) in NEED_A_VALUE
    if is_short and _long(word.partition("=")[0]) not in NEED_A_VALUE:
        return SHORT[word[1]], word[2:]
    key, equals, value = word.partition("=")
    name = _long(key)
    if not equals and words[:1] == ["="]:
        words.pop(0)
    if not value and name in NEED_A_VALUE and words and not re.match(r"-|[a-z_-]+=", words[0]):
        value = words.pop(0)
    return name, value


def _switched(value: object) -> str | None:
    """A mapping's value: empty for a switch that is on, and None for one that is off."""
    if isinstance(value, dict | list):
        raise ValueError("each option takes one value; write several with commas between them")
    return {"true": "", "yes": "", "none": "", "false": None, "no": None}.get(str(value).lower(), str(value).strip())


def _checked(name: str, value: str) -> tuple[str, str]:
    if not re.fullmatch(r"[a-z][a-z0-9_-]+", name):
        raise ValueError(f"{name!r} is not an option's name; write options like partition=gpu account=nlp")
    # sbatch takes the start of a name for the whole.
    for ours in (each for each in _OURS if each == name or (each.startswith(name) and name not in NEED_A_VALUE)):
        raise ValueError(f"gpuherd sets {ours} itself; {_OURS[ours]}")
    if name in NEED_A_VALUE and not value:
        raise ValueError(f"{name} has no value; write {name}=VALUE")
    if name == "clusters" and ("," in value or value == "all"):
        raise ValueError("name one cluster in clusters")
    if not value.isprintable():
        raise ValueError(f"the value of {name} has a line break or a control character")
    return name, value
