"""The solver, which has an engine write chains for each prompt, extracts their answers, and takes a vote."""

import hashlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import cycle, islice, product
from operator import call
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..configuration_softcot import SoftCoTConfig
from ..prompting.examples import ReplyDecoder
from ..prompting.reader import check_length, context_length
from ..scoring import Scorer
from ..upstream import embed_tokens
from ..utils.flags import require_positive
from ..utils.thinking import after_thinking
from . import DEFAULT_MAX_NEW_TOKENS, Engine, Request, Settings, Written, open_engine
from .constraints import JsonGrammar
from .json_schema import schema_of
from .prompts import Confidence, Opening, Prompt
from .request import portable_defaults
from .voting import Chain, Solution, Verifier, decide, round_ends

MAX_CHAINS = 10_000  # for one question, and as many beams
_OPENINGS_KEPT = 32


@dataclass
class Job:
    """The engine's work for one prompt. Each of its K sets of thoughts is a request, and chain i reads set i mod K."""

    ids: list[int]
    requests: list[Request]
    opened_thinking: str
    confidence: Confidence | None = None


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

    @property
    def verifier(self) -> Verifier | None: ...

    @property
    def judges_replies(self) -> bool: ...

    def embed(self, input_ids: Tensor, thoughts: Tensor | None, *, framed: bool = True) -> Tensor: ...

    def require_whole_backbone(self) -> None: ...

    def for_decoding(self, language_model: PreTrainedModel) -> PreTrainedModel: ...


def decoding_model(model: Model, language_model: PreTrainedModel, engine: str) -> PreTrainedModel:
    """Return the language model as the named engine takes it, or raise if that engine cannot run it."""
    if engine == "transformers":
        model.require_whole_backbone()
        return model.for_decoding(language_model)
    if engine == "vllm" and language_model is not model.backbone:
        raise ValueError(f"{model.config.method} changes the backbone's weights, so it cannot use the vllm engine.")
    if engine == "vllm" and hasattr(model.backbone, "peft_config"):
        raise ValueError("The backbone has adapters, which a vLLM server lacks, so it cannot use the vllm engine.")
    return language_model


