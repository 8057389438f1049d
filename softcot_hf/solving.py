"""From questions to voted answers: build the prompts, decode, extract, vote."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import call
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .answers import check_kind, extract_answer, vote
from .decoding.local import decode_locally
from .decoding.request import DEFAULT_BATCH_SIZE, DEFAULT_MAX_NEW_TOKENS, Finished, Prompt, Settings
from .processing.reader import check_length, context_length
from .processing.template import decode

if TYPE_CHECKING:
    from .modeling_softcot import SoftCoTForCausalLM

ENGINES = ("transformers", "vllm")


@dataclass(frozen=True)
class Chain:
    text: str
    token_ids: list[int]  # the new tokens, with the end token if there was one
    answer: str | None
    truncated: bool  # it ran out of tokens before it ended


@dataclass(frozen=True)
class Solution:
    answer: str | None
    chains: list[Chain]


@dataclass
class _Spread(Prompt):
    """A prompt with K sets of thoughts. Chain i reads set i mod K, so each set makes a prompt of its own."""

    parts: list[Prompt]


class Solver:
    """Decoding settings that stay the same over many prompts."""

    def __init__(
        self,
        model: "SoftCoTForCausalLM",
        num_chains: int = 1,
        batch_size: int = DEFAULT_BATCH_SIZE,
        engine: str = "transformers",
        base_url: str | None = None,
        **generation: Any,
    ) -> None:
        self.max_new_tokens = generation.pop("max_new_tokens", None)
        self.max_length = generation.pop("max_length", None)
        if self.max_new_tokens is None and self.max_length is None:
            stored = getattr(generation.get("generation_config"), "max_new_tokens", None)
            self.max_new_tokens = stored or model.generation_config.max_new_tokens or DEFAULT_MAX_NEW_TOKENS
        counts = {"num_chains": num_chains, "batch_size": batch_size, "max_new_tokens": self.max_new_tokens}
        for name, value in counts.items():
            if value is not None and value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}.")
        if generation.get("num_return_sequences", 1) != 1:
            raise ValueError("Use num_chains in place of `num_return_sequences`.")
        if generation.get("do_sample") is None:
            generation["do_sample"] = getattr(generation.get("generation_config"), "do_sample", None) or num_chains > 1
        self.model, self.num_chains, self.batch_size = model, num_chains, batch_size
        self.settings = Settings(model.generation_config, model.slot_id, **generation)
        self._sets = lru_cache(1)(call)  # a question's parts come in a row, and share the assistant's work
        if self.settings.config.stop_strings:
            self.settings.extras.setdefault("tokenizer", model.tokenizer)

        if engine not in ENGINES:
            raise ValueError(f"Unknown engine {engine!r}. Choose from {', '.join(ENGINES)}.")
        if (engine == "vllm") != (base_url is not None):
            raise ValueError("The vllm engine and base_url go together: --engine vllm --base-url http://HOST:8000/v1")
        self._decode: Callable[[Sequence[Prompt], Settings, int], Finished]
        if base_url is None:
            model.require_whole_backbone()
            self._decode = lambda *request: decode_locally(model.writer, *request)
        elif model.tunes_backbone:
            raise ValueError(f"{model.config.method} changes the backbone's weights, so it cannot use the vllm engine.")
        else:
            from .decoding.vllm import VllmServer  # needs the `vllm` extra

            self._decode = VllmServer(base_url, model.config.backbone_name_or_path).decode

    def prompt(self, ids: list[int], thoughts: Callable[[], Tensor] | None, seed: object) -> Prompt:
        """`thoughts` gives `[sets, N, hidden]` for the slots in `ids`. `seed` decides what the chains sample."""
        check_length(len(ids) + 1, self.model.backbone.config, "backbone")
        room = self.max_new_tokens or self.max_length - len(ids)
        if room < 1:
            raise ValueError(f"max_length={self.max_length} leaves no room after a prompt of {len(ids)} tokens.")
        if limit := context_length(self.model.backbone.config):
            room = min(room, limit - len(ids))

        def embeds(index: int) -> Tensor:
            return self.model.embed(torch.tensor([ids]), self._sets(thoughts)[index] if thoughts else None)[0]

        sets = min(self.num_chains, self.model.config.num_sets if thoughts else 1)
        # The greedy chains of one set are all the same, so one is written.
        chains = range(self.num_chains if self.settings.do_sample else sets)
        seeds = [int.from_bytes(hashlib.sha256(repr((seed, chain)).encode()).digest()[:7]) for chain in chains]
        parts = [Prompt(ids, partial(embeds, index), seeds[index::sets], room) for index in range(sets)]
        return _Spread(ids, parts[0].embeds, seeds, room, parts) if sets > 1 else parts[0]

    def run(self, prompts: Sequence[Prompt], kinds: Sequence[str]) -> Iterator[tuple[int, Solution]]:
        """Each prompt's index and solution, in the order in which they finish."""
        for kind in set(kinds):
            check_kind(kind)
        self._sets.cache_clear()
        parts = [prompt.parts if isinstance(prompt, _Spread) else [prompt] for prompt in prompts]
        places = [(index, part) for index, own in enumerate(parts) for part in range(len(own))]
        written: dict[int, dict[int, list[int]]] = defaultdict(dict)  # prompt -> chain -> ids
        for place, new in self._decode([parts[i][part] for i, part in places], self.settings, self.batch_size):
            index, part = places[place]
            written[index] |= {part + n * len(parts[index]): ids for n, ids in enumerate(new)}
            if len(written[index]) == len(prompts[index].seeds):
                chains = [
                    self._chain(ids, prompts[index], kinds[index]) for _, ids in sorted(written.pop(index).items())
                ]
                chains = [chains[n % len(chains)] for n in range(self.num_chains)]
                yield index, Solution(vote((chain.answer for chain in chains), kinds[index]), chains)

    def _chain(self, ids: list[int], prompt: Prompt, kind: str) -> Chain:
        ended = bool(ids) and ids[-1] in self.settings.end_ids
        text = decode(self.model.tokenizer, ids[:-1] if ended else ids, skip_special_tokens=True)
        return Chain(text, ids, extract_answer(text, kind), not ended and len(ids) >= prompt.max_new_tokens)
