"""`GpuCluster`, the component that people can put in Pulumi programs of their own."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, assert_never

import pulumi

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.core import history, stack_file
from gpuherd.core.inventory import COMPONENT_TYPE, Inventory
from gpuherd.core.spec import ClusterSpec

from .blueprint import Blueprint
from .dynamic import Owned, declare_disk, declare_rental
from .hosts import HostsBlueprint
from .local import LocalBlueprint
from .outputs import terms
from .slurm import SlurmBlueprint


class GpuCluster(pulumi.ComponentResource):
    """SSH nodes for `fab deploy`, which finds them in the stack's state.

    `spec` is a ClusterSpec or a mapping of config keys, like `{"instanceType": "g5.xlarge", "nodes": 2}`.
    It logs its price and its cap unless it is `quiet`. Of several in one stack, `fab` uses the one whose `inventory`
    the program exports under that name.
    """

    inventory: pulumi.Output[dict[str, Any]]
    terms: dict[str, str]
    """Sentences on its `cost` and its `limits`, where it has any."""

    def __init__(
        self,
        name: str,
        spec: ClusterSpec | Mapping[str, object] | None = None,
        opts: pulumi.ResourceOptions | None = None,
        *,
        quiet: bool = False,
    ) -> None:
        try:
            spec = spec if isinstance(spec, ClusterSpec) else ClusterSpec.from_config(spec or {})
            if spec.notify:
                stack_file.protect_notify(Path.cwd(), pulumi.get_stack())
            blueprint = _blueprint(name, spec)
        except HerdError as error:
            error.address(pulumi.get_stack())
            # Only RunError both hides the traceback and stops the engine from deleting what exists.
            raise pulumi.RunError(str(error)) from None
        self.terms = terms(blueprint.machine, blueprint.limits)
        if self.terms and not quiet:
            pulumi.log.info(" ".join(self.terms.values()))
        super().__init__(COMPONENT_TYPE, name, None, opts)
        identity = Owned(f"{name}-id", "identity", {"stack": pulumi.get_stack(), "backend": spec.backend}, self)
        self.inventory = blueprint.declare(name, identity.id, self).apply(_remembered)
        self.register_outputs({"inventory": self.inventory})


def _remembered(inventory: Inventory) -> dict[str, Any]:
    if not pulumi.runtime.is_dry_run():
        history.remember(inventory, Path.cwd(), pulumi.get_project(), pulumi.get_stack())
    return asdict(inventory)


def _blueprint(name: str, spec: ClusterSpec) -> Blueprint:
    if spec.backend == "aws":
        from .aws.blueprint import AwsBlueprint  # pulumi_aws and boto3 are slow to import.

        return AwsBlueprint(name, spec, declare_disk, declare_rental)
    if spec.backend == "slurm":
        return SlurmBlueprint(spec)
    if spec.backend == "local":
        return LocalBlueprint(spec)
    if spec.backend == "ssh":
        return HostsBlueprint(spec)
    assert_never(spec.backend)
