from moto.ec2.models.instance_types import INSTANCE_TYPES

from gpuherd.core.aws_catalog import TYPES
from gpuherd.core.backends.aws.bandwidth import BASELINE_GBPS


def test_each_type_has_the_baseline_that_aws_describes():
    assert set(BASELINE_GBPS) == set(TYPES)
    for name, gbps in BASELINE_GBPS.items():
        network = INSTANCE_TYPES[name]["NetworkInfo"]
        cards = sum(card["BaselineBandwidthInGbps"] for card in network["NetworkCards"])
        whole = network["NetworkPerformance"].split()[0]  # Several cards can share a lower limit.
        assert gbps == (min(cards, int(whole)) if whole.isdigit() else cards), name
