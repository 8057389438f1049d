"""Flags from dataclasses, and from a YAML file."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import yaml
from transformers import HfArgumentParser

T = TypeVar("T")


class Parser(HfArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self._positionals_by_name: dict[str, Any] = {}

    def add_positional(self, name: str, **options: Any) -> None:
        self._positionals_by_name[name] = self.add_argument(name, metavar=name.upper(), **options)

    def add_options(self, *dataclasses: type) -> None:
        for dataclass in dataclasses:
            self._add_dataclass_arguments(dataclass)

    def error(self, message: str, status: int = 2) -> NoReturn:
        self.exit(status, f"{self.prog}: error: {' '.join(message.split())}\n")
        raise AssertionError

    def parse_with_config(self, argv: list[str]) -> Namespace:
        """The file's values are parsed as flags that come first, so they are checked alike and the typed ones win."""
        self.add_argument("--config", help="A YAML file that holds any of these arguments.")
        finder = ArgumentParser(add_help=False, allow_abbrev=False)
        finder.add_argument("--config", nargs="?")
        if path := finder.parse_known_args(argv)[0].config:
            flags = self._flags(read_yaml(file := Path(path).expanduser()), file)
            argv = [*flags, f"--config={path}", *argv]  # which ends an open list
        return self.parse_args(argv)

    def parse_values(self, values: dict[str, Any], path: Path) -> Namespace:
        """Arguments that came from the file at `path`."""
        return self.parse_args(self._flags(values, path))

    def _flags(self, values: dict[str, Any], path: Path) -> list[str]:
        flags = []
        for key, value in values.items():
            flag = "--" + str(key).lstrip("-").replace("_", "-")
            if positional := self._positionals_by_name.get(key):
                many = positional.nargs == "+"
                positional.nargs, positional.required = "*" if many else "?", False
                positional.default = [str(item) for item in _listed(value)] if many else str(value)
            elif flag not in self._option_string_actions:
                raise ValueError(f"{path} has {key!r}, which is not an argument of {self.prog}.")
            elif isinstance(value, list):
                flags += [flag, *map(str, value)]
            elif value is not None:
                if value is False and flag.endswith("-strategy"):
                    value = "no"  # which YAML reads as false
                flags.append(f"{flag}={json.dumps(value) if isinstance(value, dict) else value}")
        return flags


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            values = yaml.safe_load(file) or {}
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold lines such as `num_thoughts: 4`.")
    return values


def build(dataclass: type[T], arguments: Namespace) -> T:
    return dataclass(**{field.name: getattr(arguments, field.name) for field in fields(dataclass) if field.init})  # type: ignore[arg-type]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
