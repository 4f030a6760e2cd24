"""As much of an AWS client as a node needs: its metadata, signed requests and S3 objects."""

from __future__ import annotations

import functools
import hashlib
import hmac
import http.client
import json
import os
import ssl
import time
import urllib.error
import urllib.request
from datetime import datetime
from email.utils import mktime_tz, parsedate_tz
from typing import Callable, Mapping, NamedTuple
from urllib.parse import quote, urlencode, urlsplit
from xml.etree import ElementTree

from ..protocol.store_records import Item

METADATA_URL = "http://169.254.169.254"
_S3_XML = "{http://s3.amazonaws.com/doc/2006-03-01/}"
_CONTENT_TYPES = {"s3": "application/octet-stream", "scheduler": "application/json"}
"""The other services take a form. S3 would keep that as an object's type."""
_CREDENTIALS_SECONDS = 120  # EC2 offers new ones at least five minutes before the old expire.


class Credentials(NamedTuple):
    key_id: str
    secret: str
    token: str


@functools.lru_cache(maxsize=None)
def _opener() -> urllib.request.OpenerDirector:
    """The HTTP opener. Made once, since loading the certificates takes longer than a request."""
    secure = urllib.request.HTTPSHandler(context=ssl.create_default_context())
    return urllib.request.build_opener(urllib.request.ProxyHandler({}), secure)


def _send(
    method: str,
    url: str,
    headers: Mapping[str, str],
    body: bytes | None,
    timeout: float,
    dated: Callable[[str | None], object] = lambda date: None,
) -> bytes:
    """Make one request.

    Raises OSError, of which urllib's HTTPError is a kind. `dated` is given the reply's Date header.
    """
    request = urllib.request.Request(url, body, dict(headers), method=method)
    try:
        with _opener().open(request, timeout=timeout) as reply:
            dated(reply.headers["Date"])
            return bytes(reply.read())
    except urllib.error.HTTPError as error:
        dated(error.headers["Date"])
        raise
    except http.client.HTTPException as error:
        raise OSError(f"{url} broke off: {error!r}") from error


def metadata(path: str) -> str | None:
    """An IMDSv2 item such as `instance-id`, or None where there is none."""
    root = (os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT") or METADATA_URL).rstrip("/")
    token = _send("PUT", f"{root}/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"}, None, 5)
    try:
        return _send(
            "GET", f"{root}/latest/meta-data/{path}", {"X-aws-ec2-metadata-token": token.decode()}, None, 5
        ).decode()
    except urllib.error.HTTPError as error:
        if error.code == 404:
            return None
        raise


def signed_headers(
    credentials: Credentials, region: str, service: str, method: str, url: str, body: bytes, now: float
) -> dict[str, str]:
    """Signature Version 4. The URL's path and query must be percent-encoded already."""
    parts = urlsplit(url)
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now))
    digest = hashlib.sha256(body).hexdigest()
    headers = {  # In the sorted order that the signature needs.
        "host": parts.netloc,
        "x-amz-content-sha256": digest,
        "x-amz-date": stamp,
        "x-amz-security-token": credentials.token,
    }
    path = parts.path if service == "s3" else quote(parts.path)  # All but S3 sign the path encoded twice.
    query = "&".join(sorted(parts.query.split("&"), key=lambda pair: pair.split("=")))
    lines, names = "".join(f"{name}:{value}\n" for name, value in headers.items()), ";".join(headers)
    canonical = "\n".join([method, path or "/", query, lines, names, digest])
    scope = [stamp[:8], region, service, "aws4_request"]
    text = "\n".join(["AWS4-HMAC-SHA256", stamp, "/".join(scope), hashlib.sha256(canonical.encode()).hexdigest()])
    signature = f"AWS4{credentials.secret}".encode()
    for part in [*scope, text]:
        signature = hmac.digest(signature, part.encode(), "sha256")
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={credentials.key_id}/{'/'.join(scope)}, "
        f"SignedHeaders={names}, Signature={signature.hex()}"
    )
    return headers


