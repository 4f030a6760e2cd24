"""The caller's AWS account in one region. Every AWS call goes through here, and fails as a HerdError."""

import copy
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import boto3
from botocore import exceptions
from botocore.config import Config
from botocore.parsers import ResponseParserError

from gpuherd.agent.protocol.advice import fab, set_config
from gpuherd.agent.protocol.errors import ConfigError, HerdError
from gpuherd.core.aws_catalog import REGION_NAME
from gpuherd.core.errors import suggest

DEFAULT_REGION = "us-east-1"
_PARTITIONS = ("aws", "aws-us-gov", "aws-cn")
_PATIENCE = Config(connect_timeout=5, read_timeout=30, retries={"mode": "standard", "total_max_attempts": 3})
# Left to itself, boto3 signs download addresses in a way that newer buckets refuse.
_S3 = _PATIENCE.merge(Config(signature_version="s3v4", s3={"addressing_style": "path"}, max_pool_connections=64))

_PAUSES = (0.5, 1, 2, 4, 8, 15, 30, 30, 30)
_LOG_IN = "Run: aws login (or aws sso login, or aws configure), or set AWS_PROFILE."
_DENIED = {"AccessDenied", "AccessDeniedException", "UnauthorizedOperation", "403"}
REMEDIES = {
    **dict.fromkeys(_DENIED, "Ask for the permissions in docs/iam-policy.json."),
    **dict.fromkeys(("ExpiredToken", "ExpiredTokenException", "RequestExpired"), _LOG_IN),
    **dict.fromkeys(
        ("AuthFailure", "InvalidClientTokenId", "SignatureDoesNotMatch", "UnrecognizedClientException"),
        f"Check this machine's clock, and that the region is enabled for the account. {_LOG_IN}",
    ),
    "InsufficientInstanceCapacity": "The zone is sold out of this type. Try again in a few minutes.",
    "VcpuLimitExceeded": f"Run: {fab('quota', request=True)}",
    "MaxSpotInstanceCountExceeded": f"Run: {fab('quota', request=True)}",
    "PendingVerification": "AWS is still reviewing the account. Wait for its email, or ask AWS Support.",
    "OptInRequired": "Finish activating the account in the AWS console; it needs a payment method.",
    "VpcLimitExceeded": f"Delete an unused VPC, or run: {set_config('subnetId', 'SUBNET')}",
    **dict.fromkeys(
        ("Client.InternalError", "InvalidKMSKey"),
        "If the account encrypts disks with a KMS key of its own, ask for kms:CreateGrant, kms:Decrypt, "
        "kms:DescribeKey, kms:GenerateDataKeyWithoutPlaintext and kms:ReEncrypt* on that key.",
    ),
}
_OVERRULED = re.compile("explicit deny|service control policy|permissions boundary|session policy")


def remedy_for(complaint: str) -> str:
    """For the first error code that we know in what AWS or Pulumi's provider said. Empty if there is none."""
    if _OVERRULED.search(complaint):
        return "A rule of the account forbids this, and no added permission overrides it. Ask its administrator."
    return next((text for code, text in REMEDIES.items() if re.search(rf"\b{code}([:).]| - )", complaint)), "")


class AwsError(HerdError):
    """AWS refused a call, or could not be asked. `code` is AWS's own, where it gave one."""

    code = "aws"

    @property
    def denied(self) -> bool:
        return self.code in _DENIED


@dataclass(frozen=True)
class Identity:
    account_id: str
    arn: str

    @property
    def partition(self) -> str:
        return self.arn.split(":")[1]

    @property
    def owner(self) -> str:
        """Who the caller is, the same from one login to the next, and fit for a tag."""
        name = re.sub(r"/(botocore-session-|aws-go-sdk-)\d+$", "", self.arn.split(":", 5)[5])
        return re.sub(r"[^\w.:/=+@-]", "_", name)


