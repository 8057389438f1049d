"""The kind `labels`: a set of labels, written as a JSON list."""

import json
from collections.abc import Sequence

from .json import JsonScorer


class LabelsScorer(JsonScorer):
    """Lists are equal if they have the same items, in any order."""

    name = "labels"
    order = 75
    advice = 'Write a JSON list, such as ["billing", "repair"], or choose another kind.'

    def normalise(self, answer: str) -> str | None:
        written = super().normalise(answer)
        if written is None or not isinstance(items := json.loads(written), list):
            return None
        return f"[{', '.join(sorted({json.dumps(item, ensure_ascii=False) for item in items}))}]"

    def fits(self, answers: Sequence[str]) -> bool:
        return False  # the answers alone do not show that order is free, so the reader of the data sets this kind

    def instruction(self) -> str:
        return "Answer with a JSON list of labels."
