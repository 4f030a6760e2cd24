"""Fabric's own flags. `-H` picks nodes, and a flag that a task cannot heed is refused or warned of."""

import os
from typing import Any

from fabric.executor import Executor
from fabric.tasks import ConnectionCall
from invoke.exceptions import Exit
from invoke.tasks import Call, Task

from .connecting import connection_to
from .views import console

_REFUSED = {
    "dry": "has no dry run, so nothing was done. Run it without --dry",
    "command-timeout": "cannot heed --command-timeout, so nothing was done. Use `timeout` in workload.yaml",
}
_UNHEEDED = {
    "is for c.run() in tasks of your own": ("echo", "hide", "pty", "warn-only", "prompt-for-sudo-password"),
    "is for tasks of your own; this one logs in through OpenSSH and its config": (
        "identity",
        "connect-timeout",
        "prompt-for-login-password",
        "prompt-for-passphrase",
    ),
}


class OwnTask(Task[Any]):
    """One of gpuherd's tasks, which runs once however many hosts are named."""

    takes_args = False
    """Whether it takes the words after `--`."""


def _heed(call: Call, core: Any) -> Call:
    """The call, with the nodes of `-H` as its `--node`."""
    name, flags = call.task.name, core[0].args
    if core.remainder and not getattr(call.task, "takes_args", False):
        raise Exit(f"fab {name} takes nothing after --. Quote a command as one word. See: fab {name} --help", 2)
    for flag, why in _REFUSED.items():
        if flags[flag].value:
            raise Exit(f"fab {name} {why}.", 2)
    for why, unheeded in _UNHEEDED.items():
        for flag in (flag for flag in unheeded if flags[flag].value):
            console.warn(f"--{flag} has no effect on fab {name}: it {why}.")
    if not (hosts := flags["hosts"].value):
        return call
    node = next((argument for argument in call.task.get_arguments(True) if argument.name == "node"), None)
    if node is None:
        raise Exit(f"fab {name} is about the whole cluster or job, so -H cannot pick nodes for it. Leave it out.", 2)
    if call.kwargs.get("node", node.default) not in (node.default, hosts):
        raise Exit("-H and --node both pick nodes. Keep one of the two.", 2)
    if name not in ("run", "logs") and "," in hosts:
        raise Exit(f"fab {name} works on one node at a time. Give -H only one.", 2)
    call.kwargs["node"] = hosts
    return call


def install() -> None:
    """Fabric has a setting for its executor, but existing projects lack it, so its methods are wrapped."""
    expand, make_context = Executor.expand_calls, ConnectionCall.make_context

    def expand_calls(executor: Any, calls: list[Any], apply_hosts: bool = True) -> list[Call]:
        if path := executor.core[0].args["ssh-config"].value:
            os.environ["GPUHERD_SSH_CONFIG"] = path
        if not apply_hosts or not any(isinstance(call.task, OwnTask) for call in calls):
            return list(expand(executor, calls, apply_hosts))
        checked = [
            (_heed(call, executor.core), False) if isinstance(call.task, OwnTask) else (call, True) for call in calls
        ]
        executor.core.remainder = ""  # Or Fabric would run it as a command.
        return [each for call, per_host in checked for each in expand(executor, [call], per_host)]

    def context(call: Any, config: Any, *more: Any, **named: Any) -> Any:
        return connection_to(call.init_kwargs, config) or make_context(call, config, *more, **named)

    Executor.expand_calls, ConnectionCall.make_context = expand_calls, context
