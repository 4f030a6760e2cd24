"""Who signed a request, and whether IAM lets them make it."""

import json
import re
import time
from fnmatch import fnmatch

from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from moto.iam import iam_backends

from tests.rehearsal import permissions
from tests.rehearsal.cloud import ACCOUNT_ID, USER_KEY
from tests.rehearsal.policy import NEEDS_NO_PERMISSION, POLICY, Evaluator
from tests.rehearsal.world import WORLD

NODE = Credentials("node", "node-secret")
"""Its session token is the id of the instance."""


def signature_holds(call):
    """moto believes any signature. The agent makes its own, so botocore makes them again to compare."""
    request = call.request
    names, claimed = re.search(r"SignedHeaders=(\S+), Signature=(\w+)", request.headers["Authorization"]).groups()
    headers = {name: request.headers[name] for name in names.split(";")}
    copied = AWSRequest(request.method, f"http://{request.host}{request.environ['RAW_URI']}", headers, call.body)
    copied.context["timestamp"] = headers["x-amz-date"]
    signer = (S3SigV4Auth if call.service == "s3" else SigV4Auth)(NODE, call.service, call.region)
    return claimed == signer.signature(signer.string_to_sign(copied, signer.canonical_request(copied)), copied)


def user(key):
    """None for the key with which tests look and arrange."""
    given = WORLD.settings["users"].get(key, {} if key == USER_KEY else None)
    if given is None:
        return None
    given.setdefault("since", time.time())
    found = {"name": "moto", "account": ACCOUNT_ID, "policies": [POLICY], "seconds": float("inf"), **given}
    return found | {"arn": f"arn:aws:iam::{found['account']}:user/{found['name']}"}


class Iam:
    """Unless it is `enforcing`, everybody is an administrator, but for the setting `denied`."""

    def __init__(self, enforcing):
        self.evaluator = Evaluator() if enforcing else None
        self.refusals = []

    def refusal(self, call):
        if call.key == USER_KEY and any(fnmatch(call.action, denied) for denied in WORLD.settings["denied"]):
            return "You are not authorized to perform this operation."
        if not self.evaluator or call.action in NEEDS_NO_PERMISSION:
            return ""
        if caller := user(call.key):
            keys = {"aws:username": caller["name"], "aws:RequestedRegion": call.region}
            return self._judge(caller["arn"], caller["policies"], None, keys, permissions.needs(call))
        if call.key == NODE.access_key:
            instance = call.ec2.get_instance_by_id(call.request.headers["X-Amz-Security-Token"])
            if role := permissions.role_of_profile(call.iam, getattr(instance, "profile_name", None)):
                return self._judge_role(role, permissions.needs(call))
        return ""

    def role_may(self, arn, action, resource, tags):
        needs = [(action, [(resource, permissions.resource_tags(tags))])]
        return not (self.evaluator and self._judge_role(iam_backends[ACCOUNT_ID]["aws"].get_role_by_arn(arn), needs))

    def _judge_role(self, role, needs):
        boundary = iam_backends[ACCOUNT_ID]["aws"].managed_policies.get(role.permissions_boundary_arn)
        keys = {f"aws:PrincipalTag/{key}": value for key, value in permissions.role_tags(role).items()}
        policies = [json.loads(text) for text in role.policies.values()]
        return self._judge(role.arn, policies, boundary and json.loads(boundary.versions[-1].document), keys, needs)

    def _judge(self, principal, policies, boundary, keys, needs):
        for action, resources in needs:
            resources = [(arn, own | keys) for arn, own in resources]
            organisation = WORLD.settings["organisation"]
            if why := self.evaluator.refusal(principal, policies, action, resources, boundary, organisation):
                self.refusals.append(why)
                return why
        return ""
