"""Examples from JSON lines and CSV files: chats, prompts with completions, or plain text."""

import csv
import json
import random
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import demo
from harness.errors import UserError

Message = dict[str, Any]

JSON_SUFFIXES, CSV_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
# The names of a prompt's column and of its completion's.
PAIRS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("input", "output"),
)
CONTEXTS = ("input", "context")  # columns that are added to a prompt
SPLITS = {"train": {"train", "training"}, "val": {"val", "valid", "validation", "eval", "dev"}, "test": {"test"}}
ROLES = ("system", "developer", "user", "assistant", "tool")
SHAPES = 'Give each row "messages", or "prompt" and "completion", or "text".'
HEADER_WITHIN = 10  # lines, since a spreadsheet may have a title
MOST_BYTES = 2**30  # the text is held in memory while it is encoded
HELD_OUT_SHARE, FEWEST_HELD_OUT, MOST_HELD_OUT = 0.05, 12, 500


@dataclass(frozen=True)
class Example:
    place: str  # its file and line, for messages
    content: list[Message] | str  # a chat, or plain text
    tools: list[Any] | None = None


def read_examples(data: str) -> tuple[list[Example], list[Example]]:
    """Those to train on and those to validate on."""
    if data.lower() == "demo":
        return hold_out([parse("The demo", {"prompt": ask, "completion": answer}) for ask, answer in demo.requests()])
    train_files, val_files = find_files(Path(data).expanduser())
    if (size := sum(path.stat().st_size for path in train_files + val_files)) > MOST_BYTES:
        raise UserError(f"{data} holds {size / 2**30:.1f} GiB, and the limit is 1 GiB. Train on a sample of it.")
    train, val = ([example for path in paths for example in read_file(path)] for paths in (train_files, val_files))
    if len(train) + len(val) < 2:
        raise UserError(f"{data} has one example, and one more is needed to validate on. Add more.")
    return (train, val) if val else hold_out(train)


