"""The calls of the Pulumi provider are held against the same policy in tests/infra/aws.

So are calls whose names are computed, in the tests that make them.
"""

import ast
import json

from tests.rehearsal.policy import POLICY, uncovered
from tests.rig import REPO

# Where a permission is not named like its call.
PERMISSIONS = {
    "s3:GetBucketLifecycleConfiguration": "s3:GetLifecycleConfiguration",
    "s3:PutBucketLifecycleConfiguration": "s3:PutLifecycleConfiguration",
    "s3:PutBucketEncryption": "s3:PutEncryptionConfiguration",
    "s3:PutPublicAccessBlock": "s3:PutBucketPublicAccessBlock",
    "s3:ListObjectsV2": "s3:ListBucket",
    "s3:HeadObject": "s3:GetObject",
    "s3:DeleteObjects": "s3:DeleteObject",
}
SOURCES = [path for folder in ("gpuherd/core", "infra", "provision") for path in (REPO / folder).rglob("*.py")]


def calls_in_the_source(account):
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())):
            callee = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
            if callee.endswith(("account.call", "account.pages")) and all(
                isinstance(argument, ast.Constant) for argument in node.args[:2]
            ):
                service, operation = (ast.literal_eval(argument) for argument in node.args[:2])
                name = account.client(service).meta.method_to_api_mapping[operation]
                action = f"{service.replace('-', '')}:{name}"
                yield PERMISSIONS.get(action, action)


def test_the_policy_covers_every_call_in_the_source(account):
    calls = set(calls_in_the_source(account))
    assert {"pricing:GetProducts", "ec2:StopInstances", "s3:ListBucket"} <= calls
    assert uncovered(calls) == set()
    assert uncovered({"iam:CreateUser"}) == {"iam:CreateUser"}


def test_no_call_goes_round_the_account_class():
    """Inputs from S3 are in the user's own buckets, which no policy of ours can name."""
    assert {path.name for path in SOURCES if "import boto3" in path.read_text()} == {"account.py", "inputs.py"}


def test_the_policy_fits_in_one_managed_policy():
    assert len(json.dumps(POLICY, separators=(",", ":"))) <= 6144
