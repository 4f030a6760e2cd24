"""Every stack at a glance: those that this machine has used, and those under its Pulumi logins."""

import json
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from gpuherd.agent.protocol.errors import HerdError, PulumiError
from gpuherd.core import history
from gpuherd.core.backends.interface import Resources, backend_for, backends_in
from gpuherd.core.errors import explained
from gpuherd.core.inventory import COMPONENT_TYPE, Inventory, inventory_output
from gpuherd.core.programs import find_program
from gpuherd.core.pulumi_state import current_login, pulumi_environment, resources_in, state_folder

from ..cluster import spending
from ..cluster.connections import Connections
from ..cluster.destroyed import Destroyed, remaining
from ..cluster.nodes import Nodes
from ..cluster.stack import Stack
from ..progress import Sink
from . import status

VERSION = 1
PATIENCE = 15.0
"""Seconds for which a login or a stack is waited for."""
Result = TypeVar("Result")


@dataclass(frozen=True)
class Row:
    """How a stack stands. None is unknown."""

    project: str
    stack: str
    backend: str | None = None
    state: str = "unknown"
    """Or `running`, `stopped`, `destroyed`, or `half-up` for nodes that a failed first `up` has rented."""
    running: int | None = None
    """The number of jobs that run."""
    unfetched: int | None = None
    """The number of ended jobs whose results are not home."""
    spent_usd: float | None = None


@dataclass(frozen=True)
class _Candidate:
    """A stack that may have a cluster."""

    login: str
    project: str
    stack: str
    full_name: str = ""
    """Pulumi's name for it, if Pulumi lists it."""
    has_resources: bool | None = None
    """None if Pulumi could not be asked."""
    known: history.KnownCluster | None = None
    """Its last cluster that this machine has used."""


def survey(base: Path, sink: Sink) -> list[Row]:
    """Ask all stacks side by side. Why one is unknown goes to the sink."""
    candidates = _candidates(base, sink)
    rows = []
    for each, answer in zip(candidates, _within_patience([partial(_row, each) for each in candidates]), strict=True):
        if isinstance(answer, HerdError):
            sink.warn(f"{each.project}/{each.stack}: {answer.cause}")
            rows.append(Row(each.project, each.stack, each.known.inventory.backend if each.known else None))
        elif answer:
            rows.append(answer)
    return sorted(rows, key=lambda row: (row.project, row.stack))


def _within_patience(tasks: list[Callable[[], Result]]) -> list[Result | HerdError]:
    """Each task's result or failure. One that takes too long is left behind."""
    answers: list[Result | HerdError] = [HerdError(f"No answer came within {PATIENCE:g} seconds.")] * len(tasks)

    def run(index: int) -> None:
        try:
            with explained():
                answers[index] = tasks[index]()
        except HerdError as error:
            answers[index] = error

    threads = [threading.Thread(target=run, args=(index,), daemon=True) for index in range(len(tasks))]
    deadline = time.monotonic() + PATIENCE
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return list(answers)


def _absolute(login: str, folder: Path) -> str:
    """The login as it reads from any folder. That of local state may be relative to the project."""
    state = state_folder(login, folder)
    return f"file://{state.resolve()}" if state else login


