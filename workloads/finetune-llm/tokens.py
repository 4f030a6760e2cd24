"""Examples as token ids, through the model's own chat template, with the tokens of the answers marked."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np
from examples import Example, Message
from harness.errors import UserError
from harness.files import cached, write_json
from jinja2 import TemplateError
from numpy.typing import NDArray

Tokenizer = Any  # transformers picks its class
Span = tuple[int, int]  # of characters

VERSION = 1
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
class Dataset:
    train: Tokens
    val: Tokens
    truncated: int
    left_out: int  # since the cut left nothing of an answer
    fingerprint: str

    @property
    def longest(self) -> int:
        return int(max(self.train.lengths.max(), self.val.lengths.max()))


def render_chat(chat: list[Message], tools: Any, tokenizer: Tokenizer) -> Iterator[tuple[str, list[Span]]]:
    """The text of a chat and the places of its answers, each with its end-of-turn mark.

    Some templates write an earlier answer differently once more turns follow, such as without its reasoning.
    That answer becomes an example of its own, so that it is learnt as the model would write it.
    """

    def render(turns: int, prompting: bool = False) -> str:
        options = {"tools": tools, "tokenize": False, "add_generation_prompt": prompting}
        return str(tokenizer.apply_chat_template(chat[:turns], **options))

    answers = [turn for turn, message in enumerate(chat) if message["role"] == "assistant"]
    whole, spans = render(answers[-1] + 1), []
    for turn in answers:
        through = render(turn + 1)
        span = len(commonprefix([render(turn, prompting=True), through])), len(through)  # noqa: RUF071
        if whole.startswith(through):
            spans.append(span)
        else:
            yield through, [span]
    yield whole, spans


def render(example: Example, tokenizer: Tokenizer) -> list[tuple[str, list[Span]]]:
    content = example.content
    if isinstance(content, str):
        prompt, answer = "", content
    elif tokenizer.chat_template:
        try:
            return list(render_chat(content, example.tools, tokenizer))
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(f"{example.place} does not fit the model's chat template: {error}. Mend it.") from None
    elif [message["role"] for message in content] == ["user", "assistant"]:
        prompt, answer = content[0]["content"] + "\n", content[1]["content"]
    else:
        raise UserError(
            f"{example.place} is a chat, and the model has no chat template. "
            "Choose its instruction-tuned version, or give one prompt and one completion."
        )
    # A template writes the special tokens itself. Here they are the tokenizer's own opening, and an end.
    opening = tokenizer.bos_token if tokenizer.encode("a")[0] == tokenizer.bos_token_id else ""
    text = opening + prompt + answer + (tokenizer.eos_token or "")
    return [(text, [(len(opening + prompt), len(text))])]


def encode(examples: list[Example], tokenizer: Tokenizer, max_length: int, counts: Counter[str]) -> Tokens:
    ids, marks = [], []
    for start in range(0, len(examples), CHUNK):
        rendered = [each for example in examples[start : start + CHUNK] for each in render(example, tokenizer)]
        texts = [text for text, _ in rendered]
        encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for (_, spans), whole, offsets in zip(rendered, encoded["input_ids"], encoded["offset_mapping"], strict=True):
            last_characters = np.array(offsets[:max_length])[:, 1]
            is_answer = np.any([(first < last_characters) & (last_characters <= end) for first, end in spans], axis=0)
            is_answer[0] = False  # nothing comes before it to predict it from
            if is_answer.any():
                counts["truncated"] += len(whole) > max_length
                ids.append(np.array(whole[:max_length], np.int32))
                marks.append(is_answer)
            else:
                counts["left_out"] += 1
    if not ids:
        raise UserError(
            f"No answer begins within {max_length} tokens. {examples[0].place} is one such. "
            "Raise MAX_LENGTH, or shorten the prompts."
        )
    return Tokens(np.concatenate(ids), np.concatenate(marks), np.cumsum([len(each) for each in ids]))


def open_dataset(
    splits: tuple[list[Example], list[Example]], tokenizer: Tokenizer, max_length: int, cache: Path
) -> Dataset:
    """Encode once on each node."""
    content = hashlib.sha256()
    for examples in splits:
        content.update(b"\n")
        for example in examples:
            content.update(json.dumps([example.content, example.tools]).encode())
    recipe = [max_length, tokenizer.chat_template, tokenizer.eos_token, tokenizer.backend_tokenizer.to_str()]
    key = hashlib.sha256(content.digest() + json.dumps(recipe).encode()).hexdigest()[:16]

    def fill(folder: Path) -> None:
        counts = Counter(truncated=0, left_out=0)
        for split, examples in zip(("train", "val"), splits, strict=True):
            for name, array in vars(encode(examples, tokenizer, max_length, counts)).items():
                np.save(folder / f"{split}-{name}.npy", array)
        write_json(folder / "counts.json", counts)

    folder = cached(cache / f"tokens-v{VERSION}-{key}", fill)
    train, val = (
        Tokens(*(np.load(folder / f"{split}-{name}.npy", mmap_mode="r") for name in ("ids", "is_answer", "ends")))
        for split in ("train", "val")
    )
    counts = json.loads((folder / "counts.json").read_text())
    return Dataset(train, val, counts["truncated"], counts["left_out"], content.hexdigest()[:16])
