"""Decoding through transformers' own `generate`, from embeddings."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    Cache,
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    PreTrainedModel,
    StopStringCriteria,
)
from transformers.generation import BaseStreamer

from .request import Finished, Prompt, Settings

_DRAFTS = "drafted tokens are checked against the prompt's ids, which do not hold the thoughts"
_IDS_ONLY = "it rereads the prompt from its ids, which do not hold the thoughts"
_REFUSED = {
    "assistant_model": _DRAFTS,
    "assistant_early_exit": _DRAFTS,
    "prompt_lookup_num_tokens": _DRAFTS,
    "use_mtp": _DRAFTS,
    "custom_generate": _IDS_ONLY,
    "dola_layers": _IDS_ONLY,
    "penalty_alpha": _IDS_ONLY,
    "prefill_chunk_size": _IDS_ONLY,
    "token_healing": _IDS_ONLY,
    "encoder_repetition_penalty": "transformers ignores it when the prompt is given as embeddings",
    "encoder_no_repeat_ngram_size": "transformers ignores it when the prompt is given as embeddings",
    "inputs_embeds": "the thoughts come from input_ids (for embeddings of your own, call model.backbone.generate)",
    "position_ids": "positions come from the attention mask",
    "labels": "these input_ids hold the gold reply (use Trainer, not Seq2SeqTrainer, and model.solve for answers)",
}
_NEUTRAL = {"encoder_repetition_penalty": 1.0}


def option(name: str, defaults: GenerationConfig, options: dict[str, Any]) -> Any:
    """The value that `generate` would use."""
    if name in options:
        return options[name]
    given = getattr(options.get("generation_config"), name, None)
    return getattr(defaults, name, None) if given is None else given


def with_cache(model: PreTrainedModel, cache: Cache) -> dict[str, Any]:
    """The arguments that make `model` go on from `cache`, whose name was another in transformers 5.17."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return {name: cache, "use_cache": True}


def refuse_unsupported(defaults: GenerationConfig, options: dict[str, Any]) -> None:
    for name, reason in _REFUSED.items():
        value = option(name, defaults, options)
        if isinstance(value, Tensor) or (value and value != _NEUTRAL.get(name)):
            raise ValueError(f"`{name}` cannot be used with soft thoughts: {reason}.")
    if option("cache_implementation", defaults, options) == "paged":
        raise ValueError(
            f'`cache_implementation="paged"` cannot be used with soft thoughts: {_IDS_ONLY}. '
            "model.solve batches continuously."
        )


def generate_from_embeds(
    backbone: PreTrainedModel,
    defaults: GenerationConfig,
    slot_id: int,
    *,
    prompt: Tensor,
    ids: Tensor,
    embeds: Tensor,
    mask: Tensor,
    **options: Any,
) -> Any:
    """`backbone.generate` on `embeds`, whose ids are `ids`. Sequences and streamers show `prompt` in their place."""
    if (added := ids.shape[1] - prompt.shape[1]) > 0:
        for name in ("max_length", "min_length"):
            if length := option(name, defaults, options):
                options[name] = length + added
    if options.get("streamer") is not None:
        options["streamer"] = _PromptStreamer(options["streamer"], prompt)
    options["logits_processor"] = LogitsProcessorList([*(options.get("logits_processor") or ()), _NoSlot(slot_id)])

    # Logits processors index the vocabulary by these ids, and the slot may be past its end. A token that is in the
    # prompt anyway stands in, so that the repetition penalty falls on no other.
    plain = (ids != slot_id) & mask.bool()
    stand_in = ids.gather(1, plain.int().argmax(1, keepdim=True))
    ids = torch.where(ids == slot_id, stand_in, ids)

    view = copy.copy(backbone)  # shares the weights; the caller's backbone keeps its own generation config
    view.generation_config = defaults
    device = embeds.device
    output = view.generate(input_ids=ids.to(device), inputs_embeds=embeds, attention_mask=mask.to(device), **options)

    sequences = output if isinstance(output, Tensor) else output.sequences
    prompt = prompt.to(sequences.device).repeat_interleave(len(sequences) // len(prompt), 0)
    sequences = torch.cat([prompt, sequences[:, ids.shape[1] :]], 1)
    if isinstance(output, Tensor):
        return sequences
    output.sequences = sequences
    return output


@torch.no_grad()
def decode_in_batches(
    backbone: PreTrainedModel, prompts: Sequence[Prompt], settings: Settings, batch_size: int
) -> Finished:
    """For the architectures and options that continuous batching does not cover."""
    config = copy.deepcopy(settings.config)
    config.update(max_length=None, return_dict_in_generate=False)
    refuse_unsupported(config, settings.extras)
    stop = StopStringCriteria(settings.extras["tokenizer"], config.stop_strings) if config.stop_strings else None
    size = max(1, batch_size // max(len(prompt.seeds) for prompt in prompts))
    first = 0
    while first < len(prompts):
        # A batch has one token budget: a prompt near the end of the context must not shorten the others' chains.
        batch = list(prompts[first : first + size])
        budget = batch[0].max_new_tokens
        batch = batch[: next((i for i, p in enumerate(batch) if p.max_new_tokens != budget), len(batch))]
        ids = _pad([torch.tensor(prompt.ids) for prompt in batch], config.pad_token_id)
        mask = _pad([torch.ones(len(prompt.ids), dtype=torch.long) for prompt in batch])
        embeds = _pad([prompt.embeds() for prompt in batch])
        owners = [i for i, prompt in enumerate(batch) for _ in prompt.seeds]
        ids, mask, embeds = ids[owners], mask[owners], embeds[owners]
        config.max_new_tokens = budget
        with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
            torch.manual_seed(batch[0].seeds[0])
            sequences = generate_from_embeds(
                backbone, config, settings.slot_id, prompt=ids, ids=ids, embeds=embeds, mask=mask, **settings.extras
            )
        new = [_until_end(row, settings, stop) for row in sequences[:, ids.shape[1] :].tolist()]
        for i in range(len(batch)):
            yield first + i, [chain for owner, chain in zip(owners, new, strict=True) if owner == i]
        first += len(batch)


def _pad(rows: list[Tensor], value: int = 0) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=value, padding_side="left")


def _until_end(ids: list[int], settings: Settings, stop: StopStringCriteria | None) -> list[int]:
    end = next((i + 1 for i, token in enumerate(ids) if token in settings.end_ids), len(ids))
    while end > 1 and ids[end - 1] == settings.config.pad_token_id and ids[end - 1] not in settings.end_ids:
        end -= 1  # padding after a stopping criterion
    if stop and end > 1 and stop(torch.tensor([ids[: end - 1]]), None):
        end -= 1  # the same, where the pad token is an end token
    return ids[:end]


class _NoSlot(LogitsProcessor):
    """Many backbones have spare rows in their output layer, and the slot's id may be one of them."""

    def __init__(self, slot_id: int) -> None:
        self.slot_id = slot_id

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        scores[:, self.slot_id : self.slot_id + 1] = -torch.inf
        return scores


class _PromptStreamer(BaseStreamer):
    """Hands a streamer the caller's own prompt ids, then the new tokens."""

    def __init__(self, streamer: BaseStreamer, prompt: Tensor) -> None:
        self.streamer = streamer
        self.prompt: Tensor | None = prompt

    def put(self, value: Tensor) -> None:
        if self.prompt is not None:
            value, self.prompt = self.prompt.cpu().repeat_interleave(len(value) // len(self.prompt), 0), None
        self.streamer.put(value)

    def end(self) -> None:
        self.streamer.end()
