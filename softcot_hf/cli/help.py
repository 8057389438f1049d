"""A command's help: the options that matter in groups, and on request all the others."""

import textwrap
from argparse import Action
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum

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
