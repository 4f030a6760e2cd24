"""The `notify` hook on the caller's machine: its record for the guards, and a test message."""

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


def send_test(url: str, stack: str) -> None:
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    text = f"{stack}: This is a test from `fab doctor`."
    event = webhook.Event(
        event="test", stack=stack, name="doctor", id="", state="test", time=now, seconds=None, cost_usd=0, text=text
    )
    webhook.post(url, event, retry=False)
