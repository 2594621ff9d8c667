"""Messages as JSON. The annotations, never the data, say which classes may be built."""

from __future__ import annotations

import base64
import dataclasses
import functools
import json
import types
import typing
from typing import Any, Literal

from .messages import Message

_fields = functools.cache(typing.get_type_hints)


class Garbled(Exception):
    """What arrived is not one of our messages."""


def encode(message: object) -> bytes:
    """One line of ASCII, without its end."""
    return json.dumps(message, default=_plain, separators=(",", ":")).encode()


def decode(line: bytes) -> object:
    try:
        return _build(Message, json.loads(line))
    except (ValueError, RecursionError) as error:
        raise Garbled(str(error)) from None


def _plain(value: object) -> object:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if dataclasses.is_dataclass(value):
        return {"": type(value).__name__, **vars(value)}
    raise TypeError(f"a {type(value).__name__} cannot be sent to another node")


def _build(kind: Any, value: Any) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        if isinstance(value, dict):
            fitting = [part for part in parts if part.__name__ == value.get("")]
        else:
            fitting = [part for part in parts if (part is types.NoneType) == (value is None)]
        if fitting:
            return _build(fitting[0], value)
    elif origin is Literal:
        if value in parts:
            return value
    elif origin is tuple:
        if isinstance(value, list):
            kinds = parts[:1] * len(value) if parts[-1] is ... else parts
            return tuple(_build(*pair) for pair in zip(kinds, value, strict=True))
    elif isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = _fields(kind)
        if isinstance(value, dict) and value.keys() == {"", *fields} and value[""] == kind.__name__:
            return kind(**{name: _build(part, value[name]) for name, part in fields.items()})
    elif kind is bytes:
        if isinstance(value, str):
            return base64.b64decode(value, validate=True)
    elif type(value) is kind or (kind is float and type(value) is int):
        return value
    raise ValueError(f"unexpected {value!r:.80}")
