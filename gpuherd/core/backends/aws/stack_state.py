"""What a stack's state says of its cluster: the facts that must not follow whoever runs `up` next."""

import json
import subprocess
from dataclasses import dataclass
from typing import Any

from gpuherd.agent.protocol.errors import PulumiError
from gpuherd.core.backends.aws import tags
from gpuherd.core.programs import find_program
from gpuherd.core.pulumi_state import resources_in

INSTANCE = "aws:ec2/instance:Instance"
_DELETED = "pendingReplacement"
"""Marks a resource that was deleted for a replacement which then failed."""
ATTEMPT_VARIABLE = "GPUHERD_ATTEMPT"
"""How `fab up` tells the Pulumi program which `TYPE ZONE REGION` to try, leaving the config as the user wrote it."""


@dataclass(frozen=True)
class Origin:
    cluster: str
    account_id: str
    region: str
    owner: str
    profile: str | None = None
    """The one that Pulumi deletes with, whatever the config says by now."""


def rentals_in(resources: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The resources that stand for rented nodes: instances, and the rentals of spot nodes."""
    return [
        each
        for each in resources
        if each["type"] == INSTANCE or (each.get("inputs", {}).get("kind") == "spot-node" and not each.get(_DELETED))
    ]


def nodes_in(resources: list[dict[str, Any]]) -> list[str]:
    """The names of the EC2 nodes."""
    return sorted(filter(None, map(_node_of, rentals_in(resources))))


def _node_of(rental: dict[str, Any]) -> str:
    if rental["type"] == INSTANCE:
        return str((rental.get("inputs", {}).get("tags") or {}).get(tags.NODE, ""))
    return str(json.loads(rental["inputs"]["given"]["inventory"])["nodes"][0]["name"])


def export_resources(stack: str) -> list[dict[str, Any]]:
    done = subprocess.run(
        [find_program("pulumi"), "stack", "export", "--stack", stack, "--non-interactive"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise PulumiError(f"Could not read the state of {stack}: {done.stderr.strip()}")
    return resources_in(json.loads(done.stdout)["deployment"])


def origin_of(resources: list[dict[str, Any]], name: str | None = None) -> Origin | None:
    """The origin of the GpuCluster called `name`, or of the first. None until it has something in AWS."""
    by_urn = {resource["urn"]: resource for resource in resources}
    for resource in resources:
        labels, arn = resource.get("inputs", {}).get("tags"), resource.get("outputs", {}).get("arn")
        ours = resource["type"].startswith("aws:") and isinstance(labels, dict) and tags.CLUSTER in labels
        if (
            ours
            and arn
            and (account_id := arn.split(":")[4])
            and name in (None, resource["parent"].rpartition("::")[2])
        ):
            provider = by_urn[resource["provider"].rpartition("::")[0]]
            region, profile = provider["inputs"]["region"], provider["inputs"].get("profile")
            return Origin(labels[tags.CLUSTER], account_id, region, labels[tags.OWNER], profile)
    return None
