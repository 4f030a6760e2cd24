"""Fetch a file over HTTP, going on after a broken connection."""

from __future__ import annotations

import contextlib
import http.client
import os
import re
import time
import urllib.error
import urllib.request
from pathlib import Path

from ..protocol import frames
from ..protocol.advice import fab
from ..protocol.errors import DISK_FULL, SetupError, explain
from . import disk

EXPIRED = "The download address has expired; it lasts no longer than the AWS login that signed it."
SIGN_ANEW = f"Nothing is lost. Log in again if need be, and run: {fab('resume')}"


def has_expired(error: BaseException) -> bool:
    """Whether S3 refused a signed address for its age or its session's."""
    if isinstance(error, urllib.error.HTTPError) and error.code in (400, 403):
        with contextlib.suppress(OSError, http.client.HTTPException):
            return bool(re.search(b"ExpiredToken|Request has expired", error.read(4096)))
    return False


def download(address: str, target: Path, purpose: str) -> None:
    """Fetch an address to a file.

    `target` appears only once it is whole. Errors leave out the query, which can hold a signature.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    part = target.with_name(f".{target.name}.part")
    complaint: object = ""
    for pause in (0, 1, 3):
        time.sleep(pause)
        try:
            _transfer(address, part, purpose)
        except urllib.error.HTTPError as error:
            complaint = f"HTTP {error.code} {error.reason}"
            if has_expired(error):
                raise SetupError(f"{purpose}: {EXPIRED}", SIGN_ANEW) from None
            if error.code == http.client.REQUESTED_RANGE_NOT_SATISFIABLE:
                part.unlink()
            elif error.code < http.client.INTERNAL_SERVER_ERROR:
                break
        except (OSError, http.client.HTTPException) as error:
            if isinstance(error, OSError) and explain(error).code == DISK_FULL.code:
                raise
            complaint = getattr(error, "reason", error)
        else:
            os.replace(part, target)
            disk.remove(part.with_suffix(".json"))
            return
    raise SetupError(
        f"{purpose}: cannot download {address.partition('?')[0]}: {complaint}.",
        "Check the address, and that the node can reach it.",
    )


def _transfer(address: str, part: Path, purpose: str) -> None:
    headers = {"User-Agent": "gpuherd"}
    edition = disk.read_json(part.with_suffix(".json")).get("edition")
    if edition and part.exists():  # With If-Range, a file that has changed meanwhile is sent from its start.
        headers.update({"Range": f"bytes={part.stat().st_size}-", "If-Range": edition})
    with urllib.request.urlopen(urllib.request.Request(address, headers=headers), timeout=60) as reply:
        size, received = int(reply.headers.get("Content-Length", 0)), 0
        disk.need_space(part.parent, size, purpose)
        with part.open("ab" if reply.status == http.client.PARTIAL_CONTENT else "wb") as file:
            edition = reply.headers.get("ETag") or reply.headers.get("Last-Modified")
            disk.write_json(part.with_suffix(".json"), {"edition": edition})
            due = time.monotonic() + 10
            for data in iter(lambda: reply.read(frames.CHUNK), b""):
                received += file.write(data)
                if time.monotonic() > due:
                    due += 10
                    print(
                        f"{received / 1e6:,.0f} MB" + (f" of {size / 1e6:,.0f} MB" if size else ""),
                        flush=True,
                    )
    if received < size:
        raise ConnectionError("the connection broke")
