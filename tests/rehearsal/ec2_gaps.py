"""Teaches moto's EC2 what gpuherd relies on and moto lacks. Importing this changes moto."""

import hashlib
import itertools
from datetime import datetime

from moto.core.responses import ActionResult
from moto.core.utils import utcnow
from moto.ec2 import ec2_backends
from moto.ec2.exceptions import EC2ClientError
from moto.ec2.models import elastic_network_interfaces
from moto.ec2.models.amis import Ami
from moto.ec2.models.instances import Instance
from moto.ec2.responses import EC2Response
from moto.ec2.utils import parse_user_data

from gpuherd.core.aws_catalog import IMAGE_FAMILIES
from tests.rehearsal import supply
from tests.rehearsal.cloud import ACCOUNT_ID
from tests.rehearsal.world import WORLD

# moto's own public addresses belong to strangers. These are reserved for documentation and lead nowhere.
_addresses = itertools.cycle(f"198.51.100.{last}" for last in range(1, 255))
elastic_network_interfaces.random_public_ip = lambda: next(_addresses)


class DeepLearningAmi(Ami):
    size = 75

    @property
    def block_device_mappings(self):
        disk = {"SnapshotId": self.ebs_snapshot.id, "VolumeSize": self.size, "VolumeType": "gp3"}
        return [{"DeviceName": self.root_device_name, "Ebs": {**disk, "DeleteOnTermination": True}}]


def publish_images(region, release, account=ACCOUNT_ID):
    """Make sure that this release of each family exists. Returns the ids by SSM path."""
    backend, paths = ec2_backends[account][region], {}
    for choice, (slug, name) in IMAGE_FAMILIES.items():
        image_id = "ami-" + hashlib.sha256(f"{region} {choice} {release}".encode()).hexdigest()[:17]
        if image_id not in backend.amis and image_id not in backend.deleted_amis:
            image = backend.amis[image_id] = DeepLearningAmi(
                backend,
                ami_id=image_id,
                name=f"{name} 202612{release:02}",
                owner_id="898082745236",
                owner_alias="amazon",
                public=True,
                architecture="x86_64",
                virtualization_type="hvm",
                root_device_type="ebs",
                root_device_name="/dev/xvda" if choice == "amazon-linux" else "/dev/sda1",
                creation_date=datetime(2026, 12, release),
            )
            image.size += 25 * (release - 1)
        paths[f"/aws/service/deeplearning/ami/x86_64/{slug}/latest/ami-id"] = image_id
    return paths


def _template_interfaces(backend, template):
    return backend._get_template_from_args(template).data.get("NetworkInterfaces", []) if template else []


def wanted_place(backend, form):
    """`TYPE ZONE` of a RunInstances request."""
    template = {key.partition(".")[2]: value for key, value in form.items() if key.startswith("LaunchTemplate.")}
    subnets = [form.get("SubnetId"), form.get("NetworkInterface.1.SubnetId")]
    subnets += [card.get("SubnetId") for card in _template_interfaces(backend, template)]
    zones = (backend.get_subnet(subnet).availability_zone for subnet in subnets if subnet)
    return f"{form.get('InstanceType')} {next(zones, backend.region_name + 'a')}"


def wrap(owner):
    """Replace the method of `owner` named like the function, which gets the old one as its first argument."""

    def decorate(function):
        old = getattr(owner, function.__name__, None)
        setattr(owner, function.__name__, lambda self, *more: function(old, self, *more))

    return decorate


def _groups(response):
    return vars(response.ec2_backend).setdefault("rehearsed_placement_groups", {})


@wrap(EC2Response)
def run_instances(old, self):
    cards = _template_interfaces(self.ec2_backend, self._get_param("LaunchTemplate", {}))
    if cards:
        self.params["NetworkInterfaces"] = cards
    cards = self._get_param("NetworkInterfaces", [])
    for card in cards:
        self.params["SecurityGroupIds"] = card.get("Groups", [])
    group = self._get_param("Placement.GroupName", "")
    if group and group not in _groups(self):
        raise EC2ClientError("InvalidPlacementGroup.Unknown", f"The placement group '{group}' is unknown.")
    result = old(self)
    for instance in result.result.instances:
        instance.placement.group_name = group
        instance.profile_name = self._get_param("IamInstanceProfile.Name")
        if instance.lifecycle == "spot":
            instance.instance_initiated_shutdown_behavior = "terminate"
            instance.spot_instance_request_id = f"sir-{instance.id[2:]}"
            instance.market = self._get_param("InstanceMarketOptions.SpotOptions", {})
        for card in cards:
            instance.nics[int(card["DeviceIndex"])].interface_type = card.get("InterfaceType", "interface")
    return result


