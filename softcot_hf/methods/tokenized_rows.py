"""Training rows with their tokenized examples, without those that are too long for the frozen models."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter

from tqdm.auto import tqdm
from transformers import PreTrainedModel

from ..data.rows import Row
from ..prompting.examples import Example, ExampleText, end_of_turn_id, tokenize_texts
from ..prompting.reader import PromptTooLongError, check_length

_CHARACTERS = 2**18  # in a batch for the tokenizer, which takes hundreds of bytes of memory for each
_NO_ANSWER = "?"  # stands in for the reply of a row that only a scorer judges, whose example is never trained on


@dataclass
class Rows:
    """Rows, each with its gold example for each stage of the method's curriculum."""

    rows: list[Row]
    examples: list[list[Example]]

    def take(self, indices: Sequence[int]) -> "Rows":
        return Rows([self.rows[i] for i in indices], [self.examples[i] for i in indices])


def commonest_kind(rows: Sequence[Row]) -> str:
    return Counter(row["kind"] for row in rows).most_common(1)[0][0]


def tokenize_rows(model: PreTrainedModel, rows: Sequence[Row], progress: bool) -> Rows:
    """The rows that fit the backbone. None is cut."""
    fitting, too_long = Rows([], []), list[tuple[int, PromptTooLongError]]()
    counted = tqdm(rows, "Tokenizing", unit="row", disable=not progress, delay=2)
    for batch in _texts_in_batches(model, counted, too_long):
        examples = iter(tokenize_texts(model.tokenizer, [text for _, texts in batch for text in texts]))
        for number, texts in batch:
            stages = list(islice(examples, len(texts)))
            try:
                check_length(max(len(example["input_ids"]) for example in stages), model.backbone.config, "backbone")
            except PromptTooLongError as error:
                too_long.append((number, error))
            else:
                fitting.rows.append(rows[number - 1])
                fitting.examples.append(stages)
    too_long.sort(key=itemgetter(0))
    if not fitting.rows:
        raise PromptTooLongError(f"Every row is too long. Row 1: {too_long[0][1]}")
    if too_long:
        numbers = ", ".join(str(number) for number, _ in too_long[:20]) + ", ..." * (len(too_long) > 20)
        message = f"{len(too_long)} of {len(rows)} rows are too long, and are left out: row {numbers}."
        warnings.warn(f"{message} Row {too_long[0][0]}: {too_long[0][1]}", stacklevel=3)
    return fitting


def _texts_in_batches(
    model: PreTrainedModel, rows: Iterable[Row], too_long: list[tuple[int, PromptTooLongError]]
) -> Iterator[list[tuple[int, list[ExampleText]]]]:
    """Each row's number and texts. A row that the assistant cannot read is added to `too_long`."""
    batch, characters, end = list[tuple[int, list[ExampleText]]](), 0, end_of_turn_id(model.tokenizer)
    for number, row in enumerate(rows, 1):
        verbatim = row.get("completion") or (None if row["answer"] else _NO_ANSWER)
        answer, rationale = (None, verbatim) if verbatim else (row["answer"], row["rationale"])
        turns = row.get("earlier_turns") or ()
        try:
            texts = model.method.training_texts(row["question"], answer, rationale, turns, end)
            if count := model.config.num_thoughts:
                model.method.check(model.method.question(row["question"], turns), count)
        except PromptTooLongError as error:
            too_long.append((number, error))
            continue
        except ValueError as error:
            raise ValueError(f"Row {number}: {error}") from error
        batch.append((number, texts))
        if (characters := characters + sum(len(text.prompt) + len(text.reply) for text in texts)) > _CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
