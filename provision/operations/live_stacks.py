"""Which clusters a Pulumi stack still holds: the one thing that an audit cannot learn from the clusters themselves."""

import json
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuherd.agent.protocol.errors import HerdError, PulumiError
from gpuherd.core import history
from gpuherd.core.programs import find_program
from gpuherd.core.pulumi_state import current_login, pulumi_environment, resources_in, state_folder

from ..cluster.stack import Stack


def live_clusters(stacks: Mapping[str, str], base: Path = Path()) -> tuple[dict[str, set[str]], dict[str, str]]:
    """Given each cluster's `PROJECT/STACK`: the machines of the live ones, and for some of the rest why we cannot tell.

    A stack is looked for under the present login, and under the one with which this machine brought it up.
    """
    here = base.absolute()
    with suppress(HerdError):
        here = Stack("", base).folder
    places: dict[tuple[str, Path], set[str]] = {}
    for cluster in stacks:
        places.setdefault((current_login(), here), set()).add(cluster)
        if known := history.recall(cluster):
            folder = Path(known.folder) if Path(known.folder).is_dir() else here
            places.setdefault((known.login, folder), set()).add(cluster)
    live: dict[str, set[str]] = {}
    unasked: dict[str, str] = {}
    for (login, folder), clusters in places.items():
        try:
            live |= _ask(login, folder, {cluster: stacks[cluster] for cluster in clusters - live.keys()})
        except HerdError as error:
            unasked |= dict.fromkeys(clusters, error.cause)
    return live, {cluster: why for cluster, why in unasked.items() if cluster not in live}


def _ask(login: str, folder: Path, wanted: dict[str, str]) -> dict[str, set[str]]:
    """Stacks can be renamed, so the project's others are asked too. A cluster with no stack's name may be in any."""
    if not wanted or ((state := state_folder(login)) and not state.exists()):
        return {}
    if not login:
        raise PulumiError("Pulumi is not logged in. If the state is lost for good, run: pulumi login --local")

    def pulumi(*words: str) -> Any:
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
    listed = [stack["name"].split("/") for stack in pulumi("stack", "ls", "--all", "--json")]
    for parts in sorted(listed, key=lambda parts: parts[-1] not in names):
        # Only a stack of another project is listed with three parts.
        related = names & {"", parts[-1]} or len(parts) < 3 or parts[1] in projects
        if related and wanted.keys() - live.keys():
            for resource in resources_in(pulumi("stack", "export", "--stack", "/".join(parts))["deployment"]):
                # An `up` that never finished leaves no inventory, and fab cannot use or even see such a cluster.
                inventory = resource.get("outputs", {}).get("inventory")
                if inventory and resource["type"] == "gpuherd:index:GpuCluster":
                    live[inventory["cluster"]] = {node["id"] for node in inventory["nodes"]}
    return live
