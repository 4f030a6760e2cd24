import pytest

from gpuherd.agent.protocol.errors import ConfigError
from gpuherd.core.backends.aws import prices
from gpuherd.core.backends.aws.planning import quota, regions
from gpuherd.core.backends.aws.planning.preflight import Preflight
from gpuherd.core.spec import ClusterSpec
from tests.rehearsal.fixtures import launch, node_labels

G_QUOTA = "L-DB2E81BA"


def choice(account, own=None, **config):
    """The type, if the cluster can be rented, and what is said of it."""
    result = Preflight(account, ClusterSpec.from_config(config), own)
    said = [f"{each.detail} {each.remedy}" for each in result.checks if each.name == "gpu" or each.status != "ok"]
    return result.plan and result.plan.machine.name, "\n".join(said)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"gpu": "V100"}, "Choose from: T4, A10G, L4, L40S, A100, H100, H200"),
        ({"gpu": "A100:0"}, "Write 1 to 8, like A100:8"),
        ({"gpu": "L4:"}, "Write 1 to 8"),
        ({"gpu": "L4", "instanceType": "g6.xlarge"}, "cannot both be set"),
        ({"fallbackRegions": "oregon"}, "like us-west-2,eu-west-1"),
        ({"fallbackRegions": "us-west-2", "zone": "us-east-1a"}, "zone holds in one region only"),
        ({"permissionsBoundary": "boundary"}, "write a policy's ARN"),
    ],
)
def test_a_wrong_key_says_what_is_right(config, expected):
    with pytest.raises(ConfigError, match=expected):
        ClusterSpec.from_config(config)


def test_the_cheapest_type_that_has_the_gpus_is_chosen(account):
    for config, expected in [
        ({"gpu": "l4"}, "g6.xlarge"),
        ({"gpu": " a100 : 8 "}, "p4d.24xlarge"),
        ({"gpu": "T4:2"}, "g4dn.12xlarge"),
        ({"gpu": "a10g", "efa": "true"}, "g5.8xlarge"),
        ({"gpu": "L4", "preset": "bert"}, "g6.xlarge"),
    ]:
        name, said = choice(account, **config)
        assert name == expected and f"{expected} is the cheapest type with" in said
    assert choice(account, gpu="T4:8", zone="us-east-1e")[1].startswith("No instance type has 8 or more T4 in")


def test_a_slice_of_a_gpu_is_never_chosen_and_quota_comes_before_price(cloud, account):
    cloud.arrange(prices={"us-east-1": {"g6f.large": 0.2, "g6.2xlarge": 0.5, "g6.xlarge": 0.8}})
    assert choice(account, gpu="L4")[0] == "g6.2xlarge"
    assert "GRID driver" in choice(account, instanceType="g6f.large")[1]
    cloud.arrange(quotas={G_QUOTA: 4})
    name, said = choice(account, gpu="L4")
    assert name == "g6.xlarge" and "your quota has room for (g6.2xlarge would cost less)" in said
    cloud.arrange(quotas={G_QUOTA: 0})
    name, said = choice(account, gpu="L4")
    assert name is None and "g6.2xlarge x 1 needs 8 vCPUs" in said and "fab quota --request" in said
    assert list(quota.needs_of(account, ClusterSpec(gpu="L4")).values()) == [8]


def test_the_choice_is_kept_until_another_gpu_is_asked_for(cloud, account):
    launch(cloud, "g6.2xlarge", node_labels(asked="L4:1"))
    name, said = choice(account, "own-1", gpu="L4", nodes=2)
    assert (name, said.strip()) == ("g6.2xlarge", "The nodes stay g6.2xlarge, which was chosen for gpu L4:1.")
    name, said = choice(account, "own-1", gpu="A10G")
    assert name == "g5.xlarge" and "restarts the nodes" in said


def test_regions_are_compared_by_price_and_by_quota(cloud, account):
    cloud.arrange(
        regions=["us-east-1", "eu-west-1", "sa-east-1"],
        prices={"us-east-1": {"p4d.24xlarge": 22}, "eu-west-1": {"p4d.24xlarge": 20}},
        quotas={G_QUOTA: 0, f"eu-west-1 {G_QUOTA}": 8},
    )
    found = [each for each in regions.offers(account, 1, 0, "A100") if each.offer.machine.name == "p4d.24xlarge"]
    assert [(each.region, each.offer.hourly_usd, each.source) for each in found] == [
        ("eu-west-1", 20, prices.LIVE),
        ("us-east-1", 22, prices.LIVE),
        ("sa-east-1", None, prices.TABLE),
    ]
    rooms = regions.rooms(account, ClusterSpec(gpu="T4", nodes=2), None)
    assert [(room.region, room.needed, room.can_launch) for room in rooms] == [
        ("eu-west-1", 8, True),
        ("sa-east-1", 8, False),
        ("us-east-1", 8, False),
    ]
