"""Decoding through transformers' own `generate`, from prompts that are given as embeddings.

`model.generate` comes here, and so does the engine for architectures and options that continuous batching lacks.
"""

import copy
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    MaxTimeCriteria,
    PreTrainedModel,
    StoppingCriteria,
    StoppingCriteriaList,
    StopStringCriteria,
)
from transformers.generation import BaseStreamer

from ..upstream import generating_view, reads_padding
from .architectures import rope_depends_on_length
from .choosing import apply_rules, next_tokens
from .decoder import LocalDecoder
from .memory import available_bytes
from .request import FILTERS, Event, Request, Settings
from .running import RunningChain
from .spans import without_cudnn_attention
from .states import read_chain

Report = Callable[[list[Event]], None]

_SAMPLING = ("temperature", "top_k", "top_p", *FILTERS)
_TOKENS_BETWEEN_MEMORY_CHECKS = 8
_SPARE_SHARE = 0.25  # a batch goes on only while this share of the memory that it has taken is still free

_CHECKS_DRAFTS = "drafted tokens are checked against the prompt's ids, which do not hold the thoughts"
_REREADS_IDS = "it rereads the prompt from its ids, which do not hold the thoughts"
_REFUSED = {
    "assistant_model": _CHECKS_DRAFTS,
    "assistant_early_exit": _CHECKS_DRAFTS,
    "prompt_lookup_num_tokens": _CHECKS_DRAFTS,
    "use_mtp": _CHECKS_DRAFTS,
    "custom_generate": _REREADS_IDS,
    "dola_layers": _REREADS_IDS,
    "penalty_alpha": _REREADS_IDS,
    "prefill_chunk_size": _REREADS_IDS,
    "token_healing": _REREADS_IDS,
    "encoder_repetition_penalty": "transformers ignores it when the prompt is given as embeddings",
    "encoder_no_repeat_ngram_size": "transformers ignores it when the prompt is given as embeddings",
    "inputs_embeds": "the thoughts come from input_ids (for embeddings of your own, call model.backbone.generate)",
    "position_ids": "positions come from the attention mask",
}
_NEUTRAL = {"encoder_repetition_penalty": 1.0}


def _option(name: str, defaults: GenerationConfig, options: dict[str, Any]) -> Any:
    """Return the value that `generate` would use for an option."""
    if name in options:
        return options[name]
    given = getattr(options.get("generation_config"), name, None)
    return getattr(defaults, name, None) if given is None else given


def refuse_unsupported(defaults: GenerationConfig, options: dict[str, Any]) -> None:
    """Raise a ValueError for an option of `generate`, given or among the defaults, that would ignore the thoughts."""
    for name, reason in _REFUSED.items():
        value = _option(name, defaults, options)
        if isinstance(value, Tensor) or (value and value != _NEUTRAL.get(name)):
            raise ValueError(f"`{name}` cannot be used with soft thoughts: {reason}.")
    if _option("cache_implementation", defaults, options) == "paged":
        raise ValueError(
            f'`cache_implementation="paged"` cannot be used with soft thoughts: {_REREADS_IDS}. '
            "model.solve batches continuously."
        )


@without_cudnn_attention()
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
    """Call `backbone.generate` on embeddings, for any architecture, with `defaults` as its generation config.

    `ids` and `mask` belong to `embeds`, and are padded on the left. `prompt` is the ids that the caller gave, which
    the sequences and a streamer start with. `slot_id` is never generated.
    """
    if (added := ids.shape[1] - prompt.shape[1]) > 0:
        for name in ("max_length", "min_length"):
            if length := _option(name, defaults, options):
                options[name] = length + added
    if options.get("streamer") is not None:
        options["streamer"] = _PromptStreamer(options["streamer"], prompt)
    processors = [*(options.get("logits_processor") or ()), partial(_forbid_slot, slot_id)]
    options["logits_processor"] = LogitsProcessorList(processors)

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


def _forbid_slot(slot_id: int, input_ids: Tensor, scores: Tensor) -> Tensor:
    """The slot's id may be one of the spare rows that many backbones have in their output layer."""
    scores[:, slot_id : slot_id + 1] = -torch.inf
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


