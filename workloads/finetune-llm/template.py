"""Examples as text, through the model's own chat template, checked against what the user wrote.

An answer is learnt after the very text that prompts the model for it. Templates drop and rewrite things in silence,
so whatever does not reach that text stops the run.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, TypeVar

from chats import Message, is_learnt
from examples import Example
from harness.errors import UserError
from jinja2 import TemplateError

Tokenizer = Any  # transformers picks its class
Span = tuple[int, int]  # of characters
T = TypeVar("T")

THINK, THOUGHT = "<think>", "</think>"
EMPTY_THOUGHT = re.compile(rf"\A\s*({THINK})?\s*{THOUGHT}")
MARK, OTHER_MARK = "\ue000", "\ue001"  # private characters, to see where a template puts a message


class LeftOut(Exception):
    """The template does not write this part of a chat."""


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None
    tokenizer: Tokenizer
    arguments_as_text: bool  # some templates take a call's arguments as JSON, and most as an object

    def text(self, messages: list[Message], prompting: bool = False) -> str:
        options = {"tools": self.tools, "tokenize": False, "add_generation_prompt": prompting}
        return str(self.tokenizer.apply_chat_template(list(map(self.for_template, messages)), **options))

    def for_template(self, message: Message) -> Message:
        if "reasoning_content" in message:
            message = message | {"thinking": message["reasoning_content"]}
        if "tool_calls" in message and self.arguments_as_text:
            calls = [
                call | {"function": call["function"] | {"arguments": as_json(call["function"]["arguments"])}}
                for call in message["tool_calls"]
            ]
            message = message | {"tool_calls": calls, "content": message["content"] or None}
        return message

    def prompt(self, turn: int) -> str:
        """What the model is given when it is to write this turn. Earlier turns need not keep their reasoning."""
        prompt = self.text(self.messages[:turn], prompting=True)
        for tool in self.tools or ():
            if not appears(tool.get("function", {}).get("name", ""), prompt):
                raise LeftOut("the tools that the row declares, with the arguments that each tool call takes")
        for number, message in enumerate(self.messages[:turn], start=1):
            self.check(message, number, prompt)
        return prompt

    def answer(self, turn: int, prompt: str) -> str:
        """What the model is to write after `prompt`, with its end-of-turn mark."""
        message, through = self.messages[turn], self.text(self.messages[: turn + 1])
        answer = through.removeprefix(prompt) if through.startswith(prompt) else self.answer_alone(turn)
        reasoning, opened = reasoning_of(message), prompt.rstrip().endswith(THINK)
        if opened and answer.lstrip().startswith(THINK):
            answer = answer.lstrip().removeprefix(THINK).lstrip("\n")
        if (reasoning not in answer or (opened and THOUGHT not in answer)) and THOUGHT in self.source:
            # A template for reasoning models may drop all reasoning, since a prompt has no use for it.
            thinking = ("" if opened else THINK + "\n") + reasoning + "\n" + THOUGHT + "\n\n"
            answer = thinking + EMPTY_THOUGHT.sub("", answer).lstrip("\n")
        inline = message["content"].removeprefix(THINK).split(THOUGHT)[:-1]
        if not all(thought.strip() in answer for thought in (reasoning, *inline)):
            raise LeftOut(f"the reasoning of message {turn + 1}")
        self.check(message, turn + 1, answer)
        return answer

    @property
    def source(self) -> str:
        return str(self.tokenizer.get_chat_template(tools=self.tools))

    def answer_alone(self, turn: int) -> str:
        """For a template that writes a prompt differently once its answer follows, as Mistral's does."""
        *earlier, last = self.messages[:turn]
        marked = [*earlier, last | {"content": last["content"] + MARK}]
        texts = (
            self.text(marked, prompting=True),
            self.text([*marked, {"role": "assistant", "content": OTHER_MARK}]),
            self.text([*marked, self.messages[turn]]),
        )
        if not all(MARK in text for text in texts):
            raise LeftOut(f"message {turn}")
        tails = [text.partition(MARK)[2] for text in texts]
        header = commonprefix(tails)  # noqa: RUF071
        return tails[-1].removeprefix(header)

    def check(self, message: Message, number: int, text: str) -> None:
        said = message["content"].rpartition(THOUGHT)[2] if message["role"] == "assistant" else message["content"]
        if not appears(said.strip(), text):
            raise LeftOut(f"the text of message {number} ({message['role']})")
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if not appears(name, text):
                raise LeftOut(f"the tool call of message {number}")
            whole = as_json(arguments) in text
            # An object that a template merely prints comes out as Python, and text that it encodes comes out twice.
            garbled = not whole and (self.arguments_as_text or repr(arguments) in text)
            if arguments and (garbled or not all(appears(word, text) for word in words_of(arguments))):
                raise LeftOut(f"the arguments of the tool call of message {number}")

    def lessons(self) -> list[tuple[str, list[Span]]]:
        """Texts with the places of their answers. That is one text, unless later turns rewrite earlier ones."""
        lessons: list[tuple[str, list[Span]]] = []
        for turn, message in enumerate(self.messages):
            if is_learnt(message):
                prompt = self.prompt(turn)
                text = prompt + self.answer(turn, prompt)
                spans = lessons.pop()[1] if lessons and prompt.startswith(lessons[-1][0]) else []
                lessons.append((text, [*spans, (len(prompt), len(text))]))
        return lessons


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def appears(piece: str, text: str) -> bool:
    """As it is, or as a template writes it into JSON."""
    return piece in text or as_json(piece)[1:-1] in text or json.dumps(piece)[1:-1] in text


