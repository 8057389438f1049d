"""What the probes see of a question: each token's state, at several depths of the assistant."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, tee
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...engine.spans import without_cudnn_attention
from ...prompting.reader import check_length, context_length
from ...upstream import input_device
from ..interface import Question
from .fields import Span

DEPTHS = 4  # evenly spaced, from the embeddings to the last layer
NEIGHBOURS = (-2, -1, 1, 2)
_TOKENS_PER_PASS = 2048  # bounds the activations
_MARGIN = 1 / 8  # of a window, at each end, is read only as context for the rest


class Window(NamedTuple):
    """As much of a text as the assistant can read at once."""

    ids: list[int]
    kept: slice  # the tokens whose states come from this window


@dataclass(frozen=True)
class Tokens:
    text: str  # any earlier turns, then the question
    windows: list[Window]
    places: list[Span | None]  # of each token in the text. None for a special token or the instruction's
    earlier: int = 0  # how many of the tokens are of the earlier turns


@dataclass(frozen=True)
class Reading:
    tokens: Tokens
    states: Tensor  # [tokens, DEPTHS * width], each depth's of length 1

    def question_mean(self) -> Tensor:
        return self.states[self.tokens.earlier :].mean(0)

    def earlier_states(self) -> Tensor:
        """The states, with zeros for the question's tokens. Beside all the states, these tell the two parts apart."""
        return pad(self.states[: self.tokens.earlier], (0, 0, 0, len(self.states) - self.tokens.earlier))

    def in_context(self) -> Tensor:
        """Each token's states, then its neighbours' mean over the depths. A causal model's token sees no later one."""
        reach, count = max(NEIGHBOURS), len(self.states)
        means = pad(self.states.unflatten(1, (DEPTHS, -1)).mean(1), (0, 0, reach, reach))
        return torch.cat([self.states, *(means[reach + shift :][:count] for shift in NEIGHBOURS)], 1)


def chat_as_text(earlier: str, question: str) -> str:
    return f"{earlier}\n{question}" if earlier else question


def text_of(question: Question) -> str:
    """The whole text that the probes read: any earlier turns, then the question."""
    return chat_as_text(question.earlier, question.text)


def tokenize(
    assistant: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prefix: str,
    question: str,
    earlier: str = "",
    most_tokens: int | None = None,
) -> Tokens:
    """The earlier turns have windows of their own, so the question's states are the same with or without them."""
    text = prefix + question
    encoded = tokenizer(text, return_offsets_mapping=True, split_special_tokens=True, verbose=False)
    if "offset_mapping" not in encoded:
        raise ValueError(
            f"The probes need to know where each token is in the question, and {type(tokenizer).__name__} does not "
            "say. Choose an assistant that has a tokenizer.json, or give projector_init='scaled'."
        )
    if not encoded["input_ids"]:
        raise ValueError(f"The question {question!r:.80} gives the assistant no token to read.")
    shift = len(text) - len(question)
    places = [(max(a - shift, 0), b - shift) if b > max(a, shift) else None for a, b in encoded["offset_mapping"]]
    windows = _windows(assistant, encoded["input_ids"], places, most_tokens)
    if not earlier:
        return Tokens(question, windows, places)
    before, text = tokenize(assistant, tokenizer, prefix, earlier, "", most_tokens), chat_as_text(earlier, question)
    start = len(text) - len(question)
    places = [(place[0] + start, place[1] + start) if place else None for place in places]
    return Tokens(text, before.windows + windows, before.places + places, len(before.places))


def _windows(
    assistant: PreTrainedModel, ids: list[int], places: list[Span | None], most_tokens: int | None
) -> list[Window]:
    """Cut a long text into windows. Each has the instruction, and together they keep every token once."""
    # RoBERTa and its kin number their positions from after the padding token's.
    positions = getattr(getattr(assistant.base_model, "embeddings", None), "position_embeddings", None)
    skipped = 0 if getattr(positions, "padding_idx", None) is None else positions.padding_idx + 1  # type: ignore[union-attr]
    limit = min(filter(None, [context_length(assistant.config), most_tokens and most_tokens + skipped]), default=None)
    if not limit or len(ids) + skipped <= limit:
        return [Window(ids, slice(0, len(ids)))]
    inside = [number for number, place in enumerate(places) if place] or [len(ids)]
    head, body, tail = ids[: inside[0]], ids[inside[0] : inside[-1] + 1], ids[inside[-1] + 1 :]
    check_length(len(head) + 1 + len(tail) + skipped, assistant.config, "assistant")
    room = max(limit - skipped - len(head) - len(tail), 1)
    margin = int(_MARGIN * room)
    windows = []
    for start in range(0, len(body), step := room - 2 * margin):
        opening = head + body[max(start - margin, 0) : start]
        own = opening + body[start : start + step + margin] + tail
        end = len(opening) + step if start + step < len(body) else len(own)
        windows.append(Window(own, slice(len(opening) if start else 0, end)))
    return windows


def read(assistant: PreTrainedModel, rows: Iterable[Tokens]) -> Iterator[Reading]:
    """Have the assistant read the rows in order, in padded batches that depend on nothing but `rows`."""
    rows, ahead = tee(rows)
    batches = _batches(window for row in ahead for window in row.windows)
    states = (own for batch in batches for own in _read_batch(assistant, batch))
    return (Reading(row, torch.cat(list(islice(states, len(row.windows))))) for row in rows)


def _batches(windows: Iterable[Window]) -> Iterator[list[Window]]:
    batch: list[Window] = []
    for window in windows:
        if batch and (len(batch) + 1) * max(len(own.ids) for own in (*batch, window)) > _TOKENS_PER_PASS:
            yield batch
            batch = []
        batch.append(window)
    if batch:
        yield batch


@torch.no_grad()
@without_cudnn_attention()
def _read_batch(assistant: PreTrainedModel, windows: Sequence[Window]) -> list[Tensor]:
    device, padding = input_device(assistant), getattr(assistant.config, "pad_token_id", None) or 0
    ids = pad_sequence([torch.tensor(own.ids) for own in windows], batch_first=True, padding_value=max(padding, 0))
    mask = torch.arange(ids.shape[1]) < torch.tensor([len(own.ids) for own in windows])[:, None]
    with torch.autocast(device.type, enabled=False):
        inputs = {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}
        layers = assistant.base_model(**inputs, output_hidden_states=True).hidden_states
    chosen = (layers[round(depth * (len(layers) - 1) / (DEPTHS - 1))] for depth in range(DEPTHS))
    states = torch.cat([normalize(layer.float(), dim=-1).cpu() for layer in chosen], -1)
    return [own[window.kept] for window, own in zip(windows, states, strict=True)]
