"""The `notify` hook on the caller's machine: its record for the guards, and its own messages."""

import json
import time
from typing import Any

from gpuherd.agent.protocol.store_records import Hook
from gpuherd.agent.store import objects
from gpuherd.agent.system import webhook

RESOURCE_KIND = "notify"
"""Of the resource that holds the hook, as a secret, in the state of a `local` or `ssh` stack."""


def as_stored(url: str, stack: str) -> str:
    return json.dumps({"version": objects.VERSION, **Hook(url=url, stack=stack)})


def hook_in(resources: list[dict[str, Any]]) -> Hook | None:
    """From a state that was exported with its secrets."""
    for inputs in (resource.get("inputs") or {} for resource in resources):
        if inputs.get("kind") == RESOURCE_KIND:
            hook: Hook = json.loads(json.loads(inputs["given"]["text"]["plaintext"]))
            return hook
    return None


def send(url: str, stack: str, name: str, event: str, state: str, text: str, retry: bool = True) -> None:
    """Tell the hook of something that the task of that `name` has seen."""
    message = webhook.Event(
        event=event,
        stack=stack,
        name=name,
        id="",
        state=state,
        time=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        seconds=None,
        cost_usd=0,
        text=f"{stack}: {text}",
    )
    webhook.post(url, message, retry)


def send_test(url: str, stack: str) -> None:
    send(url, stack, "doctor", "test", "test", "This is a test from `fab doctor`.", retry=False)