def hold_out(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    count = min(MOST_HELD_OUT, max(FEWEST_HELD_OUT, int(HELD_OUT_SHARE * len(examples))), len(examples) // 5) or 1
    random.Random(0).shuffle(examples)
    return examples[count:], examples[:count]


def find_files(place: Path) -> tuple[list[Path], list[Path]]:
    """The files to train on and those to validate on, told apart by their names or their folders'."""
    if place.is_file():
        return [place], []
    if not place.is_dir():
        raise UserError(f"DATA is {str(place)!r}, which is not on this node. To upload it, use: --input DATA=PATH")
    splits: dict[str, list[Path]] = {split: [] for split in SPLITS}
    for path in sorted(place.rglob("*")):
        name = path.relative_to(place).as_posix().lower()
        if path.is_file() and name.endswith(JSON_SUFFIXES + CSV_SUFFIXES) and not re.search(r"(^|/)\.", name):
            words = set(re.findall("[a-z]+", name))
            splits[next((split for split, marks in SPLITS.items() if words & marks), "train")].append(path)
    if not splits["train"]:
        raise UserError(f"{place} holds nothing to train on. Add a train.jsonl or a train.csv.")
    return splits["train"], splits["val"] or splits["test"]


def read_file(path: Path) -> list[Example]:
    if not path.name.lower().endswith(JSON_SUFFIXES + CSV_SUFFIXES):
        raise UserError(f"{path} is not JSON lines or CSV. Give a file whose name ends in .jsonl, .csv or .tsv.")
    rows = csv_rows if path.suffix.lower() in CSV_SUFFIXES else json_rows
    examples = [parse(f"Line {number:,} of {path}", row) for number, row in rows(path, read_lines(path))]
    if not examples:
        raise UserError(f"{path} holds no examples. Add some, or remove the file.")
    return examples


def read_lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, start=1):
            if re.search("[\0\udc80-\udcff]", line):
                raise UserError(f"Line {number:,} of {path} is not UTF-8 text. Save the file as UTF-8.")
            yield line


def json_rows(path: Path, lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    """Objects one after another, or in one array, each with the line on which it begins."""
    decoder = json.JSONDecoder(parse_constant=lambda _: None)  # NaN is how pandas writes an empty cell
    text, between = "".join(lines), re.compile(r"[\s,\[\]\ufeff]*")
    number, start, end = 1, 0, 0
    while (gap := between.match(text, end)) and gap.end() < len(text):
        number, start = number + text.count("\n", start, gap.end()), gap.end()
        try:
            row, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"Line {number:,} of {path} does not begin valid JSON: {error}. Mend or remove that example."
            ) from None
        yield number, row


def csv_rows(path: Path, lines: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """The header is the first line that names the columns of an example, and it shows the delimiter."""
    top = list(islice(lines, HEADER_WITHIN))
    headers = ((at, mark, next(csv.reader([line], delimiter=mark))) for at, line in enumerate(top) for mark in ",;\t|")
    csv.field_size_limit(MOST_BYTES)
    found = next((header for header in headers if columns_of(map(tidy, header[2]))), None)
    if not found:
        raise UserError(f"{path} has no header with the columns of an example. {SHAPES}")
    skipped, delimiter, names = found
    spaced = names[-1].startswith(" ")  # as in "prompt, completion"; otherwise a cell's indent is its own
    reader = csv.reader(chain(top[skipped + 1 :], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    if twice := [name for name in map(tidy, names) if name and list(map(tidy, names)).count(name) > 1]:
        raise UserError(f"Line {skipped + 1} of {path} names the column {twice[0]} twice. Rename one.")
    number = skipped + 2
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise csv.Error(f"it has {len(cells)} cells under {len(names)} headings")
            if any(cell.strip() for cell in cells) and cells != names:
                yield number, dict(zip(names, cells, strict=False))
            number = skipped + 2 + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"Line {number:,} of {path} is not valid CSV: {error}. "
            f"Put text that holds {delimiter!r} or quotes inside quotes, with its own quotes doubled."
        ) from None


def tidy(name: str) -> str:
    return name.strip().strip('"').lower()


def columns_of(names: Iterable[str]) -> tuple[str, ...]:
    present = set(names)
    return next((shape for shape in (("messages",), *PAIRS, ("text",)) if present.issuperset(shape)), ())


def parse(place: str, row: Any) -> Example:
    if not isinstance(row, dict):
        raise UserError(f"{place} is not a JSON object. {SHAPES}")
    row = {tidy(name): value for name, value in row.items() if value not in (None, "")}
    match columns_of(row):
        case ("messages",):
            return Example(place, parse_chat(place, row["messages"]), from_json(place, "tools", row.get("tools")))
        case ("text",):
            return Example(place, as_text(place, "text", row["text"]))
        case (prompt, completion) if isinstance(row[prompt], list) and isinstance(row[completion], list):
            return Example(place, parse_chat(place, row[prompt] + row[completion]))
        case (prompt, completion):
            parts = [prompt, *(name for name in CONTEXTS if name != prompt and str(row.get(name, "")).strip())]
            turns = {
                "system": as_text(place, "system", row["system"]) if str(row.get("system", "")).strip() else "",
                "user": "\n\n".join(as_text(place, name, row[name]) for name in parts),
                "assistant": as_text(place, completion, row[completion]),
            }
            return Example(place, [{"role": role, "content": said} for role, said in turns.items() if said])
    raise UserError(f"{place} has values for {', '.join(row) or 'nothing'} only. {SHAPES}")


def as_text(place: str, name: str, value: Any) -> str:
    """A number or an object is a fine answer, and is learnt as JSON."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if not text.strip():
        raise UserError(f"{place} has an empty {name}. Fill it in, or remove the example.")
    if re.search("[\ud800-\udfff]", text):
        raise UserError(f"{place} has half of a Unicode character in its {name}. Mend the \\u escape there.")
    return text.lstrip("\n").rstrip()


def from_json(place: str, name: str, value: Any) -> Any:
    """A CSV cell holds a list as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise UserError(f"{place} has {name} that are not JSON: {error}. Write them with double quotes.") from None


def parse_chat(place: str, value: Any) -> list[Message]:
    messages = from_json(place, "messages", value)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise UserError(f'{place} has messages that are not a list. Use: [{{"role": ..., "content": ...}}, ...]')
    chat = []
    for number, message in enumerate(messages, start=1):
        role, content = str(message.get("role")).strip().lower(), message.get("content")
        if role not in ROLES:
            raise UserError(f"{place} has the role {message.get('role')!r}. Use one of: {', '.join(ROLES)}.")
        if isinstance(content, list) and content and all(isinstance(part, dict) and "type" in part for part in content):
            if not all(isinstance(part.get("text"), str) for part in content):
                raise UserError(f"{place} has more than text in message {number}. Remove its other parts.")
            content = "".join(part["text"] for part in content)
        if content or content == 0 or not (message.get("tool_calls") or role == "system"):
            content = as_text(place, f"message {number}", "" if content is None else content)
        chat.append({**message, "role": role, "content": content or ""})
    roles = [message["role"] for message in chat]
    if "assistant" not in roles or roles[0] == "assistant":
        raise UserError(f"{place} has no prompt with an answer to learn. Begin with a user, and add an assistant.")
    return chat
