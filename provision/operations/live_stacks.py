"""Which clusters a Pulumi stack still holds: the one thing that an audit cannot learn from the clusters themselves."""

import json
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuherd.agent.protocol.advice import fab, pulumi
from gpuherd.agent.protocol.errors import HerdError, PulumiError
from gpuherd.core import history
from gpuherd.core.programs import find_program
from gpuherd.core.pulumi_state import (
    current_login,
    project_login,
    pulumi_environment,
    resources_in,
    state_folder,
    state_identity,
)

from ..cluster import locks
from ..cluster.stack import Stack

KeptAt = Callable[[str], str | None]
"""See `Survey.kept_at`."""
_ELSEWHERE = (
    f"Its state may be kept elsewhere, as on another machine. If not: {fab('audit', delete=True, cluster='ID')}"
)


def live_clusters(
    stacks: Mapping[str, str], base: Path = Path(), kept_at: KeptAt = lambda cluster: None
) -> tuple[dict[str, set[str]], dict[str, str]]:
    """Given each cluster's `PROJECT/STACK`: the machines of the live ones, and for some of the rest why we cannot tell.

    A stack is looked for under the present login, and under those of the project that this machine used it from.
    Not finding it counts only if one of these is known to be where its state is kept.
    """
    here = base.absolute()
    with suppress(HerdError):
        here = Stack("", base).folder
    places: dict[tuple[str, Path], set[str]] = {}
    for cluster in stacks:
        logins = [(current_login(here), here), (project_login(here), here)]
        if known := history.recall(cluster):
            folder = Path(known.folder) if Path(known.folder).is_dir() else here
            logins += [(known.login, folder), (project_login(folder), folder)]
        for place in (place for place in logins if place[0] or place == logins[0]):
            places.setdefault(place, set()).add(cluster)
    live: dict[str, set[str]] = {}
    unasked: dict[str, str] = {}
    begun: dict[str, bool] = {}
    for (login, folder), clusters in places.items():
        try:
            live |= _ask(login, folder, {cluster: stacks[cluster] for cluster in clusters - live.keys()}, begun)
        except HerdError as error:
            unasked |= dict.fromkeys(clusters, error.cause)
    for cluster in stacks.keys() - live.keys() - unasked.keys():
        asked = {state_identity(*place) for place, clusters in places.items() if cluster in clusters}
        if begun.get(cluster):
            unasked[cluster] = f"Its first `up` may be running. If it is not, run: {fab('down', force=True)}"
        elif cluster not in begun and not _was_looked_for_at_home(cluster, kept_at(cluster), asked):
            unasked[cluster] = _ELSEWHERE
    return live, {cluster: why for cluster, why in unasked.items() if cluster not in live}


def _was_looked_for_at_home(cluster: str, kept_at: str | None, asked: set[str]) -> bool:
    if kept_at is None:
        return True
    known = history.recall(cluster)
    if known and not Path(known.folder).is_dir():  # The state may have moved with the project.
        state = state_folder(known.login)
        return kept_at in asked and (state is None or state.exists())
    return kept_at in asked if kept_at else known is not None


def held_by(stack: Stack) -> set[str]:
    """The ids of the stack's clusters, also of one whose first `up` never finished."""
    return _identities(stack.resources())


def _identities(resources: list[dict[str, Any]]) -> set[str]:
    return {each["id"] for each in resources if each.get("outputs", {}).get("kind") == "identity" and "id" in each}


def _ask(login: str, folder: Path, wanted: dict[str, str], begun: dict[str, bool]) -> dict[str, set[str]]:
    """The live clusters under one login.

    Stacks can be renamed, so the project's others are asked too. A cluster with no stack's name may be in any. `begun`
    is given the clusters that have an id in a stack, each with whether an update may be at work on it.
    """
    if not wanted or ((state := state_folder(login, folder)) and not state.exists()):
        return {}
    if not login:
        raise PulumiError(f"Pulumi is not logged in. If the state is lost for good, run: {pulumi('login', local=True)}")

    def ask_pulumi(*words: str) -> Any:
        done = subprocess.run(
            [find_program("pulumi"), "--non-interactive", *words],
            cwd=folder,
            env={**pulumi_environment(), "PULUMI_BACKEND_URL": login},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise PulumiError(f"Pulumi failed: {done.stderr.strip()}")
        return json.loads(done.stdout)

    live: dict[str, set[str]] = {}
    projects, names = ({stack.rpartition("/")[part] for stack in wanted.values()} for part in (0, 2))
    listed = [stack["name"].split("/") for stack in ask_pulumi("stack", "ls", "--all", "--json")]
    for parts in sorted(listed, key=lambda parts: parts[-1] not in names):
        # Only a stack of another project is listed with three parts.
        related = names & {"", parts[-1]} or len(parts) < 3 or parts[1] in projects
        if related and wanted.keys() - live.keys():
            updating = locks.may_be_updating(login, folder, parts[-1])
            resources = resources_in(ask_pulumi("stack", "export", "--stack", "/".join(parts))["deployment"])
            begun |= dict.fromkeys(_identities(resources), updating)
            for resource in resources:
                # An `up` that never finished leaves no inventory, and fab cannot use or even see such a cluster.
                inventory = resource.get("outputs", {}).get("inventory")
                if inventory and resource["type"] == "gpuherd:index:GpuCluster":
                    live[inventory["cluster"]] = {node["id"] for node in inventory["nodes"]}
    return live
