"""What the probes see of a question: each token's state, at several depths of the assistant."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..processing.reader import check_length
from ..prompts import with_instruction
from ..upstream import input_device

DEPTHS = 4  # evenly spaced, from the embeddings to the last layer
NEIGHBOURS = (-2, -1, 1, 2)
_TOKENS_PER_PASS = 2048  # bounds the activations


@dataclass(frozen=True)
class Tokens:
    question: str
    ids: list[int]
    places: list[tuple[int, int] | None]  # in the question. None for a special token or the instruction's


@dataclass(frozen=True)
class Reading:
    tokens: Tokens
    states: Tensor  # [tokens, DEPTHS * width], each depth's of length 1

    def in_context(self) -> Tensor:
        """Each token's states, then its neighbours' mean over the depths. A causal model's token sees no later one."""
        reach, count = max(NEIGHBOURS), len(self.states)
        means = pad(self.states.unflatten(1, (DEPTHS, -1)).mean(1), (0, 0, reach, reach))
        return torch.cat([self.states, *(means[reach + shift :][:count] for shift in NEIGHBOURS)], 1)


def tokenize(assistant: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, instruction: str, question: str) -> Tokens:
    text = with_instruction(instruction, question)
    encoded = tokenizer(text, return_offsets_mapping=True, split_special_tokens=True, verbose=False)
    if "offset_mapping" not in encoded:
        raise ValueError(
            f"The probes need to know where each token is in the question, and {type(tokenizer).__name__} does not "
            "say. Choose an assistant that has a tokenizer.json, or give projector_init='scaled'."
        )
    if not encoded["input_ids"]:
        raise ValueError(f"The question {question!r:.80} gives the assistant no token to read.")
    # RoBERTa and its kin number their positions from after the padding token's.
    positions = getattr(getattr(assistant.base_model, "embeddings", None), "position_embeddings", None)
    skipped = 0 if getattr(positions, "padding_idx", None) is None else positions.padding_idx + 1  # type: ignore[union-attr]
    check_length(len(encoded["input_ids"]) + skipped, assistant.config, "assistant")
    shift = len(text) - len(question)
    places = [(max(a - shift, 0), b - shift) if b > max(a, shift) else None for a, b in encoded["offset_mapping"]]
    return Tokens(question, encoded["input_ids"], places)


def read(assistant: PreTrainedModel, rows: Sequence[Tokens]) -> Iterator[Reading]:
    """In order, and in padded batches that depend on nothing but `rows`."""
    batch: list[Tokens] = []
    for row in rows:
        if batch and (len(batch) + 1) * max(len(own.ids) for own in (*batch, row)) > _TOKENS_PER_PASS:
            yield from _read_batch(assistant, batch)
            batch = []
        batch.append(row)
    if batch:
        yield from _read_batch(assistant, batch)


@torch.no_grad()
def _read_batch(assistant: PreTrainedModel, rows: Sequence[Tokens]) -> list[Reading]:
    device, padding = input_device(assistant), getattr(assistant.config, "pad_token_id", None) or 0
    ids = pad_sequence([torch.tensor(row.ids) for row in rows], batch_first=True, padding_value=max(padding, 0))
    mask = torch.arange(ids.shape[1]) < torch.tensor([len(row.ids) for row in rows])[:, None]
    with torch.autocast(device.type, enabled=False):
        inputs = {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}
        layers = assistant.base_model(**inputs, output_hidden_states=True).hidden_states
    chosen = (layers[round(depth * (len(layers) - 1) / (DEPTHS - 1))] for depth in range(DEPTHS))
    states = torch.cat([normalize(layer.float(), dim=-1).cpu() for layer in chosen], -1)
    return [Reading(row, own[: len(row.ids)].clone()) for row, own in zip(rows, states, strict=True)]
