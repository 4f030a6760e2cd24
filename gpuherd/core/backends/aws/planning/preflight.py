"""Find out in seconds, before anything is rented, whether a cluster can work and what it will cost."""

import math
from collections.abc import Sequence
from dataclasses import replace

from gpuherd.agent.protocol.advice import fab, pulumi, remove_config, set_config
from gpuherd.agent.protocol.errors import ConfigError, HerdError
from gpuherd.core import aws_catalog
from gpuherd.core.aws_catalog import InstanceType
from gpuherd.core.backends.aws import bucket, instances, prices
from gpuherd.core.backends.aws.account import Account, AwsError, ignoring
from gpuherd.core.backends.aws.instances import Rented
from gpuherd.core.backends.aws.network import Subnet
from gpuherd.core.backends.aws.planning import gpu_choice, images, quota, reachability, spot_types
from gpuherd.core.backends.aws.planning.checklist import Checklist
from gpuherd.core.backends.aws.planning.images import Image
from gpuherd.core.backends.aws.planning.plan import RentalPlan, choose_disk, choose_type, replacing_keys, staying
from gpuherd.core.backends.aws.planning.quote import check_money_left, quote
from gpuherd.core.backends.aws.stack_state import Origin
from gpuherd.core.checks import Check
from gpuherd.core.limits import limits_for
from gpuherd.core.spec import ClusterSpec

SHORTAGE = "shortage"
"""The code of an error that another region might not give."""
_REGIONAL = {"gpu", "instance type", "quota", "network", "zone"}


def account_for(
    origin: Origin | None, region: str | None, profile: str | None, fallbacks: Sequence[str] = ()
) -> Account:
    """The account to plan in. A cluster stays in its account and region, whatever this machine's defaults are."""
    if origin is None:
        return Account(region, profile)
    if region not in (None, origin.region) and origin.region not in fallbacks:
        raise ConfigError(
            f"The cluster is in {origin.region} and cannot move to {region}.",
            f"First run: {pulumi('destroy')}. Or: {set_config('region', origin.region)}",
        )
    account = Account(origin.region, profile)
    account.check_usable()
    account.must_be(origin.account_id)
    return account


def checklist(spec: ClusterSpec, own_cluster: str | None, profile: str | None = None) -> list[Check]:
    """What `pulumi up` would check. `own_cluster` is the stack's cluster id, if it is up."""
    try:
        return Preflight(Account(spec.region, profile), spec, own_cluster).checks
    except HerdError as error:
        return [Check("account", "fail", error.cause, error.remedy)]


