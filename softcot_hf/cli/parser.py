"""Flags from dataclasses and from a YAML file, and their help in groups."""

import json
import textwrap
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from enum import Enum
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import yaml
from transformers import HfArgumentParser

T = TypeVar("T")


class Parser(ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, add_help=False, **options)
        self.actions: list[Action] = []
        self.groups: dict[str, Sequence[str]] = {}  # the options that --help shows, under their headings
        self.add_argument("-h", "--help", action=_Help, nargs=0, help="Show the main options.")
        self.add_argument("--help-all", action=_Help, nargs=0, const=True, help="Show every option.")
        self.add_argument("--config", metavar="FILE", help="A YAML file that holds any of these arguments.")

    def add_argument(self, *names: str, **options: Any) -> Action:
        """A flag may be spelled with hyphens or with underscores."""
        if names[0].startswith("--"):
            names = tuple(dict.fromkeys([*names, "--" + names[0][2:].replace("-", "_")]))
        self.actions.append(super().add_argument(*names, **options))
        return self.actions[-1]

    def add_positional(self, name: str, **options: Any) -> None:
        self.add_argument(name, metavar=name.upper(), **options)

    def add_options(self, *dataclasses: type) -> None:
        _DataclassFlags(self, dataclasses)

    def describe(self, name: str, help: str | None = None, metavar: str | None = None) -> None:
        """Reword an option that came from a dataclass."""
        action = next(action for action in self.actions if action.dest == name)
        action.help, action.metavar = help or action.help, metavar or action.metavar

    def make_optional(self, name: str) -> None:
        """Let the user leave out an option that its dataclass requires."""
        next(action for action in self.actions if action.dest == name).required = False

    def format_help(self, everything: bool = False) -> str:
        return format_help(self.prog, self.description or "", self.actions, self.groups, everything)

    def error(self, message: str, status: int = 2) -> NoReturn:
        self.exit(status, f"{self.prog}: error: {' '.join(message.split())}\n")
        raise AssertionError

    def parse_with_config(self, argv: list[str]) -> Namespace:
        """The file's values are parsed as flags that come first, so they are checked alike and the typed ones win."""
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
        flags, known = [], {flag for action in self.actions for flag in action.option_strings}
        positionals = {action.dest: action for action in self.actions if not action.option_strings}
        for key, value in values.items():
            flag = "--" + str(key).lstrip("-").replace("_", "-")
            if positional := positionals.get(key):
                many = positional.nargs == "+"
                positional.nargs, positional.required = "*" if many else "?", False
                positional.default = [str(item) for item in _listed(value)] if many else str(value)
            elif flag not in known:
                raise ValueError(f"{path} has {key!r}, which is not an argument of {self.prog}.")
            elif isinstance(value, list):
                flags += [flag, *map(str, value)]
            elif value is not None:
                if value is False and flag.endswith("-strategy"):
                    value = "no"  # which YAML reads as false
                flags.append(f"{flag}={json.dumps(value) if isinstance(value, dict) else value}")
        return flags


class _Help(Action):
    def __call__(self, parser: Any, *_: Any, **__: Any) -> None:
        print(parser.format_help(bool(self.const)), end="")
        parser.exit()


class _DataclassFlags(HfArgumentParser):
    """Hands the flags that transformers makes of dataclasses to another parser."""

    def __init__(self, target: Parser, dataclasses: Sequence[type]) -> None:
        self.add_argument = target.add_argument
        super().__init__(dataclasses, add_help=False)


def json_object(text: str) -> dict[str, Any]:
    """The type of a flag such as `--chat-template-kwargs`."""
    try:
        return dict(json.loads(text).items())
    except (ValueError, AttributeError, RecursionError):
        raise ArgumentTypeError(
            f"expected a JSON object such as '{{\"enable_thinking\": false}}', not {text:.80}"
        ) from None


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            values = yaml.safe_load(file) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold lines such as `num_thoughts: 4`.")
    return values


def build(dataclass: type[T], arguments: Namespace) -> T:
    return dataclass(**{field.name: getattr(arguments, field.name) for field in fields(dataclass) if field.init})  # type: ignore[arg-type]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


_WIDTH, _COLUMN = 120, 34


def format_help(
    prog: str, description: str, actions: Sequence[Action], groups: Mapping[str, Sequence[str]], everything: bool
) -> str:
    """`groups` gives each heading the names of its options. Without any, a command shows all its options."""
    positionals = [action for action in actions if not action.option_strings]
    flags = [action for action in actions if action.option_strings and action.help != "==SUPPRESS=="]
    first = {action.dest: action for action in reversed(flags)}
    sections = {"Arguments": positionals} | {title: [first[name] for name in names] for title, names in groups.items()}
    others = [action for action in flags if not any(action in shown for shown in sections.values())]
    if everything or not groups:
        sections["Other options" if groups else "Options"], others = others, []
    required = [_invocation(action) for action in (*positionals, *(flag for flag in flags if flag.required))]
    lines = [f"usage: {' '.join([prog, *required])} [options]", "", description]
    for title, shown in sections.items():
        lines += ["", f"{title}:", *_entries(shown)] if shown else []
    if others:
        lines += ["", f"{prog} --help-all shows the other {len(others)} options."]
    return "\n".join(lines) + "\n"


def _entries(actions: Iterable[Action]) -> list[str]:
    lines = []
    for action in actions:
        name, indent = f"  {_invocation(action)}", " " * _COLUMN
        text = textwrap.wrap(
            _help(action), _WIDTH, break_on_hyphens=False, initial_indent=indent, subsequent_indent=indent
        )
        lines += [name + text[0][len(name) :], *text[1:]] if text and len(name) < _COLUMN - 1 else [name, *text]
    return lines


def _invocation(action: Action) -> str:
    if not action.option_strings:
        return {"?": "[{}]", "+": "{}..."}.get(str(action.nargs), "{}").format(action.metavar)
    flag = next(
        (flag for flag in action.option_strings if "_" not in flag and flag[1] == "-"), action.option_strings[0]
    )
    if action.nargs == 0 or (action.nargs == "?" and action.default is not True):
        return flag
    kinds: dict[object, str] = {int: "N", float: "X"}
    value = action.metavar or ("BOOL" if action.nargs == "?" else kinds.get(action.type, "TEXT"))
    return f"{flag} {value}{'...' * (action.nargs == '+')}"


def _help(action: Action) -> str:
    text = " ".join((action.help or "").replace("%%", "%").split())
    text += "." * (text[-1:] not in ".")
    if action.choices and not all(str(_plain(choice)) in text for choice in action.choices):
        text += f" One of: {', '.join(str(_plain(choice)) for choice in action.choices)}."
    default = action.default
    if "Default" in text or action.nargs == 0 or default is False or default in (None, [], ""):
        return text
    return f"{text} Default: {' '.join(map(str, default)) if isinstance(default, list) else _plain(default)}."


def _plain(value: object) -> object:
    return value.value if isinstance(value, Enum) else value