class Account:
    def __init__(self, region: str | None = None, profile: str | None = None) -> None:
        self.profile = profile
        with _plainly("read the AWS profile"):
            self._session = boto3.Session(profile_name=profile)
            # boto3 reads only AWS_DEFAULT_REGION, where the AWS CLI and Pulumi prefer AWS_REGION.
            self.region: str = region or os.environ.get("AWS_REGION") or self._session.region_name or DEFAULT_REGION
        if not re.fullmatch(REGION_NAME, self.region):
            raise self.unknown_region()
        self._clients: dict[tuple[str, str], Any] = {}
        self._lock = threading.Lock()

    def in_region(self, region: str) -> "Account":
        """The same login and connections, with another default region."""
        other = copy.copy(self)
        other.region = region
        return other

    def enabled_regions(self) -> list[str]:
        described = self.call("ec2", "describe_regions")["Regions"]
        return sorted(each["RegionName"] for each in described if each.get("OptInStatus") != "not-opted-in")

    @property
    def partition(self) -> str:
        try:
            return str(self._session.get_partition_for_region(self.region))
        except exceptions.UnknownRegionError:
            return "aws"

    def check_usable(self) -> None:
        """Refuse, without a call, what boto3 can work with but Pulumi or a node cannot."""
        if self.partition not in _PARTITIONS:
            raise ConfigError(f"Nodes cannot reach the store in {self.region}'s partition.", "Choose another region.")
        with _plainly("read the AWS profile"):
            settings = self._session._session.get_scoped_config()
        in_use = self.profile or not os.environ.get("AWS_ACCESS_KEY_ID")
        if in_use and {"mfa_serial", "role_arn"} <= settings.keys():
            raise ConfigError(
                f"The profile {self._session.profile_name} asks for an MFA code, which Pulumi cannot do.",
                f'Unset aws:profile and AWS_PROFILE, and run: eval "$(aws configure export-credentials '
                f'--profile {self._session.profile_name} --format env)"',
            )

    def known_regions(self) -> list[str]:
        return [region for part in _PARTITIONS for region in self._session.get_available_regions("ec2", part)]

    def unknown_region(self) -> HerdError:
        return HerdError(
            f"There is no AWS region {self.region!r}.",
            f"{suggest(self.region, self.known_regions())} Change it with: {set_config('region', 'REGION')}",
        )

    def client(self, service: str, region: str | None = None) -> Any:
        key = (service, region or self.region)
        with self._lock:  # Clients may be shared between threads, but not made in two at once.
            if key not in self._clients:
                self._clients[key] = self._session.client(*key, config=_S3 if service == "s3" else _PATIENCE)
            return self._clients[key]

    def call(self, service: str, operation: str, region: str | None = None, /, **arguments: Any) -> dict[str, Any]:
        with _plainly(_action(service, operation)):
            reply: dict[str, Any] = getattr(self.client(service, region), operation)(**arguments)
        return reply

    def pages(
        self, service: str, operation: str, key: str, region: str | None = None, /, **arguments: Any
    ) -> list[Any]:
        """The items under `key`, from every page."""
        with _plainly(_action(service, operation)):
            replies = self.client(service, region).get_paginator(operation).paginate(**arguments)
            return [item for reply in replies for item in reply.get(key, [])]

    @cached_property
    def identity(self) -> Identity:
        reply = self.call("sts", "get_caller_identity")
        return Identity(reply["Account"], reply["Arn"])

    def must_be(self, account_id: str) -> None:
        if (actual := self.identity.account_id) != account_id:
            raise HerdError(
                f"The cluster is in account {account_id}; these credentials are for {actual}.",
                "Set AWS_PROFILE to a profile of the cluster's account.",
            )

    @property
    def stand_in(self) -> str | None:
        """The address that answers for EC2, if that is not AWS's own."""
        with _plainly("find the EC2 endpoint"):
            url: str = self.client("ec2").meta.endpoint_url
        genuine = (urlsplit(url).hostname or "").endswith((".amazonaws.com", ".amazonaws.com.cn", ".api.aws"))
        return None if genuine else url


@contextmanager
def ignoring(*codes: str) -> Iterator[None]:
    """As `contextlib.suppress`, for AWS's errors with these codes."""
    try:
        yield
    except AwsError as error:
        if error.code not in codes:
            raise


def patiently(call: Callable[[], object], *passing: str) -> None:
    """Repeat a call for up to two minutes while it fails with a code that passes, but that boto3 does not retry."""
    for pause in _PAUSES:
        with ignoring(*passing):
            call()
            return
        time.sleep(pause * random.uniform(0.5, 1))  # Or a class that started together would collide again.
    call()


def filters(wanted: dict[str, str | list[str]]) -> list[dict[str, Any]]:
    """EC2's `Filters` argument."""
    return [{"Name": name, "Values": [value] if isinstance(value, str) else value} for name, value in wanted.items()]


def _action(service: str, operation: str) -> str:
    return f"call {service}:{operation.title().replace('_', '')}"


@contextmanager
def _plainly(aim: str) -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        problem = error.response.get("Error", {})
        code, words = problem.get("Code", ""), problem.get("Message", "").partition(" Encoded authorization")[0]
        cause = f"No permission to {aim}. AWS says: {words}" if code in _DENIED else f"Could not {aim}: {code}: {words}"
        raise AwsError(cause, remedy_for(f"{code}: {words}"), code) from None
    except exceptions.NoCredentialsError:
        raise AwsError(
            "No AWS credentials were found.",
            f"{_LOG_IN} To try gpuherd without an account: {set_config('backend', 'local')}",
            "no-credentials",
        ) from None
    except exceptions.ProfileNotFound as error:
        raise AwsError(
            f"Could not {aim}: {error}", "Correct aws:profile or AWS_PROFILE, or run: aws configure"
        ) from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError, ResponseParserError) as error:
        raise AwsError(f"Could not {aim}: {error}", "Check the network and the region.") from None
    except exceptions.BotoCoreError as error:
        raise AwsError(f"Could not {aim}: {error}", _LOG_IN) from None