def words_of(value: Any) -> Iterator[str]:
    """The keys and the strings within a call's arguments."""
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, dict):
        yield from words_of([*value, *value.values()])
    elif isinstance(value, list):
        for each in value:
            yield from words_of(each)


def reasoning_of(message: Message) -> str:
    inline = message["content"].rpartition(THOUGHT)[0].strip().removeprefix(THINK)
    return str(message.get("reasoning_content") or inline).strip()


def through_template(example: Example, tokenizer: Tokenizer, write: Callable[[Chat], T]) -> T:
    assert isinstance(example.content, list)
    has_calls, problems = any("tool_calls" in message for message in example.content), []
    for arguments_as_text in (False, True) if has_calls else (False,):
        try:
            return write(Chat(example.content, example.tools, tokenizer, arguments_as_text))
        except LeftOut as error:
            problems.append(
                f"{example.place} would not be learnt as it is written: the model's chat template leaves out {error}. "
                "Choose a MODEL whose template has a place for that, or move it into a user's or an assistant's text."
            )
        except (TemplateError, TypeError, ValueError) as error:
            problems.append(f"{example.place} does not fit the model's chat template: {error}. Mend it.")
    raise UserError(problems[0])


def opening(tokenizer: Tokenizer) -> str:
    """A template writes the special tokens itself. Without one, a text begins as the tokenizer begins it."""
    return str(tokenizer.bos_token) if tokenizer.encode("a")[0] == tokenizer.bos_token_id else ""


def plain_prompt(example: Example, messages: list[Message], tokenizer: Tokenizer) -> str:
    """For a model with no template."""
    extras = example.tools or any(
        key in each for each in example.content for key in ("tool_calls", "reasoning_content")
    )
    if [message["role"] for message in messages] != ["user"] or extras:
        raise UserError(
            f"{example.place} is a chat, and the model has no chat template. "
            "Choose its instruction-tuned version, or give one prompt and one completion."
        )
    return f"{opening(tokenizer)}{messages[0]['content']}\n"


def render(example: Example, tokenizer: Tokenizer) -> list[tuple[str, list[Span]]]:
    content = example.content
    if isinstance(content, str):
        prompt, answer = opening(tokenizer), content
    elif tokenizer.chat_template:
        return through_template(example, tokenizer, Chat.lessons)
    else:
        prompt, answer = plain_prompt(example, content[:-1], tokenizer), content[-1]["content"]
    text = prompt + answer + (tokenizer.eos_token or "")
    return [(text, [(len(prompt), len(text))])]


def render_prompt(example: Example, tokenizer: Tokenizer) -> tuple[str, str | None]:
    """What asks for an example's last answer, and that answer if it has one. Plain text is to be continued."""
    content = example.content
    if isinstance(content, str):
        return opening(tokenizer) + content, None
    answered = len(content) > 1 and content[-1]["role"] == "assistant"
    turn = len(content) - answered
    if not tokenizer.chat_template:
        return plain_prompt(example, content[:turn], tokenizer), content[-1]["content"] if answered else None

    def write(chat: Chat) -> tuple[str, str | None]:
        prompt = chat.prompt(turn)
        return prompt, chat.answer(turn, prompt) if answered else None

    return through_template(example, tokenizer, write)