class Solver:
    """Decoding settings and an engine, which stay the same over many prompts.

    With `bare`, the backbone itself writes, even if the model has a tuned copy of it. With `labels`, every reply is
    one of them. Unless `thinks`, as with any constraint, the prompt ends a thinking model's thinking before it starts.
    `engine` is a name, or an open engine to share. With `for_training`, only the given options shape
    the sampling, and chains keep their log-probabilities and states where the engine has them. The other arguments are
    those of `solve`.
    """

    def __init__(
        self,
        model: Model,
        num_chains: int = 1,
        batch_size: int | None = None,
        engine: str | Engine = "transformers",
        base_url: str | None = None,
        *,
        bare: bool = False,
        labels: Sequence[str] | None = None,
        response_format: Mapping[str, Any] | None = None,
        thinks: bool = True,
        min_confidence: float | None = None,
        use_verifier: bool = True,
        for_training: bool = False,
        **generation: Any,
    ) -> None:
        self.model, self.num_chains, self.batch_size, self.labels = model, num_chains, batch_size, labels
        self.min_confidence, self.for_training = min_confidence, for_training
        self.max_new_tokens = generation.pop("max_new_tokens", None)
        self.max_length = generation.pop("max_length", None)
        if self.max_new_tokens is None and self.max_length is None:
            stored = getattr(generation.get("generation_config"), "max_new_tokens", None)
            self.max_new_tokens = stored or model.generation_config.max_new_tokens or DEFAULT_MAX_NEW_TOKENS
        self.settings, schema = self._settings(generation), schema_of(response_format)
        self._check_options(schema)

        self.language_model = model.backbone if bare else model.language_model
        if not isinstance(engine, Engine):
            self.language_model = decoding_model(model, self.language_model, engine)
            engine = open_engine(self.language_model, batch_size, engine, base_url, model.config.backbone_name_or_path)
        engine.check(self.settings)
        self.engine = engine
        self._choose_verifier(bare, use_verifier)

        self.grammar = None if schema is None else JsonGrammar(schema, model.tokenizer, self.settings.end_ids)
        self.kind = "json" if self.grammar and model.config.kind != "labels" else model.config.kind  # of its answers
        self.thinks = thinks and not (labels or self.grammar)
        self._decode_reply = ReplyDecoder(model.tokenizer)
        # A question's requests come one after another, so keeping the last thoughts lets the assistant run once.
        self._compute_thoughts = lru_cache(1)(call)
        self._openings: dict[str, Opening] = {}

    def check_stops(self, stops: str | Sequence[str]) -> None:
        """Refuse a stop string that would leave only a part of a label."""
        for stop, label in product([stops] if isinstance(stops, str) else stops, self.labels or ()):
            if stop in label:
                raise ValueError(f"The stop string {stop!r} would cut the label {label!r:.80} short.")

    def job(self, prompt: Prompt, seed: object) -> Job:
        """Build the requests for a prompt, or raise if it is too long. `seed` decides what the chains sample."""
        opening, choices = ([], None) if self.thinks else self._opening(prompt)
        prompt = prompt.begun(opening)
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
        shared = room, self.settings, choices or self.grammar, self.wants_states, self.for_training
        requests = [
            Request(ids, partial(self._embeds, prompt, index), seeds[index::sets], *shared) for index in range(sets)
        ]
        return Job(ids, requests, prompt.opened_thinking, prompt.confidence)

    def run(self, jobs: Sequence[Job], scorers: Sequence[Scorer]) -> Iterator[tuple[int, Solution]]:
        """Yield each job's index and solution as it finishes. The job's scorer extracts the answers and votes."""
        votes = [Vote(self, job, scorer) for job, scorer in zip(jobs, scorers, strict=True)]
        error = None
        for index in self.write_chains(votes):
            solution = votes[index].solution()
            if not error and (error := next((chain.error for chain in solution.chains if chain.error), None)):
                warnings.warn(f"{error} It is discarded, and so is any other that does not fit.", stacklevel=2)
            yield index, solution
            votes[index].chains.clear()  # the texts of a long run can take gigabytes

    def write_chains(self, votes: Sequence["Vote"]) -> Iterator[int]:
        """Write the votes' chains, and yield each vote's index once its last chain is written."""
        self._compute_thoughts.cache_clear()
        requests: list[Request] = []
        places: list[tuple[int, Sequence[int]]] = []  # each request's vote, and its chains' numbers

        def ask(index: int) -> None:
            for request, numbers in votes[index].next_round():
                requests.append(request)
                places.append((index, numbers))

        for index in range(len(votes)):
            ask(index)
        for place, written in self.engine.decode(requests):
            index, numbers = places[place]
            votes[index].add(dict(zip(numbers, written, strict=True)))
            ask(index)
            if not votes[index].waits:
                yield index

    def chain(self, written: Written, job: Job, scorer: Scorer) -> Chain:
        """A finished chain with its answer and, if the model has a means to tell, its confidence."""
        ids = written.token_ids
        text = job.opened_thinking + self._decode_reply(ids[:-1] if ids and ids[-1] in self.settings.end_ids else ids)
        error = self.grammar.validator.error_in(text) if self.grammar else None
        if error and not written.truncated:
            # The text is dropped, so that nothing which scores it later finds an answer in it.
            return Chain("", ids, None, True, 0.0 if self.verifier or job.confidence else None, error=error)
        answer, confidence, weight = None if error else scorer.extract(text), None, 1.0
        if self.verifier and written.states is not None:
            confidence, weight = self.verifier.judge(written.states)
        elif job.confidence:
            confidence = job.confidence(text)
        if confidence and answer is None:
            confidence = 0.0
        return Chain(text, ids, answer, written.truncated or after_thinking(text) is None, confidence, weight)

    def _embeds(self, prompt: Prompt, index: int) -> Tensor:
        if not prompt.thoughts:
            return embed_tokens(self.language_model, torch.tensor([prompt.ids]))[0]
        thoughts = self._compute_thoughts(prompt.thoughts)[index]
        return self.model.embed(torch.tensor([prompt.ids]), thoughts, framed=prompt.framed)[0]

    def _settings(self, generation: dict[str, Any]) -> Settings:
        """Several chains are sampled unless told otherwise, at the temperature that training chose."""
        model, given = self.model, generation.get("generation_config")
        if generation.get("do_sample") is None:
            generation["do_sample"] = getattr(given, "do_sample", None) or self.num_chains > 1
        temperature = model.config.sampling_temperature
        if generation["do_sample"] and temperature and getattr(given, "temperature", None) is None:
            generation.setdefault("temperature", temperature)
        if generation.get("num_return_sequences", 1) != 1:
            raise ValueError("Use num_chains in place of `num_return_sequences`.")
        defaults = portable_defaults(model.generation_config) if self.for_training else model.generation_config
        settings = Settings(defaults, model.slot_id, **generation)
        if settings.config.stop_strings:
            settings.extras.setdefault("tokenizer", model.tokenizer)
        return settings

    def _check_options(self, schema: Mapping[str, Any] | None) -> None:
        require_positive(self, "num_chains", "batch_size", "max_new_tokens")
        for name, count in (("num_chains", self.num_chains), ("num_beams", self.settings.config.num_beams or 1)):
            if count > MAX_CHAINS:
                raise ValueError(f"{name} must be at most {MAX_CHAINS:,}, not {count:,}.")
        if not 0 <= (self.min_confidence or 0) <= 1:
            raise ValueError(f"min_confidence must be from 0 to 1, not {self.min_confidence}.")
        if self.labels is not None and not self.labels:
            raise ValueError("constrain_labels needs answers of the kind label, and there are none.")
        if self.labels and schema is not None:
            raise ValueError("A reply can be constrained to the labels or to response_format, and not to both.")
        self.check_stops(self.settings.config.stop_strings or ())

    def _choose_verifier(self, bare: bool, use_verifier: bool) -> None:
        """Take the model's verifier if the engine gives the states for it. If not, allow only what needs none."""
        self.verifier = self.model.verifier if use_verifier and not (bare or self.for_training) else None
        self.wants_states = bool(self.verifier) or self.for_training
        try:
            if self.wants_states:
                self.engine.check_states()
        except ValueError as error:
            if self.verifier and (self.num_chains > 1 or self.min_confidence is not None):
                remedy = "For a plain vote, set use_verifier to false (--no-use-verifier), and give no min_confidence."
                raise ValueError(f"{error} {remedy}") from None
            self.verifier, self.wants_states = None, False
        if self.min_confidence is not None and not self.verifier and (bare or not self.model.judges_replies):
            raise ValueError(
                "min_confidence needs a verifier, or a method that gives a confidence, and none is in use. `softcot "
                "train` fits a verifier with the recipe grpo, and `fit_verifier` fits one for any model."
            )

    def _opening(self, prompt: Prompt) -> Opening:
        if (opening := self._openings.get(key := repr((prompt.system_turns, prompt.variables)))) is None:
            if len(self._openings) >= _OPENINGS_KEPT:  # a server's clients bring any number of system prompts
                self._openings.clear()
            opening = self._openings[key] = prompt.skipping_thinking(self.model.tokenizer, self.labels or ())
        return opening


