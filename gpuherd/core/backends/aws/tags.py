"""The tags by which a cluster's resources are found, with or without Pulumi's state."""

from collections.abc import Mapping
from typing import Any

CLUSTER = "gpuherd:cluster"
STACK = "gpuherd:stack"
"""`PROJECT/STACK`."""
OWNER = "gpuherd:owner"

# On instances only: what they were launched from, so that a later `up` can leave them as they are.
NODE = "gpuherd:node"
ASKED_TYPE = "gpuherd:asked-type"
"""The `gpu` or `instanceType` of the config. The instance may be of a fallback type."""
IMAGE = "gpuherd:image"
"""The `ami` of the config."""
SUBNET = "gpuherd:subnet"
"""The `subnetId` of the config, if it had one."""
LOGIN = "gpuherd:login"


def tags_of(resource: Mapping[str, Any]) -> dict[str, str]:
    return {tag["Key"]: tag["Value"] for tag in resource.get("Tags", [])}
