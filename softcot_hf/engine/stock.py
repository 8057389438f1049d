"""Decoding through `generate`, for the architectures and options that continuous batching does not cover."""

import copy
from collections.abc import Callable, Generator, Sequence
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    MaxTimeCriteria,
    PreTrainedModel,
    StoppingCriteria,
    StoppingCriteriaList,
    StopStringCriteria,
)

from ..upstream import reads_padding
from .architectures import rope_depends_on_length
from .cache import available_bytes
from .decoder import LocalDecoder, RunningChain, apply_rules, next_tokens
from .generation import generate_from_embeds, refuse_unsupported
from .request import FILTERS, Event, Request, Settings

Report = Callable[[list[Event]], None]

_SAMPLING = ("temperature", "top_k", "top_p", *FILTERS)
_TOKENS_BETWEEN_MEMORY_CHECKS = 8
_SPARE_SHARE = 0.25  # of the memory that a batch has taken, which must still be free for it to go on


class StockDecoder(LocalDecoder):
    """One call of `generate` at a time. A request that comes later waits for the next call."""

    steps: Generator[list[Event], None, None] | None = None

    def check(self, settings: Settings) -> None:
        refuse_unsupported(settings.config, settings.extras)
        if (settings.config.num_return_sequences or 1) != 1:
            raise ValueError("A request has one chain for each seed, so `num_return_sequences` must be 1.")
        if settings.config.stop_strings and "tokenizer" not in settings.extras:
            raise ValueError("`stop_strings` needs the `tokenizer` among the options.")

    def release(self) -> None:
        if self.steps:
            self.steps.close()
        self.steps = None

    def advance(self) -> None:
        if not self.steps:
            if not (embeds := self._fill_batch()):
                return
            whole = _needs_own_search(self.running[0].request.settings)
            write = partial(_write_whole if whole else _write_by_token, self.model, list(self.running), embeds)
            if not any(chain.stream for chain in self.running):
                write(self.events.extend)
                self.running = []
                return
            self.steps = _in_steps(write)
        self.events += next(self.steps, [])
        if all(chain.stopped for chain in self.running):
            self.release()
            self.running = []

    def _fill_batch(self) -> list[Tensor]:
        """Start the waiting chains that can share a call, in order. Gives the embeddings of each one's prompt."""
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
        """What the requests of one call must agree on."""
        settings = request.settings
        options = settings.config.to_diff_dict()
        if not _needs_own_search(settings):
            for name in (*_SAMPLING, "do_sample", "repetition_penalty"):
                options.pop(name, None)
        # With these, padding would change the reply, so the prompts must be equally long.
        unpadded = settings.config.min_length or rope_depends_on_length(self.model) or reads_padding(self.model)
        extras = {name: id(value) for name, value in settings.extras.items()}
        # One budget, or a prompt near the end of the context would be run past it.
        return options, extras, settings.slot_id, request.max_new_tokens, unpadded and len(request.ids)


def _needs_own_search(settings: Settings) -> bool:
    """Whether `generate` has to choose the tokens. Otherwise `next_tokens` does, as in continuous batching."""
    return (settings.config.num_beams or 1) > 1 or settings.config.watermarking_config is not None


def _write_by_token(model: PreTrainedModel, chains: list[RunningChain], embeds: list[Tensor], report: Report) -> None:
    settings = chains[0].request.settings
    config, extras = copy.deepcopy(settings.config), dict(settings.extras)
    # The criteria are run here, because `generate` does not tell which chains they ended.
    criteria = StoppingCriteriaList(extras.pop("stopping_criteria", None) or ())
    if config.stop_strings:
        criteria.append(StopStringCriteria(extras["tokenizer"], config.stop_strings))
    timer = MaxTimeCriteria(config.max_time) if config.max_time else None
    config.update(do_sample=False, stop_strings=None, max_time=None, **dict.fromkeys(_SAMPLING))
    writer = _TokenWriter(chains, criteria, timer, report)
    extras["logits_processor"] = [*(extras.get("logits_processor") or ()), writer.choose]
    _generate(model, chains, embeds, config, extras | {"stopping_criteria": StoppingCriteriaList([writer])})


def _write_whole(model: PreTrainedModel, chains: list[RunningChain], embeds: list[Tensor], report: Report) -> None:
    settings = chains[0].request.settings
    config, extras = copy.deepcopy(settings.config), dict(settings.extras)
    extras["logits_processor"] = [_Rules(chains), *(extras.get("logits_processor") or ())]
    with torch.random.fork_rng(range(torch.accelerator.device_count()), enabled=settings.do_sample):
        if settings.do_sample:
            torch.manual_seed(chains[0].request.seeds[chains[0].number])
        replies = _generate(model, chains, embeds, config, extras).tolist()
    stop = StopStringCriteria(extras["tokenizer"], config.stop_strings) if config.stop_strings else None
    replies = [_without_padding(reply, settings.end_ids, config.pad_token_id, stop) for reply in replies]
    pairs = zip(chains, replies, strict=True)
    report([chain.write(reply, ended=len(reply) < chain.request.max_new_tokens) for chain, reply in pairs])


