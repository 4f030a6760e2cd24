"""Say what was meant when a command line does not parse. Fabric's own answer is "No idea what 'x' is!"."""

import re
from typing import Any

from invoke.parser.parser import ParseMachine

from gpuherd.agent.protocol.advice import fab
from gpuherd.core.errors import suggest

_INSTEAD = {"config": "--follow"}
"""`-f` is Fabric's --config."""


def advice(message: str, task: str, flags: list[str], tasks: list[str]) -> str:
    """`task` is the one being parsed, if any, and `flags` are its options."""
    unknown = re.fullmatch("No idea what '(.*)' is!", message, re.DOTALL)
    if not task:
        if unknown and unknown[1].startswith("-"):
            return f"Options go after the task, as in: fab TASK {unknown[1]} ..."
        hint = suggest(unknown[1], tasks) if unknown else ""
        return f"There is no task {unknown[1]!r}. {hint}" if unknown else message
    see = f"See: fab {task} --help"
    if missing := re.search("required positional arguments: '(.+)'", message):
        return f"fab {task} needs a {missing[1].upper()}. {see}"
    if empty := re.match(r"Flag <Argument: ([\w-]+)", message):
        if _INSTEAD.get(empty[1]) in flags:
            return f"Did you mean {_INSTEAD[empty[1]]}? fab {task} has no short options."
        return f"--{empty[1]} needs a value. {see}"
    if not unknown:
        return message
    word = unknown[1]
    if task == "run":
        return f"Nothing was run. Quote the command as one word, like: {fab('run', 'nvidia-smi -L')}"
    if word.startswith("-"):
        return f"fab {task} has no option {word}. {suggest(word, flags)}"
    likely = "--set" if "=" in word else "--node" if word.startswith("node") else "--job"
    return f"fab {task} cannot place {word!r}. " + (f"Did you mean {likely} {word}?" if likely in flags else see)


def install() -> None:
    """The parser fails before any task runs, and offers no other way in."""
    plain = ParseMachine.error

    def error(machine: Any, msg: str) -> None:
        task = machine.context.name if machine.context else ""
        plain(machine, advice(msg, task or "", list(machine.context.flags) if task else [], list(machine.contexts)))

    ParseMachine.error = error  # type: ignore[method-assign, assignment]
