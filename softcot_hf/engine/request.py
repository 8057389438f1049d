"""What goes into an engine, and what comes out: settings, requests, events and finished chains."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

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
        """List the options in force that only `generate` implements."""
        covered = {"repetition_penalty", *_IN_EVERY_ENGINE, *_NO_EFFECT_ON_TOKENS, *(() if self.do_sample else FILTERS)}
        options = self.config.to_diff_dict().items()
        chosen = [name for name, value in options if name not in covered and name[0] != "_" and _is_on(name, value)]
        return [*chosen, *self.extras]


def _is_on(name: str, value: Any) -> bool:
    if name in _ON_AT_ZERO:
        return value is not None
    return bool(value) and not (name in _OFF_AT_ONE and value == 1)


class UnconstrainedReplyError(ConnectionError):
    """A vLLM server wrote a reply that is none of the choices. The message names no address and quotes no reply."""


@dataclass(frozen=True)
class Choices:
    """The only replies allowed: exactly one of these, then an end token. One may be the start of another.

    Args:
        texts: The replies as text, which a vLLM server takes.
        token_ids: The same replies as tokens, without the end token.
        decode: Turns tokens into text. A vLLM server may spell a reply with other tokens, and this recognizes it.
    """

    texts: Sequence[str]
    token_ids: Sequence[Sequence[int]]
    decode: Callable[[list[int]], str] | None = None

    def __post_init__(self) -> None:
        if not self.texts or len(self.texts) != len(self.token_ids) or not all(self.token_ids):
            raise ValueError("Choices needs at least one text, and at least one token id for each text.")

    def allowed(self, reply: Sequence[int], end_ids: set[int]) -> list[int]:
        """List the tokens that may follow `reply`. A complete reply can only end."""
        following = self._trie.get(tuple(reply), {None})
        return [token for token in following if token is not None] + (list(end_ids) if None in following else [])

    def include(self, reply: list[int], whole: bool) -> bool:
        """Whether `reply`, without its end token, spells a choice. Unless `whole`, the start of one is enough."""
        following = self._trie.get(tuple(reply), set())
        if None in following or (following and not whole):
            return True
        if self.decode is None:
            return False
        # Some tokenizers put a space before the first word, and a reply that is cut short may end inside a character.
        text, texts = self.decode(reply).lstrip(" "), [choice.lstrip(" ") for choice in self.texts]
        return text in texts if whole else any(choice.startswith(text.rstrip("\ufffd")) for choice in texts)

    @cached_property
    def _trie(self) -> dict[tuple[int, ...], set[int | None]]:
        """Map each start of a reply to its possible next tokens, with None where a choice is complete."""
        trie: dict[tuple[int, ...], set[int | None]] = defaultdict(set)
        for ids in self.token_ids:
            for length, token in enumerate([*ids, None]):
                trie[tuple(ids[:length])].add(token)
        return trie


@dataclass
class Request:
    """One prompt, and the chains wanted from it.

    Args:
        ids: The prompt's token ids, with `settings.slot_id` for each thought.
        embeds: Gives the prompt's embeddings, `[length, hidden]`. It is called only when the request's turn comes, so
            that waiting requests take no memory, and it may be called more than once.
        seeds: One seed for each chain.
        max_new_tokens: The most tokens that a chain may have, its end token included.
        settings: How tokens are chosen.
        choices: The only replies allowed. Default: any reply.
        wants_states: Whether each finished chain comes with the backbone's states, for the verifier.
        wants_log_probs: Whether it comes with its tokens' log-probabilities, where the engine knows them.
    """

    ids: list[int]
    embeds: Callable[[], Tensor]
    seeds: Sequence[int]
    max_new_tokens: int
    settings: Settings
    choices: Choices | None = None
    wants_states: bool = False
    wants_log_probs: bool = False

    def check(self) -> None:
        """Raise a ValueError if no engine could decode this."""
        if not self.ids or not self.seeds:
            raise ValueError("A request needs at least one token in its prompt, and at least one seed.")
        if self.max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, not {self.max_new_tokens}.")
        if self.choices:
            if not self.settings.end_ids:
                raise ValueError("Holding a reply to choices needs an end token. Set eos_token_id.")
            reserved = {*self.settings.end_ids, self.settings.slot_id}
            for text, ids in zip(self.choices.texts, self.choices.token_ids, strict=True):
                if not reserved.isdisjoint(ids):
                    raise ValueError(f"The choice {text!r} contains an end token or a slot, so it cannot be written.")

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
