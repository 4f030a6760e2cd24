from datetime import datetime

import pytest
from botocore.stub import Stubber

from gpuherd.core.backends.aws.planning import quota
from gpuherd.core.backends.aws.planning.quota import Pool, QuotaStanding, Request


@pytest.fixture
def service(account):
    with Stubber(account.client("service-quotas")) as stub:
        yield stub
        stub.assert_no_pending_responses()


@pytest.mark.parametrize(
    ("name", "spot", "code"),
    [
        ("g4dn.xlarge", False, "L-DB2E81BA"),
        ("gr6.4xlarge", True, "L-3819A6DF"),
        ("p5en.48xlarge", False, "L-417A185B"),
        ("p6-b200.48xlarge", True, "L-7212CCBC"),
        ("t3.micro", False, "L-1216C47A"),
        ("trn1.2xlarge", False, None),
    ],
)
def test_each_family_has_its_quota_code(name, spot, code):
    assert getattr(quota.pool_of(name, spot), "code", None) == code


def test_a_quota_that_was_never_changed_is_the_default(account, service):
    service.add_client_error("get_service_quota", "NoSuchResourceException")
    service.add_response("get_aws_default_service_quota", {"Quota": {"Value": 0.0}})
    assert quota.limit(account, "ec2", "L-DB2E81BA") == 0


def test_an_open_request_is_found_on_any_page(account, service):
    operation = "list_requested_service_quota_change_history_by_quota"
    denied = {"DesiredValue": 64.0, "Status": "DENIED", "Created": datetime(2026, 12, 2)}
    waiting = {"DesiredValue": 8.0, "Status": "CASE_OPENED", "Created": datetime(2026, 12, 1)}
    service.add_response(operation, {"RequestedQuotas": [denied], "NextToken": "more"})
    service.add_response(operation, {"RequestedQuotas": [waiting]})
    assert str(quota.latest_request(account, Pool("G", False))) == "8 vCPUs asked on 2026-12-01: case opened"


@pytest.mark.parametrize(
    ("limit", "earlier", "files", "expected"),
    [
        (0, None, True, "Asked for 12"),
        (0, Request(12, "DENIED", ""), True, "Asked for 12"),
        (0, Request(4, "PENDING", ""), False, "ask again for 12"),
        (0, Request(12, "APPROVED", ""), False, "has yet to take effect"),
        (12, None, False, "is enough"),
    ],
)
def test_the_new_total_is_requested_only_when_it_would_help(account, service, limit, earlier, files, expected):
    if files:
        wanted = {"ServiceCode": "ec2", "QuotaCode": "L-3819A6DF", "DesiredValue": 12.0}
        service.add_response("request_service_quota_increase", {}, wanted)
    assert expected in quota.request_increase(account, QuotaStanding(Pool("G", True), limit, 4, 8, earlier))


def test_a_request_filed_a_moment_ago_is_no_error(account, service):
    service.add_client_error("request_service_quota_increase", "ResourceAlreadyExistsException")
    assert "already open" in quota.request_increase(account, QuotaStanding(Pool("G", False), 0, 0, 4))
