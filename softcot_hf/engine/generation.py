"""transformers' own `generate`, for a prompt that is given as embeddings."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, PreTrainedModel
from transformers.generation import BaseStreamer

from ..upstream import generating_view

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


def refuse_unsupported(defaults: GenerationConfig, options: dict[str, Any]) -> None:
    """Raise a ValueError for an option of `generate` that would ignore the thoughts.

    Args:
        defaults: The model's generation config.
        options: The caller's arguments for `generate`.
    """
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
    """Call `backbone.generate` on embeddings, for any architecture.

    Args:
        backbone: The language model.
        defaults: The generation config to use in place of the backbone's own.
        slot_id: The id that stands for a thought. It is never generated.
        prompt: The ids that the caller gave, which the sequences and a streamer start with.
        ids: `[batch, length]`, the ids of `embeds`, padded on the left.
        embeds: `[batch, length, hidden]`, what the backbone reads.
        mask: `[batch, length]`, 0 for padding.
        **options: Options of `generate`.

    Returns:
        What `generate` returns.
    """
    if (added := ids.shape[1] - prompt.shape[1]) > 0:
        for name in ("max_length", "min_length"):
            if length := option(name, defaults, options):
                options[name] = length + added
    if options.get("streamer") is not None:
        options["streamer"] = _PromptStreamer(options["streamer"], prompt)
    options["logits_processor"] = LogitsProcessorList([*(options.get("logits_processor") or ()), _NoSlot(slot_id)])

    # Logits processors index the vocabulary by these ids, and the slot may be past its end. A token that is in the
    # prompt anyway stands in for slots and padding, so that the repetition penalty falls on no other.
    plain = (ids != slot_id) & mask.bool()
    stand_in = ids.gather(1, plain.int().argmax(1, keepdim=True))
    ids = torch.where(plain, ids, stand_in)

    view, device = generating_view(backbone, defaults), embeds.device
    output = view.generate(input_ids=ids.to(device), inputs_embeds=embeds, attention_mask=mask.to(device), **options)

    sequences = output if isinstance(output, Tensor) else output.sequences
    prompt = prompt.to(sequences.device).repeat_interleave(len(sequences) // len(prompt), 0)
    sequences = torch.cat([prompt, sequences[:, ids.shape[1] :]], 1)
    if isinstance(output, Tensor):
        return sequences
    output.sequences = sequences
    return output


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
