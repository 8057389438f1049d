"""Which scorer marks each row of a run: the user's own function, or that of the row's kind."""

import hashlib
import importlib.util
import inspect
import linecache
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from ..utils.thinking import after_thinking
from . import label_set, make_scorer
from .choice import label_key
from .schema import infer_schema, outline
from .scorer import Mark, Row, Scorer, shown
from .text import ChrfScorer, are_written

_JSON_KINDS = ("json", "labels")


def _describe_error(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _as_score(value: Any) -> float | None:
    """A Python, NumPy or torch number from 0 to 1 as a float, and None for anything else."""
    try:
        return float(value) if 0 <= value <= 1 else None
    except (TypeError, ValueError, RuntimeError):
        return None


class _Turn(str):
    """A character of a `_Chat`, and also that turn of it."""

    turn: dict[str, str]

    def __getitem__(self, key: Any) -> str:
        return self.turn[key] if isinstance(key, str) else super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.turn.get(key, default)


class _Chat(str):
    """A text, which a reward function for trl's chats can also read as `text[0]["content"]`.

    Nothing tells which of the two a function expects, and one that catches its errors would score every reply 0.
    """

    turns: Sequence[dict[str, str]] = ()

    def __getitem__(self, key: Any) -> str:
        if not isinstance(key, int) or not -len(self.turns) <= key < len(self.turns):
            return super().__getitem__(key)
        character = _Turn(super().__getitem__(key) if -len(self) <= key < len(self) else "")
        character.turn = self.turns[key]
        return character


def _as_chat(text: str, role: str, earlier_turns: Sequence[dict[str, str]] = ()) -> str:
    chat = _Chat(text)
    chat.turns = [*earlier_turns, {"role": role, "content": text}]
    return chat


class FunctionScorer(Scorer):
    """Scores replies with a user's function. In a vote, a reply's answer is all of its text after the thinking."""

    def __init__(self, function: Callable[..., Sequence[float | None]]) -> None:
        super().__init__()
        self.function = function
        named = getattr(function, "func", function)  # functools.partial has no name of its own
        self.name = getattr(named, "__name__", type(named).__name__)
        self._parameters = inspect.signature(function).parameters
        self.fingerprint: str | None = None  # a hash of its source, which tells two functions of one name apart
        with suppress(OSError, TypeError):
            self.fingerprint = hashlib.sha256(inspect.getsource(named).encode()).hexdigest()[:16]

    def find(self, text: str) -> str:
        return text.strip()

    def normalise(self, answer: str) -> str:
        return answer.strip()

    def _arguments(self, completions: list[str], row: Row) -> dict[str, list[Any]]:
        columns = {"question": row.get("question"), "answer": row.get("answer"), **row.get("columns", {})}
        arguments = {name: [value] * len(completions) for name, value in columns.items()}
        arguments["prompts"] = [_as_chat(row.get("question") or "", "user", row.get("earlier_turns") or ())] * len(
            completions
        )
        arguments["completions"] = [_as_chat(text, "assistant") for text in completions]
        for name, parameter in self._parameters.items():
            gathers = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if name not in arguments and parameter.default is parameter.empty and not gathers:
                raise self._error(row, f"takes {name!r}, which is not among {', '.join(map(str, arguments))}")
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values()):
            return arguments
        return {name: values for name, values in arguments.items() if name in self._parameters}

    def _error(self, row: Row, problem: str) -> ValueError:
        return ValueError(f"Row {shown(row.get('id'))}: the scorer {self.name} {problem}.")

    def _scores(self, completions: list[str], row: Row) -> list[float | None]:
        arguments = self._arguments(completions, row)
        try:
            returned = self.function(**arguments)
        except (Exception, SystemExit) as error:  # a scorer that runs a model's code may meet exit()
            raise self._error(row, f"raised {_describe_error(error)}") from error
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, list | tuple) or len(values) != len(completions):
            raise self._error(row, f"returned {shown(values)}, not a list of {len(completions)} scores")
        for value in values:
            if value is not None and _as_score(value) is None:
                raise self._error(row, f"returned the score {shown(value)}, which is not a number from 0 to 1")
        return [_as_score(value) for value in values]

    def mark(self, replies: Sequence[str], row: Row) -> list[Mark]:
        finished = {index: text for index, text in enumerate(map(after_thinking, replies)) if text is not None}
        scores = self._scores(list(finished.values()), row) if finished else []
        marks = [Mark(None, 0.0, False)] * len(replies)
        for (index, text), score in zip(finished.items(), scores, strict=True):
            if score is not None:
                marks[index] = Mark(self.find(text), score, True)
        return marks

    def check(self, row: Row) -> None:
        """Raise a ValueError if the row lacks a column that the function needs. The function is not called."""
        self._arguments([], row)

    def reply(self, answer: str, rationale: str | None) -> str:
        return "\n".join(filter(None, [(rationale or "").strip(), answer]))


