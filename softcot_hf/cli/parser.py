"""Parsing a subcommand's flags, from dataclasses and from a YAML file, showing their help, and running it."""

import io
import json
import os
import sys
import textwrap
import warnings
from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from enum import Enum
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import yaml
from huggingface_hub.errors import StrictDataclassError
from huggingface_hub.utils import enable_progress_bars
from tqdm.auto import tqdm
from transformers import HfArgumentParser
from transformers.utils import logging

from ..utils.limits import MAX_TEXT_CHARACTERS

_WIDTH, _COLUMN = 120, 34  # of the help, and where its descriptions start
_WRAPPER = textwrap.TextWrapper(_WIDTH, " " * _COLUMN, " " * _COLUMN, break_on_hyphens=False)


class Command(NamedTuple):
    """A subcommand that shares its module with others."""

    add_arguments: Callable[["Parser"], None]
    run: Callable[[Namespace], None]


class Parser(ArgumentParser):
    """The parser of one subcommand."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, add_help=False, **options)
        self.actions: list[Action] = []
        self.repeatable: set[str] = set()  # the flags that are given once for each of their values
        self.groups: dict[str, Sequence[str]] = {}  # the options that --help shows, under their headings
        self.shows_all = False  # in the help
        self.add_argument("-h", "--help", action="help", help="Show the main options.")
        self.add_argument("--help-all", action="help", help="Show every option.")
        self.add_argument("--config", metavar="FILE", help="A YAML file that holds any of these arguments.")

    def add_argument(self, *names: str, **options: Any) -> Action:
        """A flag may be spelled with hyphens or with underscores."""
        if names[0].startswith("--"):
            names = tuple(dict.fromkeys([*names, "--" + names[0][2:].replace("-", "_")]))
        if options.get("action") == "append":
            self.repeatable.add(names[0])
        self.actions.append(super().add_argument(*names, **options))
        return self.actions[-1]

    def add_positional(self, name: str, **options: Any) -> None:
        self.add_argument(name, metavar=name.upper(), **options)

    def add_options(self, *dataclasses: type, only: Sequence[str] = ()) -> None:
        """Add a flag for each field of the dataclasses, or for `only` these fields."""
        _DataclassFlags(self, dataclasses, only)

    def describe(self, name: str, help: str | None = None, metavar: str | None = None) -> Action:
        """Reword an option that came from a dataclass, and return it."""
        action = next(action for action in self.actions if action.dest == name)
        action.help, action.metavar = help or action.help, metavar or action.metavar
        return action

    def format_help(self) -> str:
        """The options in `groups`, or all of them for --help-all or if there are no groups."""
        positionals = [action for action in self.actions if not action.option_strings]
        flags = [action for action in self.actions if action.option_strings and action.help != SUPPRESS]
        first = {action.dest: action for action in reversed(flags)}
        sections = {"Arguments": positionals}
        sections |= {title: [first[name] for name in names] for title, names in self.groups.items()}
        others = [action for action in flags if not any(action in shown for shown in sections.values())]
        if self.shows_all or not self.groups:
            sections["Other options" if self.groups else "Options"], others = others, []
        required = [_invocation(action) for action in (*positionals, *(flag for flag in flags if flag.required))]
        lines = [f"usage: {' '.join([self.prog, *required])} [options]", "", self.description or ""]
        for title, shown in sections.items():
            lines += ["", f"{title}:", *_entries(shown)] if shown else []
        if others:
            lines += ["", f"{self.prog} --help-all shows the other {len(others)} options."]
        return "\n".join(lines) + "\n"

    def run(self, command: Command, argv: list[str]) -> None:
        """Run the command on `argv`, with one line for each warning and for an error."""
        command.add_arguments(self)
        self.shows_all = "--help-all" in argv
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # a reply may hold characters that the terminal lacks
        if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
            logging.disable_progress_bar()  # a bar for every model loaded and every file saved
            enable_progress_bars()  # downloads keep theirs
        shown: set[str] = set()

        def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
            if (text := str(message)) not in shown:  # a file is read once to check it, and again to use it
                shown.add(text)
                tqdm.write(f"warning: {text}", file=sys.stderr)

        try:
            with warnings.catch_warnings():
                warnings.showwarning = show_warning
                command.run(self.parse_with_config(argv))
        except KeyboardInterrupt:
            self.exit(130, "Stopped. The same command goes on from what was saved.\n")
        except (ValueError, OSError, ImportError, MemoryError, StrictDataclassError) as error:
            if os.environ.get("SOFTCOT_DEBUG"):
                raise
            self.error(str(error) or "Out of memory.", status=1)

    def error(self, message: str, status: int = 2) -> NoReturn:
        self.exit(status, f"{self.prog}: error: {' '.join(message.split())}\n")

    def parse_with_config(self, argv: list[str]) -> Namespace:
        """The file's values are parsed as flags that come first, so they are checked alike and the typed ones win."""
        finder = ArgumentParser(add_help=False, allow_abbrev=False)
        finder.add_argument("--config", nargs="?")
        if path := finder.parse_known_args(argv)[0].config:
            flags = self._flags(read_yaml(Path(path).expanduser()), path)
            replaced = self.repeatable & {part.partition("=")[0] for part in argv}
            flags = [flag for flag in flags if flag.partition("=")[0] not in replaced]
            argv = [*flags, f"--config={path}", *argv]  # which ends an open list
        return self.parse_args(argv)

    def typed(self, values: dict[str, Any]) -> dict[str, Any]:
        """Arguments from a file, checked and converted as flags are, with the defaults of the others."""
        return vars(self.parse_args(self._flags(values, "it")))

    def _flags(self, values: dict[str, Any], path: str) -> list[str]:
        """A file's values as flags. Its positional arguments become their defaults."""
        flags, known = [], {flag for action in self.actions for flag in action.option_strings}
        positionals = {action.dest: action for action in self.actions if not action.option_strings}
        for key, value in values.items():
            flag = "--" + str(key).lstrip("-").replace("_", "-")
            if positional := positionals.get(key):
                positional.nargs, positional.required = "*" if positional.nargs == "+" else "?", False
                texts = list(map(str, value if isinstance(value, list) else [value]))
                positional.default = texts if positional.nargs == "*" else str(value)
            elif flag not in known:
                raise ValueError(f"{path} has {key!r}, which is not an argument of {self.prog}.")
            elif isinstance(value, list):
                flags += [f"{flag}={own}" for own in value] if flag in self.repeatable else [flag, *map(str, value)]
            elif value is not None:
                if value is False and flag.endswith("-strategy"):
                    value = "no"  # which YAML reads as false
                flags.append(f"{flag}={json.dumps(value, default=str) if isinstance(value, dict) else value}")
        return flags


