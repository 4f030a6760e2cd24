"""Download, format and encode text into shards, once. `python corpus.py` does only that."""

import hashlib
import io
import json
import os
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import sentencepiece
from harness.errors import UserError, check_left_out
from harness.files import cached, downloaded
from numpy.typing import NDArray
from settings import Settings

Shard = NDArray[np.uint16]

VERSION = 1
UNK, CLS, SEP, MASK, FIRST_PIECE = range(5)
WIKITEXT = {name: f"https://wikitext.smerity.com/{name}-raw-v1.zip" for name in ("wikitext-2", "wikitext-103")}
SUFFIXES = (".txt", ".md", ".raw", ".tokens")
# These hold text too, in forms that are not read.
UNREAD_SUFFIXES = (
    *(".json", ".jsonl", ".csv", ".tsv", ".parquet", ".xml", ".html", ".rst", ".tex", ".text"),
    *(".pdf", ".doc", ".docx", ".epub", ".gz", ".bz2", ".xz", ".zst"),
)
BIG_CORPUS_BYTES = 50_000_000
VOCABULARY_SAMPLE_BYTES = 30_000_000
SHARD_TOKENS = 2**25
MIN_TOKENS = 1024  # for training and for validation: two of the longest sequences


@dataclass(frozen=True)
class Corpus:
    train: list[Shard]
    val: list[Shard]
    vocabulary: bytes  # a SentencePiece model
    pieces: int
    big: bool
    fingerprint: str


def fetch_wikitext(url: str, mirror: str, folder: Path) -> None:
    """Keep the prose: drop the headings, and undo WikiText's escapes, as in `1 @,@ 000`."""
    with downloaded(url, mirror, folder) as file, zipfile.ZipFile(file) as archive:
        for split in ("train", "valid"):
            (member,) = (name for name in archive.namelist() if name.endswith(f"/wiki.{split}.raw"))
            with (folder / f"{split}.txt").open("wb") as text, archive.open(member) as lines:
                text.writelines(re.sub(rb" @(.)@ ", rb"\1", line) for line in lines if not line.startswith(b" = "))


def find_files(place: Path) -> tuple[list[Path], list[Path]]:
    """The files to train on and those to validate on, told apart by their names or their folders'."""
    if place.is_file():
        return [place], []
    if not place.is_dir():
        raise UserError(f"DATA is {str(place)!r}. Use {', '.join(WIKITEXT)} or a folder: --input DATA=FOLDER.")
    splits: dict[str, list[Path]] = {"train": [], "val": [], "test": [], "": []}
    unread = []
    for path in sorted(Path(folder, name) for folder, _, names in os.walk(place, followlinks=True) for name in names):
        name = path.relative_to(place).as_posix().lower()
        if not path.is_file() or re.search(r"(^|/)\.", name):
            continue
        if name.endswith(UNREAD_SUFFIXES):
            unread.append(path)
        elif name.endswith(SUFFIXES):
            label = re.search(r"(?:^|[./])(train|test|val)(?:id|idation|ing)?(?:[-_]?\d+)?[./]", name)
            splits[label[1] if label else ""].append(path)
    # A test file is kept back only where another file is called train.
    train = (splits["train"] or splits["test"]) + splits[""]
    if not train:
        raise UserError(f"{place} holds no text to train on. Add files whose names end in {', '.join(SUFFIXES)}.")
    if unread:
        what = f"bytes are in files that cannot be read, such as {unread[0].name}"
        check_left_out(size_of(unread), size_of(unread + train), what, "Convert those to .txt, or move them away.")
    return train, splits["val"]


