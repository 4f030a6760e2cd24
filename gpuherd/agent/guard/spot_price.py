"""What an EC2 spot node has cost an hour, from AWS's history of prices."""

from __future__ import annotations

import time
from xml.etree import ElementTree

from ..store.aws_client import Client, metadata

_EC2_XML = "{http://ec2.amazonaws.com/doc/2016-11-15/}"


def highest_since(client: Client, extras_hourly_usd: float, since: float) -> float | None:
    """This instance's highest price since then, with its disk and address. The history begins with the one in force."""
    question = {
        "Action": "DescribeSpotPriceHistory",
        "Version": "2016-11-15",
        "InstanceType.1": metadata("instance-type") or "",
        "AvailabilityZone": metadata("placement/availability-zone") or "",
        "ProductDescription.1": "Linux/UNIX",
        "StartTime": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(since)),
    }
    answer = ElementTree.fromstring(client.query("ec2", question))
    prices = [float(price.text) for price in answer.iter(f"{_EC2_XML}spotPrice") if price.text]
    return max(prices) + extras_hourly_usd if prices else None