class _DataclassFlags(HfArgumentParser):
    """Hands the flags that transformers makes of dataclasses to another parser."""

    def __init__(self, target: Parser, dataclasses: Sequence[type], only: Sequence[str]) -> None:
        self.target, self.only = target, only
        super().__init__(dataclasses, add_help=False)

    def add_argument(self, *names: str, **options: Any) -> None:
        if not self.only or names[0].removeprefix("--") in self.only:
            self.target.add_argument(*names, **options)


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in a file that is within the limit, both as it stands and with its aliases written out."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_TEXT_CHARACTERS + 1)
        if len(content) > MAX_TEXT_CHARACTERS or _is_too_large(yaml.compose(content, yaml.SafeLoader)):
            raise ValueError(f"the limit is {MAX_TEXT_CHARACTERS:,} characters, with any aliases written out.")
        values = yaml.safe_load(content) or {}
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise ValueError(f"{path} cannot be read as YAML: {error}") from error
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold lines such as `num_thoughts: 4`.")
    return values


def _is_too_large(root: yaml.Node | None) -> bool:
    size, waiting = 0, [root] if root else []
    while waiting and size <= MAX_TEXT_CHARACTERS:
        size += 1 + len((node := waiting.pop()).value)
        if not isinstance(node, yaml.ScalarNode):
            waiting += chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
    return size > MAX_TEXT_CHARACTERS


def as_flags(values: dict[str, Any]) -> list[str]:
    """Arguments by name as they are typed, for a command that the user is advised to run."""
    flags: list[str] = []
    for name, value in values.items():
        flag, text = f"--{name.replace('_', '-')}", json.dumps(value) if isinstance(value, dict) else value
        flags += [flag, *value] if isinstance(value, list) else [f"{flag}={text}"]
    return flags


def changed_fields(options: Any) -> dict[str, Any]:
    """The fields of a dataclass instance that do not have their default."""
    return {own.name: value for own in fields(options) if (value := getattr(options, own.name)) != own.default}


def _entries(actions: Iterable[Action]) -> list[str]:
    lines = []
    for action in actions:
        name, text = f"  {_invocation(action)}", _WRAPPER.wrap(_help(action))
        lines += [name + text[0][len(name) :], *text[1:]] if text and len(name) < _COLUMN - 1 else [name, *text]
    return lines


def _invocation(action: Action) -> str:
    if not action.option_strings:
        return {"?": "[{}]", "+": "{}..."}.get(str(action.nargs), "{}").format(action.metavar)
    hyphenated = [flag for flag in action.option_strings if flag.startswith("--") and "_" not in flag]
    flag = (hyphenated or action.option_strings)[0]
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
