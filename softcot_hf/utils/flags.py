"""Dataclass fields that are also flags."""

import json
from argparse import ArgumentTypeError
from dataclasses import field
from typing import Any


def option(default: Any, help: str, **argparse_options: Any) -> Any:
    """A dataclass field that is also a flag."""
    return field(default=default, metadata={"help": help, **argparse_options})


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
