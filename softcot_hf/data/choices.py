"""The options of multiple-choice questions, and answers that point at one by letter, position or text."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from .names import bare_name, find, is_number
from .values import ClassName, as_text, is_list, quoted, unpacked

_OPTION_COLUMN = re.compile(r"(option|opt|op|choice|alternative|answer|ans|ending|solution|sol|)([a-z]|\d{1,2})")
_LETTER_MARK = re.compile(r"\(?([A-Z])[).]\s*")
_POINTER = re.compile(r"(?i:option |choice )?\(?([A-Za-z])(?:[).:]\s*(.*))?", re.DOTALL)
_POSITION = re.compile(r"(\d{1,2})(?:\.0+)?(?:[eE]\+?0+)?")


@dataclass(frozen=True)
class Options:
    texts: list[str]
    labels: Sequence[str] = ()  # the data's own names for them, such as 1 to 4

    def lettered(self) -> str:
        if len(self.texts) > len(ascii_uppercase):
            raise ValueError(f"there are {len(self.texts)} options, and the limit is 26, lettered A to Z.")
        return "\n".join(f"({letter}) {text}" for letter, text in zip(ascii_uppercase, self.texts, strict=False))

    def stand_in(self, question: str) -> bool:
        """Whether the question already lists them under these letters."""
        pairs = zip(ascii_uppercase, self.texts, strict=False)
        return all(re.search(rf"\b{letter}\W{{1,3}}{re.escape(text)}", question) for letter, text in pairs)

    def by_label(self, answer: str) -> int | None:
        """The option that `B`, `(b)`, `B) its text` or one of the data's own labels means."""
        labels = [bare_name(label) for label in self.labels]
        if bare_name(answer) in labels:
            return labels.index(bare_name(answer))
        if (match := _POINTER.fullmatch(answer)) and (index := ord(match[1].upper()) - ord("A")) < len(self.texts):
            return index if not match[2] or match[2].casefold() == self.texts[index].casefold() else None
        return None

    def by_text(self, answer: str) -> int | None:
        if answer in self.texts:
            return self.texts.index(answer)
        folded = [text.casefold() for text in self.texts]
        return folded.index(answer.casefold()) if answer.casefold() in folded else None

    def by_position(self, answer: str, first: int) -> int | None:
        match = _POSITION.fullmatch(answer)
        return int(match[1]) - first if match and 0 <= int(match[1]) - first < len(self.texts) else None


def option_columns(columns: Iterable[str]) -> list[str]:
    """The longest run of columns such as `A`, `B`, `C` or `choice0`, `choice1`, in order."""
    groups: dict[str, dict[str, str]] = {}
    for column in columns:
        if (match := _OPTION_COLUMN.fullmatch(bare_name(column))) and (match[1] or match[2].isalpha()):
            groups.setdefault(match[1], {})[match[2]] = column
    runs = []
    for group in groups.values():
        for marks in (list(ascii_lowercase), list(map(str, range(27))), list(map(str, range(1, 28)))):
            length = next((i for i, mark in enumerate(marks) if mark not in group), len(marks))
            runs.append([group[mark] for mark in marks[:length]])
    longest = max(runs, key=len, default=[])
    return longest if len(longest) > 1 else []


def options_from_columns(record: Mapping[str, Any], columns: list[str]) -> Options:
    texts = [as_text(record.get(column), "option") for column in columns]
    while texts and not texts[-1]:  # this question has fewer options than others
        texts.pop()
    return Options(texts, columns[: len(texts)])