class Vote:
    """One question's chains. They are written all at once or, with `min_confidence`, in rounds until it is reached."""

    def __init__(self, solver: Solver, job: Job, scorer: Scorer) -> None:
        self.solver, self.job, self.scorer = solver, job, scorer
        self.written: dict[int, Written] = {}  # by number. Only training keeps the states in them
        self.chains: dict[int, Chain] = {}
        self._asked, self.total = 0, sum(len(request.seeds) for request in job.requests)
        self._ends = [self.total] if solver.min_confidence is None else round_ends(self.total)

    @property
    def waits(self) -> bool:
        """Whether any chain that was asked for has yet to be added."""
        return len(self.chains) < self._asked

    def next_round(self) -> list[tuple[Request, Sequence[int]]]:
        """The requests that are now due, each with its chains' numbers. With none, it is over unless it `waits`."""
        if self.waits or not self._ends or (self._asked and self._is_sure()):
            return []
        first, self._asked, sets = self._asked, self._ends.pop(0), len(self.job.requests)
        numbers = ([n for n in range(first, self._asked) if n % sets == part] for part in range(sets))
        return [
            (replace(request, seeds=[request.seeds[n // sets] for n in due]), due)
            for request, due in zip(self.job.requests, numbers, strict=True)
            if due
        ]

    def add(self, written: Mapping[int, Written]) -> None:
        self.chains |= {number: self.solver.chain(one, self.job, self.scorer) for number, one in written.items()}
        if self.solver.for_training:
            self.written |= written

    def solution(self) -> Solution:
        chains = [chain for _, chain in sorted(self.chains.items())]
        solution = decide(chains, self.scorer, self.solver.verifier)
        if self.solver.settings.do_sample or self.solver.min_confidence is not None:
            return solution
        return replace(solution, chains=list(islice(cycle(chains), self.solver.num_chains)))  # greedy ones repeat

    def _is_sure(self) -> bool:
        return (self.solution().confidence or 0) >= (self.solver.min_confidence or 0)
