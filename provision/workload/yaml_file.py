"""Read the files that users write, however they were saved: any BOM, UTF-16, CRLF. YAML values stay text."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from gpuherd.agent.protocol.errors import HerdError, WorkloadError
from gpuherd.core.errors import suggest
from gpuherd.core.units import format_size

MAX_BYTES = 5_000_000
"""A requirements file with hashes for a thousand packages has about one million."""
MAX_DEPTH = 20
MAX_VALUES = 100_000
"""In a YAML file, counting each use of an alias in full."""

Place = tuple[str | int, ...]


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise WorkloadError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    if len(data) > MAX_BYTES:
        raise WorkloadError(f"{path} is larger than {format_size(MAX_BYTES)}.", "Check that it is the right file.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise WorkloadError(f"{path}, line {line}: this is not UTF-8 text.", "Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").rstrip("\x1a")


@dataclass
class Document:
    """A YAML file as dicts, lists and strings. `3.10` and `no` are left for the schema to interpret."""

    path: Path
    value: Any = None
    lines: dict[Place, int] = field(default_factory=dict)
    joined: set[Place] = field(default_factory=set)
    """Unquoted values that span lines, which YAML joins with spaces."""

    def error(self, place: Place, cause: str, remedy: str) -> HerdError:
        while place and place not in self.lines:
            place = place[:-1]
        where = f"{self.path}, line {self.lines[place]}" if place else str(self.path)
        return WorkloadError(f"{where}: {cause}", remedy)

    def sections(self, known: list[str]) -> dict[str, Any]:
        """The top level, its keys in lower case. Empty ones are left out, and unknown ones refused."""
        if not isinstance(self.value, dict):
            raise self.error((), "expected lines of the form `key: value`.", f"The keys are: {', '.join(known)}.")
        found: dict[str, Any] = {}
        for key, value in self.value.items():
            if key.lower() in found:
                raise self.error((key,), f"{key} is given twice.", "Keep one of the two.")
            if key.lower() not in known and not key.startswith("x-"):
                raise self.error((key,), f"unknown key {key!r}.", suggest(key, known))
            found[key.lower()] = value
        self.lines |= {(str(place[0]).lower(), *place[1:]): line for place, line in self.lines.items() if place}
        return {key: value for key, value in found.items() if key in known and value != ""}


def read_yaml(path: Path) -> Document:
    text, document = read_text(path), Document(path)
    try:
        _Builder(document, yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))).run()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        nearby = "".join(text.split("\n")[max(0, line - 1) : line + 1])
        remedy = "Check the indentation, and quote a value that holds `: ` or starts with a sign such as * or {."
        if "\t" in nearby or "\xa0" in nearby:
            remedy = "There is a tab or a no-break space there. YAML is indented with plain spaces."
        raise WorkloadError(f"{path}, line {line + 1}: {error.problem}.", remedy) from None
    except yaml.reader.ReaderError as error:
        line = text.encode()[: error.position].count(b"\n") + 1
        raise WorkloadError(f"{path}, line {line}: there is a control character.", "Remove it.") from None
    return document


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


class _Builder:
    """Builds a document's values.

    Works from the parser's events, so that a limit is noticed before the cost of passing it is paid.
    """

    def __init__(self, document: Document, events: Iterator[Any]) -> None:
        self.document, self.events = document, events
        self.anchors: dict[str, tuple[Any, int]] = {}
        self.count = 0

    def run(self) -> None:
        for event in self.events:
            if isinstance(event, yaml.NodeEvent):
                value = self._value(event, ())
                if self.document.value and value:
                    raise self._error(event, "a second document starts here.", "Remove the `---` above it.")
                self.document.value = self.document.value or value

    def _error(self, event: Any, cause: str, remedy: str) -> HerdError:
        return WorkloadError(f"{self.document.path}, line {_line(event)}: {cause}", remedy)

    def _value(self, event: Any, place: Place) -> Any:
        self.document.lines.setdefault(place, _line(event))
        before, self.count = self.count, self.count + 1
        if len(place) > MAX_DEPTH:
            raise self._error(event, f"this is nested more than {MAX_DEPTH} deep.", "Flatten it.")
        value: Any
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self._error(event, f"*{event.anchor} refers to nothing.", "If it is text, put it in quotes.")
            value, size = self.anchors[event.anchor]
            self.count += size
        elif isinstance(event, yaml.ScalarEvent):
            if event.tag and not event.tag.startswith("tag:yaml.org"):
                raise self._error(event, "YAML takes a leading ! for a tag.", "Put the value in quotes.")
            value = event.value
            if not event.style and event.end_mark and event.end_mark.line >= _line(event):
                self.document.joined.add(place)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, (*place, index)) for index, item in enumerate(self._children())]
        else:
            value = self._mapping(place)
        if self.count > MAX_VALUES:
            raise self._error(event, f"the file expands to more than {MAX_VALUES:,} values.", "Use fewer aliases.")
        if event.anchor and not isinstance(event, yaml.AliasEvent):
            self.anchors[event.anchor] = (value, self.count - before)
        return value

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, place: Place) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for event in self._children():
            if not isinstance(event, yaml.ScalarEvent):
                raise self._error(event, "a key has to be plain text.", "Put a value with braces in quotes.")
            key = event.value.strip()
            if key in own:
                first = self.document.lines[(*place, key)]
                raise self._error(event, f"{key} was already given on line {first}.", "Keep one of the two.")
            self.document.lines[(*place, key)] = _line(event)
            own[key] = self._value(next(self.events), (*place, key))
        merged = own.pop("<<", [])
        for source in merged if isinstance(merged, list) else [merged]:
            if not isinstance(source, dict):
                raise self.document.error((*place, "<<"), "<< needs a mapping.", "Write `<<: *anchor`.")
            own = {**source, **own}
        return own
