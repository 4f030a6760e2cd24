"""A job's secret variables: those that the user names, and credentials that were given as ordinary values."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gpuherd.agent.protocol import arguments, credentials
from gpuherd.agent.protocol.errors import JobError, WorkloadError

from ..workload.definition import RESERVED, Workload

_SHORTEST_TRACED = 8
"""A shorter secret can turn up in other text by chance."""


def with_secrets(workload: Workload, names: Iterable[str], given: Sequence[str] = ()) -> Workload:
    """The workload with `--secret`. `given` are the command line's `NAME=VALUE` words."""
    valued = {word.partition("=")[0] for word in given} | workload.inputs.keys() | workload.sweep.keys()
    for word in [names] if isinstance(names, str) else names:
        name, equals, _ = word.partition("=")
        if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name) or name in RESERVED or any(credentials.found_in(name)):
            raise WorkloadError("--secret takes the name of one of your variables.", "For example: --secret HF_TOKEN")
        if equals or name in valued:
            raise WorkloadError(f"{name} is a secret, but is given a value too.", _export(name))
        workload = replace(
            workload,
            secrets=tuple(dict.fromkeys([*workload.secrets, name])),
            vars={key: value for key, value in workload.vars.items() if key != name},
        )
    return workload


def from_environment(names: Iterable[str]) -> dict[str, str]:
    found = {name: os.environ.get(name, "") for name in names}
    for name, value in found.items():
        if not value:
            raise JobError(f"The job needs the secret {name}, which is not set here.", f"Run: export {name}=...")
    return found


def separated(workload: Workload) -> tuple[Workload, dict[str, str]]:
    """The workload as it may be recorded, and the values of its secrets. Refuses one that would give a secret away."""
    secrets = from_environment(workload.secrets)
    traced = {name: value for name, value in secrets.items() if len(value) >= _SHORTEST_TRACED}

    def is_secret(name: str, value: str) -> bool:
        as_variable = re.sub(r"\W", "_", name)
        return credentials.is_credential(as_variable, value) or any(each in value for each in traced.values())

    for name, values in workload.sweep.items():
        if any(is_secret(name, value) for value in values):
            raise WorkloadError(f"{name} is a secret, and a sweep's values are recorded.", _export("TOKEN"))
    overrides = {name: value for name, value in workload.vars.items() if arguments.is_override(name)}
    for name, value in {**arguments.by_name(workload.args), **overrides}.items():
        if is_secret(name, value):
            remedy = f"After --, write '{{TOKEN}}' in its place. {_export('TOKEN')}"
            raise WorkloadError("An argument holds a credential, and is recorded with the job.", remedy)
    _check_command(workload.run, traced)
    secrets |= {name: value for name, value in workload.vars.items() if is_secret(name, value)}
    plain = {name: value for name, value in workload.vars.items() if name not in secrets}
    return replace(workload, vars=plain, secrets=tuple(secrets)), secrets


def _check_command(command: str, secrets: dict[str, str]) -> None:
    names = [name for name, value in secrets.items() if value in command]
    names += [name or "TOKEN" for name, _ in credentials.found_in(command)]
    if names:
        raise WorkloadError(
            "The command holds a credential, and is recorded with the job.",
            f"Write ${{{names[0]}}} in its place, where your own shell leaves it alone. {_export(names[0])}",
        )


def _export(name: str) -> str:
    return f"Run `export {name}=...`, and deploy with --secret {name}"
