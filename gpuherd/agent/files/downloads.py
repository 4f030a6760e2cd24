"""An input from the web or S3, downloaded into blobs of its own and described by a manifest like an upload."""

from __future__ import annotations

import contextlib
import email.utils
import http.client
import os
import stat
import time
import urllib.error
import urllib.request
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypedDict

from ..protocol import manifest
from ..protocol.advice import fab
from ..protocol.errors import SetupError
from ..protocol.manifest import Entry, Manifest
from ..system import disk
from ..system.download import download
from .blobs import Blobs
from .choices import Choices


class Versions(TypedDict, total=False):
    """versions.json. A version is the digest of a manifest."""

    latest: str
    edition: str
    """What the server called the latest."""
    downloaded: float


class Download:
    """The caller holds the input's lock."""

    def __init__(self, cache: Blobs, name: str, key: str, addresses: dict[str, str]) -> None:
        self.cache, self.name, self.key, self.addresses = cache, name, key, addresses
        self._can_change = [key] == [manifest.digest(address.encode()) for address in addresses.values()]
        """A web input is named by its address alone. The key of one from S3 covers each object's ETag."""
        self._record = cache.root / "versions.json"
        self._versions = disk.read_record(self._record, Versions)
        self._incoming = cache.root / ".incoming"

    def obtain(self, choices: Choices, wanted: str = "") -> Manifest:
        """The `wanted` version, or else the one that the deploy has chosen, or else the source's present one."""
        wanted = wanted or choices.chosen(self.key)
        if not wanted:
            present = self._get("")
            wanted = choices.settle(self.key, present, self.cache if self._can_change else None)
            if wanted == present:
                return self.cache.entries(present)
        if self._can_change and not self._is_whole(wanted):
            choices.gather(self.key, wanted, self.cache)
        if (version := self._get(wanted)) != wanted:
            raise SetupError(
                f"Input {self.name} has changed: it was version {wanted}, and is now {version}.",
                f"To run on it as it is now: {fab('deploy', 'WORKLOAD')}",
                "input-changed",
            )
        return self.cache.entries(wanted)

    def _get(self, wanted: str) -> str:
        """The `wanted` version if the node has it, and else whichever the source has."""
        version, edition = wanted or self._versions.get("latest"), ""
        if self._can_change and not self._is_whole(wanted):
            version, edition = self._ask_source()
            if not version and disk.read_json(self._incoming / ".edition").get("edition") != (edition or None):
                disk.remove(self._incoming)
        if not (version and self._is_whole(version)):
            version = self._download(version, edition)
            self._versions.update({"latest": version, "edition": edition, "downloaded": time.time()})
            disk.write_json(self._record, self._versions)
        return version

    def _files(self, version: str | None) -> list[Entry]:
        with contextlib.suppress(SetupError):
            return [entry for entry in self.cache.entries(version) if entry.is_file] if version else []
        return []

    def _is_whole(self, version: str | None) -> bool:
        files = self._files(version)
        return bool(files) and all(self.cache.has(entry.content, entry.size) for entry in files)

    def _ask_source(self) -> tuple[str | None, str]:
        """The version on this node that is still good, if any, and what the server calls the one that it has."""
        (address,), latest = self.addresses.values(), self._versions.get("latest")
        try:
            edition = _edition_at(address)
        except (OSError, http.client.HTTPException) as error:
            refused = isinstance(error, urllib.error.HTTPError) and error.code < http.client.INTERNAL_SERVER_ERROR
            if refused or not self._is_whole(latest):
                return None, ""  # The download says what is wrong.
            day = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(self._versions["downloaded"]))
            print(
                f"Warning: input {self.name} cannot be reached ({getattr(error, 'reason', error)}), "
                f"so the job gets version {latest}, which was downloaded on {day}.",
                flush=True,
            )
            return latest, self._versions["edition"]
        return (latest if edition and edition == self._versions.get("edition") else None), edition

    def _download(self, version: str | None, edition: str) -> str:
        """Get what the node lacks of that version. A file is hashed while the next one arrives."""
        files = {entry.path: entry for entry in self._files(version) if self.cache.has(entry.content, entry.size)}
        self._incoming.mkdir(exist_ok=True)
        disk.write_json(self._incoming / ".edition", {"edition": edition})
        arrived: list[Future[Entry]] = []
        with ThreadPoolExecutor(2) as hashers:
            for path in sorted(self.addresses.keys() - files.keys()):
                if not (self._incoming / "files" / path).exists():
                    print(f"Downloading {path}", flush=True)
                    download(self.addresses[path], self._incoming / "files" / path, f"Input {self.name}")
                arrived.append(hashers.submit(self._describe, path))
        for each in arrived:
            entry = each.result()
            self.cache.adopt(str(self._incoming / "files" / entry.path), entry.content)
            files[entry.path] = entry
        disk.remove(self._incoming)
        above = {str(parent) for path in files for parent in list(Path(path).parents)[:-1]}
        entries = [*(Entry(path, "", 0, stat.S_IFDIR | 0o755, 0) for path in above), *files.values()]
        found = self.cache.add(manifest.pack(sorted(entries, key=lambda entry: entry.path.split("/"))))
        self.cache.sync()
        return found

    def _describe(self, path: str) -> Entry:
        file = f"{self._incoming}/files/{path}"
        return Entry(path, manifest.name_of(manifest.hash_file(file)), os.stat(file).st_size, stat.S_IFREG | 0o644, 0)


def _edition_at(address: str) -> str:
    """What tells this content at an address from any other. Empty if the server says nothing that does.

    It is asked with GET, since a signed address allows nothing else. The body is not read.
    """
    with urllib.request.urlopen(
        urllib.request.Request(address, headers={"User-Agent": "gpuherd"}), timeout=20
    ) as reply:
        tag, modified, now, size = map(reply.headers.get, ("ETag", "Last-Modified", "Date", "Content-Length"))
    if tag:
        return f"{tag} {modified} {size}"
    # A time has whole seconds, so a file that is younger than that may change again unnoticed.
    settled = email.utils.parsedate(modified) and email.utils.parsedate(modified) != email.utils.parsedate(now)
    return f"{modified} {size}" if settled else ""
