"""Rows as examples: chats, prompts with completions, or plain text."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from chats import LEARN_KEYS, SKIP_KEYS, Message, as_text, is_learnt, parse_chat, parse_tools, truth
from formats import CHATS, PROMPTS, SHAPES, columns_of, read_rows, tidy
from harness.errors import UserError

CONTEXTS = ("input", "context")  # columns that are added to a prompt
VERDICTS = ("label", "kto_tag")  # in data of good and bad answers


@dataclass(frozen=True)
class Example:
    place: str  # its file and line, for messages
    content: list[Message] | str  # a chat, or plain text
    tools: list[Any] | None = None
    wanted: bool = True  # unless the row is marked as not to be learnt

    @property
    def teaches(self) -> bool:
        return self.wanted and (isinstance(self.content, str) or any(map(is_learnt, self.content)))

    @cached_property
    def digest(self) -> int:
        """The same for rows that differ only in case, spacing or further columns. Adapters store these."""
        if isinstance(self.content, str):
            words = [self.content]
        else:
            words = []
            for message in self.content:
                calls = [call["function"] for call in message.get("tool_calls", ())]
                words += [message["role"], message["content"], json.dumps(calls, sort_keys=True, default=str)]
        text = " ".join(" ".join(words).casefold().split())
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big")


def read_file(path: Path, answered: bool = True) -> list[Example]:
    examples = [parse(place, row, answered) for place, row in read_rows(path)]
    if not examples:
        raise UserError(f"{path} holds no examples. Add some, or remove the file.")
    return examples


def parse(place: str, row: Any, answered: bool = True) -> Example:
    """Unless `answered`, a prompt will do."""
    if not isinstance(row, dict):
        raise UserError(f"{place} is not a JSON object. {SHAPES}")
    row = {tidy(name): value for name, value in row.items() if value not in (None, "")}
    columns = columns_of(row)
    if not columns or (answered and columns in PROMPTS):
        raise UserError(f"{place} has values for {', '.join(row) or 'nothing'} only. {SHAPES}")
    if columns == ("text",):
        return Example(place, as_text(place, "text", row["text"]), wanted=is_wanted(row, answers=False))

    if columns in CHATS:
        chat = parse_chat(place, row[columns[0]])
    elif is_chat(row[columns[0]]):
        chat = chat_in_halves(place, row, columns)
    else:
        chat = pair(place, row, columns)
    if str(row.get("system", "")).strip() and chat and chat[0]["role"] != "system":
        chat.insert(0, {"role": "system", "content": as_text(place, "system", row["system"])})
    roles = [message["role"] for message in chat]
    if not roles or (answered and "assistant" not in roles[1:]):
        raise UserError(f"{place} has no prompt with an answer to learn. Begin with a user, and add an assistant.")
    tools = parse_tools(place, row.get("tools") or row.get("functions"))
    return Example(place, chat, tools, is_wanted(row, answers=True))


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(each, dict) and each.keys() & {"role", "from"} for each in value)


def is_wanted(row: dict[str, Any], answers: bool) -> bool:
    """Whether no column marks the whole row as not to be learnt. Such a column may also mean something else."""
    if answers and any(str(row.get(key)).lower() == "false" for key in VERDICTS):
        return False
    unwanted = [truth(row.get(key)) is False for key in LEARN_KEYS if key != "loss"]
    return not any(unwanted) and not any(truth(row.get(key)) for key in SKIP_KEYS)


def chat_in_halves(place: str, row: dict[str, Any], columns: tuple[str, ...]) -> list[Message]:
    """Answers within the prompt are context."""
    chat = parse_chat(place, row[columns[0]])
    chat = [message | {"weight": 0} if message["role"] == "assistant" else message for message in chat]
    if len(columns) == 1:
        return chat
    completion = row[columns[1]]
    if not is_chat(completion):
        completion = [{"role": "assistant", "content": completion}]
    return parse_chat(place, chat + completion)


def pair(place: str, row: dict[str, Any], columns: tuple[str, ...]) -> list[Message]:
    """With the earlier turns that an Alpaca file may list as `history`."""
    prompt = columns[0]
    parts = [prompt, *(name for name in CONTEXTS if name != prompt and str(row.get(name, "")).strip())]
    history = row.get("history")
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        history = []
    texts = [as_text(place, "history", text) for turn in history for text in turn]
    texts.append("\n\n".join(as_text(place, name, row[name]) for name in parts))
    texts += [as_text(place, name, row[name]) for name in columns[1:]]
    return [{"role": "assistant" if turn % 2 else "user", "content": text} for turn, text in enumerate(texts)]
