"""How a request is decoded: the options of `generate`."""

import copy
from typing import Any

from transformers import GenerationConfig

_SAMPLING = {"do_sample", "temperature", "top_k", "top_p", "repetition_penalty"}
_NO_EFFECT_ON_TOKENS = {"transformers_version", "use_cache", "cache_implementation", "bos_token_id", "pad_token_id"}
_LENGTHS = {"max_new_tokens", "max_length", "eos_token_id"}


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
        asked = options.get("repetition_penalty", getattr(given, "repetition_penalty", None))
        self.penalty_is_default = asked is None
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
        known = _SAMPLING | _NO_EFFECT_ON_TOKENS | _LENGTHS
        neutral = {"num_beams": 1, "num_return_sequences": 1}
        chosen = {
            name: value
            for name, value in self.config.to_diff_dict().items()
            if value and value != neutral.get(name) and name not in known and not name.startswith("_")
        }
        return [*chosen, *self.extras]

    def without_penalty(self) -> "Settings":
        """A copy with the repetition penalty turned off."""
        changed = copy.copy(self)
        changed.config = copy.deepcopy(self.config)
        changed.repetition_penalty = changed.config.repetition_penalty = 1.0
        return changed
