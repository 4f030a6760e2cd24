"""Examples as token ids, with the tokens of the answers marked."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from examples import Example
from harness.errors import check_left_out
from harness.files import cached, write_json
from numpy.typing import NDArray
from splits import Splits, fingerprint
from template import Tokenizer, render

VERSION = 2
CHUNK = 1000


@dataclass(frozen=True)
class Tokens:
    """Examples end to end."""

    ids: NDArray[np.int32]
    is_answer: NDArray[np.bool_]
    ends: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: int) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        part = slice(self.ends[index - 1] if index else 0, self.ends[index])
        return self.ids[part], self.is_answer[part]

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.ends, prepend=0)


@dataclass(frozen=True)
class Limit:
    """The most tokens that an example may have."""

    tokens: int
    asked: bool = False  # MAX_LENGTH set it, and not the model


@dataclass(frozen=True)
class Dataset:
    train: Tokens
    val: Tokens
    truncated: int
    left_out: int  # since the cut left nothing of an answer

    @property
    def longest(self) -> int:
        return int(max(self.train.lengths.max(initial=0), self.val.lengths.max()))

    def notes(self) -> list[str]:
        counts = {"Examples that lose their end": self.truncated, "Examples with no answer in reach": self.left_out}
        return [f"{what}: {count:,}" for what, count in counts.items() if count]


def tokenized(
    examples: list[Example], tokenizer: Tokenizer
) -> Iterator[tuple[Example, NDArray[np.int32], NDArray[np.bool_]]]:
    for start in range(0, len(examples), CHUNK):
        chunk = examples[start : start + CHUNK]
        lessons = [(example, text, spans) for example in chunk for text, spans in render(example, tokenizer)]
        texts = [text for _, text, _ in lessons]
        encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for (example, _, spans), ids, offsets in zip(
            lessons, encoded["input_ids"], encoded["offset_mapping"], strict=True
        ):
            last_characters = np.array([end for _, end in offsets])
            is_answer = np.any([(first < last_characters) & (last_characters <= end) for first, end in spans], axis=0)
            yield example, np.array(ids, np.int32), is_answer


def encode(examples: list[Example], tokenizer: Tokenizer, limit: Limit, counts: Counter[str]) -> Tokens:
    """Plain text that is too long goes on in further pieces. A chat is cut, but only a trace may be lost so."""
    all_ids, marks, lost, total = [np.zeros(0, np.int32)], [np.zeros(0, bool)], [], 0
    for example, ids, is_answer in tokenized(examples, tokenizer):
        total += 1
        is_text = isinstance(example.content, str)
        # A piece's first token is not predicted, so it is the last of the piece before.
        for start in range(0, max(1, len(ids) - 1), limit.tokens - 1) if is_text else [0]:
            piece = slice(start, start + limit.tokens)
            learnt = np.concatenate([[False], is_answer[piece][1:]])
            if learnt.any():
                all_ids.append(ids[piece])
                marks.append(learnt)
            cut = len(ids) > limit.tokens and not is_text
            counts["truncated"] += bool(cut and learnt.any())
            counts["left_out"] += not learnt.any()
            if not learnt.any() or (cut and not limit.asked):
                lost.append((len(ids), example.place))
    if lost:
        length, place = max(lost)
        if limit.asked:
            problem, remedy = f"have no answer within the {limit.tokens:,} tokens of MAX_LENGTH", "Leave that empty"
        else:
            problem = f"are longer than the {limit.tokens:,} tokens that the model takes"
            remedy = f"Choose a MODEL that takes more, cut their ends with MAX_LENGTH={limit.tokens}"
        check_left_out(len(lost), total, f"examples {problem}", f"{place} has {length:,}. {remedy}, or shorten them.")
    ends = np.cumsum([len(ids) for ids in all_ids[1:]], dtype=np.int64)
    return Tokens(np.concatenate(all_ids), np.concatenate(marks), ends)


def open_dataset(splits: Splits, tokenizer: Tokenizer, limit: Limit, cache: Path) -> Dataset:
    """Encode once on each node."""
    recipe = [vars(limit), tokenizer.chat_template, tokenizer.eos_token, tokenizer.backend_tokenizer.to_str()]
    key = hashlib.sha256(json.dumps([fingerprint(splits.train, splits.val), recipe]).encode()).hexdigest()[:16]

    def fill(folder: Path) -> None:
        counts = Counter(truncated=0, left_out=0)
        for split, examples in ("train", splits.train), ("val", splits.val):
            for name, array in vars(encode(examples, tokenizer, limit, counts)).items():
                np.save(folder / f"{split}-{name}.npy", array)
        write_json(folder / "counts.json", counts)

    folder = cached(cache / f"tokens-v{VERSION}-{key}", fill)
    train, val = (
        Tokens(*(np.load(folder / f"{split}-{name}.npy", mmap_mode="r") for name in ("ids", "is_answer", "ends")))
        for split in ("train", "val")
    )
    counts = json.loads((folder / "counts.json").read_text())
    return Dataset(train, val, counts["truncated"], counts["left_out"])
