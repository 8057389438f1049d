"""A decoding step of fixed shape, which CUDA records once and then replays with one launch.

Launching a step's thousand kernels from Python takes longer than a GPU needs to run them. In a recorded step the rows'
tokens, starts and lengths are tensors, so one recording serves until the batch changes size or the pool is resized.
While a model is idle, it keeps a small pool with its recordings for the next engine that decodes.
"""

import gc
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from accelerate.utils.memory import should_reduce_batch_size
from torch import Tensor
from transformers import PreTrainedModel

from .. import upstream
from ..upstream import cause_of, embed_tokens, input_device, to_device, weights_state
from . import spans
from .architectures import check_logits, per_model, warn_of_slow_path
from .pool import KeyPool, Region
from .spans import Bounds, without_cudnn_attention
from .states import recorded_states

Output = tuple[Tensor, Tensor | None]  # each row's logits, and its states for the verifier
Recordings = dict[tuple[int, int], tuple["FixedStep", Callable[[], Output]]]  # by rows and the most keys of a row

_SIZES, _LARGER_SIZES = (1, 16, 64, 128, 256, 384), 256  # rows; past these, the multiples of the last number
_FEWEST_KEYS = 1024  # that a recording allows a row. Longer rows take the next power of two
_PLAIN_STEPS = 2  # of each shape before it is recorded, which costs as much as several steps
_SMALL_POOL = 4096  # places that are taken at once, since a resized pool needs new recordings, and kept while idle

_recording = threading.Lock()  # a process may record only one graph at a time
_idle: WeakKeyDictionary[PreTrainedModel, tuple[Any, KeyPool, Recordings]] = WeakKeyDictionary()


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def record(work: Callable[[], Output], device: torch.device) -> Callable[[], Output]:
    """Return a function that does `work` again on the same memory, and gives the same tensors each time."""
    graph = torch.cuda.CUDAGraph()
    with (
        _recording,
        _without_garbage_collection(),
        torch.cuda.device(device),
        upstream.own_cublas_workspace(),
        torch.cuda.stream(torch.cuda.current_stream()),  # which puts the thread's stream back if recording fails
        torch.cuda.graph(graph, stream=_recording_stream(device), capture_error_mode="thread_local"),
    ):
        output = work()

    def replay() -> Output:
        with torch.cuda.device(device):
            graph.replay()
        return output

    return replay


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """The collector could free a dropped model's graphs, and freeing one graph while recording another is an error."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class FixedStep:
    """One token for each of `rows` rows. It reads nothing back from the device, and has no loop over the rows.

    To the model's layers it takes the place of a `Packing`.
    """

    def __init__(self, model: PreTrainedModel, pool: KeyPool, rows: int, most_keys: int, device: torch.device) -> None:
        self.model, self.pool, self.rows, self.most_keys = model, pool, rows, most_keys
        self.inputs = torch.zeros(3, rows + 1, dtype=torch.long, device=device)  # tokens, starts, lengths
        self.load([], [])

    def load(self, tokens: list[int], regions: Sequence[Region]) -> None:
        """The rows that are left over are padding, and all use the pool's last place."""
        spare, size = self.rows - len(regions), self.pool.size
        starts = [region.start for region in regions] + [size - 1] * spare + [size]
        lengths = [region.length for region in regions] + [0] * (spare + 1)
        inputs = torch.tensor([tokens + [0] * (spare + 1), starts, lengths])
        self.inputs.copy_(to_device(inputs, self.inputs.device))

    @without_cudnn_attention()
    def __call__(self) -> Output:
        tokens, starts, lengths = self.inputs[:, :-1]
        queries = torch.arange(self.rows + 1, dtype=torch.int32, device=tokens.device)
        self.bounds = Bounds(queries, self.inputs[1].int(), lengths.int() + 1, 1, self.most_keys)
        self.slots, self.shared = starts + lengths, dict[str, Tensor]()
        # Autocast's copies of the weights are freed when its block ends, and a recording would still point to them.
        with recorded_states() as states_at, torch.autocast(tokens.device.type, enabled=False):
            embeds = embed_tokens(self.model, tokens)[None]
            output = self.model(inputs_embeds=embeds, position_ids=lengths[None], use_cache=False, packing=self)
        return output.logits[0], states_at(None)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        keys, values = self.pool.write(layer, self.slots, k, v)
        if not spans.flash_works(q := q.to(keys.dtype), keys):
            raise ValueError("flash attention is not in use, which needs bf16 or fp16 and an Ampere GPU or later")
        return self.bounds.attend(q, keys, values, scale, window)