def _load_function(location: str) -> Any:
    file, _, name = location.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise ValueError(f"Give the scorer as file.py:function, not {location!r}.")
    path = Path(file).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"The scorer's file {file} does not exist.")
    # The prefix keeps a file named like a library, such as json.py, from replacing it.
    spec = importlib.util.spec_from_file_location(f"softcot_scorer_{path.stem}", path)
    assert spec and spec.origin
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # so that it can import its neighbours, as a script can
    try:
        # Not from cached bytecode, which misses an edit of the same length within the same second.
        linecache.cache.pop(spec.origin, None)  # nor may `inspect` see the old source
        exec(compile(path.read_bytes(), spec.origin, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise ValueError(f"The scorer's file {file} raised {_describe_error(error)}.") from error
    if not callable(getattr(module, name, None)):
        raise ValueError(f"The scorer's file {file} has no function {name!r}.")
    return getattr(module, name)


def function_scorer(function: Callable[..., Sequence[float | None]] | str) -> FunctionScorer:
    """Make a scorer from a function.

    Args:
        function: The function, or `file.py:name`, which runs that file. Pass only what the user typed, never a name
            read from a stored folder. The function takes lists by keyword: `completions`, `prompts`, and one for each
            of the row's columns. It returns a score from 0 to 1 for each completion, or None for one it cannot read.

    Returns:
        The scorer, named after the function.
    """
    loaded = _load_function(function) if isinstance(function, str) else function
    if not callable(loaded):
        raise ValueError(f"The scorer must be a function or file.py:function, not {shown(function)}.")
    return FunctionScorer(loaded)


UserScorer: TypeAlias = Callable[..., Sequence[float]] | str  # a function with trl's reward signature, or file.py:name


class RowScorers:
    """Gives each row its scorer when called: the user's function if there is one, or else that of the row's kind.

    Args:
        rows: All the rows. If they ask for written replies, such as queries or descriptions, all are judged by chrF.
        known: Labels that a model already has. The answers of rows of the kind label are added to them.
        function: The user's function, or `file.py:name`.
    """

    def __init__(self, rows: Iterable[Row] = (), known: Iterable[str] = (), function: UserScorer | None = None) -> None:
        rows = list(rows)
        answers = [row["answer"] for row in rows if row["kind"] == "label"]
        self.labels = _merge_labels(list(known), answers) if answers else None
        values = [
            make_scorer("json").value(row["answer"]) for row in rows if row["kind"] in _JSON_KINDS and row["answer"]
        ]
        self.json_schema = infer_schema(values) if values else None  # which baselines are told, as they are the labels
        self.function = None if function is None else function_scorer(function)
        self._scorers: dict[str, Scorer] = {"text": ChrfScorer()} if are_written(rows) else {}

    def __call__(self, row: Row) -> Scorer:
        return self.function or self._of_kind(row["kind"])

    def reply(self, row: Row) -> str:
        """The row's gold reply."""
        return self._of_kind(row["kind"]).reply(row["answer"], row["rationale"])

    def instruction(self, row: Row) -> str:
        """What an untrained model is told about the form of the answer."""
        told = self._of_kind(row["kind"]).instruction()
        if not self.json_schema or row["kind"] not in _JSON_KINDS:
            return told
        form = outline(self.json_schema)
        optional = ", in which a key with ? may be left out" if '"?: ' in form else ""
        return f"{told} Use this form{optional}: {form}"

    def settings(self) -> dict[str, Any]:
        """The settings to store. A function is recorded by its name alone, and is never imported from a folder."""
        return {"labels": self.labels, "scorer": self.function and self.function.name}

    def _of_kind(self, kind: str) -> Scorer:
        if kind not in self._scorers:
            self._scorers[kind] = make_scorer(kind, self.labels if kind == "label" else None)
        return self._scorers[kind]


def as_labels(rows: Sequence[Row], known: Sequence[str]) -> list[Row]:
    """Give `rows` the kind label if most of their answers are `known` labels. Few rows cannot show it themselves."""
    answers = [row["answer"] for row in rows]
    if not known or not all(answers):
        return list(rows)
    keys = set(map(label_key, known))
    mostly = 2 * sum(label_key(answer.strip()) in keys for answer in answers) >= len(answers)
    return [row | {"kind": "label"} for row in rows] if mostly else list(rows)


def _merge_labels(known: list[str], answers: list[str]) -> list[str]:
    """A label that is known keeps its spelling, which is the one that the model was trained to write."""
    keys = set(map(label_key, known))
    return sorted([*known, *(label for label in label_set(answers) if label_key(label) not in keys)])
