"""The commands that messages suggest.

A message holds a `Command`, as in `f"Go on with: {fab('resume', job=job)}"`. Whoever writes it need not know the
stack, and a node does not. The message may cross the wire and lie in a record as plain text. Where it reaches the user,
`addressed` reads its commands back and gives each the stack, and the job whose record it came from.

So that it can be read back, a command ends its line or its clause. One in backticks is a mention, and stays as it is.
"""

from __future__ import annotations

import re
import shlex
from typing import NamedTuple

from .records import JobRecord

TASKS = (
    "audit", "bootstrap", "cancel", "clean", "compare", "cost", "deploy", "doctor", "down", "fetch", "jobs", "jupyter",
    "logs", "prices", "quota", "report", "rerun", "resume", "run", "ssh", "ssh-config", "start", "status", "stop",
    "tensorboard", "top", "tunnel", "up", "wait", "workloads",
)  # fmt: skip
_TASKS_WITH_AN_ARGUMENT = ("bootstrap", "deploy", "run", "tunnel")
_TASKS_ON_A_JOB = ("cancel", "fetch", "logs", "report", "rerun", "resume", "wait")
_PICK_JOBS = ("--job", "--name", "--all")

_WORD = r"""(?:(?:'[^']*'|"'")+|[\w@%+=:,./-]*[\w@%+=/-])"""
_WORDS = rf"(?: {_WORD})*"
_OPTIONS = rf"(?:(?= --){_WORDS})?"
_FORMS = (
    rf"fab (?:{'|'.join(_TASKS_WITH_AN_ARGUMENT)})(?![\w-]){_WORDS}",
    rf"fab (?:{'|'.join(TASKS)})(?![\w-]){_OPTIONS}",
    rf"pulumi config (?:set|rm){_WORDS}",
    rf"pulumi (?:up|destroy|cancel|stack rm|stack(?! [a-z]))(?![\w-]){_OPTIONS}",
)
COMMAND = rf"(?<![^\s(])(?:{'|'.join(_FORMS)})"
"""A command that acts on a stack. `pulumi login`, `pulumi stack init` and `pulumi stack select` do not."""


class Command(NamedTuple):
    """A command line for the user to paste."""

    words: tuple[str, ...]

    def __str__(self) -> str:
        return " ".join(map(_quoted, self.words))

    def on(self, stack: str, job: str = "") -> Command:
        """This command for that stack and that job, unless it names its own."""
        end = self.words.index("--") if "--" in self.words else len(self.words)
        own, passed_on = list(self.words[:end]), self.words[end:]
        options = {word.partition("=")[0] for word in own}
        if "--help" in options:
            return self
        if job and own[-1] == "--job":
            own.append(job)
        if job and own[0] == "fab" and own[1] in _TASKS_ON_A_JOB and options.isdisjoint(_PICK_JOBS):
            own += _option("job", job)
        if stack and "--stack" not in options:
            own += _option("stack", stack)
        return Command((*own, *passed_on))


def fab(task: str, *words: object, **options: object) -> Command:
    """A task's command. `all=True` gives `--all`, `job=ID` gives `--job ID`, and an empty option is left out."""
    return _command("fab", task, *words, **options)


def pulumi(*words: object, **options: object) -> Command:
    """A command of Pulumi's, with options as for `fab`."""
    return _command("pulumi", *words, **options)


def set_config(key: str, value: object) -> Command:
    """The command that sets a config key."""
    return pulumi("config", "set", key, value)


def remove_config(key: str) -> Command:
    """The command that gives a config key its default again."""
    return pulumi("config", "rm", key)


def reconfigure(key: str, value: object) -> str:
    """The commands that set a config key and apply it to a cluster that is up."""
    return f"{set_config(key, value)} && {pulumi('up')}"


def addressed(text: str, stack: str, job: str = "") -> str:
    """The text with each of its commands aimed at that stack and that job. Doing so twice changes nothing."""
    if not (stack or job) or not ("fab " in text or "pulumi " in text):
        return text
    return re.sub(COMMAND, lambda found: str(Command(tuple(shlex.split(found[0]))).on(stack, job)), text)


def with_advice_for(record: JobRecord, stack: str) -> JobRecord:
    """A job's record, with its remedy aimed at that job and that stack."""
    if not record.get("remedy"):
        return record
    return {**record, "remedy": addressed(record["remedy"], stack, record["id"])}


def _command(*words: object, **options: object) -> Command:
    line = [str(word) for word in words]
    for name, value in options.items():
        line += _option(name.replace("_", "-"), value)
    return Command(tuple(line))


def _option(name: str, value: object) -> list[str]:
    if value is True:
        return [f"--{name}"]
    if value is False or value is None or value == "":
        return []
    if str(value).startswith("-"):  # On its own it would be taken for the next option.
        return [f"--{name}={value}"]
    return [f"--{name}", str(value)]


def _quoted(word: str) -> str:
    """A word for the shell. One that ends in punctuation is quoted too, to tell it from the end of a sentence."""
    quoted = shlex.quote(word)
    return f"'{word}'" if quoted.endswith((".", ",", ":")) else quoted
