import hashlib
import json
import tomllib
from datetime import UTC, datetime, timedelta

import pytest

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.core.backends.aws.account import Account, remedy_for
from gpuherd.core.backends.aws.planning.preflight import checklist
from gpuherd.core.spec import ClusterSpec
from tests.rehearsal.cloud import USER_KEY
from tests.rehearsal.policy import ADMINISTRATOR
from tests.rig import REPO


@pytest.fixture
def profiles(cloud, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return (tmp_path / "config").write_text


def test_a_profile_from_aws_login_works_with_what_gpuherd_depends_on(profiles, tmp_path, monkeypatch):
    needs = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]["dependencies"]
    assert any(need.startswith("boto3[crt]") for need in needs)
    session = "arn:aws:iam::123456789012:user/moto"
    profiles(f"[profile lab]\nlogin_session = {session}\n")
    monkeypatch.setenv("AWS_LOGIN_CACHE_DIRECTORY", str(tmp_path))
    with pytest.raises(HerdError, match="Run: aws login"):
        _ = Account(profile="lab").identity
    expires = (datetime.now(UTC) + timedelta(hours=2)).isoformat()
    keys = {"accessKeyId": USER_KEY, "secretAccessKey": "s", "sessionToken": "t", "accountId": "123456789012"}
    token = {"accessToken": keys | {"expiresAt": expires}, "refreshToken": "r", "dpopKey": "k", "clientId": "c"}
    (tmp_path / f"{hashlib.sha256(session.encode()).hexdigest()}.json").write_text(json.dumps(token))
    assert Account(profile="lab").identity.arn == session


def test_what_pulumi_or_a_node_cannot_use_is_refused_before_any_call(profiles, cloud):
    profiles("[profile lab]\nrole_arn = arn:aws:iam::123456789012:role/a\nmfa_serial = b\nsource_profile = default\n")
    [check] = checklist(ClusterSpec(), None, "lab")
    assert check.status == "fail" and "aws configure export-credentials --profile lab" in check.remedy
    [check] = checklist(ClusterSpec(region="eusc-de-east-1"), None)
    assert check.status == "fail" and "partition" in check.detail
    assert cloud.calls() == []


def test_an_explicit_deny_is_shown_in_aws_s_words_and_not_blamed_on_our_policy(cloud, account):
    deny = {"Effect": "Deny", "Action": "ec2:DescribeVpcs", "Resource": "*"}
    cloud.arrange(organisation={**ADMINISTRATOR, "Statement": [*ADMINISTRATOR["Statement"], deny]})
    with pytest.raises(HerdError, match="with an explicit deny in a service control policy") as raised:
        account.call("ec2", "describe_vpcs")
    assert "administrator" in raised.value.remedy and "iam-policy" not in str(raised.value)
    with pytest.raises(HerdError, match=r"(?s)no identity-based policy allows.*docs/iam-policy\.json"):
        account.call("iam", "get_role", RoleName="admin")
    assert len(cloud.refusals()) == 2


def test_an_expired_session_asks_for_a_new_login(cloud, account):
    cloud.arrange(users={USER_KEY: {"seconds": 3600}})
    cloud.advance(3600)
    with pytest.raises(HerdError, match="Run: aws login"):
        account.call("ec2", "describe_vpcs")


@pytest.mark.parametrize(
    "reason", ["Client.InternalError: Client error on launch", "Client.InvalidKMSKey.InvalidState"]
)
def test_a_node_that_dies_at_launch_points_to_the_disk_s_key(reason):
    assert "kms:CreateGrant" in remedy_for(f"unexpected state 'shutting-down', wanted 'running'. last error: {reason}")
