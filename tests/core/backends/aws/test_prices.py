"""moto has no price list, so these use botocore's stubs, which hold requests and replies to the API's model."""

import json

import pytest
from botocore.stub import ANY, Stubber

from gpuherd.core.backends.aws import prices
from gpuherd.core.backends.aws.account import Account


def product(name, dollars):
    term = {"priceDimensions": {"A.B.C": {"pricePerUnit": {"USD": dollars}}}}
    return json.dumps({"product": {"attributes": {"instanceType": name}}, "terms": {"OnDemand": {"A.B": term}}})


@pytest.fixture
def price_list(account):
    with Stubber(account.client("pricing", "us-east-1")) as stub:
        yield stub
        stub.assert_no_pending_responses()


def test_live_prices_are_paged_sorted_filtered_and_kept_for_a_day(account, price_list, monkeypatch):
    first = [product("g6e.12xlarge", "9.5"), product("g5.12xlarge", "11.25"), product("g4dn.12xlarge", "1")]
    price_list.add_response("get_products", {"PriceList": first, "NextToken": "more"})
    price_list.add_response(
        "get_products",
        {"PriceList": [product("g6.12xlarge", "4.5"), product("p5.48xlarge", "0.0000")]},
        {"ServiceCode": "AmazonEC2", "Filters": ANY, "NextToken": "more"},
    )
    offers, source = prices.gpu_offers(account, gpus=4, gpu_memory_gb=24)
    assert source == prices.LIVE
    assert [(offer.machine.name, offer.hourly_usd) for offer in offers[:3]] == [
        ("g6.12xlarge", 4.5),
        ("g6e.12xlarge", 9.5),
        ("g5.12xlarge", 11.25),
    ]
    assert offers[0].spot_usd == pytest.approx(0.4 * 4.6016, abs=1e-4)
    by_name = {offer.machine.name: offer for offer in offers}
    assert by_name["p5.48xlarge"].hourly_usd is None and "p3dn.24xlarge" not in by_name
    assert prices.gpu_offers(account, 4, 24) == (offers, source)

    monkeypatch.setattr(prices, "_CACHE_SECONDS", 0)
    price_list.add_client_error("get_products", "AccessDeniedException")
    assert prices.gpu_offers(account, 4, 24)[1] == prices.TABLE


def test_a_live_price_beats_the_table_and_a_price_of_zero_does_not(account, price_list):
    price_list.add_response("get_products", {"PriceList": [product("g5.xlarge", "1.1")]})
    price_list.add_response("get_products", {"PriceList": [product("g6.xlarge", "0.00")]})
    assert prices.list_price(account, "g5.xlarge") == (1.1, prices.LIVE)
    assert prices.list_price(account, "g6.xlarge") == (0.8048, prices.TABLE)


def test_the_table_is_raised_in_a_dearer_region_and_says_so(cloud):
    price, source = prices.list_price(Account("sa-east-1"), "g4dn.xlarge")
    assert price == 0.526 * 1.75 and "times 1.75" in source
