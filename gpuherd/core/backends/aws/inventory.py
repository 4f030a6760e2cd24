"""What the inventory of an `aws` cluster holds besides the common fields, under the key `aws`."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from gpuherd.agent.protocol.advice import fab, pulumi
from gpuherd.core.checks import Check
from gpuherd.core.inventory import Inventory


class AwsFacts(BaseModel):
    model_config = ConfigDict(frozen=True)

    account_id: str
    profile: str | None
    """The stack's `aws:profile`."""
    instance_type: str
    zone: str
    disk_gb: int
    disk_hourly_usd: float
    """For the whole cluster: the part of its price that goes on while it is stopped."""
    spot: bool
    auto_scaling: bool = False
    """Each node's id names the Auto Scaling group that rents it. The releases rented spot instances directly."""
    efa: bool
    access: Literal["ssh", "ssm"]
    public: bool
    allow_from: list[str]
    follows_caller: bool
    """`allow_from` was looked up, so the next `up` looks it up again."""

    @classmethod
    def of(cls, inventory: Inventory) -> Self:
        return cls.model_validate(inventory.aws)

    def host(self, instance_id: str, public_address: str | None, private_address: str) -> str:
        return instance_id if self.access == "ssm" else public_address or private_address


def upgrade_checks(inventory: Inventory) -> list[Check]:
    """A failure if a release made the cluster's last `up`, since the nodes boot the agent which that has stored."""
    facts = AwsFacts.of(inventory)
    if "auto_scaling" in facts.model_fields_set:
        return []
    if facts.spot:
        steps = f"{fab('down')} && {fab('up')}"
    else:
        steps = f"{pulumi('up')} && {fab('stop', force=True)} && {fab('start')}"
    cause = "An older gpuherd brought this cluster up. Its nodes boot that one's guard, so no job can be queued."
    return [Check("upgrade", "fail", cause, f"Now or once its jobs have ended, run: {steps}")]
