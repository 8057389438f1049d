"""The forms of gold answers: aliases, worked solutions, sets of labels, and pointers to an option."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from ..scoring import label_set, make_scorer
from ..scoring.scorer import shown
from ..scoring.statements import closing_brace
from .columns import Roles, bare_name, find_column, find_columns, is_number
from .values import ClassName, Record, as_python, as_text, is_list, is_nested, parse_cell, read_each

_FINAL_ANSWER = re.compile(r"^#### ?(?=[^#\n]+\Z)", re.MULTILINE)  # as in GSM8K
_CALCULATOR_NOTE = re.compile(r"<<([^<>\n]{0,200})>>")
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s?\{|\s([^\s$]{1,40})\$)")
_LAST_SENTENCE = re.compile(
    r"(?:(?:^|(?<=[.!?] ))(?:(?:so|thus|therefore|hence),? )?|\b(?=the ))\**(?:the )?(?:final |correct )?answer"
    r"(?: is\b:?|\**:)\** *(?P<answer>[^\n]{1,200})\Z",
    re.IGNORECASE | re.MULTILINE,
)
_ANSWER_TAGS = re.compile(r"<answer>\s*(?P<answer>[^<]{1,200})</answer>\Z")

_SEPARATORS = ("#", "|", ";", ",")
_SIGNS_IN_NAMES = ("/", "+", "&", " ")  # these are more often part of one label, as in Sci/Tech

_LETTER_PREFIX = re.compile(r"\(?([A-Z])[).]\s*")
_POINTER = re.compile(r"(?i:option |choice )?\(?([A-Za-z])(?:[).:]\s*(.*))?", re.DOTALL)
_POSITION = re.compile(r"(\d{1,2})(?:\.0+)?(?:[eE]\+?0+)?")


def right_answers(value: Any) -> list[str]:
    """The answers in a list, in `{"text": [...]}` or in `{"value": ..., "aliases": [...]}`, the main one first."""
    if isinstance(value, Mapping):
        value = [value[key] for key in find_columns(("text", "value", "aliases"), value)]
    if is_list(value):
        return list(dict.fromkeys(answer for part in value for answer in right_answers(part)))
    return [value] if isinstance(value, ClassName) else list(filter(None, [as_text(value, "answer")]))


def is_structured(value: Any) -> bool:
    """Whether a value is one answer with parts, and not several spellings of a plain answer."""
    if isinstance(value, Mapping):
        keys = set(map(bare_name, value))
        is_span = "text" in keys and ("answerstart" in keys or (keys == {"text"} and is_list(value.get("text"))))
        known = is_span or {"value", "aliases"} <= keys
        parts = [value[key] for key in find_columns(("text", "value", "aliases"), value)]
        return not known or any(isinstance(part, Mapping) or is_structured(part) for part in parts)
    return is_list(value) and any(is_list(item) or is_structured(item) for item in value)


def split_gsm8k(text: str) -> tuple[str, str] | None:
    """The steps and the answer of a solution that ends in `#### answer`."""
    *worked, answer = _FINAL_ANSWER.split(text)
    if not worked:
        return None
    # No chat model writes calculator notes. A rationale that is nothing else keeps their sums.
    return _CALCULATOR_NOTE.sub("", worked[0]).strip() or _CALCULATOR_NOTE.sub(r"\1", worked[0]).strip(), answer


def split_boxed(text: str) -> tuple[str, str] | None:
    """The solution itself and what its last `\\boxed{}` holds."""
    if not (boxes := list(_BOX.finditer(text))):
        return None
    if boxes[-1][1]:
        return text, boxes[-1][1]
    before, rest = text[: boxes[-1].start()], text[boxes[-1].end() :]
    if (end := closing_brace(rest)) is None or not (answer := rest[:end].strip()):
        return None
    has_steps = (before + rest[end + 1 :]).strip("$. ")
    return text if has_steps else "", answer


def split_stated(text: str) -> tuple[str, str] | None:
    """The steps and the answer of a solution that states its answer in any way."""
    if split := split_gsm8k(text) or split_boxed(text):
        return split
    tail = max(0, len(text) - 300)
    if match := _ANSWER_TAGS.search(text, tail) or _LAST_SENTENCE.search(text, tail):
        answer = match["answer"].strip("* ").removesuffix(".").strip("* ")
        # Two sentences are more than an answer.
        if answer and not re.search(r"\w{3}[.!?] [A-Z]", answer):
            return text[: match.start()].strip(), answer
    return None


def label_sets(cells: list[Any], places: list[str], separator: str | None, is_json: bool) -> list[Any] | None:
    """Each row's labels as a sorted list, or None if the column holds single labels or lists whose order counts.

    `separator` is the one that the user named, if any. With `is_json`, a lone label is a set of one.
    """
    lists = _label_lists(cells) if any(map(is_nested, cells)) else _split_labels(cells, places, separator, is_json)
    if lists is None:
        return None
    # As with single labels, `Repair` and `repair` are one, and take the commoner spelling.
    words = [label for labels in lists for label in labels or () if isinstance(label, str)]
    scorer = make_scorer("label", label_set(words))
    spellings = {word: scorer.normalise(word) or word for word in set(words)}
    return [labels and sorted({spellings.get(label, label) for label in labels}) for labels in lists]


def _split_labels(cells: list[Any], places: list[str], separator: str | None, is_json: bool) -> list[Any] | None:
    texts = read_each(lambda cell: as_text(cell, "answer"), places, cells)
    if separator is not None:
        return [_parts(text, separator) for text in texts]
    if separator := _find_separator(texts, places, is_json):
        return [_parts(text, separator) or None for text in texts]
    return [[text] if text else None for text in texts] if is_json else None


def _label_lists(cells: list[Any]) -> list[Any] | None:
    """Each cell as a list of labels, or None if the order or the position of the items may count."""
    lists = [list(cell) if is_list(cell) else None if cell in (None, "") else [cell] for cell in cells]
    if any(is_nested(item) for items in lists for item in items or ()):
        return None
    lists = [items and [str(x) if isinstance(x, ClassName) else as_python(x) for x in items] for items in lists]
    given = [items for items in lists if items is not None]
    types = {type(item) for items in given for item in items}
    is_vector = types == {int} and len(set(map(len, given))) == 1  # such as [0, 1], where the position is the label
    has_repeats = any(len(set(items)) < len(items) for items in given)  # such as a tag for each word
    return None if types not in ({str}, {int}) or is_vector or has_repeats else lists


def _parts(text: str, separator: str) -> list[str]:
    return [part.strip() for part in text.split(separator) if part.strip()]


def _find_separator(texts: list[str], places: list[str], is_json: bool) -> str | None:
    """The character that joins labels, if each of them also stands alone. Weaker evidence of one stops the load."""
    different = set(texts)
    for sign in (*_SEPARATORS, *_SIGNS_IN_NAMES):
        joined = {text: parts for text in different if len(parts := _parts(text, sign)) > 1}
        positions = defaultdict(set)
        for parts in joined.values():
            for position, part in enumerate(parts):
                positions[part].add(position)
        if sign in _SIGNS_IN_NAMES:
            ambiguous = {text for text, parts in joined.items() if set(parts) <= different}
        elif joined and set(positions) <= different and not any(map(is_number, joined)):
            return sign
        else:
            labels = {part for part in positions if is_json or part in different or len(positions[part]) > 1}
            ambiguous = {text for text, parts in joined.items() if labels.intersection(parts)}
        for text, place in zip(texts, places, strict=True):
            if text in ambiguous:
                raise ValueError(
                    f"{place}: {shown(text)} may be one label, or several joined by {sign!r}. "
                    f"Give --label-separator {sign!r} for several, or --kind label for one."
                )
    return None


@dataclass(frozen=True)
class Options:
    """The options of a multiple-choice question. Each `by_` method gives the index of the one that an answer means."""

    texts: list[str]
    labels: Sequence[str] = ()  # the data's own names for them, such as 1 to 4

    def lettered(self) -> str:
        if len(self.texts) > len(ascii_uppercase):
            raise ValueError(f"there are {len(self.texts)} options, and the limit is 26, lettered A to Z.")
        return "\n".join(f"({letter}) {text}" for letter, text in zip(ascii_uppercase, self.texts, strict=False))

    def are_listed_in(self, question: str) -> bool:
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


def record_options(roles: Roles, record: Record) -> Options:
    """A record's options, from a column for each or from the one column that holds them all."""
    if not roles.option_columns:
        return _read_options(record.get(roles.options or ""))
    texts = [as_text(record.get(column), "option") for column in roles.option_columns]
    while texts and not texts[-1]:  # this question has fewer options than others
        texts.pop()
    return Options(texts, roles.option_columns[: len(texts)])


