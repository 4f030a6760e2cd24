"""Where a job's inputs come from: the caller's disk, the node's own, S3 or the web."""

import os
import posixpath
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from gpuherd.agent.protocol import manifest
from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import WorkloadError
from gpuherd.agent.protocol.records import InputSource
from gpuherd.core.errors import suggest

from ..progress import QUIET, Sink
from .scan import Tree, scan_input

AwsProfile = Callable[[], str | None]
"""Asked only where an input is in S3, since the answer comes from Pulumi."""
_SIGNED_FOR = 7 * 86400
"""The longest that S3 allows."""


@dataclass(frozen=True)
class Input:
    source: InputSource
    tree: Tree | None = None
    addresses: dict[str, str] = field(default_factory=dict)
    """What to download, by relative path. An address can hold a signature, so it is never stored."""


def resolve(name: str, place: str, workload: Path, sink: Sink = QUIET, profile: AwsProfile = lambda: None) -> Input:
    if place.startswith("node:"):
        path = place.removeprefix("node:")
        if not path.startswith(("/", "~")):
            raise WorkloadError(f"Input {name}: {place} is not an absolute path.", "Write node:/path or node:~/path.")
        return Input({"kind": "node", "path": path})
    if place.startswith("job:"):
        job, _, path = place.removeprefix("job:").partition("/")
        return Input({"kind": "job", "job": job, "path": path.rstrip("/")})
    if place.startswith("s3://"):
        return _from_s3(name, place, profile(), sink)
    if place.startswith(("https://", "http://")):
        member = posixpath.basename(unquote(urlsplit(place).path)).strip(".") or "download"
        return Input(
            {"kind": "download", "key": manifest.digest(place.encode()), "member": member}, None, {member: place}
        )
    if not place.startswith("/"):
        raise WorkloadError(
            f"Input {name}: cannot fetch {place}.", "Give a path, node:/path, job:ID, s3:// or https://."
        )
    return _from_disk(name, Path(place), workload, sink)


def inside(place: str, workload: Path) -> str:
    """The relative path of an input that lies in the workload's folder, or has a link at its top.

    It travels once, as an input.
    """
    path = Path(place)
    if path.is_relative_to(workload):
        return path.relative_to(workload).as_posix() if path != workload else ""
    links = (each for each in workload.glob("*") if each.is_symlink())
    return next((link.name for link in links if os.path.realpath(link) == place), "")


def public(place: str) -> str:
    """Without the parts of an address that may be credentials."""
    if not place.startswith(("https://", "http://")):
        return place
    parts = urlsplit(place)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()


def _from_disk(name: str, path: Path, workload: Path, sink: Sink) -> Input:
    if not path.exists():
        nearby = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = found if (found := suggest(path.name, nearby)).startswith("Did") else "Check the path."
        raise WorkloadError(f"Input {name}: there is no {path}.", f"{hint} For data on the node, write node:/path.")
    tree = scan_input(path, sink)
    source: InputSource = {"kind": "upload", "key": tree.entries.digest, "member": "" if path.is_dir() else path.name}
    return Input({**source, "inside": inside(str(path), workload)}, tree)


def _from_s3(name: str, place: str, profile: str | None, sink: Sink) -> Input:
    """An input from S3. Signed here, so that the node needs no rights."""
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    bucket, _, key = place.removeprefix("s3://").partition("/")
    config = Config(signature_version="s3v4", connect_timeout=10, retries={"max_attempts": 2})
    try:
        session = boto3.Session(profile_name=profile)
        s3 = session.client("s3", config=config)
        pages = list(s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key))
        # A signature is good in one region only.
        region = pages[0]["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
        # By default boto3 signs for the global host, which S3 refuses for newer regions and for new buckets.
        regional = config.merge(Config(s3={"addressing_style": "path"}))
        s3 = session.client("s3", region_name=region or s3.meta.region_name, config=regional)
    except (BotoCoreError, ClientError) as error:
        raise WorkloadError(
            f"Input {name}: cannot list {place}: {error}", f"This has to work: aws s3 ls {place}"
        ) from None
    objects = {item["Key"]: item["ETag"] for page in pages for item in page.get("Contents", ())}
    folder, member = f"{key.rstrip('/')}/".lstrip("/"), ""
    if key in objects and not key.endswith("/"):
        member = posixpath.basename(key)
        paths = {member: key}
    else:
        paths = {each[len(folder) :]: each for each in objects if each.startswith(folder) and not each.endswith("/")}
    if not paths:
        raise WorkloadError(f"Input {name}: there is nothing at {place}.", f"Look with: aws s3 ls s3://{bucket}/")
    for path in paths:
        if path.startswith("/") or ".." in path.split("/"):
            raise WorkloadError(
                f"Input {name}: the key {paths[path]!r} cannot be a file's name.", "Rename that object."
            )
    if session.get_credentials().token:
        sink.warn(
            f"Input {name} can be downloaded only while your AWS login lasts, often an hour. "
            f"If the job starts later than that, it fails; then run: {fab('resume', job='JOB')}"
        )
    identity = manifest.digest(repr([place, [(each, objects[each]) for each in paths.values()]]).encode())
    addresses = {
        path: s3.generate_presigned_url("get_object", {"Bucket": bucket, "Key": each}, _SIGNED_FOR)
        for path, each in paths.items()
    }
    return Input({"kind": "download", "key": identity, "member": member}, None, addresses)
