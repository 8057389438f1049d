"""Dataclass fields that are also flags."""

import json
from argparse import ArgumentTypeError
from collections.abc import Mapping
from dataclasses import field, fields
from typing import Any, TypeVar

T = TypeVar("T")


def option(default: Any, help: str, **argparse_options: Any) -> Any:
    """A dataclass field that is also a flag."""
    return field(default=default, metadata={"help": help, **argparse_options})


def build(dataclass: type[T], values: Mapping[str, Any]) -> T:
    """Make a dataclass from those of a command's arguments that are its fields."""
    return dataclass(**{own.name: values[own.name] for own in fields(dataclass) if own.init and own.name in values})  # type: ignore[arg-type]


def require_positive(options: Any, *names: str) -> None:
    """Raise if any of the named attributes is below 1. None is allowed."""
    for name in names:
        if (value := getattr(options, name)) is not None and value < 1:
            raise ValueError(f"{name} must be at least 1, not {value}.")


def json_object(text: str) -> dict[str, Any]:
    """The type of a flag such as `--chat-template-kwargs`."""
    try:
        return dict(json.loads(text).items())
    except (ValueError, AttributeError, RecursionError):
        raise ArgumentTypeError(
            f"expected a JSON object such as '{{\"enable_thinking\": false}}', not {text:.80}"
        ) from None
