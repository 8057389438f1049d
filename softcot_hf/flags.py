"""Dataclass fields that are also flags."""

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
