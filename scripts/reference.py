#!/usr/bin/env python3
"""Rewrite docs/reference.md from the config keys and the tasks. A test fails when it is out of date."""

import inspect
from pathlib import Path

from gpuherd.provision import tasks
from gpuherd.provision.project import CONFIG_KEYS
from gpuherd.provision.tasks.decorator import SHARED_HELP

PAGE = Path(__file__).resolve().parents[1] / "docs" / "reference.md"
TEMPLATE = """# Reference

<!-- Written by scripts/reference.py. -->

## Config keys

Set one with `pulumi config set KEY VALUE`, then run `pulumi up`. An empty config is valid. Durations carry a unit:
`90s`, `30m`, `12h`, `7d`.

| Key | Meaning |
|---|---|
{keys}

## Tasks

`fab TASK --help` describes one. Every task takes `--stack`, and these options mean the same wherever they appear:

{shared}

| Task | What it does |
|---|---|
{tasks}

## Environment variables

| Variable | Meaning |
|---|---|
| `GPUHERD_HOME` | The folder of keys, local nodes and caches (default `~/.gpuherd`) |
| `GPUHERD_SSH_CONFIG` | An SSH config file to use for your own hosts |
| `GPUHERD_ADDRESS_URL` | A service that answers with your public address |
| `GPUHERD_UV_RELEASE` | On a node that has neither uv nor pip: a mirror of uv's release files |
| `PULUMI_*`, `AWS_*` | As Pulumi and the AWS SDK read them |

## Shell completion

Put this in `~/.bashrc`, after activating the environment. For zsh or fish, name that shell instead.

```sh
source <(fab --print-completion-script bash)
```
"""


def task_row(name: str) -> str:
    task = getattr(tasks, name)
    usage, notes = [task.name], [inspect.getdoc(task) or ""]
    for argument in task.get_arguments(ignore_unknown_help=True):
        word = argument.names[0].upper() if argument.positional else f"--{argument.names[0]}"
        if word != "--stack":
            usage.append(word if argument.positional else f"[{word}]")
        if argument.help and argument.help not in SHARED_HELP.values():
            notes.append(f"`{word}`: {argument.help}")
    return f"| `{' '.join(usage)}` | {'<br>'.join(notes)} |"


def render() -> str:
    return TEMPLATE.format(
        keys="\n".join(f"| `{key}` | {text} |" for key, text in CONFIG_KEYS.items()),
        shared="\n".join(f"- `--{name}`: {text}" for name, text in SHARED_HELP.items()),
        tasks="\n".join(map(task_row, sorted(tasks.__all__))),
    )


if __name__ == "__main__":
    PAGE.write_text(render())