def _pulumi(login: str, *words: str) -> Any:
    """The JSON that a command prints. It is run outside any project, where Pulumi names each stack in full."""
    command, env = [find_program("pulumi"), "--non-interactive", *words], {"PULUMI_BACKEND_URL": login}
    done = subprocess.run(
        command, cwd="/", env=pulumi_environment() | env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode:
        raise PulumiError(f"Pulumi failed: {done.stderr.strip()}")
    return json.loads(done.stdout)


def _stacks_under(login: str) -> list[dict[str, Any]]:
    if (state := state_folder(login)) and not (state / ".pulumi").exists():  # Pulumi would make it.
        return []
    return list(_pulumi(login, "stack", "ls", "--all", "--json"))


def _candidates(base: Path, sink: Sink) -> list[_Candidate]:
    found: dict[tuple[str, str, str], _Candidate] = {}
    for known in history.everything():
        key = _absolute(known.login, Path(known.folder)), known.project, known.stack
        found[key] = _Candidate(*key, known=known)
    logins = sorted({_absolute(current_login(base), base), *(each.login for each in found.values())} - {""})
    listings = _within_patience([partial(_stacks_under, login) for login in logins])
    for login, listing in zip(logins, listings, strict=True):
        if isinstance(listing, HerdError):
            sink.warn(f"The stacks under {login} cannot be listed. {listing.cause}")
            continue
        found |= {key: replace(each, has_resources=False) for key, each in found.items() if each.login == login}
        for listed in listing:
            if len(parts := listed["name"].split("/")) == 3:
                key = login, parts[1], parts[2]
                candidate = found.get(key) or _Candidate(*key)
                found[key] = replace(
                    candidate, full_name=listed["name"], has_resources=bool(listed.get("resourceCount"))
                )
    return list(found.values())


def _row(candidate: _Candidate) -> Row | None:
    """None for a stack that is not gpuherd's, and for one that has been removed and has left nothing to fetch."""
    row = Row(candidate.project, candidate.stack)
    inventory = candidate.known.inventory if candidate.known else None
    # The backend says whether a cluster that we know is still there, and faster than Pulumi. Of hosts it cannot tell.
    if inventory and not inventory.is_borrowed and remaining(backend_for(inventory)):
        return _of_cluster(row, inventory, Nodes)
    if candidate.has_resources:
        exported = _pulumi(candidate.login, "stack", "export", "--stack", candidate.full_name)
        resources = resources_in(exported["deployment"])
        if present := _inventory_in(resources):
            return _of_cluster(row, present, Nodes)
        if any(kind.rented_in(resources) for kind in backends_in(resources)):
            return replace(row, state="half-up")
    if inventory is None:
        return None
    if not inventory.is_borrowed:
        row = _of_cluster(row, inventory, Destroyed)
    elif candidate.has_resources is None:
        return replace(row, backend=inventory.backend)
    else:
        row = replace(row, backend=inventory.backend, state="destroyed", running=0)
    return row if candidate.full_name or row.unfetched else None


def _inventory_in(resources: Resources) -> Inventory | None:
    if not any(resource["type"] == COMPONENT_TYPE for resource in resources):  # Others export an `inventory` too.
        return None
    output = inventory_output(resources)
    return Inventory.from_output(output) if output else None


def _project_of(inventory: Inventory) -> Stack | None:
    """The cluster's stack in the folder from which this machine has used it.

    None if that project is gone, or is now used under another login.
    """
    known = history.recall(inventory.cluster)
    if known and known in history.of_stack(known.project, known.stack, Path(known.folder)):
        with suppress(HerdError):
            if (stack := Stack(known.stack, Path(known.folder))).project == known.project:
                return stack
    return None


def _of_cluster(row: Row, inventory: Inventory, kind: type[Nodes]) -> Row:
    row = replace(row, backend=inventory.backend)
    if not (stack := _project_of(inventory)):  # With no runs/ to compare with, only nodes and money are asked for.
        with Connections(Stack(), inventory) as nodes:
            nodes.destroyed = kind.destroyed
            states = {each.state for each in nodes.live.values()}
            return replace(row, state=_state(states), spent_usd=spending.read(nodes).spent)
    with kind(stack, inventory) as cluster:
        found = status.of_cluster(cluster)
    for node in found["nodes"]:
        if node["state"] == "unreachable":
            raise HerdError(node["reason"])
    return replace(
        row,
        state=_state({node["state"] for node in found["nodes"]}),
        running=sum(job["state"] == "running" for job in found["jobs"]),
        unfetched=len(found["unfetched"]),
        spent_usd=found["spent_usd"],
    )


def _state(of_nodes: set[str]) -> str:
    if of_nodes & {"running", "pending"}:
        return "running"
    return "stopped" if of_nodes - {"gone"} else "destroyed"