class StockDecoder(LocalDecoder):
    """Runs one call of `generate` at a time. A request that comes later waits for the next call."""

    largest_default = 256  # all the prompts are read in one padded pass
    steps: Generator[list[Event], None, None] | None = None
    embeds: list[Tensor]  # of the running chains' prompts

    def check(self, settings: Settings) -> None:
        refuse_unsupported(settings.config, settings.extras)
        if (settings.config.num_return_sequences or 1) != 1:
            raise ValueError("A request has one chain for each seed, so `num_return_sequences` must be 1.")
        if settings.config.stop_strings and "tokenizer" not in settings.extras:
            raise ValueError("`stop_strings` needs the `tokenizer` among the options.")

    def drop_batch(self) -> None:
        if self.steps:
            self.steps.close()
        self.steps, self.embeds = None, []

    def advance(self) -> None:
        if not self.steps:
            self.embeds = self._fill_batch()
            if not self.running:
                return
            write = self._write_whole if _needs_own_search(self.running[0].request.settings) else self._write_by_token
            if any(chain.stream for chain in self.running):
                self.steps = _in_steps(write)
            else:
                write(self._report)
        if self.steps:
            self._report(next(self.steps, []))
        if all(chain.stopped for chain in self.running):
            self.drop_batch()
            self.running = []

    def _report(self, events: list[Event]) -> None:
        """`generate` keeps no states, so a chain that wants them is read again as it finishes."""
        self.events += events
        finished = {(event.request_id, event.chain): event for event in events if event.finished and not event.error}
        for chain, prompt in zip(self.running, self.embeds, strict=True):
            if chain.request.wants_states and (event := finished.get((chain.request_id, chain.number))):
                event.states = read_chain(self.model, prompt, chain.tokens)

    def _fill_batch(self) -> list[Tensor]:
        """Start the waiting chains that can share a call, in order, and return their prompts' embeddings."""
        first, embeds = self.waiting[0][0].request, []
        shared = self._shared_options(first)
        # `generate` samples a whole batch from one generator, so a chain that it samples runs alone.
        size = 1 if _needs_own_search(first.settings) and first.settings.do_sample else self.batch_size
        while self.waiting and len(self.running) + min(len(self.waiting[0]), size) <= size:
            if self._shared_options(self.waiting[0][0].request) != shared:
                break
            if admitted := self.admit(size):
                embeds += [admitted[1]] * len(admitted[0])
        return embeds

    def _shared_options(self, request: Request) -> tuple[Any, ...]:
        """Return what the requests of one call must agree on."""
        settings = request.settings
        options = settings.config.to_diff_dict()
        if not _needs_own_search(settings):
            for name in (*_SAMPLING, "do_sample", "repetition_penalty"):
                options.pop(name, None)
        # With these, padding would change the reply, so the prompts must be equally long.
        unpadded = settings.config.min_length or rope_depends_on_length(self.model) or reads_padding(self.model)
        extras = {name: id(value) for name, value in settings.extras.items()}
        # They share max_new_tokens too, or a prompt near the end of the context would be run past it.
        return options, extras, settings.slot_id, request.max_new_tokens, unpadded and len(request.ids)

    def _write_by_token(self, report: Report) -> None:
        """Let `generate` run the model while `next_tokens` chooses, and report after each token."""
        settings = self.running[0].request.settings
        config, extras = copy.deepcopy(settings.config), dict(settings.extras)
        # The criteria are run here, because `generate` does not tell which chains they ended.
        criteria = StoppingCriteriaList(extras.pop("stopping_criteria", None) or ())
        if config.stop_strings:
            criteria.append(StopStringCriteria(extras["tokenizer"], config.stop_strings))
        timer = MaxTimeCriteria(config.max_time) if config.max_time else None
        config.update(do_sample=False, stop_strings=None, max_time=None, **dict.fromkeys(_SAMPLING))
        chooser = _TokenChooser(self.running, criteria, timer, report)
        extras["logits_processor"] = [*(extras.get("logits_processor") or ()), chooser.choose]
        self._generate(config, extras | {"stopping_criteria": StoppingCriteriaList([chooser])})

    def _write_whole(self, report: Report) -> None:
        """Let `generate` choose the tokens, and report once, when the replies are complete."""
        chains, settings = self.running, self.running[0].request.settings
        config, extras = copy.deepcopy(settings.config), dict(settings.extras)
        extras["logits_processor"] = [partial(_apply_rules_to_beams, chains), *(extras.get("logits_processor") or ())]
        with torch.random.fork_rng(range(torch.accelerator.device_count()), enabled=settings.do_sample):
            if settings.do_sample:
                torch.manual_seed(chains[0].request.seeds[chains[0].number])
            replies = self._generate(config, extras).tolist()
        stop = StopStringCriteria(extras["tokenizer"], config.stop_strings) if config.stop_strings else None
        replies = [_without_padding(reply, settings.end_ids, config.pad_token_id, stop) for reply in replies]
        pairs = zip(chains, replies, strict=True)
        events = (chain.write(reply, ended=len(reply) < chain.request.max_new_tokens) for chain, reply in pairs)
        report(list(filter(None, events)))

    @torch.no_grad()
    def _generate(self, config: GenerationConfig, extras: dict[str, Any]) -> Tensor:
        """Call `generate` on the running chains' prompts, and return the new tokens, `[chains, length]`."""
        request = self.running[0].request
        config.update(max_length=None, max_new_tokens=request.max_new_tokens, return_dict_in_generate=False)
        config.repetition_penalty = None  # `apply_rules` does it
        if config.pad_token_id is None:
            config.pad_token_id = min(request.settings.end_ids, default=0)
        pad = partial(pad_sequence, batch_first=True, padding_side="left")
        rows = [torch.tensor(chain.request.ids) for chain in self.running]
        ids, mask = pad(rows), pad([torch.ones_like(row) for row in rows])
        inputs = {"prompt": ids, "ids": ids, "embeds": pad(self.embeds), "mask": mask}
        return generate_from_embeds(self.model, config, request.settings.slot_id, **inputs, **extras)[:, ids.shape[1] :]