class Preflight:
    """Runs every check that the earlier ones leave possible. `plan` is None if any failed.

    `instance_type` and `zone` override the choice, for one attempt of `fab up`. That is also `waking`: it rents spot
    nodes that are stopped, which a plain `pulumi up` leaves so.
    """

    def __init__(
        self,
        account: Account,
        spec: ClusterSpec,
        own_cluster: str | None,
        instance_type: str | None = None,
        zone: str | None = None,
        waking: bool = False,
    ) -> None:
        self.account, self.spec, self.own_cluster = account, spec, own_cluster
        self.checks, self.waking = Checklist(), waking
        self._stopped: list[str] = []
        self._rented: list[Rented] = []
        self.kept: list[Rented] = []
        plan = self._run(instance_type, zone)
        self.plan = None if any(check.status == "fail" for check in self.checks) else plan

    def refusal(self) -> HerdError:
        failed = [check for check in self.checks if check.status == "fail"]
        code = SHORTAGE if {check.name for check in failed} <= _REGIONAL else ""
        return ConfigError("\n".join(f"{check.detail}\n{check.remedy}".strip() for check in failed), code=code)

    def _run(self, instance_type: str | None, zone: str | None) -> RentalPlan | None:
        if not (self._credentials() and self._own_nodes()):
            return None
        self._account_plan()
        name = instance_type or (self._gpu() if self.spec.gpu else choose_type(self.spec, self.kept))
        machine = self._machine(name) if name else None
        if machine is None:
            return None
        self._quota(machine)
        subnet = reachability.check_network(self.checks, self.account, self.spec, self.own_cluster, self.kept)
        zones = self._zones(machine, subnet, zone)
        stand_ins, roaming = self._replacements(machine, subnet)
        zones = roaming[:1] if zones and roaming else zones
        allow_from = reachability.check_access(self.checks, self.spec, subnet, new=not self.kept)
        self._store()
        image = self._image(machine)
        disk_gb = self._disk(image) if image else None
        if image is None or disk_gb is None or not zones:
            return None
        public, renting = subnet is None or subnet.public, len(self.kept) < self.spec.nodes
        dearest = spot_types.dearest(self.account, [machine.name, *stand_ins])
        price, checks = quote(self.account, self.spec, dearest, zones[0], disk_gb, public, renting)
        if stand_ins:
            counted = f"The node may be {' or '.join([machine.name, *stand_ins])}, and counts as the dearest."
            checks[0] = replace(checks[0], detail=f"{counted} {checks[0].detail}")
        self.checks += checks
        if renting and self.own_cluster:
            with self.checks.topic("budget"):
                check_money_left(self.account, self.spec, price, self.own_cluster)
        identity, region = self.account.identity, self.account.region
        return RentalPlan(
            self.spec,
            identity,
            region,
            machine,
            zones,
            subnet,
            image,
            disk_gb,
            allow_from,
            price,
            self._rented,
            stand_ins,
            roaming,
            self._stopped if self.waking else [],
        )

    def _credentials(self) -> bool:
        with self.checks.topic("credentials", needed=True):
            self.account.check_usable()
            known = self.account.region in self.account.known_regions()
            try:
                identity = self.account.identity
            except AwsError:
                if known:  # A region newer than boto3 is fine, as long as it answers.
                    raise
                raise self.account.unknown_region() from None
            self.checks.note("ok", identity.arn)
            self.checks.append(Check("region", "ok", self.account.region))
            return True
        return False

    def _own_nodes(self) -> bool:
        with self.checks.topic("nodes", needed=True):
            if self.own_cluster:
                found = instances.rented_nodes(self.account, self.own_cluster, self.spec.spot)
                self._check_market(found)
                stopped = [node for node in found if node.auto_scaling and not node.running]
                self._stopped = [node.name for node in stopped]
                # A stopped spot node has nothing to lose, and binds the plan only to keep it steady.
                free = [node for node in stopped if self.waking or not staying(self.spec, [node])]
                self._rented = [node for node in found if node not in free]
                ending = ", ".join(sorted(instances.ended_nodes(self.account, self.own_cluster).values()))
                if ending and not self.spec.spot:
                    detail = f"EC2 is shutting down {ending}, and until that is over `pulumi up` rents no other."
                    self.checks.note("warn", detail, f"To wait for it and rent anew: {fab('up')}")
            self.kept = staying(self.spec, self._rented)
            if leaving := sorted(node.name for node in self._rented if node not in self.kept):
                keys = sorted({key for node in self._rented for key in replacing_keys(self.spec, node)}) or ["nodes"]
                self.checks.note(
                    "warn",
                    f"Changing {' and '.join(keys)} deletes {', '.join(leaving)}, disk included.",
                    f"First bring home what you need: {fab('fetch', all=True)}",
                )
            return True
        return False

    def _check_market(self, nodes: list[Rented]) -> None:
        """Pulumi makes an Auto Scaling group before it deletes an instance, and the reverse, so both would run."""
        for node in nodes:
            if self.spec.spot and node.spot and not node.auto_scaling:
                raise ConfigError(
                    "An earlier gpuherd rented this spot cluster, and it cannot be changed in place.",
                    f"To fetch its results and make it anew: {fab('down')} && {fab('up')}",
                )
            if node.running and node.auto_scaling != self.spec.spot:
                raise ConfigError(
                    f"Changing spot deletes {node.name}, which is running.",
                    f"To let its jobs save, and then change it: {fab('stop')} && {fab('up')}",
                )

    def _account_plan(self) -> None:
        if self.account.partition != "aws":
            return
        with self.checks.topic("account plan"):
            with ignoring("ResourceNotFoundException"):  # Accounts older than the plans have none.
                if self.account.call("freetier", "get_account_plan_state", "us-east-1")["accountPlanType"] == "FREE":
                    raise ConfigError(
                        "The account is on AWS's free plan, which cannot rent GPUs.",
                        "Upgrade it to the paid plan in the Billing console.",
                    )
            self.checks.note("ok", "paid")

    def _gpu(self) -> str | None:
        with self.checks.topic("gpu", needed=True):
            room = quota.room_for(self.account, self.spec, self.own_cluster)
            name, why = gpu_choice.choose(self.account, self.spec, self.kept, room)
            self.checks.note("ok", why)
            return name
        return None

    def _machine(self, name: str) -> InstanceType | None:
        with self.checks.topic("instance type", needed=name not in aws_catalog.TYPES):
            if aws_catalog.family(name) in aws_catalog.RETIRED:
                raise ConfigError(
                    f"{name} is retired: no current Deep Learning AMI has a driver for its GPU.",
                    f"Choose a newer type, such as g5.xlarge or g5.12xlarge. List them with: {fab('prices')}",
                )
            sliced = aws_catalog.family(name) in aws_catalog.FRACTIONAL
            if sliced and self.spec.ami in aws_catalog.IMAGE_FAMILIES and not self.kept:
                raise ConfigError(
                    f"{name} has a slice of a GPU. That needs NVIDIA's GRID driver, which the Deep Learning AMIs lack.",
                    "Choose a whole one, such as g6.xlarge, or set ami to the id of an image with that driver.",
                )
            machine = instances.describe_types(self.account, name).get(name)
            if machine is None:
                elsewhere = f"Choose another region, or a type from: {fab('prices')}"
                raise ConfigError(
                    f"{self.account.region} has no instance type {name}.",
                    elsewhere if name in aws_catalog.TYPES else aws_catalog.nearest_type(name),
                )
            if self.spec.efa and not machine.efa:
                raise ConfigError(
                    f"{name} has no Elastic Fabric Adapter.",
                    f"Choose a size of 8xlarge or more, or run: {set_config('efa', 'false')}",
                )
            self.checks.note("ok" if machine.gpus else "warn", str(machine))
            if any(node.instance_type != name for node in self.kept):
                self.checks.note("warn", f"Changing to {name} restarts the nodes, which ends their jobs.")
            return machine
        return aws_catalog.TYPES.get(name) if self.checks[-1].status == "warn" else None

    def _quota(self, machine: InstanceType) -> None:
        with self.checks.topic("quota"):
            pool = quota.pool_of(machine.name, self.spec.spot)
            if pool is None:
                self.checks.note("warn", f"Not checked. {machine.name} has a quota of its own.")
                return
            allowed = quota.limit(self.account, "ec2", pool.code)
            used = quota.vcpus_in_use(self.account, self.own_cluster).get(pool, 0)
            needed = machine.vcpus * self.spec.nodes
            detail = (
                f"{machine.name} x {self.spec.nodes} needs {needed} vCPUs; "
                f"your {pool} quota in {self.account.region} is {allowed} ({used} in use)."
            )
            if used + needed <= allowed:
                self.checks.note("ok", detail)
            else:  # With every node rented already, a new budget or address must still go through.
                rented = sum(node.instance_type == machine.name for node in self.kept) == self.spec.nodes
                self.checks.note("warn" if rented else "fail", detail, f"Run: {fab('quota', request=True)}")

    def _zones(self, machine: InstanceType, subnet: Subnet | None, attempt: str | None) -> list[str]:
        demands = {"subnetId": subnet and subnet.zone, "zone": self.spec.zone}
        fixed = demands["subnetId"] or demands["zone"] or next((node.zone for node in self.kept), attempt)
        with self.checks.topic("zone"):
            if len(set(filter(None, demands.values()))) > 1:
                raise ConfigError(
                    f"{self.spec.subnet_id} is in {fixed}, not {self.spec.zone}.",
                    f"Run: {remove_config('zone')}",
                )
            if fixed and not fixed.startswith(self.account.region):
                raise ConfigError(
                    f"{fixed} is no zone of {self.account.region}.", f"Set region too, or run: {remove_config('zone')}"
                )
            offering = instances.zones_offering(self.account, machine.name)
            if not offering:
                raise ConfigError(
                    f"No zone of {self.account.region} offers {machine.name}.",
                    "Choose another region or type.",
                )
            if fixed and fixed not in offering:
                key = "subnetId" if subnet else "zone"
                raise ConfigError(
                    f"{fixed} does not offer {machine.name}; {', '.join(offering)} do.",
                    f"Choose one with: {set_config(key, 'VALUE')}",
                )
            if self.spec.spot and not fixed:
                spot = prices.spot_prices(self.account, [machine.name]).get(machine.name, {})
                offering.sort(key=lambda zone: spot.get(zone, float("inf")))
            self.checks.note("ok", f"{fixed or offering[0]} offers {machine.name}")
            return [fixed] if fixed else offering
        return [fixed or f"{self.account.region}a"]

    def _replacements(self, machine: InstanceType, subnet: Subnet | None) -> tuple[list[str], list[str]]:
        """The other types, and all the zones, in which a lone spot node may come back."""
        spec = self.spec
        if not spec.spot or spec.nodes > 1:
            return [], []
        with self.checks.topic("spot"):
            stand_ins = spot_types.stand_ins(self.account, spec, machine)
            types, zones = [machine.name, *stand_ins], []
            if not (subnet or spec.zone):
                zones = sorted({zone for name in types for zone in instances.zones_offering(self.account, name)})
            where = f" in any of {len(zones)} zones" if zones[1:] else ""
            self.checks.note("ok", f"A lost node is replaced by {' or '.join(types)}{where}")
            return stand_ins, zones
        return [], []

    def _store(self) -> None:
        with self.checks.topic("store"):
            state = "to be made" if bucket.expiry_rules(self.account) is None else "exists"
            self.checks.note("ok", f"s3://{bucket.bucket_arguments(self.account)['Bucket']} ({state})")
        limits = limits_for(self.spec, self.spec.nodes, hourly_usd=0)
        if (limits.delete_after or 0) >= (limits.keep_results or math.inf):
            self.checks.note(
                "warn",
                "Results expire before deleteAfter would delete their node, so a node that has any is kept.",
                "Set keepResults well above deleteAfter.",
            )

    def _image(self, machine: InstanceType) -> Image | None:
        with self.checks.topic("image", needed=True):
            image = None
            if self.kept:  # New nodes get the same driver as the old, while that image exists.
                first = self.kept[0]
                image = images.describe_image(self.account, first.image_id)
                if image is None and len(self.kept) == self.spec.nodes and not self.spec.spot:
                    image = Image(first.image_id, "withdrawn since", first.disk_gb, first.login, machine.architecture)
                if image and image.architecture not in (None, machine.architecture):
                    raise ConfigError(
                        f"The nodes' disks are for {image.architecture}, which {machine.name} cannot run.",
                        f"First run: {pulumi('destroy')}",
                    )
            image = image or images.find_image(self.account, self.spec.ami, machine.architecture)
            if image.architecture:
                self.checks.note("ok", f"{image.id}, {image.name}")
            else:
                self.checks.note("warn", f"Not checked. No permission to call ec2:DescribeImages for {image.id}.")
            return image
        return None

    def _disk(self, image: Image) -> int | None:
        with self.checks.topic("disk"):
            size = choose_disk(self.spec, image, self.kept)
            if size - image.minimum_gb < 10 and not self.kept:
                self.checks.note(
                    "warn", f"{size} GB leaves little beside the image's {image.minimum_gb}.", "Raise diskGb."
                )
            else:
                self.checks.note("ok", f"{size} GB, of which the image takes up to {image.minimum_gb}")
            return size
        return None
