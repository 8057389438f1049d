"""Several labels in one cell, which are a set: in a list, in a list that was written as text, or joined by a mark."""

from collections import defaultdict
from typing import Any

from ..scoring import label_set, make_scorer
from .names import is_number
from .values import ClassName, as_python, as_text, is_list, is_nested, located, quoted

_SEPARATORS = ("#", "|", ";", ",")
_MARKS_IN_NAMES = ("/", "+", "&", " ")  # these are more often part of one label, as in Sci/Tech


def label_sets(cells: list[Any], places: list[str], separator: str | None, is_json: bool) -> list[Any] | None:
    """Read a column of labels as sets.

    Args:
        cells: The column's values.
        places: Where each value stands, for a message.
        separator: The mark between labels that the user named, if any.
        is_json: Whether the user asked for JSON, so that a lone label is a set of one.

    Returns:
        Each row's labels as a sorted list, or None if the column holds single labels or lists whose order counts.
    """
    lists = _listed(cells) if any(map(is_nested, cells)) else _split(cells, places, separator, is_json)
    if lists is None:
        return None
    # As with single labels, `Repair` and `repair` are one, and take the commoner spelling.
    words = [label for labels in lists for label in labels or () if isinstance(label, str)]
    scorer = make_scorer("label", label_set(words))
    spelled = {word: scorer.normalise(word) or word for word in set(words)}
    return [labels and sorted({spelled.get(label, label) for label in labels}) for labels in lists]


def _split(cells: list[Any], places: list[str], separator: str | None, is_json: bool) -> list[Any] | None:
    texts = []
    for cell, place in zip(cells, places, strict=True):
        with located(place):
            texts.append(as_text(cell, "answer"))
    if separator is not None:
        return [_parts(text, separator) for text in texts]
    if separator := _find_separator(texts, places, is_json):
        return [_parts(text, separator) or None for text in texts]
    return [[text] if text else None for text in texts] if is_json else None


def _listed(cells: list[Any]) -> list[Any] | None:
    lists = [list(cell) if is_list(cell) else [cell] for cell in cells if is_list(cell) or cell not in (None, "")]
    if any(is_nested(item) for items in lists for item in items):
        return None
    lists = [[str(item) if isinstance(item, ClassName) else as_python(item) for item in items] for items in lists]
    types = {type(item) for items in lists for item in items}
    is_vector = types == {int} and len(set(map(len, lists))) == 1  # such as [0, 1], where the position is the label
    has_repeats = any(len(set(items)) < len(items) for items in lists)  # such as a tag for each word
    if types not in ({str}, {int}) or is_vector or has_repeats:
        return None
    remaining = iter(lists)
    return [next(remaining) if is_list(cell) or cell not in (None, "") else None for cell in cells]


def _parts(text: str, separator: str) -> list[str]:
    return [part.strip() for part in text.split(separator) if part.strip()]


def _find_separator(texts: list[str], places: list[str], is_json: bool) -> str | None:
    """The mark that joins labels, if each of them also stands alone. Weaker signs of one stop the load."""
    different = set(texts)
    for mark in (*_SEPARATORS, *_MARKS_IN_NAMES):
        joined = {text: parts for text in different if len(parts := _parts(text, mark)) > 1}
        positions = defaultdict(set)
        for parts in joined.values():
            for position, part in enumerate(parts):
                positions[part].add(position)
        if mark in _MARKS_IN_NAMES:
            doubtful = {text for text, parts in joined.items() if set(parts) <= different}
        elif joined and set(positions) <= different and not any(map(is_number, joined)):
            return mark
        else:
            labels = {part for part in positions if is_json or part in different or len(positions[part]) > 1}
            doubtful = {text for text, parts in joined.items() if labels.intersection(parts)}
        for text, place in zip(texts, places, strict=True):
            if text in doubtful:
                raise ValueError(
                    f"{place}: {quoted(text)} may be one label, or several joined by {mark!r}. "
                    f"Give --label-separator {mark!r} for several, or --kind label for one."
                )
    return None
