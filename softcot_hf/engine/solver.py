"""The solver, which has an engine write chains for each prompt, extracts their answers, and takes a vote."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from operator import call
from typing import Any, Protocol, Self

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..configuration_softcot import SoftCoTConfig
from ..flags import require_positive
from ..prompting.examples import ReplyDecoder, Turns, end_of_turn_id, opened_thinking, prompt_text, reply_ids
from ..prompting.reader import check_length, context_length
from ..prompting.template import decode, encode
from ..scoring import Scorer, after_thinking
from ..upstream import embed_tokens
from . import DEFAULT_BATCH_SIZE, DEFAULT_MAX_NEW_TOKENS, Choices, Engine, Request, Settings, Written, open_engine

Thoughts = Callable[[], Tensor]  # [sets, N, hidden], computed when the prompt's turn comes

_CHOICES_KEPT = 32


@dataclass(frozen=True)
class Chain:
    """One reply to a question.

    Args:
        text: The reply, with any thinking.
        token_ids: The new tokens, with the end token if there was one.
        answer: What the reply gives as its answer, or None.
        truncated: Whether it ran out of tokens, or never finished thinking.
    """

    text: str
    token_ids: list[int]
    answer: str | None
    truncated: bool


@dataclass(frozen=True)
class Solution:
    """What `solve` gives for one question.

    Args:
        answer: The winner of the chains' vote, or None if no chain gave an answer.
        chains: The replies.
    """

    answer: str | None
    chains: list[Chain]


@dataclass
class Prompt:
    """A prompt for the backbone, as token ids with a slot for each thought."""

    ids: list[int]
    thoughts: Thoughts | None = None  # these fill the slots
    opened_thinking: str = ""  # the end of the prompt, if it leaves a thinking block open
    system_turns: Turns = ()  # these may turn thinking on or off

    @classmethod
    def build(cls, tokenizer: PreTrainedTokenizerBase, question: str, turns: Turns, num_thoughts: int | None) -> Self:
        text = prompt_text(tokenizer, question, num_thoughts, turns)
        system_turns = [turn for turn in turns if turn["role"] == "system"]
        return cls(encode(tokenizer, text), None, opened_thinking(text), system_turns)


@dataclass
class Job:
    """The engine's work for one prompt. Each of its K sets of thoughts is a request, and chain i reads set i mod K."""

    ids: list[int]
    requests: list[Request]
    opened_thinking: str


class Model(Protocol):
    """What the solver needs of a model."""

    config: SoftCoTConfig
    generation_config: GenerationConfig
    tokenizer: PreTrainedTokenizerBase
    backbone: PreTrainedModel

    @property
    def language_model(self) -> PreTrainedModel: ...

    @property
    def slot_id(self) -> int: ...

    def embed(self, input_ids: Tensor, thoughts: Tensor | None) -> Tensor: ...

    def require_whole_backbone(self) -> None: ...

    def for_decoding(self, language_model: PreTrainedModel) -> PreTrainedModel: ...


