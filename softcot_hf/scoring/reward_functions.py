"""Scoring with the user's own reward functions, which are called as trl or verl would call them."""

import asyncio
import hashlib
import inspect
import linecache
import sys
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from math import isfinite
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

from ..utils.thinking import after_thinking
from .scorer import Mark, Row, Scorer, TokenIds, shown

RewardFunction: TypeAlias = Callable[..., Any]
UserScorer: TypeAlias = RewardFunction | str | Sequence[RewardFunction | str]  # a string is file.py:name

# All coroutines share one loop, since a client stays bound to its first. A notebook's own thread already runs one.
_LOOP, _LOOP_THREAD = asyncio.Runner(), ThreadPoolExecutor(1)


class _Turn(str):
    """A character of a `_Chat`, and also that turn of it."""

    turn: dict[str, str]

    def __getitem__(self, key: Any) -> str:
        return self.turn[key] if isinstance(key, str) else super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.turn.get(key, default)


class _Chat(str):
    """A text, which a reward function for trl's chats can also read as `text[0]["content"]`.

    Only an annotation tells which a function expects, and one that catches its errors would score every reply 0.
    """

    turns: Sequence[dict[str, str]] = ()

    def __getitem__(self, key: Any) -> str:
        if not isinstance(key, int) or not -len(self.turns) <= key < len(self.turns):
            return super().__getitem__(key)
        character = _Turn(super().__getitem__(key) if -len(self) <= key < len(self) else "")
        character.turn = self.turns[key]
        return character


class _Reward:
    """One reward function, with what its signature asks for."""

    def __init__(self, function: RewardFunction) -> None:
        self.function, self.parameters = function, inspect.signature(function).parameters
        named = getattr(function, "func", function)  # functools.partial has no name of its own
        self.name: str = getattr(named, "__name__", type(named).__name__)
        self.is_verl, self.source = "solution_str" in self.parameters, ""
        with suppress(OSError, TypeError):  # as for a function that was typed at a prompt
            self.source = inspect.getsource(named if inspect.isroutine(named) else type(named))
        for name, value in getattr(function, "keywords", {}).items():
            self.source += f"{name}={value!r}" if isinstance(value, str | int | float) else ""

    def __call__(self, replies: list[str], row: Row, lists: Row, extras: Row) -> list[float | None]:
        """A float or None for each reply."""
        calls = self.calls(replies, row, lists, extras)
        try:
            results = [self.function(**arguments) for arguments in calls]
            if inspect.isawaitable(results[0]):
                results = _LOOP_THREAD.submit(_LOOP.run, _gather(results)).result()
        except (Exception, SystemExit) as error:  # a function that runs a model's code may meet exit()
            raise self._error(row, f"raised {_describe(error)}") from error
        values = results[0]
        if self.is_verl:  # it was called for each reply
            values = [own.get("score", own) if isinstance(own, dict) else own for own in results]
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(replies):
            raise self._error(row, f"returned {shown(values)}, not a list of {len(replies)} scores")
        return [None if value is None else self._number(value, row) for value in values]

    def calls(self, replies: list[str], row: Row, lists: Row, extras: Row) -> list[dict[str, Any]]:
        """The arguments of each call. `extras` go only to a function that names them, since they are no lists."""
        if self.is_verl:
            return [self._arguments(_verl_arguments(reply, row), extras, row) for reply in replies]
        return [self._arguments(self._lists(replies, row) | lists, extras, row)]

    def _lists(self, replies: list[str], row: Row) -> dict[str, list[Any]]:
        columns = {"question": row.get("question"), "answer": row.get("answer"), **row.get("columns", {})}
        question = row.get("question") or ""
        prompt = self._chat(question, [*(row.get("earlier_turns") or ()), {"role": "user", "content": question}])
        chats = [self._chat(after_thinking(own) or "", [{"role": "assistant", "content": own}]) for own in replies]
        lists = {name: [value] * len(replies) for name, value in (columns | {"prompts": prompt}).items()}
        return lists | {"completions": chats}

    def _chat(self, text: str, turns: list[dict[str, str]]) -> str | list[dict[str, str]]:
        annotation = str(getattr(self.parameters.get("completions"), "annotation", "")).lower()
        if "list[list[" in annotation.replace("typing.", "") and "list[str]" not in annotation:
            return turns
        chat = _Chat(text)
        chat.turns = turns
        return chat

    def _arguments(self, offered: dict[str, Any], extras: dict[str, Any], row: Row) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        for name, parameter in self.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                arguments |= offered
            elif name in offered or name in extras:
                arguments[name] = (extras | offered)[name]
            elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL:
                raise self._error(row, f"takes {name!r}, which is not among {', '.join(map(str, offered))}")
        return arguments

    def _number(self, value: Any, row: Row) -> float:
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            if isfinite(value):
                return float(value)
        raise self._error(row, f"returned the score {shown(value)}, which is neither a finite number nor None")

    def _error(self, row: Row, problem: str) -> ValueError:
        return ValueError(f"Row {shown(row.get('id'))}: the scorer {self.name} {problem}.")