@wrap(EC2Response)
def create_launch_template(old, self):
    """moto mixes the template's own tags into the data that it launches with."""
    result = old(self)
    data = (
        self.ec2_backend.get_launch_template(result.result["LaunchTemplate"]["LaunchTemplateId"]).default_version().data
    )
    data["TagSpecifications"] = [
        each for each in data.get("TagSpecifications", []) if each["ResourceType"] != "launch-template"
    ]
    return result


@wrap(EC2Response)
def create_launch_template_version(old, self):
    """moto reads the user data of a first version only."""
    data = self._get_param("LaunchTemplateData")
    data["UserData"] = parse_user_data(data.get("UserData"))
    return old(self)


@wrap(EC2Response)
def modify_instance_attribute(old, self):
    """moto takes a change of shutdown behaviour for an empty list of security groups."""
    if not (behaviour := self._get_param("InstanceInitiatedShutdownBehavior.Value")):
        return old(self)
    instance = self.ec2_backend.get_instance(self._get_param("InstanceId"))
    if instance.lifecycle == "spot":
        raise EC2ClientError("UnsupportedOperation", "The shutdown behaviour of a spot instance cannot be modified.")
    instance.instance_initiated_shutdown_behavior = behaviour
    return ActionResult({})


@wrap(Instance)
def start(old, self):
    self.launch_time = utcnow()
    return old(self)


@wrap(Instance)
def terminate(old, self):
    previous = old(self)
    for card in self.nics.values():
        self.ec2_backend.enis.pop(card.id, None)
    return previous


@wrap(EC2Response)
def create_placement_group(_, self):
    name = self._get_param("GroupName")
    tags = self._parse_tag_specification().get("placement-group", {})
    group_id = "pg-" + hashlib.sha256(name.encode()).hexdigest()[:17]
    self.ec2_backend.tags[group_id] = dict(tags)
    _groups(self)[name] = {
        "GroupName": name,
        "GroupId": group_id,
        "State": "available",
        "Strategy": self._get_param("Strategy"),
    }
    return ActionResult({"PlacementGroup": _groups(self)[name]})


@wrap(EC2Response)
def describe_placement_groups(_, self):
    names = self._get_param("GroupNames", list(_groups(self)))
    if not set(names) <= _groups(self).keys():
        raise EC2ClientError("InvalidPlacementGroup.Unknown", f"The placement group '{names[0]}' is unknown.")
    groups = [_groups(self)[name] for name in names]
    for group in groups:
        group["Tags"] = [{"Key": key, "Value": value} for key, value in self.ec2_backend.tags[group["GroupId"]].items()]
    return ActionResult({"PlacementGroups": groups})


@wrap(EC2Response)
def delete_placement_group(_, self):
    name = self._get_param("GroupName")
    if any(
        each.placement.group_name == name and each.state != "terminated" for each in self.ec2_backend.all_instances()
    ):
        raise EC2ClientError("InvalidPlacementGroup.InUse", f"The placement group '{name}' is in use.")
    del self.ec2_backend.tags[_groups(self).pop(name)["GroupId"]]
    return ActionResult({})


@wrap(EC2Response)
def describe_spot_price_history(_, self):
    history = supply.spot_price_history(
        self.region, self._get_param("InstanceTypes", []), self._get_param("AvailabilityZone")
    )
    return ActionResult({"SpotPriceHistory": history})


@wrap(EC2Response)
def describe_regions(_, self):
    enabled = [{"RegionName": name, "OptInStatus": "opt-in-not-required"} for name in WORLD.settings["regions"]]
    return ActionResult({"Regions": enabled})


@wrap(EC2Response)
def describe_vpc_block_public_access_options(_, self):
    return ActionResult({"VpcBlockPublicAccessOptions": {"InternetGatewayBlockMode": WORLD.settings["public_access"]}})


@wrap(EC2Response)
def call_action(old, self):
    """The page is cut in `serialized`, since most of moto's listings have none."""
    self.page = None
    if WORLD.settings["paged"] and self.params.pop("MaxResults", None):
        self.page = int(self.params.pop("NextToken", 0))
    return old(self)


@wrap(EC2Response)
def serialized(old, self, answer):
    """EC2 may give fewer items than were asked for, or none, and still have more."""
    if self.page is not None and isinstance(answer.result, dict):
        key = next(key for key in answer.result if key != "NextToken")
        items = list(answer.result[key])
        pages = [[], items[:1], items[1:]] if items else [[]]
        more = str(self.page + 1) if self.page + 1 < len(pages) else None
        answer = ActionResult({key: pages[min(self.page, len(pages) - 1)], "NextToken": more})
    return old(self, answer)
