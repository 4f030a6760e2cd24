"""What IAM is asked for a request: its actions, each with its resources and their condition keys."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import parse_qsl

from moto.ec2 import ec2_backends
from moto.iam import iam_backends
from werkzeug import Request

from tests.rehearsal import auto_scaling

_VERBS = {"GET": "Get", "HEAD": "Get", "PUT": "Put", "POST": "Put", "DELETE": "Delete"}
_S3_SUBRESOURCES = {
    "lifecycle": "LifecycleConfiguration",
    "encryption": "EncryptionConfiguration",
    "publicAccessBlock": "BucketPublicAccessBlock",
}
_EC2_IDS = {
    "ami": "image",
    "eipalloc": "elastic-ip",
    "eni": "network-interface",
    "i": "instance",
    "igw": "internet-gateway",
    "key": "key-pair",
    "lt": "launch-template",
    "pg": "placement-group",
    "rtb": "route-table",
    "sg": "security-group",
    "sgr": "security-group-rule",
    "sir": "spot-instances-request",
    "subnet": "subnet",
    "vol": "volume",
    "vpc": "vpc",
    "vpce": "vpc-endpoint",
}


@dataclass
class Call:
    """A signed request."""

    request: Request
    body: bytes
    key: str
    region: str
    service: str
    account: str

    @cached_property
    def form(self):
        return dict(parse_qsl(self.body.decode())) if self.service in ("autoscaling", "ec2", "iam", "sts") else {}

    @cached_property
    def json(self):
        return json.loads(self.body or "{}")

    @property
    def ec2(self):
        return ec2_backends[self.account][self.region]

    @property
    def iam(self):
        return iam_backends[self.account]["aws"]

    @property
    def action(self):
        return f"{self.service}:{self.name}"

    @cached_property
    def name(self):
        """Of its permission in IAM."""
        request = self.request
        if name := self.form.get("Action") or request.headers.get("X-Amz-Target", "").rpartition(".")[2]:
            return name
        verb, (first, _, rest) = _VERBS[request.method], request.path[1:].partition("/")
        if self.service == "scheduler":
            if first == "tags":
                return {"Get": "ListTagsForResource", "Put": "TagResource", "Delete": "UntagResource"}[verb]
            noun = "ScheduleGroup" if first == "schedule-groups" else "Schedule"
            return {"POST": "Create", "PUT": "Update"}.get(request.method, verb) + noun if rest else f"List{noun}s"
        if "tagging" in request.args:
            return f"{verb}{'Object' if rest else 'Bucket'}Tagging"
        if "versions" in request.args:
            return "ListBucketVersions"
        if part := next((name for key, name in _S3_SUBRESOURCES.items() if key in request.args), None):
            return verb + part
        if rest or "delete" in request.args:
            return f"{verb}Object" if rest else "DeleteObject"
        return {"Get": "ListBucket", "Put": "CreateBucket", "Delete": "DeleteBucket"}[verb]

    def arn(self, resource):
        return f"arn:aws:{self.service}:{self.region}:{self.account}:{resource}"


def needs(call):
    """Pairs of an action and its resources."""
    finder = {"autoscaling": _auto_scaling, "ec2": _ec2, "iam": _iam, "s3": _s3, "scheduler": _scheduler}.get(
        call.service
    )
    if finder:
        return list(finder(call))
    if call.service == "ssm":
        return [(call.action, [(f"arn:aws:ssm:{call.region}::parameter{call.json['Name']}", {})])]
    if call.service == "servicequotas":
        return [(call.action, [(call.arn(f"{call.json['ServiceCode']}/{call.json['QuotaCode']}"), {})])]
    return [(call.action, [("*", {})])]


def resource_tags(tags):
    return {f"aws:ResourceTag/{key}": value for key, value in tags.items()}


def role_tags(role):
    return {tag["Key"]: tag["Value"] for tag in role.tags}


def role_of_profile(iam, name):
    profile = iam.instance_profiles.get(name)
    return profile.roles[0] if profile and profile.roles else None


def _request_tags(form, prefix):
    """The condition keys of the tags that a query lists as `PREFIX.N.Key`."""
    keys = {name: key for name, key in form.items() if re.fullmatch(rf"{re.escape(prefix)}\.\d+\.Key", name)}
    tags = {f"aws:RequestTag/{key}": form.get(f"{name[:-3]}Value", "") for name, key in keys.items()}
    return tags | {"aws:TagKeys": list(keys.values())} if keys else {}


def _pass_role(arn, service):
    return "iam:PassRole", [(arn, {"iam:PassedToService": f"{service}.amazonaws.com"})]


def _named_ec2_resources(call):
    """Pairs of `KIND/NAME` and the id that holds its tags."""
    for name, value in call.form.items():
        prefix = re.fullmatch(r"([a-z]+)-[0-9a-f]{8,17}", value)
        if prefix and prefix[1] in _EC2_IDS and not name.startswith(("Tag", "LaunchTemplateData")):
            yield f"{_EC2_IDS[prefix[1]]}/{value}", value
        elif name == "KeyName":
            yield f"key-pair/{value}", getattr(call.ec2.key_pairs.get(value), "id", "")
        elif name == "Placement.GroupName" or (name == "GroupName" and "Placement" in call.name):
            groups = getattr(call.ec2, "rehearsed_placement_groups", {})
            yield f"placement-group/{value}", groups.get(value, {}).get("GroupId", "")
        elif name == "AssociationId":
            tables = call.ec2.route_tables.values()
            table = next((each.id for each in tables if value in each._associations), "rtb-0")
            yield f"route-table/{table}", table


def _ec2(call):
    form = call.form
    if call.name.startswith("Describe"):
        yield call.action, [(call.arn(f"{kind}/any"), {}) for kind in ("instance", "vpc", "volume", "image")]
        return
    tagged = {
        kind: _request_tags(form, name.replace("ResourceType", "Tag"))
        for name, kind in form.items()
        if re.fullmatch(r"TagSpecification\.\d+\.ResourceType", name)
    }
    made = {"RunInstances": ["instance", "volume", "network-interface"]}.get(call.name, [])
    if call.name.startswith(("Create", "Import")):
        made = [re.sub("(?<!^)(?=[A-Z])", "-", call.name[6:]).lower()]
    common = _request_tags(form, "Tag")
    if kind := form.get("InstanceType.Value"):
        common["ec2:Attribute/InstanceType"] = kind
    resources = [
        (
            f"arn:aws:ec2:{call.region}::{name}" if name.startswith("image/") else call.arn(name),
            common | resource_tags(call.ec2.tags.get(holder, {})),
        )
        for name, holder in _named_ec2_resources(call)
        if name.partition("/")[0] not in made
    ]
    launched = {"ec2:InstanceType": form["InstanceType"]} if "InstanceType" in form else {}
    new = {kind: call.arn(f"{kind}/new") for kind in [*made, *tagged]}
    yield call.action, resources + [(arn, tagged.get(kind, {}) | launched) for kind, arn in new.items()]
    if tagged:
        yield "ec2:CreateTags", [(new[kind], keys | {"ec2:CreateAction": call.name}) for kind, keys in tagged.items()]
    if role := role_of_profile(call.iam, form.get("IamInstanceProfile.Name")):
        yield _pass_role(role.arn, "ec2")


def _auto_scaling(call):
    form = call.form
    if call.name.startswith("Describe"):
        yield call.action, [("*", {})]
        return
    name = form.get("AutoScalingGroupName") or form["Tags.member.1.ResourceId"]
    group = auto_scaling.find(call.account, call.region, name)
    keys = _request_tags(form, "Tags.member")
    if group:
        keys |= resource_tags({key: tag["Value"] for key, tag in group.tags.items()})
    if "MaxSize" in form:
        keys["autoscaling:MaxSize"] = form["MaxSize"]
    types = [kind for field, kind in form.items() if re.search(r"Overrides\.member\.\d+\.InstanceType$", field)]
    template = {
        field.rpartition(".")[2]: value
        for field, value in form.items()
        if re.search(r"LaunchTemplate(Specification)?\.(LaunchTemplateId|Version)$", field)
    }
    if template:
        keys["autoscaling:LaunchTemplateVersionSpecified"] = str(template.get("Version", "").isdigit()).lower()
    arn = group.arn if group else call.arn(f"autoScalingGroup:new:autoScalingGroupName/{name}")
    # AWS lists this key as one string, and does not say what it holds for several types. Here each is judged.
    yield call.action, [(arn, keys | {"autoscaling:InstanceTypes": kind}) for kind in types] or [(arn, keys)]
    if call.name == "CreateAutoScalingGroup":
        role = (
            f"arn:aws:iam::{call.account}:role/aws-service-role/autoscaling.amazonaws.com/AWSServiceRoleForAutoScaling"
        )
        yield "iam:CreateServiceLinkedRole", [(role, {"iam:AWSServiceName": "autoscaling.amazonaws.com"})]
    if template:
        yield from _trial_launch(call, auto_scaling.template_data(call.ec2, template))


def _trial_launch(call, data):
    """A group launches with a role of its own, so AWS checks beforehand that its maker could run the template."""
    made = [
        (
            f"arn:aws:ec2:{call.region}:{call.account}:{each['ResourceType']}/new",
            {f"aws:RequestTag/{tag['Key']}": tag["Value"] for tag in each["Tags"]}
            | {"aws:TagKeys": [tag["Key"] for tag in each["Tags"]]},
        )
        for each in data["TagSpecifications"]
    ]
    yield "ec2:RunInstances", [(arn, keys | {"ec2:InstanceType": data["InstanceType"]}) for arn, keys in made]
    yield "ec2:CreateTags", [(arn, keys | {"ec2:CreateAction": "RunInstances"}) for arn, keys in made]
    if role := role_of_profile(call.iam, data["IamInstanceProfile"]["Name"]):
        yield _pass_role(role.arn, "ec2")


def _iam(call):
    form, root = call.form, f"arn:aws:iam::{call.account}"
    keys = _request_tags(form, "Tags.member")
    if dropped := [key for name, key in form.items() if name.startswith("TagKeys.")]:
        keys["aws:TagKeys"] = dropped
    role = next((each for each in call.iam.roles.values() if each.name == form.get("RoleName")), None)
    if boundary := form.get("PermissionsBoundary") or (role and role.permissions_boundary_arn):
        keys["iam:PermissionsBoundary"] = boundary
    resources = [
        (f"{root}:role/{form.get('RoleName')}", keys | resource_tags(role_tags(role) if role else {})),
        (f"{root}:instance-profile/{form.get('InstanceProfileName')}", keys),
    ]
    yield call.action, resources
    if call.name.startswith("Create") and "aws:TagKeys" in keys:
        yield f"iam:Tag{call.name[6:]}", resources
    if call.name == "AddRoleToInstanceProfile":
        yield _pass_role(resources[0][0], "ec2")


def _s3(call):
    path, arguments = call.request.path[1:].rstrip("/"), call.request.args
    keys = re.findall("<Key>(.*?)</Key>", call.body.decode()) if "delete" in arguments else []
    context = {"s3:prefix": arguments["prefix"]} if "prefix" in arguments else {}
    resources = [(f"arn:aws:s3:::{each}", context) for each in [f"{path}/{key}" for key in keys] or [path]]
    yield call.action + "Version" * ("versionId" in arguments), resources
    if call.request.headers.get("x-amz-tagging"):
        yield "s3:PutObjectTagging", resources


def _scheduler(call):
    first, _, name = call.request.path[1:].partition("/")
    if first == "schedules":
        group = call.json.get("GroupName") or call.request.args.get("groupName", "default")
        resources = [(call.arn(f"schedule/{group}/{name}"), {})]
    else:
        resources = [(name if first == "tags" else call.arn(f"schedule-group/{name}"), {})]
    yield call.action, resources
    if call.name == "CreateScheduleGroup" and call.json.get("Tags"):
        yield "scheduler:TagResource", resources
    if call.name == "DeleteScheduleGroup":
        yield "scheduler:DeleteSchedule", [(call.arn(f"schedule/{name}/any"), {})]
    if "Target" in call.json:
        yield _pass_role(call.json["Target"]["RoleArn"], "scheduler")
