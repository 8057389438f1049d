"""A decoding step of fixed shape, which CUDA records once and then replays with one launch.

Launching a step's thousand kernels from Python takes longer than a GPU needs to run them. In a recorded step the rows'
tokens, starts and lengths are tensors, so one recording serves until the batch changes size or the pool is resized.
"""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache

import torch
from accelerate.utils.memory import should_reduce_batch_size
from torch import Tensor
from transformers import PreTrainedModel

from ..upstream import cause_of, embed_tokens, input_device, refusing_to_wait, to_device
from . import spans
from .architectures import check_logits, per_model, warn_of_slow_path
from .pool import KeyPool, Run
from .spans import Bounds
from .states import recorded_states

Output = tuple[Tensor, Tensor | None]  # each row's logits, and its states for the verifier

_SIZES, _LARGER_SIZES = (1, 16, 64, 128, 256, 384), 256  # rows; past these, the multiples of the last number
_FEWEST_KEYS = 1024  # that a recording allows a row. Longer rows take the next power of two
_PLAIN_STEPS = 3  # of each shape before it is recorded, which costs as much as several steps

_recording = threading.Lock()  # a process may record only one graph at a time


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def record(work: Callable[[], Output], device: torch.device) -> Callable[[], Output]:
    """Return a function that does `work` again on the same memory, and gives the same tensors each time."""
    graph = torch.cuda.CUDAGraph()
    with (
        _recording,
        torch.cuda.device(device),
        torch.cuda.stream(torch.cuda.current_stream()),  # which puts the thread's stream back if recording fails
        torch.cuda.graph(graph, stream=_recording_stream(device), capture_error_mode="thread_local"),
    ):
        output = work()

    def replay() -> Output:
        with torch.cuda.device(device):
            graph.replay()
        return output

    return replay


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@dataclass
class _FixedRows:
    """Takes the place of a `Packing` in a fixed step."""

    pool: KeyPool
    slots: Tensor
    bounds: Bounds
    shared: dict[str, Tensor]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        keys, values = self.pool.write(layer, self.slots, k, v)
        if not spans.flash_works(q := q.to(keys.dtype), keys):
            raise ValueError("flash attention is not in use, which needs bf16 or fp16 and an Ampere GPU or later")
        return self.bounds.attend(q, keys, values, scale, window)


class FixedStep:
    """One token for each of `rows` rows. It reads nothing back from the device, and has no loop over the rows."""

    def __init__(self, model: PreTrainedModel, pool: KeyPool, rows: int, most_keys: int, device: torch.device) -> None:
        self.model, self.pool, self.rows, self.most_keys = model, pool, rows, most_keys
        self.inputs = torch.zeros(3, rows + 1, dtype=torch.long, device=device)  # tokens, starts, lengths

    def load(self, tokens: list[int], runs: Sequence[Run]) -> None:
        """The rows that are left over are padding, and all use the pool's last place."""
        spare, last = self.rows - len(runs), self.pool.size - 1
        starts, lengths = [run.start for run in runs] + [last] * spare, [run.length for run in runs] + [0] * spare
        inputs = torch.tensor([[*tokens, *[0] * (spare + 1)], [*starts, self.pool.size], [*lengths, 0]])
        self.inputs.copy_(to_device(inputs, self.inputs.device))

    def __call__(self) -> Output:
        tokens, starts, lengths = self.inputs[:, :-1]
        queries = torch.arange(self.rows + 1, dtype=torch.int32, device=tokens.device)
        bounds = Bounds(queries, self.inputs[1].int(), lengths.int() + 1, 1, self.most_keys)
        inputs = {"inputs_embeds": embed_tokens(self.model, tokens)[None], "position_ids": lengths[None]}
        with recorded_states() as states_at:
            output = self.model(**inputs, use_cache=False, packing=_FixedRows(self.pool, starts + lengths, bounds, {}))
        return output.logits[0], states_at(None)


@dataclass
class _Trial:
    passed: bool | None = None  # whether a step of the model could be recorded, once that has been tried


@per_model
def _trial(model: PreTrainedModel) -> _Trial:
    return _Trial()


class Graphs:
    """The recorded steps of one model on one pool. `packed` is the copy of `model` that decodes."""

    def __init__(self, model: PreTrainedModel, packed: PreTrainedModel, pool: KeyPool) -> None:
        self.model, self.packed, self.pool, self.resizes = model, packed, pool, pool.resizes
        self.device, self.trial = input_device(model), _trial(model)
        self.recorded: dict[tuple[int, int], tuple[FixedStep, Callable[[], Output]]] = {}
        self.plain_steps: Counter[tuple[int, int]] = Counter()

    @property
    def usable(self) -> bool:
        return has_graphs(self.device) and self.trial.passed is not False

    def step(self, tokens: list[int], runs: Sequence[Run], plain_step: Callable[[], Output]) -> Output:
        """Feed each run its token. The result is good until the next step."""
        if self.resizes != self.pool.resizes:  # the recordings point to memory that has been freed
            self.recorded, self.plain_steps, self.resizes = {}, Counter(), self.pool.resizes
        rows = next((size for size in _SIZES if size >= len(runs)), -(-len(runs) // _LARGER_SIZES) * _LARGER_SIZES)
        shape = rows, max(_FEWEST_KEYS, 1 << max(run.length for run in runs).bit_length())
        if shape in self.recorded:
            fixed, replay = self.recorded[shape]
            fixed.load(tokens, runs)
            logits, states = replay()
            return logits[: len(runs)], None if states is None else states[: len(runs)]
        self.plain_steps[shape] += 1
        output = plain_step()
        if self.plain_steps[shape] < _PLAIN_STEPS:
            return output
        try:
            self._record(shape, tokens, runs, output[0])
        except Exception as error:
            if should_reduce_batch_size(error):
                raise
            self.trial.passed = False
            reason = f"a step cannot be recorded ({cause_of(error)})"
            warn_of_slow_path(self.model, reason, "decodes without CUDA graphs")
            return plain_step()  # which writes this step's keys again
        return output

    def _record(self, shape: tuple[int, int], tokens: list[int], runs: Sequence[Run], expected: Tensor) -> None:
        """Record the step that has just been taken. Taking it again writes the same keys to the same places."""
        if len({weight.device for weight in self.packed.parameters()}) > 1:
            raise ValueError("its weights are on several devices")
        fixed = FixedStep(self.packed, self.pool, *shape, self.device)
        fixed.load(tokens, runs)
        # Kernels load at their first use, which must not be recorded. And a recording that fails is hard to undo.
        with nullcontext() if self.trial.passed else refusing_to_wait():
            fixed()
        replay = record(fixed, self.device)
        check_logits(self.model, replay()[0][: len(runs)], expected)
        self.recorded[shape], self.trial.passed = (fixed, replay), True
