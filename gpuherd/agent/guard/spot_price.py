"""What an EC2 spot node has cost an hour, from AWS's history of prices."""

from __future__ import annotations

import time
from xml.etree import ElementTree

from ..store.aws_client import Client, metadata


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
    prices: list[float] = []
    while True:
        page = ElementTree.fromstring(client.query("ec2", question))
        prices += [float(price.text) for price in page.findall(".//{*}spotPrice") if price.text]
        if not (token := page.findtext("{*}nextToken")):
            return max(prices) + extras_hourly_usd if prices else None
        question["NextToken"] = token