@torch.no_grad()
def _generate(
    model: PreTrainedModel,
    chains: list[RunningChain],
    embeds: list[Tensor],
    config: GenerationConfig,
    extras: dict[str, Any],
) -> Tensor:
    """The new tokens, `[chains, length]`."""
    request = chains[0].request
    config.update(max_length=None, max_new_tokens=request.max_new_tokens, return_dict_in_generate=False)
    config.repetition_penalty = None  # `apply_rules` does it
    if config.pad_token_id is None:
        config.pad_token_id = min(request.settings.end_ids, default=0)
    pad = partial(pad_sequence, batch_first=True, padding_side="left")
    rows = [torch.tensor(chain.request.ids) for chain in chains]
    ids, mask = pad(rows), pad([torch.ones_like(row) for row in rows])
    slot_id = request.settings.slot_id
    output = generate_from_embeds(model, config, slot_id, prompt=ids, ids=ids, embeds=pad(embeds), mask=mask, **extras)
    return output[:, ids.shape[1] :]


def _without_padding(ids: list[int], end_ids: set[int], pad_id: int, stop: StopStringCriteria | None) -> list[int]:
    end = next((i + 1 for i, token in enumerate(ids) if token in end_ids), len(ids))
    while end > 1 and ids[end - 1] == pad_id and pad_id not in end_ids:
        end -= 1  # padding after a stopping criterion
    if stop and end > 1 and stop(torch.tensor([ids[: end - 1]]), None):
        end -= 1  # the same, where the pad token is an end token
    return ids[:end]


class _TokenWriter(StoppingCriteria):
    """Chooses each chain's token as a logits processor, then reports it as a stopping criterion."""

    def __init__(
        self,
        chains: Sequence[RunningChain],
        criteria: StoppingCriteriaList,
        timer: MaxTimeCriteria | None,
        report: Report,
    ) -> None:
        self.chains, self.criteria, self.timer, self.report = chains, criteria, timer, report
        self.position, self.available_at_start = 0, available_bytes()

    def choose(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if scores.is_cpu and len(self.chains) > 1 and self.position % _TOKENS_BETWEEN_MEMORY_CHECKS == 0:
            self._check_memory()
        chosen = next_tokens(scores, self.chains)
        for row, chain in enumerate(self.chains):
            if self.position < len(chain.tokens):  # it ran before, until memory ran out
                chosen[row] = chain.tokens[self.position]
        return torch.full_like(scores, -torch.inf).scatter_(1, torch.tensor(chosen, device=scores.device)[:, None], 0)

    def _check_memory(self) -> None:
        """Each architecture has its own cache, so the batch's size in memory is measured."""
        available = available_bytes()
        if available < _SPARE_SHARE * (self.available_at_start - available):
            raise torch.OutOfMemoryError("The machine or container is out of memory. The batch does not fit.")

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        ended = self.criteria(input_ids, scores, **kwargs).tolist()
        late = bool(self.timer and self.timer(input_ids, scores).any())
        events = []
        for chain, token, end in zip(self.chains, input_ids[:, -1].tolist(), ended, strict=True):
            if not chain.stopped and len(chain.tokens) == self.position:
                events.append(event := chain.write([token], ended=end))
                if late and not event.finished:
                    chain.stopped = event.finished = event.truncated = True
        self.position += 1
        self.report(events)
        return torch.tensor([chain.stopped for chain in self.chains], device=input_ids.device)


class _Rules(LogitsProcessor):
    """The repetition penalty and the choices, for each beam of each chain."""

    def __init__(self, chains: Sequence[RunningChain]) -> None:
        self.chains, self.width = chains, max(len(chain.request.ids) for chain in chains)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        beams, scores = len(scores) // len(self.chains), scores.clone()
        requests = [chain.request for chain in self.chains for _ in range(beams)]
        apply_rules(scores, requests, input_ids[:, self.width :].tolist())
        return scores


def _in_steps(write: Callable[[Report], None]) -> Generator[list[Event], None, None]:
    """What `write` reports. `generate` cannot pause, so it runs in a thread that works only while the caller waits."""
    news: SimpleQueue[list[Event] | BaseException | None] = SimpleQueue()
    wanted: SimpleQueue[bool] = SimpleQueue()

    def report(events: list[Event]) -> None:
        news.put(events)
        if not wanted.get():
            raise GeneratorExit

    def work() -> None:
        try:
            write(report)
            news.put(None)
        except GeneratorExit:
            pass
        except BaseException as error:
            news.put(error)

    thread = Thread(target=work, daemon=True)
    thread.start()
    try:
        while (item := news.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            yield item
            wanted.put(True)
    finally:
        wanted.put(False)
        thread.join()