class Solver:
    """Decoding settings and an engine, which stay the same over many prompts.

    With `bare`, the backbone itself writes, even if the model has a tuned copy of it. With `labels`, every reply is
    one of them. `engine` is a name, or an open engine to share. The other arguments are those of `solve`.
    """

    def __init__(
        self,
        model: Model,
        num_chains: int = 1,
        batch_size: int = DEFAULT_BATCH_SIZE,
        engine: str | Engine = "transformers",
        base_url: str | None = None,
        *,
        bare: bool = False,
        labels: Sequence[str] | None = None,
        **generation: Any,
    ) -> None:
        self.model, self.num_chains, self.batch_size, self.labels = model, num_chains, batch_size, labels
        self.max_new_tokens = generation.pop("max_new_tokens", None)
        self.max_length = generation.pop("max_length", None)
        if self.max_new_tokens is None and self.max_length is None:
            stored = getattr(generation.get("generation_config"), "max_new_tokens", None)
            self.max_new_tokens = stored or model.generation_config.max_new_tokens or DEFAULT_MAX_NEW_TOKENS
        require_positive(self, "num_chains", "batch_size", "max_new_tokens")
        if generation.get("num_return_sequences", 1) != 1:
            raise ValueError("Use num_chains in place of `num_return_sequences`.")
        if labels is not None and not labels:
            raise ValueError("Holding replies to the labels needs answers of the kind label, and there are none.")
        if generation.get("do_sample") is None:
            generation["do_sample"] = getattr(generation.get("generation_config"), "do_sample", None) or num_chains > 1
        self.language_model = model.backbone if bare else model.language_model
        settings = Settings(model.generation_config, model.slot_id, **generation)
        if settings.config.stop_strings:
            settings.extras.setdefault("tokenizer", model.tokenizer)

        if engine == "transformers":
            model.require_whole_backbone()
            self.language_model = model.for_decoding(self.language_model)
        elif engine == "vllm" and self.language_model is not model.backbone:
            raise ValueError(f"{model.config.method} changes the backbone's weights, so it cannot use the vllm engine.")
        if not isinstance(engine, Engine):
            engine = open_engine(self.language_model, batch_size, engine, base_url, model.config.backbone_name_or_path)
        engine.check(settings)
        self.engine, self.settings = engine, settings
        self._decode_reply = ReplyDecoder(model.tokenizer)
        # A question's requests come one after another, so keeping the last thoughts lets the assistant run once.
        self._compute_thoughts = lru_cache(1)(call)
        self._choices: dict[str, Choices] = {}

    def job(self, prompt: Prompt, seed: object) -> Job:
        """Build the requests for a prompt, or raise if it is too long. `seed` decides what the chains sample."""
        ids, config = prompt.ids, self.language_model.config
        check_length(len(ids) + 1, config, "backbone")
        room = self.max_new_tokens or self.max_length - len(ids)
        if room < 1:
            raise ValueError(f"max_length={self.max_length} leaves no room after a prompt of {len(ids)} tokens.")
        if limit := context_length(config):
            room = min(room, limit - len(ids))
        sets = min(self.num_chains, self.model.config.num_sets if prompt.thoughts else 1)
        # The greedy chains of one set are all the same, so one is written.
        chains = range(self.num_chains if self.settings.do_sample else sets)
        seeds = [int.from_bytes(hashlib.sha256(repr((seed, chain)).encode()).digest()[:7]) for chain in chains]
        choices = self._label_choices(prompt.system_turns) if self.labels else None
        requests = [
            Request(ids, partial(self._embeds, prompt, index), seeds[index::sets], room, self.settings, choices)
            for index in range(sets)
        ]
        return Job(ids, requests, prompt.opened_thinking)

    def write(self, jobs: Sequence[Job]) -> Iterator[tuple[int, list[Chain]]]:
        """Yield each job's index and chains, in the order in which they finish. The chains have no `answer` yet."""
        self._compute_thoughts.cache_clear()
        places = [(index, part) for index, job in enumerate(jobs) for part in range(len(job.requests))]
        found: dict[int, dict[int, Written]] = defaultdict(dict)  # job -> chain -> its tokens
        for place, written in self.engine.decode([jobs[index].requests[part] for index, part in places]):
            index, part = places[place]
            job = jobs[index]
            found[index] |= {part + number * len(job.requests): chain for number, chain in enumerate(written)}
            if len(found[index]) == sum(len(request.seeds) for request in job.requests):
                chains = [self._chain(chain, job) for _, chain in sorted(found.pop(index).items())]
                yield index, [chains[number % len(chains)] for number in range(self.num_chains)]

    def run(self, jobs: Sequence[Job], scorers: Sequence[Scorer]) -> Iterator[tuple[int, Solution]]:
        """Yield each job's index and solution as it finishes. The job's scorer extracts the answers and votes."""
        for index, written in self.write(jobs):
            chains = [replace(chain, answer=scorers[index].extract(chain.text)) for chain in written]
            winner = scorers[index].vote([chain.answer for chain in chains])
            yield index, Solution(None if winner is None else chains[winner].answer, chains)

    def _embeds(self, prompt: Prompt, index: int) -> Tensor:
        if not prompt.thoughts:
            return embed_tokens(self.language_model, torch.tensor([prompt.ids]))[0]
        return self.model.embed(torch.tensor([prompt.ids]), self._compute_thoughts(prompt.thoughts)[index])[0]

    def _chain(self, written: Written, job: Job) -> Chain:
        ids = written.token_ids
        text = job.opened_thinking + self._decode_reply(ids[:-1] if ids and ids[-1] in self.settings.end_ids else ids)
        return Chain(text, ids, None, written.truncated or after_thinking(text) is None)

    def _label_choices(self, system_turns: Turns) -> Choices:
        """Return the labels as training writes them, which for a thinking model is after an empty thinking block."""
        if (choices := self._choices.get(key := repr(system_turns))) is None:
            tokenizer, chat = self.model.tokenizer, [*system_turns, {"role": "user", "content": "?"}]
            prompt, end = prompt_text(tokenizer, "?", 0, system_turns), end_of_turn_id(tokenizer)
            ids = [reply_ids(tokenizer, prompt, chat, label, end)[1] for label in self.labels or ()]
            choices = Choices([decode(tokenizer, label_ids) for label_ids in ids], ids, partial(decode, tokenizer))
            if len(self._choices) >= _CHOICES_KEPT:  # a server's clients bring any number of system prompts
                self._choices.clear()
            self._choices[key] = choices
        return choices
