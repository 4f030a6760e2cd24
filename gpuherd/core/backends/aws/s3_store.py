"""A cluster's part of the S3 store, as its owner reads it."""

import time
from email.utils import parsedate_to_datetime
from typing import Any

from botocore.exceptions import BotoCoreError

from gpuherd.agent.protocol.store_records import Item
from gpuherd.core.backends.aws.account import Account, AwsError, ignoring
from gpuherd.core.backends.aws.bucket import FETCHED, split_address

_SIGNED_FOR = 6 * 3600


class Objects:
    def __init__(self, account: Account, address: str, account_id: str) -> None:
        name, prefix = split_address(address)
        self.account, self.prefix = account, f"{prefix}/"
        self.bucket = {"Bucket": name, "ExpectedBucketOwner": account_id}
        self._clock_error = 0.0

    def _call(self, operation: str, **arguments: Any) -> dict[str, Any]:
        reply = self.account.call("s3", operation, **self.bucket, **arguments)
        if date := reply["ResponseMetadata"]["HTTPHeaders"].get("date"):
            self._clock_error = time.time() - parsedate_to_datetime(date.partition("GMT")[0] + "GMT").timestamp()
        return reply

    def get(self, key: str) -> bytes | None:
        try:
            with ignoring("NoSuchKey"):
                return bytes(self._call("get_object", Key=self.prefix + key)["Body"].read())
        except BotoCoreError as error:
            raise AwsError(f"The download of {key} broke off: {error}", "Try again; it goes on from there.") from None
        return None

    def put(self, key: str, content: bytes) -> None:
        self._call("put_object", Key=self.prefix + key, Body=content)

    def delete(self, key: str) -> None:
        self._call("delete_object", Key=self.prefix + key)

    def mark_fetched(self, key: str) -> None:
        """The tag goes when the object is written again."""
        with ignoring("NoSuchKey"):
            self._call("put_object_tagging", Key=self.prefix + key, Tagging={"TagSet": [FETCHED]})

    def listing(self, prefix: str) -> dict[str, Item]:
        found: dict[str, Item] = {}
        more: dict[str, str] = {}
        with ignoring("NoSuchBucket"):
            while True:
                page = self._call("list_objects_v2", Prefix=self.prefix + prefix, **more)
                for item in page.get("Contents", ()):
                    found[item["Key"].removeprefix(self.prefix)] = Item(item["Size"], item["LastModified"].timestamp())
                if not page["IsTruncated"]:
                    break
                more = {"ContinuationToken": page["NextContinuationToken"]}
        return found

    def now(self) -> float:
        return time.time() - self._clock_error

    def address(self, key: str) -> str:
        wanted = {"Bucket": self.bucket["Bucket"], "Key": self.prefix + key}
        return str(self.account.client("s3").generate_presigned_url("get_object", wanted, _SIGNED_FOR))
