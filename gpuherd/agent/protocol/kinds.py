"""Dataclasses as JSON, with a field that says their kind. A journal's events and the queue's messages are such.

Their modules do not postpone annotations, since the decoder goes by the types of the fields.
"""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping, Union, get_args, get_origin

from .frames import Message


def encode(value: Any) -> Message:
    """A dataclass as a JSON object. Its fields hold JSON, or named tuples of it."""
    return {"kind": type(value).__name__, **vars(value)}


def decode(kinds: Any, found: Mapping[str, Any]) -> Any:
    """The dataclass that `encode` was given. `kinds` is a union of those that it can be.

    Raises ValueError for anything else. Unknown fields are ignored, so that a later release can add some.
    """
    for kind in get_args(kinds):
        if kind.__name__ == found.get("kind"):
            fields = [field for field in dataclasses.fields(kind) if field.name in found]
            try:
                return kind(**{field.name: _typed(field.type, found[field.name]) for field in fields})
            except TypeError as error:
                raise ValueError(error) from None
    raise ValueError(f"No kind is called {found.get('kind')!r}.")


def _typed(kind: Any, value: Any) -> Any:
    """JSON has made lists of named tuples. This gives them their type again."""
    if value is None:
        return None
    if get_origin(kind) is Union:
        return _typed(get_args(kind)[0], value)
    if get_origin(kind) is list:
        return [_typed(get_args(kind)[0], item) for item in value]
    if hasattr(kind, "_fields"):
        return kind(*value)
    return value
