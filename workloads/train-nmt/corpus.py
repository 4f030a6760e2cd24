"""Parallel text: find the files, read them a line at a time, and check them."""

import gzip
import hashlib
import json
import unicodedata
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import download
from harness.errors import UserError, check_left_out
from harness.files import locked, whole_file
from harness.options import suggest
from settings import Settings

SPLITS = ("train", "val", "test")
CHECKS = 2  # the version of what `survey` asks of a corpus


@dataclass(frozen=True)
class Corpus:
    files: dict[str, tuple[Path, Path]]
    train_pairs: int
    fingerprint: str  # of the training text, whatever its place or compression

    def pairs(self, split: str) -> Iterator[tuple[str, str]]:
        return read_pairs(*self.files[split])


def open_corpus(settings: Settings) -> Corpus:
    folder = locate(settings)
    source, target = settings.languages
    files = {split: (find(folder, f"{split}.{source}"), find(folder, f"{split}.{target}")) for split in SPLITS}

    # Checking millions of lines takes a while, so the outcome is kept until a file changes.
    stats = [(path.resolve(), path.stat()) for both in files.values() for path in both]
    stamp = repr((CHECKS, [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]))
    record = settings.cache / "checked" / f"{hashlib.sha256(stamp.encode()).hexdigest()[:16]}.json"
    with locked(record.parent):
        if not record.exists():
            print(f"Checking the corpus in {folder}", flush=True)
            surveys = {split: survey(*files[split]) for split in SPLITS}
            with whole_file(record) as file:
                file.write(json.dumps(surveys["train"]).encode())
    return Corpus(files, *json.loads(record.read_text()))


def locate(settings: Settings) -> Path:
    name = settings.data.lower()
    if name in download.KNOWN:
        if set(settings.languages) != set(download.LANGUAGES):
            raise UserError(
                f"DATA={name} has en and de only. For {' to '.join(settings.languages)}, "
                "give a folder of your own: --input DATA=FOLDER"
            )
        download.KNOWN[name](settings.cache / name, settings.mirror)
        return settings.cache / name
    folder = Path(settings.data).expanduser()
    if not folder.is_dir():
        raise UserError(
            f"DATA is {settings.data!r}, which is not multi30k, wmt16 or a folder on this node."
            f"{suggest(name, list(download.KNOWN))} To upload a folder, use: --input DATA=FOLDER"
        )
    return folder


def find(folder: Path, name: str) -> Path:
    found = [path for path in (folder / name, folder / f"{name}.gz") if path.is_file()]
    if len(found) == 2:
        raise UserError(f"{folder} has both {name} and {name}.gz. Remove one.")
    if not found:
        present = ", ".join(sorted(path.name for path in folder.iterdir())[:12]) or "nothing"
        raise UserError(
            f"{folder} has no {name} or {name}.gz; it holds {present}. It needs train, val and test "
            "files that end in SOURCE_LANG and in TARGET_LANG."
        )
    return found[0]


def survey(source: Path, target: Path) -> tuple[int, str]:
    """Count the pairs that have text on both sides, and hash them."""
    count, halves, digest = 0, 0, hashlib.sha256()
    for left, right in read_pairs(source, target):
        if left and right:
            count += 1
            digest.update(f"{left}\t{right}\n".encode())
        elif left or right:
            halves += 1
    if count == 0:
        raise UserError(f"{source} and {target} hold no pair of sentences. Put one sentence on each line.")
    if source.name.startswith("train."):  # the other splits are scored whole
        what = f"sentences in {source} and {target} face an empty line"
        check_left_out(halves, count + halves, what, "Translate them, or delete those lines from both files.")
    return count, digest.hexdigest()[:16]


def read_pairs(source: Path, target: Path) -> Iterator[tuple[str, str]]:
    """Empty lines keep their place, since it aligns the two files. Those at the end are dropped."""
    blanks = 0
    for left, right in zip_longest(read_lines(source), read_lines(target)):
        if not left and not right:
            blanks += 1
            continue
        if left is None or right is None:
            counts = [sum(1 for _ in read_lines(path)) for path in (source, target)]
            raise UserError(
                f"{source} has {counts[0]:,} lines but {target} has {counts[1]:,}. "
                "Line N of one must translate line N of the other; look for stray or missing lines."
            )
        yield from [("", "")] * blanks
        blanks = 0
        yield left, right


def read_lines(path: Path) -> Iterator[str]:
    """Lines split on LF alone: a CR or U+2028 inside a sentence must not shift the rest."""
    try:
        with path.open("rb") as plain:
            stream = gzip.GzipFile(fileobj=plain) if plain.peek(2).startswith(b"\x1f\x8b") else plain
            for number, raw in enumerate(stream, start=1):
                try:
                    line = raw.decode("utf-8")
                except UnicodeDecodeError:
                    raise not_utf8(path, number) from None
                if "\0" in line:
                    raise not_utf8(path, number)
                if number == 1 and not line.endswith("\n") and "\r" in line.strip():
                    raise UserError(f"{path} ends its lines with CR alone. Save it with LF or CRLF.")
                yield tidy(line)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Could not read {path}: {error}. Replace it with a whole, readable copy.") from error


def not_utf8(path: Path, number: int) -> UserError:
    return UserError(
        f"Line {number:,} of {path} is not UTF-8 text. Save the file as UTF-8, "
        "for example with: iconv -f ITS_ENCODING -t UTF-8"
    )


def tidy(line: str) -> str:
    # Joined files have byte-order marks inside; DOS tools end a file with Ctrl-Z.
    words = line.replace("\ufeff", "").replace("\x1a", "").split()
    return unicodedata.normalize("NFC", " ".join(words))
