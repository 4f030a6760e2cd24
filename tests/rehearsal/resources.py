"""The stand-in plugin's resources, in boto3. Each class is named like its Pulumi type.

What changes in place, and what reads back as drift, follows terraform-provider-aws; all else replaces.
"""

import base64
import time
from urllib.parse import urlencode

from botocore.exceptions import ClientError

from tests.rehearsal.cloud import ACCOUNT_ID


def tag_list(tags):
    return [{"Key": key, "Value": value} for key, value in tags.items()]


def pascal(value):
    """Pulumi's properties as the API spells them."""
    if isinstance(value, dict):
        return {key[0].upper() + key[1:]: pascal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [pascal(item) for item in value]
    return int(value) if isinstance(value, float) else {"true": True, "false": False}.get(value, value)


def pick(properties, *keys):
    return pascal({key: properties[key] for key in keys if key in properties})


class Resource:
    service = "ec2"
    label = ""
    """Its kind in tag specifications and ARNs."""
    in_place = ("tags",)
    stable = ("arn", "name", "keyName")
    deletes_unseen = False
    """Its deletion is tried whether or not it still exists."""

    def __init__(self, client, region):
        self.api, self.region = client(self.service), region

    def tagged(self, wanted):
        return {"TagSpecifications": [{"ResourceType": self.label, "Tags": tag_list(wanted["tags"])}]}

    def arn(self, identifier):
        return {"arn": f"arn:aws:{self.service}:{self.region}:{ACCOUNT_ID}:{self.label}/{identifier}"}

    def update(self, identifier, old, new):
        self.retag(identifier, old["tags"], new["tags"])

    def retag(self, identifier, old, new):
        self.api.create_tags(Resources=[identifier], Tags=tag_list(new))
        if dropped := old.keys() - new.keys():
            self.api.delete_tags(Resources=[identifier], Tags=[{"Key": key} for key in dropped])


class Plain(Resource):
    """An EC2 resource whose calls are named after it."""

    arguments = ()

    @property
    def names(self):
        return self.label.replace("-", "_"), type(self).__name__

    def create(self, wanted):
        snake, camel = self.names
        made = getattr(self.api, f"create_{snake}")(**pick(wanted, *self.arguments), **self.tagged(wanted))
        self.finish(made[camel][f"{camel}Id"], wanted)
        return made[camel][f"{camel}Id"]

    def finish(self, identifier, wanted):
        pass

    def read(self, identifier, state):
        snake, camel = self.names
        return (
            self.arn(identifier)
            if getattr(self.api, f"describe_{snake}s")(**{f"{camel}Ids": [identifier]})[f"{camel}s"]
            else None
        )

    def delete(self, identifier, state):
        snake, camel = self.names
        getattr(self.api, f"delete_{snake}")(**{f"{camel}Id": identifier})


class Vpc(Plain):
    label, arguments = "vpc", ("cidrBlock",)

    def finish(self, identifier, wanted):
        self.api.modify_vpc_attribute(VpcId=identifier, EnableDnsHostnames={"Value": wanted["enableDnsHostnames"]})


class Subnet(Plain):
    label, arguments = "subnet", ("vpcId", "cidrBlock", "availabilityZone")

    def finish(self, identifier, wanted):
        self.api.modify_subnet_attribute(
            SubnetId=identifier, MapPublicIpOnLaunch={"Value": wanted["mapPublicIpOnLaunch"]}
        )


class RouteTable(Plain):
    label, arguments = "route-table", ("vpcId",)


class InternetGateway(Plain):
    label = "internet-gateway"

    def finish(self, identifier, wanted):
        self.api.attach_internet_gateway(InternetGatewayId=identifier, VpcId=wanted["vpcId"])

    def delete(self, identifier, state):
        self.api.detach_internet_gateway(InternetGatewayId=identifier, VpcId=state["vpcId"])
        super().delete(identifier, state)


class Route(Resource):
    def create(self, wanted):
        self.api.create_route(**pascal(wanted))
        return f"r-{wanted['routeTableId']}"

    def read(self, identifier, state):
        routes = self.api.describe_route_tables(RouteTableIds=[state["routeTableId"]])["RouteTables"][0]["Routes"]
        return {} if any(route["DestinationCidrBlock"] == state["destinationCidrBlock"] for route in routes) else None

    def delete(self, identifier, state):
        self.api.delete_route(**pick(state, "routeTableId", "destinationCidrBlock"))


class RouteTableAssociation(Resource):
    def create(self, wanted):
        return self.api.associate_route_table(**pascal(wanted))["AssociationId"]

    def read(self, identifier, state):
        table = self.api.describe_route_tables(RouteTableIds=[state["routeTableId"]])["RouteTables"][0]
        return {} if any(link["RouteTableAssociationId"] == identifier for link in table["Associations"]) else None

    def delete(self, identifier, state):
        self.api.disassociate_route_table(AssociationId=identifier)


class SecurityGroup(Resource):
    label = "security-group"

    def create(self, wanted):
        made = self.api.create_security_group(
            GroupName=wanted["name"], **pick(wanted, "description", "vpcId"), **self.tagged(wanted)
        )
        everything = [{"IpProtocol": "-1", "IpRanges": [{"CidrIp": "0.0.0.0/0"}]}]
        self.api.revoke_security_group_egress(GroupId=made["GroupId"], IpPermissions=everything)
        return made["GroupId"]

    def read(self, identifier, state):
        self.api.describe_security_groups(GroupIds=[identifier])
        return self.arn(identifier)

    def delete(self, identifier, state):
        self.api.delete_security_group(GroupId=identifier)


class SecurityGroupIngressRule(Resource):
    label, direction = "security-group-rule", "ingress"

    def create(self, wanted):
        if "cidrIpv4" in wanted:
            peer = {"IpRanges": [{"CidrIp": wanted["cidrIpv4"]}]}
        else:
            peer = {"UserIdGroupPairs": [{"GroupId": wanted["referencedSecurityGroupId"]}]}
        made = getattr(self.api, f"authorize_security_group_{self.direction}")(
            GroupId=wanted["securityGroupId"],
            IpPermissions=[pick(wanted, "ipProtocol", "fromPort", "toPort") | peer],
            **self.tagged(wanted),
        )
        return made["SecurityGroupRules"][0]["SecurityGroupRuleId"]

    def read(self, identifier, state):
        return (
            {}
            if self.api.describe_security_group_rules(SecurityGroupRuleIds=[identifier])["SecurityGroupRules"]
            else None
        )

    def delete(self, identifier, state):
        revoke = getattr(self.api, f"revoke_security_group_{self.direction}")
        revoke(GroupId=state["securityGroupId"], SecurityGroupRuleIds=[identifier])


class SecurityGroupEgressRule(SecurityGroupIngressRule):
    direction = "egress"


class KeyPair(Resource):
    label = "key-pair"

    def create(self, wanted):
        self.api.import_key_pair(
            KeyName=wanted["keyName"], PublicKeyMaterial=wanted["publicKey"], **self.tagged(wanted)
        )
        return wanted["keyName"]

    def read(self, identifier, state):
        return {"keyPairId": self.api.describe_key_pairs(KeyNames=[identifier])["KeyPairs"][0]["KeyPairId"]}

    def update(self, identifier, old, new):
        self.retag(old["keyPairId"], old["tags"], new["tags"])

    def delete(self, identifier, state):
        self.api.delete_key_pair(KeyName=identifier)


class PlacementGroup(Resource):
    label = "placement-group"

    def create(self, wanted):
        self.api.create_placement_group(GroupName=wanted["name"], Strategy=wanted["strategy"], **self.tagged(wanted))
        return wanted["name"]

    def read(self, identifier, state):
        return {
            "placementGroupId": self.api.describe_placement_groups(GroupNames=[identifier])["PlacementGroups"][0][
                "GroupId"
            ]
        }

    def update(self, identifier, old, new):
        self.retag(old["placementGroupId"], old["tags"], new["tags"])

    def delete(self, identifier, state):
        self.api.delete_placement_group(GroupName=identifier)


class LaunchTemplate(Plain):
    label = "launch-template"
    in_place = (
        *("tags", "tagSpecifications", "networkInterfaces", "blockDeviceMappings", "placement"),
        *("imageId", "instanceType", "userData"),
    )

    @staticmethod
    def data(wanted):
        data = pascal({key: wanted[key] for key in wanted.keys() - {"name", "tags", "tagSpecifications"}})
        for card in data["NetworkInterfaces"]:
            card["Groups"] = card.pop("SecurityGroups")
        data["TagSpecifications"] = [
            {"ResourceType": each["resourceType"], "Tags": tag_list(each["tags"])}
            for each in wanted.get("tagSpecifications", [])
        ]
        return {"LaunchTemplateData": data}

    def create(self, wanted):
        made = self.api.create_launch_template(
            LaunchTemplateName=wanted["name"], **self.data(wanted), **self.tagged(wanted)
        )
        return made["LaunchTemplate"]["LaunchTemplateId"]

    def read(self, identifier, state):
        found = self.api.describe_launch_templates(LaunchTemplateIds=[identifier])["LaunchTemplates"]
        return {"latestVersion": found[0]["LatestVersionNumber"]} if found else None

    def update(self, identifier, old, new):
        super().update(identifier, old, new)
        if any(old.get(key) != new.get(key) for key in self.in_place[1:]):
            self.api.create_launch_template_version(LaunchTemplateId=identifier, **self.data(new))


class Instance(Resource):
    label = "instance"
    in_place = ("tags", "volumeTags", "rootBlockDevice", "instanceType", "userData")
    deletes_unseen = True

    def create(self, wanted):
        image = self.api.describe_images(ImageIds=[wanted["ami"]])["Images"][0]
        arguments = {
            **pick(
                wanted,
                "instanceType",
                "keyName",
                "metadataOptions",
                "instanceMarketOptions",
                "instanceInitiatedShutdownBehavior",
            ),
            **self.tagged(wanted),
            "ImageId": wanted["ami"],
            "UserData": wanted["userData"],
            "IamInstanceProfile": {"Name": wanted["iamInstanceProfile"]},
            "BlockDeviceMappings": [{"DeviceName": image["RootDeviceName"], "Ebs": pascal(wanted["rootBlockDevice"])}],
        }
        arguments["TagSpecifications"].append({"ResourceType": "volume", "Tags": tag_list(wanted["volumeTags"])})
        if "placementGroup" in wanted:
            arguments["Placement"] = {"GroupName": wanted["placementGroup"]}
        if template := wanted.get("launchTemplate"):
            arguments["LaunchTemplate"] = {"LaunchTemplateId": template["id"], "Version": template["version"]}
        elif wanted.get("associatePublicIpAddress"):
            card = {"DeviceIndex": 0, "Groups": wanted["vpcSecurityGroupIds"]}
            arguments["NetworkInterfaces"] = [card | pick(wanted, "subnetId", "associatePublicIpAddress")]
        else:
            arguments |= {"SubnetId": wanted["subnetId"], "SecurityGroupIds": wanted["vpcSecurityGroupIds"]}
        return self.api.run_instances(MinCount=1, MaxCount=1, **arguments)["Instances"][0]["InstanceId"]

    def describe(self, identifier):
        return self.api.describe_instances(InstanceIds=[identifier])["Reservations"][0]["Instances"][0]

    def read(self, identifier, state):
        found = self.describe(identifier)
        if found["State"]["Name"] == "terminated":
            return None
        return {
            "publicIp": found.get("PublicIpAddress", ""),
            "spotInstanceRequestId": found.get("SpotInstanceRequestId", ""),
            "privateIp": found["PrivateIpAddress"],
            "associatePublicIpAddress": "PublicIpAddress" in found,
        }

    def update(self, identifier, old, new):
        super().update(identifier, old, new)
        volume = self.describe(identifier)["BlockDeviceMappings"][0]["Ebs"]["VolumeId"]
        self.retag(volume, old["volumeTags"], new["volumeTags"])
        if old["rootBlockDevice"] != new["rootBlockDevice"]:
            self.api.modify_volume(VolumeId=volume, Size=int(new["rootBlockDevice"]["volumeSize"]))
        if (old["instanceType"], old["userData"]) != (new["instanceType"], new["userData"]):
            self.api.stop_instances(InstanceIds=[identifier])
            self.api.modify_instance_attribute(InstanceId=identifier, InstanceType={"Value": new["instanceType"]})
            self.api.modify_instance_attribute(InstanceId=identifier, UserData={"Value": new["userData"].encode()})
            self.api.start_instances(InstanceIds=[identifier])

    def delete(self, identifier, state):
        if request := state.get("spotInstanceRequestId"):
            self.api.cancel_spot_instance_requests(SpotInstanceRequestIds=[request])
        try:
            self.api.terminate_instances(InstanceIds=[identifier])
            while self.describe(identifier)["State"]["Name"] != "terminated":
                time.sleep(0.05)
        except ClientError as error:
            if error.response["Error"]["Code"] != "InvalidInstanceID.NotFound":
                raise


class Group(Resource):
    service = "autoscaling"
    in_place = ("tags", "mixedInstancesPolicy", "vpcZoneIdentifiers")

    @staticmethod
    def arguments(wanted):
        sizes = pick(wanted, "minSize", "maxSize", "capacityRebalance", "healthCheckGracePeriod")
        policies = pick(wanted, "mixedInstancesPolicy", "instanceMaintenancePolicy")
        where = {"AutoScalingGroupName": wanted["name"], "VPCZoneIdentifier": ",".join(wanted["vpcZoneIdentifiers"])}
        return sizes | policies | where

    @staticmethod
    def tags(wanted):
        own = {"ResourceId": wanted["name"], "ResourceType": "auto-scaling-group"}
        return [
            own | {"Key": tag["key"], "Value": tag["value"], "PropagateAtLaunch": tag["propagateAtLaunch"]}
            for tag in wanted["tags"]
        ]

    def create(self, wanted):
        name = wanted["name"]
        self.api.create_auto_scaling_group(**self.arguments(wanted), Tags=self.tags(wanted))
        self.api.suspend_processes(AutoScalingGroupName=name, ScalingProcesses=wanted["suspendedProcesses"])
        return name

    def read(self, identifier, state):
        found = self.api.describe_auto_scaling_groups(AutoScalingGroupNames=[identifier])["AutoScalingGroups"]
        return (
            {"arn": found[0]["AutoScalingGroupARN"], "desiredCapacity": found[0]["DesiredCapacity"]} if found else None
        )

    def update(self, identifier, old, new):
        self.api.update_auto_scaling_group(**self.arguments(new))
        kept = {tag["key"] for tag in new["tags"]}
        if dropped := [tag for tag in self.tags(old) if tag["Key"] not in kept]:
            self.api.delete_tags(Tags=dropped)
        self.api.create_or_update_tags(Tags=self.tags(new))

    def delete(self, identifier, state):
        self.api.delete_auto_scaling_group(AutoScalingGroupName=identifier, **pick(state, "forceDelete"))
        while self.read(identifier, state):
            time.sleep(0.05)


class Policy(Resource):
    service = "autoscaling"

    @staticmethod
    def names(state):
        return {"AutoScalingGroupName": state["autoscalingGroupName"], "PolicyName": state["name"]}

    def create(self, wanted):
        rule = pick(wanted, "policyType", "adjustmentType", "scalingAdjustment")
        self.api.put_scaling_policy(**self.names(wanted), **rule)
        return wanted["name"]

    def read(self, identifier, state):
        group = {"AutoScalingGroupNames": [state["autoscalingGroupName"]]}
        if not self.api.describe_auto_scaling_groups(**group)["AutoScalingGroups"]:
            return None
        found = self.api.describe_policies(AutoScalingGroupName=state["autoscalingGroupName"], PolicyNames=[identifier])
        return {} if found["ScalingPolicies"] else None

    def delete(self, identifier, state):
        self.api.delete_policy(**self.names(state))


class Role(Resource):
    service, in_place = "iam", ("tags", "forceDetachPolicies", "permissionsBoundary")

    def create(self, wanted):
        self.api.create_role(
            RoleName=wanted["name"],
            AssumeRolePolicyDocument=wanted["assumeRolePolicy"],
            **pick(wanted, "permissionsBoundary"),
            Tags=tag_list(wanted["tags"]),
        )
        return wanted["name"]

    def read(self, identifier, state):
        return {"arn": self.api.get_role(RoleName=identifier)["Role"]["Arn"]}

    def update(self, identifier, old, new):
        super().update(identifier, old, new)
        if old.get("permissionsBoundary") != new.get("permissionsBoundary"):
            self.api.put_role_permissions_boundary(RoleName=identifier, **pick(new, "permissionsBoundary"))

    def retag(self, identifier, old, new):
        self.api.tag_role(RoleName=identifier, Tags=tag_list(new))
        if dropped := old.keys() - new.keys():
            self.api.untag_role(RoleName=identifier, TagKeys=list(dropped))

    def delete(self, identifier, state):
        if state.get("forceDetachPolicies"):
            for policy in self.api.list_attached_role_policies(RoleName=identifier)["AttachedPolicies"]:
                self.api.detach_role_policy(RoleName=identifier, PolicyArn=policy["PolicyArn"])
        self.api.delete_role(RoleName=identifier)


class RolePolicy(Resource):
    service, in_place = "iam", ("policy",)

    def create(self, wanted):
        self.api.put_role_policy(RoleName=wanted["role"], PolicyName=wanted["name"], PolicyDocument=wanted["policy"])
        return f"{wanted['role']}:{wanted['name']}"

    def read(self, identifier, state):
        self.api.get_role_policy(RoleName=state["role"], PolicyName=state["name"])
        return {}

    def update(self, identifier, old, new):
        self.create(new)

    def delete(self, identifier, state):
        self.api.delete_role_policy(RoleName=state["role"], PolicyName=state["name"])


class InstanceProfile(Resource):
    service = "iam"

    def create(self, wanted):
        self.api.create_instance_profile(InstanceProfileName=wanted["name"], Tags=tag_list(wanted["tags"]))
        self.api.add_role_to_instance_profile(InstanceProfileName=wanted["name"], RoleName=wanted["role"])
        return wanted["name"]

    def read(self, identifier, state):
        return {"arn": self.api.get_instance_profile(InstanceProfileName=identifier)["InstanceProfile"]["Arn"]}

    def retag(self, identifier, old, new):
        self.api.tag_instance_profile(InstanceProfileName=identifier, Tags=tag_list(new))
        if dropped := old.keys() - new.keys():
            self.api.untag_instance_profile(InstanceProfileName=identifier, TagKeys=list(dropped))

    def delete(self, identifier, state):
        self.api.remove_role_from_instance_profile(InstanceProfileName=identifier, RoleName=state["role"])
        self.api.delete_instance_profile(InstanceProfileName=identifier)


class ScheduleGroup(Resource):
    service, label = "scheduler", "schedule-group"

    def create(self, wanted):
        self.api.create_schedule_group(Name=wanted["name"], Tags=tag_list(wanted["tags"]))
        return wanted["name"]

    def read(self, identifier, state):
        return {"arn": self.api.get_schedule_group(Name=identifier)["Arn"]}

    def update(self, identifier, old, new):
        self.api.tag_resource(ResourceArn=old["arn"], Tags=tag_list(new["tags"]))
        if dropped := old["tags"].keys() - new["tags"].keys():
            self.api.untag_resource(ResourceArn=old["arn"], TagKeys=list(dropped))

    def delete(self, identifier, state):
        self.api.delete_schedule_group(Name=identifier)


class BucketObjectv2(Resource):
    service, in_place = "s3", ("tags", "content", "contentBase64")

    def create(self, wanted):
        body = wanted["content"].encode() if "content" in wanted else base64.b64decode(wanted["contentBase64"])
        self.api.put_object(**pick(wanted, "bucket", "key"), Body=body, Tagging=urlencode(wanted["tags"]))
        return f"{wanted['bucket']}/{wanted['key']}"

    def read(self, identifier, state):
        self.api.head_object(**pick(state, "bucket", "key"))
        return {}

    def update(self, identifier, old, new):
        self.create(new)

    def delete(self, identifier, state):
        self.api.delete_object(**pick(state, "bucket", "key"))


KINDS = {name: kind for name, kind in globals().items() if isinstance(kind, type) and issubclass(kind, Resource)}