def _needs_own_search(settings: Settings) -> bool:
    """Whether `generate` has to choose the tokens. Otherwise `next_tokens` does, as in continuous batching."""
    return (settings.config.num_beams or 1) > 1 or settings.config.watermarking_config is not None


def _without_padding(ids: list[int], end_ids: set[int], pad_id: int, stop: StopStringCriteria | None) -> list[int]:
    end = next((i + 1 for i, token in enumerate(ids) if token in end_ids), len(ids))
    while end > 1 and ids[end - 1] == pad_id and pad_id not in end_ids:
        end -= 1  # padding after a stopping criterion
    if stop and end > 1 and stop(torch.tensor([ids[: end - 1]]), None):
        end -= 1  # the same, where the pad token is an end token
    return ids[:end]


@dataclass(eq=False)
class _TokenChooser(StoppingCriteria):
    """Chooses each chain's token as a logits processor, then reports it as a stopping criterion."""

    chains: Sequence[RunningChain]
    criteria: StoppingCriteriaList
    timer: MaxTimeCriteria | None
    report: Report
    position: int = 0
    available_at_start: int = field(default_factory=available_bytes)

    def choose(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if scores.is_cpu and len(self.chains) > 1 and self.position % _TOKENS_BETWEEN_MEMORY_CHECKS == 0:
            self._check_memory()
        chosen = next_tokens(scores, self.chains)
        for row, chain in enumerate(self.chains):
            if self.position < len(chain.tokens):  # it ran before, until memory ran out
                chosen[row] = chain.tokens[self.position]
        return torch.full_like(scores, -torch.inf).scatter_(1, torch.tensor(chosen, device=scores.device)[:, None], 0)

    def _check_memory(self) -> None:
        """Raise before memory runs out. Each architecture has its own kind of cache, so its size is measured."""
        available = available_bytes()
        if available < _SPARE_SHARE * (self.available_at_start - available):
            raise torch.OutOfMemoryError("The machine or container is out of memory. The batch does not fit.")

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        ended = self.criteria(input_ids, scores, **kwargs).tolist()
        late = bool(self.timer and self.timer(input_ids, scores).any())
        events = []
        for chain, token, end in zip(self.chains, input_ids[:, -1].tolist(), ended, strict=True):
            if not chain.stopped and len(chain.tokens) == self.position:
                events.append(chain.write([token], ended=end, cut_short=late))
        self.position += 1
        self.report(list(filter(None, events)))
        return torch.tensor([chain.stopped for chain in self.chains], device=input_ids.device)


def _apply_rules_to_beams(chains: Sequence[RunningChain], input_ids: Tensor, scores: Tensor) -> Tensor:
    """A logits processor that applies the penalties and the constraint to each beam of each chain."""
    beams, scores = len(scores) // len(chains), scores.clone()
    replies = input_ids[:, max(len(chain.request.ids) for chain in chains) :].tolist()
    for number, chain in enumerate(chains):
        rows = slice(number * beams, (number + 1) * beams)
        apply_rules(scores[rows], [RunningChain(0, 0, chain.request, False, reply) for reply in replies[rows]])
    return scores


def _in_steps(write: Callable[[Report], None]) -> Generator[list[Event], None, None]:
    """Yield each report of `write`. `generate` cannot pause, so it runs in a thread, only while the caller waits."""
    reports: SimpleQueue[list[Event] | BaseException | None] = SimpleQueue()
    wanted: SimpleQueue[bool] = SimpleQueue()

    def report(events: list[Event]) -> None:
        reports.put(events)
        if not wanted.get():
            raise GeneratorExit

    def work() -> None:
        try:
            write(report)
            reports.put(None)
        except GeneratorExit:
            pass
        except BaseException as error:
            reports.put(error)

    thread = Thread(target=work, daemon=True)
    thread.start()
    try:
        while (item := reports.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            yield item
            wanted.put(True)
    finally:
        wanted.put(False)
        thread.join()