def size_of(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def read_lines(paths: list[Path]) -> Iterator[str]:
    for path in paths:
        with path.open(encoding="utf-8-sig") as file:
            try:
                while line := file.readline(10_000):  # a whole book may be one line
                    if "\0" in line:
                        raise UnicodeError
                    if line := line.strip():
                        yield line
            except UnicodeError:
                raise UserError(
                    f"{path} is not UTF-8 text. Convert it (iconv -f ENCODING -t utf-8) or remove it."
                ) from None


def learn_vocabulary(paths: list[Path], size: int) -> bytes:
    """BPE on an even sample. It involves no chance, so nodes with the same text learn the same pieces."""
    every = 1 + size_of(paths) // VOCABULARY_SAMPLE_BYTES
    sample = list(islice(read_lines(paths), 0, None, every))
    if not sample:
        raise UserError(f"There is no text in {paths[0]} or beside it. Add some, or set DATA to another folder.")
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sample),
            model_writer=model,
            model_type="bpe",
            vocab_size=size,
            hard_vocab_limit=False,
            max_sentence_length=40_000,
            normalization_rule_name="nmt_nfkc_cf",  # uncased
            bos_id=-1,
            eos_id=-1,
            control_symbols=["[CLS]", "[SEP]", "[MASK]"],
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"Could not learn {size} pieces from this text. Raise VOCAB_SIZE or add text. ({error})"
        ) from error
    return model.getvalue()


def write_shards(paths: list[Path], vocabulary: bytes, folder: Path, split: str) -> str:
    """Stream the text into files of 16-bit ids, and return their digest."""
    encoder = sentencepiece.SentencePieceProcessor(model_proto=vocabulary)
    lines, digest, written = read_lines(paths), hashlib.sha256(), 0
    while chunk := list(islice(lines, 2_000)):
        ids = np.array([token for line in encoder.encode(chunk) for token in line], "<u2").tobytes()
        if ids:
            with (folder / f"{split}-{written // SHARD_TOKENS:05}.u16").open("ab") as shard:
                shard.write(ids)
        digest.update(ids)
        written += len(ids) // 2
    return digest.hexdigest()


def open_shards(folder: Path, split: str) -> list[Shard]:
    """As plain arrays over the mapped files, which are sliced several times faster than a memmap."""
    return [np.asarray(np.memmap(path, "<u2", "r")) for path in sorted(folder.glob(f"{split}-*.u16"))]


def open_corpus(settings: Settings) -> Corpus:
    place = Path(settings.data).expanduser()
    if url := WIKITEXT.get(name := settings.data.lower()):
        place = cached(settings.cache / name, lambda folder: fetch_wikitext(url, settings.mirror, folder))
    train_files, val_files = find_files(place)
    big = size_of(train_files) >= BIG_CORPUS_BYTES
    vocab_size = settings.vocab_size or (30_528 if big else 8_192)
    key = hashlib.sha256(f"{vocab_size} {len(train_files)}".encode())
    for path in train_files + val_files:
        with path.open("rb") as file:
            while block := file.read(2**20):
                key.update(block)
            key.update(f"{file.tell()}".encode())

    def encode(folder: Path) -> None:
        for use, files in (("training", train_files), ("validation", val_files)):
            if files:
                more = f" and {len(files) - 3:,} more" if len(files) > 3 else ""
                print(f"For {use}: {', '.join(repr(path.name) for path in files[:3])}{more}")
        print("Learning a vocabulary and encoding the text", flush=True)
        vocabulary = learn_vocabulary(train_files, vocab_size)
        (folder / "vocabulary.model").write_bytes(vocabulary)
        digest = write_shards(train_files, vocabulary, folder, "train")
        write_shards(val_files, vocabulary, folder, "val")
        (folder / "index.json").write_text(json.dumps({"version": VERSION, "fingerprint": digest[:16]}))

    folder = cached(settings.cache / f"shards-v{VERSION}-{key.hexdigest()[:16]}", encode)
    train, val = open_shards(folder, "train"), open_shards(folder, "val")
    if train and not val_files:  # hold out the end of the first shard
        cut = max(0, len(train[0]) - max(MIN_TOKENS, len(train[0]) // 50))
        train[0], val = train[0][:cut], [train[0][cut:]]
    for use, shards in (("train", train), ("validate", val)):
        if (tokens := sum(map(len, shards))) < MIN_TOKENS:
            raise UserError(f"{place} has {tokens} tokens to {use} on, and {MIN_TOKENS:,} are needed. Add more text.")
    vocabulary = (folder / "vocabulary.model").read_bytes()
    pieces = len(sentencepiece.SentencePieceProcessor(model_proto=vocabulary))
    return Corpus(train, val, vocabulary, pieces, big, json.loads((folder / "index.json").read_text())["fingerprint"])


if __name__ == "__main__":
    open_corpus(Settings())