class Client:
    """Requests to AWS in the instance role's name."""

    def __init__(self, region: str) -> None:
        self.region = region
        self._cached: tuple[float, Credentials] | None = None
        self._epoch = time.time() - time.monotonic()

    def now(self) -> float:
        """AWS's time, as of its last reply. The node's own clock may jump, and AWS refuses a signature that is off."""
        return self._epoch + time.monotonic()

    def _set_clock(self, date: str | None) -> None:
        if parsed := parsedate_tz(date):
            self._epoch = mktime_tz(parsed) - time.monotonic()

    def _credentials(self) -> Credentials:
        if self._cached is None or time.monotonic() - self._cached[0] > _CREDENTIALS_SECONDS:
            role = metadata("iam/security-credentials/")
            text = role and metadata(f"iam/security-credentials/{role}")
            if not text:
                raise OSError("the instance has no role")
            given = json.loads(text)
            self._cached = (
                time.monotonic(),
                Credentials(given["AccessKeyId"], given["SecretAccessKey"], given["Token"]),
            )
        return self._cached[1]

    def request(self, service: str, method: str, path: str, body: bytes | None = None, timeout: float = 30) -> bytes:
        domain = "amazonaws.com.cn" if self.region.startswith("cn-") else "amazonaws.com"
        url = (os.environ.get("AWS_ENDPOINT_URL") or f"https://{service}.{self.region}.{domain}").rstrip("/") + path
        headers = signed_headers(self._credentials(), self.region, service, method, url, body or b"", self.now())
        headers["content-type"] = _CONTENT_TYPES.get(service, "application/x-www-form-urlencoded")
        return _send(method, url, headers, body, timeout, self._set_clock)

    def query(self, service: str, form: Mapping[str, str], timeout: float = 30) -> bytes:
        """A call to EC2 or Auto Scaling, which answer in XML."""
        return self.request(service, "POST", "/", urlencode(form).encode(), timeout)


class S3Store:
    """The objects under `s3://BUCKET/PREFIX`. Keys are relative to the prefix."""

    def __init__(self, client: Client, address: str) -> None:
        self.client = client
        self.bucket, _, prefix = address[len("s3://") :].partition("/")
        self.prefix = prefix.rstrip("/") + "/"

    def _path(self, key: str) -> str:
        return quote(f"/{self.bucket}/{self.prefix}{key}")

    def get(self, key: str) -> bytes | None:
        try:
            return self.client.request("s3", "GET", self._path(key))
        except urllib.error.HTTPError as error:
            # To a role that may not list the whole bucket, S3 can report a missing key as forbidden.
            if error.code == 404 or (error.code == 403 and key not in self.keys(key)):
                return None
            raise

    def put(self, key: str, content: bytes) -> None:
        self.client.request("s3", "PUT", self._path(key), content)

    def delete(self, key: str) -> None:
        self.client.request("s3", "DELETE", self._path(key))

    def now(self) -> float:
        return self.client.now()

    def keys(self, start: str) -> list[str]:
        return list(self.listing(start))

    def listing(self, prefix: str) -> dict[str, Item]:
        found = {}
        query = f"/{self.bucket}?list-type=2&prefix={quote(self.prefix + prefix, safe='')}"
        more = ""
        while True:
            page = ElementTree.fromstring(self.client.request("s3", "GET", query + more))
            for item in page.iter(f"{_S3_XML}Contents"):
                key, size, modified = (item.findtext(_S3_XML + name, "") for name in ("Key", "Size", "LastModified"))
                moment = datetime.fromisoformat(f"{modified[:19]}+00:00").timestamp()
                found[key[len(self.prefix) :]] = Item(int(size), moment)
            token = page.findtext(f"{_S3_XML}NextContinuationToken")
            if not token:
                return found
            more = f"&continuation-token={quote(token, safe='')}"
