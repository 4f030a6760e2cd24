import pytest

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.core import aws_catalog
from gpuherd.core.backends.aws.account import Identity
from gpuherd.core.backends.aws.instances import describe_types
from gpuherd.core.spec import ClusterSpec


def test_the_table_agrees_with_the_copy_of_ec2s_descriptions_in_moto(account):
    assert describe_types(account, *aws_catalog.TYPES) == aws_catalog.TYPES
    assert [aws_catalog.TYPES[f"{name}.xlarge"].gpu_memory_gb for name in ("g4dn", "g5", "g6e")] == [16, 24, 48]


def test_no_type_that_ec2_knows_is_refused_for_its_name(account):
    shape = account.client("ec2").meta.service_model.shape_for("InstanceType")
    assert [aws_catalog.check_type_name(name) for name in shape.enum] == shape.enum


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"instanceType": "g5.xlarg"}, "Did you mean g5.xlarge?"),
        ({"instanceType": "g5.xlarg", "backend": "local"}, "Did you mean g5.xlarge?"),
        ({"instanceType": "H100"}, "fab prices"),
        ({"fallbackTypes": "g5.xlarge, g6xlarge"}, "Did you mean g6.xlarge?"),
        ({"ami": "pytorh"}, "Did you mean pytorch?"),
        ({"preset": "brt"}, "Did you mean bert?"),
        ({"allowFrom": "203.0.113.7/0"}, "write IPv4 addresses or ranges"),
        ({"allowFrom": "2001:db8::1"}, "write IPv4 addresses or ranges"),
        ({"tags": "gpuherd:owner=me"}, "reserved"),
        ({"tags": "team=a&b"}, "letters, digits"),
    ],
)
def test_bad_aws_settings_are_refused_before_aws_is_asked(config, expected):
    with pytest.raises(HerdError) as refusal:
        ClusterSpec.from_config(config)
    assert expected in str(refusal.value)


@pytest.mark.parametrize(
    ("caller", "owner"),
    [
        ("user/ada,l", "user/ada_l"),
        ("assumed-role/Lab/ada@example.edu", "assumed-role/Lab/ada@example.edu"),
        ("assumed-role/Lab/botocore-session-1798000000", "assumed-role/Lab"),
    ],
)
def test_the_owner_is_a_valid_tag_that_outlasts_a_login(caller, owner):
    assert Identity("1", f"arn:aws:sts::1:{caller}").owner == owner
