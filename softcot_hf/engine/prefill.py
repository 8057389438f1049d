"""Reading many prompts in one pass, for their last hidden states or for their keys and values."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..prompting.layout import common_start
from ..upstream import embed_tokens, input_device
from .attention import Packing, Segment
from .kernels import inference_copy
from .spans import rows_run_together

DEFAULT_BUDGET_BYTES = 2 * 2**30
_STATE_TOKENS_PER_PASS = {False: 2048, True: 32768}  # on a CPU and elsewhere; these bound the activations
_CACHED_TOKENS_PER_PASS = 1024

Rows = Sequence[Sequence[int]]
Prompts = dict[tuple[int, ...], Segment]  # a prompt's ids -> its last segment, with the keys and values kept


def questions_at_a_time(device: torch.device) -> int:
    """How many questions an assistant reads at once. A CPU gains nothing from more, and the first answer would wait."""
    return 256 if rows_run_together(device) else 32


@torch.no_grad()
def last_states(model: PreTrainedModel, rows: Rows, count: int) -> Tensor:
    """Return the last `count` hidden states of each row, `[rows, count, hidden]`, from a model that `can_pack`."""
    device = input_device(model)
    with torch.autocast(device.type, enabled=False):
        packed, states = inference_copy(model), []
        for batch in _batches(rows, _STATE_TOKENS_PER_PASS[rows_run_together(device)]):
            packing = _packing(_embedded(model, batch), batch)
            indices = [index for segment in packing.segments for index in packing.indices(segment)[-count:]]
            states.append(packing.hidden_states(packed, indices).unflatten(0, (len(batch), count)))
        return torch.cat(states)


def read_prompts(packed: PreTrainedModel, embeds: Sequence[Tensor], ids: Rows) -> Prompts:
    """Compute the prompts' keys and values in one pass."""
    packing = _packing(embeds, ids)
    packing.keep(packed)
    return dict(zip(map(tuple, ids), packing.segments, strict=True))


@torch.no_grad()
def cache_prompts(backbone: PreTrainedModel, prompts: Rows, budget_bytes: int) -> Prompts:
    """Read prompts in order, in batches that depend on nothing else, until the next would not fit in the budget.

    The rounding of a batch depends on its rows. A cache that filled as training went would hold other numbers after a
    resume, whereas this one holds the same.
    """
    packed, cache = inference_copy(backbone), Prompts()
    for batch in _batches(list(dict.fromkeys(map(tuple, prompts))), _CACHED_TOKENS_PER_PASS):
        read = read_prompts(packed, embeds := _embedded(backbone, batch), batch)
        budget_bytes -= sum(row.nbytes for row in embeds)
        for part in {part for segment in read.values() for part in segment.parts()}:
            # A view may keep the queries of a fused projection alive.
            part.kept = {layer: (keys.clone(), values.clone()) for layer, (keys, values) in part.kept.items()}
            budget_bytes -= sum(keys.nbytes + values.nbytes for keys, values in part.kept.values())
        if budget_bytes < 0:
            break
        cache |= read
    return cache


def _batches(rows: Rows, max_tokens: int) -> Iterator[Rows]:
    size = max(1, max_tokens // max([1, *map(len, rows)]))
    return (rows[first : first + size] for first in range(0, len(rows), size))


def _embedded(model: PreTrainedModel, rows: Rows) -> Sequence[Tensor]:
    ids = torch.tensor([token for row in rows for token in row], dtype=torch.long)
    return embed_tokens(model, ids).split(list(map(len, rows)))


def _packing(embeds: Sequence[Tensor], ids: Rows) -> Packing:
    """Return a pass with a segment for each row, after one for the start that their ids share."""
    start = Segment(embeds[0][: len(common_start(list(map(list, ids))))])
    return Packing([start.continued(row) for row in embeds])