def read_options(value: Any) -> Options:
    """Options from a list, an object, or one text that lists them."""
    value = unpacked(value)
    if is_list(value) and len(value) and all(isinstance(item, Mapping) for item in value):
        value = {key: [item.get(key) for item in value] for key in value[0]}
    if isinstance(value, Mapping):
        texts, labels = find(("text", "content", "value", "choices"), value), find(("label", "key", "letter"), value)
        if texts and is_list(value[texts]):
            named = value[labels] if labels and is_list(value[labels]) else ()
            return Options([as_text(text, "option") for text in value[texts]], [as_text(x, "label") for x in named])
        keys = [key for key in value if value[key] is not None]
        keys = sorted(keys, key=str) if all(len(str(key)) == 1 for key in keys) else keys
        return Options([as_text(value[key], "option") for key in keys], list(map(str, keys)))
    texts_only = [as_text(item, "option") for item in value] if is_list(value) else _split(as_text(value, "option"))
    marks = [_LETTER_MARK.match(text) for text in texts_only]
    if "".join(mark[1] if mark else "?" for mark in marks) == ascii_uppercase[: len(marks)]:
        texts_only = [_LETTER_MARK.sub("", text, count=1) for text in texts_only]
    return Options(texts_only)


def _split(text: str) -> list[str]:
    """Split `a ) 3 , b ) 4` and `(A) 3 (B) 4` at their letters, and other text at line breaks, bars or commas."""
    if opening := re.match(r"(\(?)([Aa])( ?[).:])", text):
        options, rest = [], text[opening.end() :]
        for letter in (ascii_uppercase if opening[2] == "A" else ascii_lowercase)[1:]:
            option, *after = re.split(rf"[\s,;|]{re.escape(opening[1] + letter + opening[3])}", rest, maxsplit=1)
            options.append(option.strip().rstrip(",;| "))
            if not after:
                break
            rest = after[0]
        if len(options) > 1:
            return options
    separator = next((mark for mark in ("\n", "|", ";", ", ") if mark in text), ",")
    return [part.strip() for part in text.split(separator) if part.strip()]


def are_options(pairs: Sequence[tuple[Options, str]]) -> bool:
    """Whether most answers point at one of their row's options, in any way."""

    def points(options: Options, answer: str) -> bool:
        if options.by_label(answer) is not None or isinstance(answer, ClassName):
            return True
        # Numbers in columns named `a` and `b` are more often the terms of a sum.
        are_terms = list(options.labels[:2]) == ["a", "b"] and all(map(is_number, options.texts))
        ways = options.by_text(answer), options.by_position(answer, 0), options.by_position(answer, 1)
        return not are_terms and any(index is not None for index in ways)

    return 2 * sum(points(options, answer) for options, answer in pairs) >= len(pairs)


def chosen_options(pairs: Sequence[tuple[Options, str]], first_position: int | None) -> list[int | None]:
    """Which option each answer means, or None. One way of pointing holds for all rows: the way that fits most."""
    if all(isinstance(answer, ClassName) for _, answer in pairs):
        by_name = [options.by_text(answer) for options, answer in pairs]
        if None not in by_name and not any(answer.isdigit() for _, answer in pairs):
            return by_name
        return [options.by_position(str(answer.number), 0) for options, answer in pairs]  # type: ignore[attr-defined]
    readings = {
        f"a position counted from {first}": [options.by_position(answer, first) for options, answer in pairs]
        for first in ((0, 1) if first_position is None else (first_position,))
    }
    if first_position is not None and any(_POSITION.fullmatch(answer) for _, answer in pairs):
        return next(iter(readings.values()))
    by_label = [options.by_label(answer) for options, answer in pairs]
    if None not in by_label:
        return by_label
    by_text = readings["an option's text"] = [options.by_text(answer) for options, answer in pairs]
    complete = {name: reading for name, reading in readings.items() if None not in reading}
    if len(set(map(tuple, complete.values()))) > 1:
        for_text = ", or --kind number to keep the answers as they are" if None not in by_text else ""
        raise ValueError(
            f"an answer such as {quoted(pairs[0][1])} could be {' or '.join(complete)}. "
            f"Give --first-position 0 or --first-position 1{for_text}."
        )
    mixed = [text if label is None else label for label, text in zip(by_label, by_text, strict=True)]
    return min([*readings.values(), mixed], key=lambda reading: reading.count(None))