def _read_options(value: Any) -> Options:
    """Options from a list, an object, or one text that lists them."""
    value = parse_cell(value)
    if is_list(value) and len(value) and all(isinstance(item, Mapping) for item in value):
        value = {key: [item.get(key) for item in value] for key in value[0]}
    if isinstance(value, Mapping):
        texts = find_column(("text", "content", "value", "choices"), value)
        labels = find_column(("label", "key", "letter"), value)
        if texts and is_list(value[texts]):
            named = value[labels] if labels and is_list(value[labels]) else ()
            return Options([as_text(text, "option") for text in value[texts]], [as_text(x, "label") for x in named])
        keys = [key for key in value if value[key] is not None]
        keys = sorted(keys, key=str) if all(len(str(key)) == 1 for key in keys) else keys
        return Options([as_text(value[key], "option") for key in keys], list(map(str, keys)))
    items = [as_text(item, "option") for item in value] if is_list(value) else _split_options(as_text(value, "option"))
    letters = "".join(prefix[1] if (prefix := _LETTER_PREFIX.match(item)) else "?" for item in items)
    is_lettered = letters == ascii_uppercase[: len(items)]
    return Options([_LETTER_PREFIX.sub("", item, count=1) for item in items] if is_lettered else items)


def _split_options(text: str) -> list[str]:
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
    separator = next((sign for sign in ("\n", "|", ";", ", ") if sign in text), ",")
    return _parts(text, separator)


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
            f"an answer such as {shown(pairs[0][1])} could be {' or '.join(complete)}. "
            f"Give --first-position 0 or --first-position 1{for_text}."
        )
    mixed = [text if label is None else label for label, text in zip(by_label, by_text, strict=True)]
    return min([*readings.values(), mixed], key=lambda reading: reading.count(None))