@per_model
def _failures(model: PreTrainedModel) -> list[str]:
    """Why a step of the model could not be recorded, once that has happened."""
    return []


class Graphs:
    """A pool of at most `limit` places, and the steps recorded on it. `packed` is the copy of `model` that decodes."""

    def __init__(self, model: PreTrainedModel, packed: PreTrainedModel, limit: int) -> None:
        self.model, self.packed, self.device = model, packed, input_device(model)
        self.failures = _failures(model) if has_graphs(self.device) else ["its device has no graphs"]
        # A replay reads the weights' present values, but only at their old addresses.
        self.weights = weights_state(packed) if self.usable else None
        weights, pool, recorded = _idle.pop(model, (None, KeyPool(), {}))
        self.pool, self.recorded = (pool, recorded) if weights == self.weights else (KeyPool(), {})
        self.pool.limit, self.pool.least = limit, min(_SMALL_POOL, limit // 4) if self.usable else 0
        self.resizes, self.steps = self.pool.resizes, Counter[tuple[int, int]]()

    @property
    def usable(self) -> bool:
        return not self.failures

    def keep(self) -> None:
        """Leave a small pool and its recordings with the model. This object is not used again."""
        if self.usable and self.recorded and self.resizes == self.pool.resizes and self.pool.size <= _SMALL_POOL + 1:
            _idle[self.model] = self.weights, self.pool, self.recorded

    def step(self, tokens: list[int], regions: Sequence[Region], plain_step: Callable[[], Output]) -> Output:
        """Feed each region its token. The result is good until the next step."""
        if not self.usable:
            return plain_step()
        if self.resizes != self.pool.resizes:  # the recordings point to memory that has been freed
            self.recorded, self.resizes = {}, self.pool.resizes
        rows = next((size for size in _SIZES if size >= len(tokens)), -(-len(tokens) // _LARGER_SIZES) * _LARGER_SIZES)
        shape = rows, max(_FEWEST_KEYS, 1 << max(region.length for region in regions).bit_length())
        self.steps[shape] += 1
        # Even if the shape has been recorded. A replay rounds differently, and no result may depend on earlier calls.
        if self.steps[shape] <= _PLAIN_STEPS:
            return plain_step()
        if shape in self.recorded:
            return self._replay(shape, tokens, regions)
        expected, _ = plain_step()
        try:
            self._record(shape)
            output = self._replay(shape, tokens, regions)  # on other inputs than it was recorded with
            check_logits(self.model, output[0], expected)
        except Exception as error:
            if should_reduce_batch_size(error):
                raise
            self.failures.append(f"a step cannot be recorded ({cause_of(error)})")
            warn_of_slow_path(self.model, self.failures[0], "decodes without CUDA graphs")
            return plain_step()  # which writes this step's keys again
        return output

    def _record(self, shape: tuple[int, int]) -> None:
        """Record a step in which every row is padding."""
        if len({weight.device for weight in self.packed.parameters()}) > 1:
            raise ValueError("its weights are on several devices")
        fixed = FixedStep(self.packed, self.pool, *shape, self.device)
        # Kernels load at their first use, which must not be recorded. And a recording that fails is hard to undo.
        with upstream.only_recordable_operators():
            fixed()
        self.recorded[shape] = fixed, record(fixed, self.device)

    def _replay(self, shape: tuple[int, int], tokens: list[int], regions: Sequence[Region]) -> Output:
        fixed, replay = self.recorded[shape]
        fixed.load(tokens, regions)
        logits, states = replay()
        return logits[: len(tokens)], None if states is None else states[: len(tokens)]
