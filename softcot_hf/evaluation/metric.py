"""The scorers as an `evaluate.Metric`. It is local, so it needs no Hub."""

from collections.abc import Sequence
from typing import Any

import datasets
import evaluate

from ..data.answers import split_boxed, split_gsm8k, split_stated
from ..scoring import infer_kind, label_set, make_scorer
from ..scoring.text import ChrfScorer, are_written


class AnswerAccuracy(evaluate.Metric):
    """`AnswerAccuracy().compute(predictions=replies, references=answers, kind="number")`"""

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="The share of replies whose extracted answer equals the reference.",
            citation="",
            inputs_description=(
                "predictions: The replies. references: The right answers, or solutions that state them. kind: The kind "
                "of answer. Default: inferred from the references. labels: The set of labels, for the kind label. "
                "Default: those of the references."
            ),
            features=datasets.Features(predictions=datasets.Value("string"), references=datasets.Value("string")),
        )

    def _compute(
        self,
        predictions: list[str],
        references: list[str],
        kind: str | None = None,
        labels: Sequence[str] | None = None,
    ) -> dict[str, Any]:
        if not references:
            raise ValueError("There are no replies to score.")
        references = references if kind in ("text", "json") else _final_answers(references)
        scorer = make_scorer(kind or ("label" if labels else infer_kind(references)), labels or label_set(references))
        if are_written([{"answer": gold, "kind": scorer.name} for gold in references]):
            scorer = ChrfScorer()
        results = []
        for index, (reply, gold) in enumerate(zip(predictions, references, strict=True)):
            try:
                scorer.check({"answer": gold})
            except ValueError as error:
                raise ValueError(f"references[{index}]: {error}") from None
            results += scorer.mark([reply], {"answer": gold})
        if not (scores := [result.score for result in results if result.score is not None]):
            raise ValueError("No reply could be compared with its reference in time.")
        return {
            "accuracy": scores.count(1) / len(scores),
            **({"chrf": sum(scores) / len(scores)} if scorer.metric else {}),
            "unparsed": sum(not result.parsed for result in results) / len(results),
            **({"unjudged": 1 - len(scores) / len(results)} if len(scores) < len(results) else {}),
            **scorer.figures([(result.answer, gold) for result, gold in zip(results, references, strict=True)]),
        }


def _final_answers(references: list[str]) -> list[str]:
    """A worked solution, such as GSM8K's, stands for its answer. Unless all state one, only `####` and a box count."""
    splits = list(map(split_stated, references))
    if None in splits:
        splits = [split_gsm8k(text) or split_boxed(text) for text in references]
    return [split[1] if split else text for text, split in zip(references, splits, strict=True)]
