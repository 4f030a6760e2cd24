"""Chats as OpenAI, ShareGPT and others write them, in the one form that chat templates read.

A message has `role` and `content`, and may have `reasoning_content` and `tool_calls`, whose arguments are an object.
An answer that is not to be learnt has `weight` 0.
"""

import json
import re
from typing import Any

from harness.errors import UserError

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
OTHER_ROLE_NAMES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
CALLING_ROLES = ("function_call", "tool_call")  # whose text is the call
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
TEXT_PARTS = ("text", "input_text", "output_text")
# Keys of a message that other trainers read. Each, if true, says that it is learnt or that it is skipped.
WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")
LEARN_KEYS = (*WEIGHT_KEYS, "loss", "learn", "train", "training", "trainable")
SKIP_KEYS = ("masked", "mask", "ignore")
PARTIAL_KEYS = ("train_detail", "training_detail")
TRUTHS = {"1": True, "1.0": True, "true": True, "yes": True, "0": False, "0.0": False, "false": False, "no": False}


def as_text(place: str, name: str, value: Any) -> str:
    """A number or an object is a fine answer, and is learnt as JSON."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if not text.strip():
        raise UserError(f"{place} has an empty {name}. Fill it in, or remove the example.")
    if re.search("[\ud800-\udfff]", text):
        raise UserError(f"{place} has half of a Unicode character in its {name}. Mend the \\u escape there.")
    return text.lstrip("\n").rstrip()


def from_json(place: str, name: str, value: Any) -> Any:
    """A CSV cell holds a list as JSON, and so do some fields of a chat."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise UserError(f"{place} has {name} that are not JSON: {error}. Write them with double quotes.") from None


def objects(place: str, name: str, value: Any, form: str) -> list[dict[str, Any]]:
    found = from_json(place, name, value)
    if not isinstance(found, list) or not all(isinstance(each, dict) for each in found):
        raise UserError(f"{place} has {name} that are not a list. Use: [{form}, ...]")
    return found


def truth(value: Any) -> bool | None:
    return TRUTHS.get(str(value).strip().lower())


def is_learnt(answer: Message) -> bool:
    return answer["role"] == "assistant" and answer.get("weight") != 0


def marked_as_learnt(place: str, marked: dict[str, Any]) -> bool:
    learnt = True
    for key in (*LEARN_KEYS, *SKIP_KEYS, *PARTIAL_KEYS):
        if marked.get(key) in (None, "", []):
            continue
        if truth(marked[key]) is None:
            raise UserError(
                f"{place} has an answer with {key} {marked[key]!r}, but an answer is learnt whole or not at all. "
                'Use "weight": 1 or "weight": 0.'
            )
        learnt = learnt and truth(marked[key]) == (key in LEARN_KEYS)
    return learnt


def parse_tools(place: str, value: Any) -> list[Any] | None:
    tools = objects(place, "tools", value or [], '{"name": ..., "parameters": ...}')
    return [{"type": "function", "function": tool} if "name" in tool else tool for tool in tools] or None


def parse_calls(place: str, value: Any) -> list[dict[str, Any]]:
    value, calls = from_json(place, "tool calls", value), []
    form = '{"name": ..., "arguments": {...}}'
    for call in objects(place, "tool calls", [value] if isinstance(value, dict) else value, form):
        function = call.get("function") or call
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise UserError(f"{place} has a tool call with no name. Use: {form}")
        arguments = from_json(place, "arguments", function.get("arguments") or function.get("parameters") or {})
        if not isinstance(arguments, dict):
            raise UserError(f"{place} has a tool call whose arguments are not an object. Use: {form}")
        identity = {"id": call["id"]} if call.get("id") else {}
        calls.append({**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def join_parts(place: str, number: int, parts: list[dict[str, Any]]) -> Message:
    """The fields of a message whose content is a list of parts."""
    texts, thoughts, calls = [], [], []
    for part in parts:
        value = next((part[key] for key in ("text", "value", "content", *REASONING_KEYS) if key in part), None)
        if part["type"] in TEXT_PARTS and isinstance(value, str):
            texts.append(value)
        elif part["type"] in REASONING_KEYS and isinstance(value, str):
            thoughts.append(value)
        elif part["type"] == "tool_call":
            calls += parse_calls(place, value or part)
        else:
            raise UserError(f"{place} has more than text in message {number}. Remove its other parts.")
    fields = {"reasoning_content": "".join(thoughts), "tool_calls": calls}
    return {"content": "".join(texts)} | {key: value for key, value in fields.items() if value}


def parse_message(place: str, number: int, written: dict[str, Any]) -> Message:
    message = {key: value for key, value in written.items() if value is not None and key not in ("from", "value")}
    named = message.get("role", written.get("from"))
    name = str(named).strip().lower()
    role, content = OTHER_ROLE_NAMES.get(name, name), message.get("content", written.get("value"))
    if role not in ROLES:
        raise UserError(f"{place} has the role {named!r}. Use one of: {', '.join(ROLES)}.")
    message |= {"role": role, "content": content}

    parts = content if isinstance(content, list) else []
    if parts and all(isinstance(part, dict) and "type" in part for part in parts):
        message |= join_parts(place, number, parts)
    else:
        parts = []
    if name in CALLING_ROLES:
        message |= {"tool_calls": message["content"], "content": ""}
    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        message["tool_calls"] = parse_calls(place, calls)
    if thoughts := [thought for key in REASONING_KEYS if (thought := str(message.pop(key, "")).strip())]:
        message["reasoning_content"] = as_text(place, "reasoning", thoughts[0])

    if role == "assistant":
        marks = {marked_as_learnt(place, part) for part in parts} or {True}
        if len(marks) > 1:
            raise UserError(f"{place} marks only a part of message {number} to be learnt. Mark all of it, or none.")
        if not marked_as_learnt(place, message) or not marks.pop():
            message["weight"] = 0

    content = "" if message["content"] is None else message["content"]
    may_be_empty = calls or role in ("system", "tool") or message.get("weight") == 0
    is_blank = isinstance(content, str) and not content.strip()
    return message | {"content": "" if is_blank and may_be_empty else as_text(place, f"message {number}", content)}


def parse_chat(place: str, value: Any) -> list[Message]:
    chat: list[Message] = []
    for number, written in enumerate(objects(place, "messages", value, '{"role": ..., "content": ...}'), start=1):
        message = parse_message(place, number, written)
        only_calls = "tool_calls" in message and not message["content"] and "reasoning_content" not in message
        if only_calls and chat and chat[-1]["role"] == "assistant" and is_learnt(chat[-1]) == is_learnt(message):
            chat[-1]["tool_calls"] = chat[-1].get("tool_calls", []) + message["tool_calls"]  # one turn, written as two
        else:
            chat.append(message)
    if chat and chat[0]["role"] == "assistant":
        chat[0]["weight"] = 0  # a greeting answers nothing
    return chat
