"""What all of a cluster's resources have in common: names, tags, parent and provider."""

from dataclasses import dataclass
from typing import Any

import pulumi

from gpuherd.core.backends.aws import tags
from gpuherd.core.backends.aws.planning.plan import RentalPlan


@dataclass(frozen=True)
class Scope:
    name: str
    cluster: pulumi.Output[str]
    owner: str
    plan: RentalPlan
    parent: pulumi.Resource
    provider: pulumi.ProviderResource

    def aws_name(self, suffix: str = "") -> pulumi.Output[str]:
        """A resource's name in AWS.

        The prefix lets an IAM policy confine a user to gpuherd's own roles and schedules.
        """
        return pulumi.Output.concat("gpuherd-", self.cluster, suffix)

    @property
    def own_tags(self) -> dict[str, pulumi.Input[str]]:
        stack = f"{pulumi.get_project()}/{pulumi.get_stack()}"
        return {tags.CLUSTER: self.cluster, tags.STACK: stack, tags.OWNER: self.owner}

    def tags(self, suffix: str = "") -> dict[str, pulumi.Input[str]]:
        return {**self.plan.spec.tags, **self.own_tags, "Name": self.aws_name(suffix)}

    def options(self, **more: Any) -> pulumi.ResourceOptions:
        return pulumi.ResourceOptions(parent=self.parent, provider=self.provider, **more)
