"""Fetch the well-known corpora, check them, and lay them out like a user's own folder."""

import hashlib
import html
import http.client
import re
import tarfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from harness.errors import UserError
from harness.files import locked, whole_file

LANGUAGES = ("en", "de")


@dataclass(frozen=True)
class Download:
    url: str
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


MULTI30K_URL = (
    "https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw"
)
MULTI30K = {
    name.replace("_2016_flickr", ""): Download(f"{MULTI30K_URL}/{name}", sha256)
    for name, sha256 in {
        "train.en.gz": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
        "train.de.gz": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
        "val.en.gz": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
        "val.de.gz": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
        "test_2016_flickr.en.gz": "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9",
        "test_2016_flickr.de.gz": "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8",
    }.items()
}

# Each archive, and for each split that it adds to, its English and its German member.
WMT16 = {
    Download(
        "http://www.statmt.org/wmt13/training-parallel-europarl-v7.tgz",
        "0224c7c710c8a063dfd893b0cc0830202d61f4c75c17eb8e31836103d27d96e7",
    ): {"train": ("training/europarl-v7.de-en.en", "training/europarl-v7.de-en.de")},
    Download(
        "http://www.statmt.org/wmt13/training-parallel-commoncrawl.tgz",
        "c7a74e2ea01ac6c920123108627e35278d4ccb5701e15428ffa34de86fa3a9e5",
    ): {"train": ("commoncrawl.de-en.en", "commoncrawl.de-en.de")},
    Download(
        "http://data.statmt.org/wmt16/translation-task/training-parallel-nc-v11.tgz",
        "cfe8ab047e05043476e498ee765c98e939c7b7d6d294e856344c84476b619d6a",
    ): {
        "train": (
            "training-parallel-nc-v11/news-commentary-v11.de-en.en",
            "training-parallel-nc-v11/news-commentary-v11.de-en.de",
        )
    },
    Download(
        "http://data.statmt.org/wmt19/translation-task/dev.tgz",
        "7a7deccf82ebb05ba508dba5eb21356492224e8f630ec4f992132b029b4b25e7",
    ): {
        "val": ("dev/newstest2015-ende-src.en.sgm", "dev/newstest2015-ende-ref.de.sgm"),
        "test": ("dev/newstest2016-ende-src.en.sgm", "dev/newstest2016-ende-ref.de.sgm"),
    },
}


def fetch_multi30k(folder: Path, mirror: str = "", timeout: float = 60) -> None:
    with locked(folder):
        for name, download in MULTI30K.items():
            fetch(download, folder / name, mirror, timeout)


def fetch_wmt16(folder: Path, mirror: str = "", timeout: float = 60) -> None:
    names = [f"{split}.{language}" for split in ("train", "val", "test") for language in LANGUAGES]
    with locked(folder):
        if all((folder / name).exists() for name in names):
            return
        for download in WMT16:
            fetch(download, folder / download.name, mirror, timeout)
        with ExitStack() as stack:
            files = {name: stack.enter_context(whole_file(folder / name)) for name in names}
            for download, splits in WMT16.items():
                print(f"Unpacking {download.name}", flush=True)
                archive = stack.enter_context(tarfile.open(folder / download.name))
                for split, members in splits.items():
                    for language, member in zip(LANGUAGES, members, strict=True):
                        files[f"{split}.{language}"].writelines(sentences(archive, member))
        for download in WMT16:
            (folder / download.name).unlink()


KNOWN = {"multi30k": fetch_multi30k, "wmt16": fetch_wmt16}


def sentences(archive: tarfile.TarFile, member: str) -> Iterator[bytes]:
    """The member's sentences, each with its line feed. An .sgm file holds them in <seg> elements."""
    found = {name.removeprefix("./"): name for name in archive.getnames()}
    file = archive.extractfile(found[member])
    assert file is not None
    for raw in file:
        line = raw.decode(errors="replace").removesuffix("\n")
        if not member.endswith(".sgm"):
            yield f"{line}\n".encode()
        elif segment := re.search(r"<seg\b[^>]*>(.*)</seg>", line):
            yield f"{html.unescape(segment[1])}\n".encode()


def fetch(download: Download, path: Path, mirror: str, timeout: float) -> None:
    if path.exists():
        return
    url = f"{mirror.rstrip('/')}/{download.name}" if mirror else download.url
    remedy = "Try again, set DATA_MIRROR to a server that has the file, or set DATA to a folder of your own."
    print(f"Downloading {url}", flush=True)
    digest, reported = hashlib.sha256(), time.monotonic()
    with whole_file(path) as file:
        try:
            with urllib.request.urlopen(url, timeout=timeout) as response:
                while chunk := response.read(1 << 20):
                    file.write(chunk)
                    digest.update(chunk)
                    if time.monotonic() - reported > 10:
                        print(f"  {file.tell() / 1e6:,.0f} MB so far", flush=True)
                        reported = time.monotonic()
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise UserError(f"Could not download {url}: {error}. {remedy}") from error
        if digest.hexdigest() != download.sha256:
            raise UserError(f"{url} has SHA-256 {digest.hexdigest()}, not {download.sha256}. {remedy}")
