"""How a request is decoded: the options of `generate`."""

import copy
from typing import Any

from transformers import GenerationConfig

FILTERS = ("top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")  # they act only when sampling

_IN_EVERY_ENGINE = {"do_sample", "temperature", "top_k", "top_p", "max_new_tokens", "max_length", "eos_token_id"}
_NO_EFFECT_ON_TOKENS = {
    *("transformers_version", "use_cache", "cache_implementation", "bos_token_id", "pad_token_id"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
}
_OFF_AT_ONE = {"num_beams", "num_beam_groups", "num_return_sequences", "length_penalty", "typical_p"}
_ON_AT_ZERO = {"forced_bos_token_id", "forced_eos_token_id", "guidance_scale"}


def portable_defaults(config: GenerationConfig) -> GenerationConfig:
    """Keep only those of a backbone's generation defaults that every engine applies alike.

    Args:
        config: The backbone's generation config. It is not changed.

    Returns:
        A new config with its special tokens, lengths, temperature, top-k and top-p, and no repetition penalty.
    """
    kept = _IN_EVERY_ENGINE | _NO_EFFECT_ON_TOKENS
    return GenerationConfig(**{name: value for name, value in config.to_dict().items() if name in kept})


class Settings:
    """A model's generation config with the caller's options on top.

    Args:
        defaults: The model's generation config.
        slot_id: The id that stands for a thought in a prompt. It is never generated.
        penalize_prompt: Whether the repetition penalty covers the prompt too, as in transformers. If False, it covers
            only the new tokens, as in the paper's code.
        **options: Options of `generate`, such as `temperature` or `generation_config`.
    """

    def __init__(self, defaults: GenerationConfig, slot_id: int, penalize_prompt: bool = True, **options: Any) -> None:
        self.slot_id, self.penalize_prompt = slot_id, penalize_prompt
        given = options.pop("generation_config", None)
        self.config = config = copy.deepcopy(given or defaults)
        config.update(**defaults.to_dict(), defaults_only=True, allow_custom_entries=True)
        self.extras: dict[str, Any] = config.update(**options)  # arguments of `generate` outside the config
        self.do_sample = bool(config.do_sample)
        # The fallbacks are those of `generate`.
        self.temperature: float = 1.0 if config.temperature is None else config.temperature
        self.top_k: int = 50 if config.top_k is None else config.top_k
        self.top_p: float = 1.0 if config.top_p is None else config.top_p
        self.repetition_penalty: float = config.repetition_penalty or 1.0
        eos = config.eos_token_id
        self.end_ids: set[int] = {eos} if isinstance(eos, int) else set(eos or ())
        if self.do_sample and not self.temperature > 0:
            raise ValueError(
                f"temperature must be above 0, not {self.temperature}. For greedy decoding, use do_sample=False."
            )
        if not 0 <= self.top_p <= 1:
            raise ValueError(f"top_p must be from 0 to 1, not {self.top_p}.")
        if not isinstance(self.top_k, int) or self.top_k < 0:
            raise ValueError(f"top_k must be a whole number of at least 0, not {self.top_k}.")
        if not self.repetition_penalty > 0:
            raise ValueError(f"repetition_penalty must be above 0, not {self.repetition_penalty}.")

    def beyond_sampling(self) -> list[str]:
        """The options in force that only `generate` implements."""
        covered = {"repetition_penalty", *_IN_EVERY_ENGINE, *_NO_EFFECT_ON_TOKENS, *(() if self.do_sample else FILTERS)}
        options = self.config.to_diff_dict().items()
        chosen = [name for name, value in options if name not in covered and name[0] != "_" and _is_on(name, value)]
        return [*chosen, *self.extras]


def _is_on(name: str, value: Any) -> bool:
    if name in _ON_AT_ZERO:
        return value is not None
    return bool(value) and not (name in _OFF_AT_ONE and value == 1)
