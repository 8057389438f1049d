"""The extractor as an `evaluate.Metric`. It is local, so it needs no Hub."""

import datasets
import evaluate

from ..answers import extract_answer, infer_kind, same_answer


class AnswerAccuracy(evaluate.Metric):
    """`AnswerAccuracy().compute(predictions=replies, references=answers, kind="number")`"""

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="The share of replies whose extracted answer equals the reference.",
            citation="",
            inputs_description="predictions: replies. references: answers. kind: inferred from them unless given.",
            features=datasets.Features(predictions=datasets.Value("string"), references=datasets.Value("string")),
        )

    def _compute(self, predictions: list[str], references: list[str], kind: str | None = None) -> dict[str, float]:
        if not references:
            raise ValueError("There are no replies to mark.")
        kind = kind or infer_kind(references)
        answers = [extract_answer(reply, kind) for reply in predictions]
        right = sum(same_answer(answer, gold, kind) for answer, gold in zip(answers, references, strict=True))
        return {"accuracy": right / len(answers), "unparsed": answers.count(None) / len(answers)}
