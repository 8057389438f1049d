"""What goes into an engine, and what comes out: settings, requests, events and finished chains."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from .constraints import Constraint

DEFAULT_MAX_NEW_TOKENS = 512
FILTERS = ("top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")  # they act only when sampling

_IN_EVERY_ENGINE = {"do_sample", "temperature", "top_k", "top_p", "max_new_tokens", "max_length", "eos_token_id"}
_NO_EFFECT_ON_TOKENS = {
    *("transformers_version", "use_cache", "cache_implementation", "bos_token_id", "pad_token_id"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
}
_OFF_AT_ONE = {"num_beams", "num_beam_groups", "num_return_sequences", "length_penalty", "typical_p"}
_ON_AT_ZERO = {"forced_bos_token_id", "forced_eos_token_id", "guidance_scale"}


def portable_defaults(config: GenerationConfig) -> GenerationConfig:
    """Return a new config with only those of a backbone's generation defaults that every engine applies alike."""
    kept = _IN_EVERY_ENGINE | _NO_EFFECT_ON_TOKENS
    return GenerationConfig(**{name: value for name, value in config.to_dict().items() if name in kept})


class Settings:
    """A model's generation config with the caller's options on top.

    The options are those of `generate`, and OpenAI's `presence_penalty` and `frequency_penalty`, which cover the new
    tokens. The repetition penalty covers the prompt too, as in transformers, unless `penalize_prompt` is False, as in
    the paper's code. `slot_id` stands for a thought in a prompt, and is never generated.
    """

    def __init__(self, defaults: GenerationConfig, slot_id: int, penalize_prompt: bool = True, **options: Any) -> None:
        self.slot_id, self.penalize_prompt = slot_id, penalize_prompt
        self.presence_penalty: float = options.pop("presence_penalty", None) or 0
        self.frequency_penalty: float = options.pop("frequency_penalty", None) or 0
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
        if not 0 <= (config.min_p or 0) <= 1:
            raise ValueError(f"min_p must be from 0 to 1, not {config.min_p}.")
        if not isinstance(self.top_k, int) or self.top_k < 0:
            raise ValueError(f"top_k must be a whole number of at least 0, not {self.top_k}.")
        if not self.repetition_penalty > 0:
            raise ValueError(f"repetition_penalty must be above 0, not {self.repetition_penalty}.")

    def beyond_sampling(self) -> list[str]:
        """List the options in force that only `generate` implements."""
        covered = {"repetition_penalty", "min_p", *_IN_EVERY_ENGINE, *_NO_EFFECT_ON_TOKENS}
        covered |= set() if self.do_sample else set(FILTERS)
        options = self.config.to_diff_dict().items()
        chosen = [name for name, value in options if name not in covered and name[0] != "_" and _is_on(name, value)]
        return [*chosen, *self.extras]


def _is_on(name: str, value: Any) -> bool:
    if name in _ON_AT_ZERO:
        return value is not None
    return bool(value) and not (name in _OFF_AT_ONE and value == 1)


class TokenScore(NamedTuple):
    """A token's log-probability by the model alone, before any penalty, temperature or constraint."""

    log_prob: float
    likeliest: list[tuple[int, float]]  # tokens that could have stood there, with theirs


@dataclass
class Request:
    """One prompt, and the chains wanted from it."""

    ids: list[int]  # with `settings.slot_id` for each thought
    # Gives `[length, hidden]`. It is called in the request's turn, maybe more than once, so waiting takes no memory.
    embeds: Callable[[], Tensor]
    seeds: Sequence[int]  # one for each chain
    max_new_tokens: int  # with the end token
    settings: Settings
    constraint: Constraint | None = None
    wants_states: bool = False  # of the backbone, for the verifier
    wants_log_probs: bool = False  # of the sampled tokens, where the engine knows them
    top_scores: int | None = None  # if given, each token has a `TokenScore` that names so many of the likeliest

    def check(self) -> None:
        """Raise a ValueError if no engine could decode this."""
        if not self.ids or not self.seeds:
            raise ValueError("A request needs at least one token in its prompt, and at least one seed.")
        if self.max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, not {self.max_new_tokens}.")
        if self.constraint:
            if not self.settings.end_ids:
                raise ValueError("Constraining a reply to labels or to JSON needs an end token. Set eos_token_id.")
            self.constraint.check({*self.settings.end_ids, self.settings.slot_id})

    def checked_embeds(self, model: PreTrainedModel) -> Tensor:
        """Call `embeds`, and refuse a result that would spoil the batch that it joins."""
        embeds, shape = self.embeds(), [len(self.ids), model.get_input_embeddings().weight.shape[-1]]
        if list(embeds.shape) != shape:
            raise ValueError(f"The prompt's embeddings must have the shape {shape}, not {list(embeds.shape)}.")
        if not embeds.isfinite().all():
            raise ValueError("The prompt's embeddings contain NaN or infinity. The trained weights may have diverged.")
        return embeds


@dataclass
class Event:
    """The progress of one chain. An event with an `error` ends its whole request, and is that request's last."""

    request_id: int
    chain: int  # an index into the request's seeds
    token_ids: list[int] = field(default_factory=list)  # the tokens written since the chain's last event
    finished: bool = False
    truncated: bool = False  # it ran out of tokens before it ended
    error: Exception | None = None
    states: Tensor | None = None  # this and `log_probs` are those of the whole chain, in its last event
    log_probs: list[float] | None = None
    scores: list[TokenScore] = field(default_factory=list)  # of `token_ids`, if they were asked for


@dataclass
class Written:
    """A finished chain."""

    token_ids: list[int]  # the new tokens, with the end token if there was one
    truncated: bool  # it ran out of tokens before it ended
    states: Tensor | None = None  # as `engine.states` describes
    log_probs: list[float] | None = None  # in the distribution that each token was sampled from

    def add(self, event: Event) -> None:
        self.token_ids += event.token_ids
        self.truncated, self.states, self.log_probs = event.truncated, event.states, event.log_probs
