"""What every engine takes and gives."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import GenerationConfig

DEFAULT_MAX_NEW_TOKENS = 512
DEFAULT_BATCH_SIZE = 64

_SAMPLING = {"do_sample", "temperature", "top_k", "top_p", "repetition_penalty"}
_NO_EFFECT_ON_TOKENS = {"transformers_version", "use_cache", "cache_implementation", "bos_token_id", "pad_token_id"}
_LENGTHS = {"max_new_tokens", "max_length", "eos_token_id"}


@dataclass
class Prompt:
    """One prompt, and the chains wanted from it."""

    ids: list[int]
    embeds: Callable[[], Tensor]  # [length, hidden]; called when the prompt's turn comes, so that memory stays flat
    seeds: Sequence[int]  # one for each chain
    max_new_tokens: int


Finished = Iterator[tuple[int, list[list[int]]]]  # a prompt's index and its chains' new ids, in order of finishing


class Settings:
    """A model's generation config with the caller's options on top."""

    def __init__(self, defaults: GenerationConfig, slot_id: int, **options: Any) -> None:
        self.slot_id = slot_id
        self.config = copy.deepcopy(options.pop("generation_config", None) or defaults)
        self.config.update(**defaults.to_dict(), defaults_only=True, allow_custom_entries=True)
        self.extras: dict[str, Any] = self.config.update(**options)  # arguments of `generate` outside the config
        config = self.config
        self.do_sample = bool(config.do_sample)
        # The fallbacks are those of `generate`.
        self.temperature: float = 1.0 if config.temperature is None else config.temperature
        self.top_k: int = 50 if config.top_k is None else config.top_k
        self.top_p: float = 1.0 if config.top_p is None else config.top_p
        self.repetition_penalty: float = config.repetition_penalty or 1.0
        eos = config.eos_token_id
        self.end_ids: set[int] = {eos} if isinstance(eos, int) else set(eos or ())
        if self.do_sample and self.temperature <= 0:
            raise ValueError(f"temperature must be above 0, not {self.temperature}. For greedy, use do_sample=False.")
        if not 0 <= self.top_p <= 1 or self.top_k < 0:
            raise ValueError(f"top_p must be from 0 to 1 and top_k at least 0, not {self.top_p} and {self.top_k}.")

    def beyond_sampling(self) -> list[str]:
        """The options in force that only `generate` implements."""
        known = _SAMPLING | _NO_EFFECT_ON_TOKENS | _LENGTHS
        neutral = {"num_beams": 1, "num_return_sequences": 1}
        chosen = [
            name
            for name, value in self.config.to_diff_dict().items()
            if value and value != neutral.get(name) and name not in known and not name.startswith("_")
        ]
        return [*chosen, *self.extras]
