"""Find out in seconds, before anything is rented, whether a cluster can work and what it will cost."""

import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from gpuherd.agent.protocol.errors import ConfigError, HerdError
from gpuherd.core import aws_catalog
from gpuherd.core.aws_catalog import InstanceType
from gpuherd.core.backends.aws import bucket, instances, network, prices
from gpuherd.core.backends.aws.account import Account, AwsError
from gpuherd.core.backends.aws.backend import SSM_PROGRAMS, SSM_REMEDY
from gpuherd.core.backends.aws.instances import Rented
from gpuherd.core.backends.aws.network import Subnet
from gpuherd.core.backends.aws.planning import images, quota
from gpuherd.core.backends.aws.planning.images import Image
from gpuherd.core.backends.aws.planning.plan import Plan, choose_disk, choose_type, replacing_keys, staying
from gpuherd.core.backends.aws.planning.quote import quote
from gpuherd.core.backends.aws.stack_state import Origin
from gpuherd.core.checks import Check
from gpuherd.core.spec import ClusterSpec

_VPC_QUOTA = "L-F678F1CE"


def account_for(origin: Origin | None, region: str | None, profile: str | None) -> Account:
    """A cluster stays in its account and region, whatever this machine's defaults are."""
    if origin is None:
        return Account(region, profile)
    if region not in (None, origin.region):
        raise ConfigError(
            f"The cluster is in {origin.region} and cannot move to {region}.",
            f"Run pulumi destroy first, or: pulumi config set region {origin.region}",
        )
    account = Account(origin.region, profile)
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

    `instance_type` and `zone` override the choice, for one attempt of `fab up`.
    """

    def __init__(
        self,
        account: Account,
        spec: ClusterSpec,
        own_cluster: str | None,
        instance_type: str | None = None,
        zone: str | None = None,
    ) -> None:
        self.account, self.spec, self.own_cluster = account, spec, own_cluster
        self.checks: list[Check] = []
        self._topic = ""
        self._rented: list[Rented] = []
        self.kept: list[Rented] = []
        plan = self._run(instance_type, zone)
        self.plan = None if any(check.status == "fail" for check in self.checks) else plan

    def refusal(self) -> HerdError:
        return ConfigError("\n".join(f"{c.detail}\n{c.remedy}".strip() for c in self.checks if c.status == "fail"))

    @contextmanager
    def _check(self, topic: str, needed: bool = False) -> Iterator[None]:
        """A question that AWS will not answer only warns, unless planning needs the answer."""
        self._topic = topic
        try:
            yield
        except HerdError as error:
            if isinstance(error, AwsError) and not needed:
                self._note("warn", f"Not checked. {error.cause}", error.remedy)
            else:
                self._note("fail", error.cause, error.remedy)

    def _note(self, status: Literal["ok", "warn", "fail"], detail: str, remedy: str = "") -> None:
        self.checks.append(Check(self._topic, status, detail, remedy))

    def _run(self, instance_type: str | None, zone: str | None) -> Plan | None:
        if not (self._credentials() and self._own_nodes()):
            return None
        self._account_plan()
        machine = self._machine(instance_type or choose_type(self.spec, self.kept))
        if machine is None:
            return None
        self._quota(machine)
        subnet = self._network()
        zones = self._zones(machine, subnet, zone)
        allow_from = self._access(subnet)
        self._store()
        image = self._image(machine)
        disk_gb = self._disk(image) if image else None
        if image is None or disk_gb is None or not zones:
            return None
        public, renting = subnet is None or subnet.public, len(self.kept) < self.spec.nodes
        price, checks = quote(self.account, self.spec, machine.name, zones[0], disk_gb, public, renting)
        self.checks += checks
        identity, region = self.account.identity, self.account.region
        return Plan(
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
        )

    def _credentials(self) -> bool:
        with self._check("credentials", needed=True):
            known = self.account.region in self.account.known_regions()
            try:
                identity = self.account.identity
            except AwsError:
                if known:  # A region newer than boto3 is fine, as long as it answers.
                    raise
                raise self.account.unknown_region() from None
            self._note("ok", identity.arn)
            self.checks.append(Check("region", "ok", self.account.region))
            return True
        return False

    def _own_nodes(self) -> bool:
        with self._check("nodes", needed=True):
            if self.own_cluster:
                self._rented = instances.rented_nodes(self.account, self.own_cluster)
            self.kept = staying(self.spec, self._rented)
            if leaving := sorted(node.name for node in self._rented if node not in self.kept):
                keys = sorted({key for node in self._rented for key in replacing_keys(self.spec, node)}) or ["nodes"]
                self._note(
                    "warn",
                    f"Changing {' and '.join(keys)} deletes {', '.join(leaving)}, disk included.",
                    "First bring home what you need: fab fetch --all",
                )
            return True
        return False

    def _account_plan(self) -> None:
        with self._check("account plan"):
            try:
                free = self.account.call("freetier", "get_account_plan_state", "us-east-1")["accountPlanType"] == "FREE"
            except AwsError as error:
                if error.code != "ResourceNotFoundException":  # Accounts older than the plans have none.
                    raise
                free = False
            if free:
                raise ConfigError(
                    "The account is on AWS's free plan, which cannot rent GPUs.",
                    "Upgrade it to the paid plan in the Billing console.",
                )
            self._note("ok", "paid")

    def _machine(self, name: str) -> InstanceType | None:
        with self._check("instance type", needed=name not in aws_catalog.TYPES):
            if aws_catalog.family(name) in aws_catalog.RETIRED:
                raise ConfigError(
                    f"{name} is retired: no current Deep Learning AMI has a driver for its GPU.",
                    "Choose a newer type, such as g5.xlarge or g5.12xlarge. List them with: fab prices",
                )
            machine = instances.describe_types(self.account, name).get(name)
            if machine is None:
                elsewhere = "Choose another region, or a type from: fab prices"
                raise ConfigError(
                    f"{self.account.region} has no instance type {name}.",
                    elsewhere if name in aws_catalog.TYPES else aws_catalog.nearest_type(name),
                )
            if self.spec.efa and not machine.efa:
                raise ConfigError(
                    f"{name} has no Elastic Fabric Adapter.",
                    "Choose a size of 8xlarge or more, or run: pulumi config set efa false",
                )
            self._note("ok" if machine.gpus else "warn", str(machine))
            if any(node.instance_type != name for node in self.kept):
                self._note("warn", f"Changing to {name} restarts the nodes, which ends their jobs.")
            return machine
        return aws_catalog.TYPES.get(name) if self.checks[-1].status == "warn" else None

    def _quota(self, machine: InstanceType) -> None:
        with self._check("quota"):
            pool = quota.pool_of(machine.name, self.spec.spot)
            if pool is None:
                self._note("warn", f"Not checked. {machine.name} has a quota of its own.")
                return
            allowed = quota.limit(self.account, "ec2", pool.code)
            used = quota.vcpus_in_use(self.account, self.own_cluster).get(pool, 0)
            needed = machine.vcpus * self.spec.nodes
            detail = (
                f"{machine.name} x {self.spec.nodes} needs {needed} vCPUs; "
                f"your {pool} quota in {self.account.region} is {allowed} ({used} in use)."
            )
            if used + needed <= allowed:
                self._note("ok", detail)
            else:  # With every node rented already, a new budget or address must still go through.
                rented = sum(node.instance_type == machine.name for node in self.kept) == self.spec.nodes
                self._note("warn" if rented else "fail", detail, "Run: fab quota --request")

    def _network(self) -> Subnet | None:
        with self._check("network", needed=self.spec.subnet_id is not None):
            if self.spec.subnet_id:
                return self._given_subnet(network.describe_subnet(self.account, self.spec.subnet_id))
            vpcs = self.account.pages("ec2", "describe_vpcs", "Vpcs")
            others = sum(
                vpc["OwnerId"] == self.account.identity.account_id
                and not any(tag["Value"] == self.own_cluster for tag in vpc.get("Tags", []))
                for vpc in vpcs
            )
            allowed = quota.limit(self.account, "vpc", _VPC_QUOTA)
            if others >= allowed:
                raise ConfigError(
                    f"No VPC is left: {self.account.region} has {others} of the {allowed} allowed.",
                    "Delete an unused one, or run: pulumi config set subnetId SUBNET",
                )
            self._note("ok", f"a VPC of its own; {others} of {allowed} are taken")
        return None

    def _given_subnet(self, subnet: Subnet) -> Subnet:
        if subnet.free_addresses < self.spec.nodes - len(self.kept):
            self._note(
                "fail",
                f"{subnet.id} has only {subnet.free_addresses} free addresses.",
                "Choose another subnetId.",
            )
        elif subnet.way_out is None:
            self._note(
                "warn",
                f"{subnet.id} has no route to the internet. A node that cannot reach S3 powers itself off.",
                "Choose a subnet with an internet or NAT gateway.",
            )
        else:
            self._note("ok", f"{subnet.id} in {subnet.vpc_id}, out through {subnet.way_out}")
        return subnet

    def _zones(self, machine: InstanceType, subnet: Subnet | None, attempt: str | None) -> list[str]:
        demands = {"subnetId": subnet and subnet.zone, "zone": self.spec.zone}
        fixed = demands["subnetId"] or demands["zone"] or next((node.zone for node in self.kept), attempt)
        with self._check("zone"):
            if len(set(filter(None, demands.values()))) > 1:
                raise ConfigError(
                    f"{self.spec.subnet_id} is in {fixed}, not {self.spec.zone}.",
                    "Run: pulumi config rm zone",
                )
            if fixed and not fixed.startswith(self.account.region):
                raise ConfigError(
                    f"{fixed} is no zone of {self.account.region}.", "Set region too, or run: pulumi config rm zone"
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
                    f"Choose one with: pulumi config set {key} VALUE",
                )
            if self.spec.spot and not fixed:
                spot = prices.spot_prices(self.account, [machine.name]).get(machine.name, {})
                offering.sort(key=lambda zone: spot.get(zone, float("inf")))
            self._note("ok", f"{fixed or offering[0]} offers {machine.name}")
            return [fixed] if fixed else offering
        return [fixed or f"{self.account.region}a"]

    def _access(self, subnet: Subnet | None) -> tuple[str, ...]:
        with self._check("access"):
            if self.spec.access == "ssm":
                if missing := [name for name in SSM_PROGRAMS if not shutil.which(name)]:
                    self._note("warn", f"Connecting through SSM needs {' and '.join(missing)}.", SSM_REMEDY)
                else:
                    self._note("ok", "through SSM; no port is open")
                return ()
            if subnet and not subnet.public and not self.spec.allow_from:
                raise ConfigError(
                    f"{subnet.id} is private, so SSH cannot reach it from your public address.",
                    "Run: pulumi config set access ssm. Over a VPN, name its range in allowFrom.",
                )
            sources = self.spec.allow_from or (f"{network.caller_address()}/32",)
            if wide := [source for source in sources if int(source.partition("/")[2]) < 8]:
                self._note(
                    "warn",
                    f"allowFrom {wide[0]} opens SSH to the internet at large.",
                    "To admit only this machine: pulumi config rm allowFrom",
                )
            elif self.spec.allow_from and (subnet is None or subnet.public) and (own := network.shut_out(sources)):
                self._note(
                    "warn",
                    f"allowFrom does not cover this machine's public address, {own}.",
                    "To admit only this machine: pulumi config rm allowFrom",
                )
            else:
                self._note("ok", f"SSH from {', '.join(sources)}")
            return sources
        return ()

    def _store(self) -> None:
        with self._check("store"):
            state = "to be made" if bucket.expiry_rules(self.account) is None else "exists"
            self._note("ok", f"s3://{bucket.bucket_arguments(self.account)['Bucket']} ({state})")
        if (self.spec.delete_after or 0) >= (self.spec.keep_results or math.inf):
            self._note(
                "warn",
                "Results expire before deleteAfter deletes their node, so no copy would be left then.",
                "Set keepResults well above deleteAfter.",
            )

    def _image(self, machine: InstanceType) -> Image | None:
        with self._check("image", needed=True):
            image = None
            if self.kept:  # New nodes get the same driver as the old, while that image exists.
                first = self.kept[0]
                image = images.describe_image(self.account, first.image_id)
                if image is None and len(self.kept) == self.spec.nodes:
                    image = Image(first.image_id, "withdrawn since", first.disk_gb, first.login, machine.architecture)
                if image and image.architecture not in (None, machine.architecture):
                    raise ConfigError(
                        f"The nodes' disks are for {image.architecture}, which {machine.name} cannot run.",
                        "Run pulumi destroy first.",
                    )
            image = image or images.find_image(self.account, self.spec.ami, machine.architecture)
            if image.architecture:
                self._note("ok", f"{image.id}, {image.name}")
            else:
                self._note("warn", f"Not checked. No permission to call ec2:DescribeImages for {image.id}.")
            return image
        return None

    def _disk(self, image: Image) -> int | None:
        with self._check("disk"):
            size = choose_disk(self.spec, image, self.kept)
            if size - image.minimum_gb < 10 and not self.kept:
                self._note("warn", f"{size} GB leaves little beside the image's {image.minimum_gb}.", "Raise diskGb.")
            else:
                self._note("ok", f"{size} GB, of which the image takes up to {image.minimum_gb}")
            return size
        return None
