"""Continuous batching: a finished chain leaves the batch at once, and a waiting one takes its place."""

from collections import defaultdict, deque
from collections.abc import Sequence
from random import Random

import torch
from transformers import PreTrainedModel

from .cache import RowCache, Step
from .kernels import FastLinears
from .packed import Segment, key_values, shared_length
from .request import Finished, Prompt, Settings
from .sampling import Row, next_tokens

_PROMPT_TOKENS_PER_STEP = 1024  # bounds the activations of a step


@torch.inference_mode()
def decode_continuously(
    backbone: PreTrainedModel, prompts: Sequence[Prompt], settings: Settings, batch_size: int
) -> Finished:
    embed, linears = backbone.get_input_embeddings(), FastLinears(backbone)
    cache = _start_cache(backbone, prompts, settings, batch_size)
    waiting = deque(
        (index, range(first, min(first + batch_size, len(prompt.seeds))))
        for index, prompt in enumerate(prompts)
        for first in range(0, len(prompt.seeds), batch_size)
    )
    rows: list[Row] = []
    finished: dict[int, dict[int, list[int]]] = defaultdict(dict)

    while rows or waiting:
        last_ids = torch.tensor([row.tokens[-1] for row in rows], dtype=torch.long, device=input_device(backbone))
        step = Step(cache=cache, last_tokens=embed(last_ids))
        logits_at = list(range(len(rows)))
        sources = logits_at.copy()  # the row of logits that each row samples from
        joined = []
        end = len(rows)
        while waiting and len(rows) + len(waiting[0][1]) <= batch_size and end < batch_size + _PROMPT_TOKENS_PER_STEP:
            index, chains = waiting.popleft()
            prompt = prompts[index]
            length = len(prompt.ids) - cache.shared_length
            joined.append((step.join(prompt.embeds()), length, len(chains)))
            rows += [Row(index, chain, prompt, Random(prompt.seeds[chain])) for chain in chains]
            sources += [len(logits_at)] * len(chains)
            end += length
            logits_at.append(end - 1)

        with linears.active():
            logits = step.run(backbone, logits_at)
        tokens = next_tokens(logits[sources] if joined else logits, rows, settings)
        cache.lengths = [length + 1 for length in cache.lengths]
        for prompt_key_values, length, copies in joined:
            cache.add(prompt_key_values, length, copies)

        for i in reversed(range(len(rows))):
            row = rows[i]
            row.tokens.append(tokens[i])
            if tokens[i] in settings.end_ids or len(row.tokens) >= row.prompt.max_new_tokens:
                cache.remove(i)
                rows[i] = rows[-1]
                rows.pop()
                finished[row.index][row.chain] = row.tokens
                if len(finished[row.index]) == len(row.prompt.seeds):
                    yield row.index, [ids for _, ids in sorted(finished.pop(row.index).items())]


def input_device(model: PreTrainedModel) -> torch.device:
    """Where the model takes its ids. An offloaded table fetches them from anywhere."""
    device = model.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device


def _start_cache(backbone: PreTrainedModel, prompts: Sequence[Prompt], settings: Settings, batch_size: int) -> RowCache:
    """An empty cache, with the prompts' common start already computed."""
    first = prompts[0].ids
    # Slots have the same id but different thoughts. The last token is left out because it gives the first logits.
    plain = first.index(settings.slot_id) if settings.slot_id in first else len(first)
    length = min(plain, shared_length([prompt.ids[:-1] for prompt in prompts]))
    ids = torch.tensor(first[:length], dtype=torch.long, device=input_device(backbone))
    (shared,) = key_values(backbone, [Segment(backbone.get_input_embeddings()(ids))])
    shared = {layer: (keys.contiguous(), values.contiguous()) for layer, (keys, values) in shared.items()}
    return RowCache(shared, length, min(batch_size, sum(len(prompt.seeds) for prompt in prompts)))