def _verl_arguments(reply: str, row: Row) -> dict[str, Any]:
    columns = row.get("columns", {})
    holder = columns["reward_model"] if isinstance(columns.get("reward_model"), dict) else columns
    return {
        "data_source": columns.get("data_source"),
        "solution_str": reply,
        "ground_truth": holder.get("ground_truth", row.get("answer")),
        "extra_info": dict(columns.get("extra_info") or {}),
    }


async def _gather(results: list[Awaitable[Any]]) -> list[Any]:
    return await asyncio.gather(*results)


def _describe(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _ignore(name: str, value: Any) -> None:
    """Stands for trl's logging functions where there is no log."""


class FunctionScorer(Scorer):
    """A reply's score is the sum of the functions' rewards. It votes with all its text after the thinking."""

    def __init__(self, functions: Sequence[RewardFunction]) -> None:
        self._rewards = list(map(_Reward, functions))
        self.name = " + ".join(reward.name for reward in self._rewards)
        source = "".join(reward.source for reward in self._rewards)
        self.fingerprint = hashlib.sha256(source.encode()).hexdigest()[:16] if source else None

    @cached_property
    def extras(self) -> dict[str, Any]:
        """What trl passes besides lists. A trainer puts its own state and log here."""
        from transformers import TrainerState  # which imports torch

        return {"trainer_state": TrainerState(max_steps=1), "log_metric": _ignore, "log_extra": _ignore}

    def mark(self, replies: Sequence[str], row: Row, token_ids: TokenIds | None = None) -> list[Mark]:
        marks = [Mark(None, 0.0, False)] * len(replies)
        if finished := [index for index, reply in enumerate(replies) if after_thinking(reply) is not None]:
            texts = [replies[index] for index in finished]
            lists = {} if token_ids is None else {"completion_ids": [list(token_ids[index]) for index in finished]}
            by_function = [reward(texts, row, lists, self.extras) for reward in self._rewards]
            for index, text, *rewards in zip(finished, texts, *by_function, strict=True):
                given = tuple(reward for reward in rewards if reward is not None)
                marks[index] = Mark(self.extract(text), sum(given), True, given) if given else Mark(None, None, False)
        return marks

    def check(self, row: Row) -> None:
        """Raise a ValueError if the row lacks a column that a function needs. No function is called."""
        for reward in self._rewards:
            reward.calls([""], row, {"completion_ids": [[]]}, self.extras)


def _load(location: str) -> Any:
    file, _, name = location.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise ValueError(f"Give the scorer as file.py:function, not {location!r}.")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise FileNotFoundError(f"The scorer's file {file} does not exist.")
    # The prefix keeps a file named like a library, such as json.py, from replacing it.
    module = ModuleType(f"softcot_scorer_{path.stem}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours, as a script can
    try:
        # Not from cached bytecode, which misses an edit of the same length within the same second.
        linecache.cache.pop(str(path), None)  # nor may `inspect` see the old source
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise ValueError(f"The scorer's file {file} raised {_describe(error)}.") from error
    if not callable(getattr(module, name, None)):
        raise ValueError(f"The scorer's file {file} has no function {name!r}.")
    return getattr(module, name)


def function_scorer(function: UserScorer) -> FunctionScorer:
    """Make a scorer from a reward function, or from a list of them.

    Args:
        function: A function in trl's or verl's form, or `file.py:name`, which runs that file. Pass only what the user
            typed, never a name read from a stored folder. The rewards of a list of these are added up.

    Returns:
        The scorer, named after the functions.
    """
    given = function if isinstance(function, list | tuple) else [function]
    functions: list[Any] = [_load(own) if isinstance(own, str) else own for own in given]
    if not functions or not all(map(callable, functions)):
        raise ValueError(f"The scorer must be a function, file.py:function or a list of them, not {shown(function)}.")
    return FunctionScorer(functions)
