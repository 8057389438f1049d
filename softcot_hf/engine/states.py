"""The backbone's own states while it writes a chain, which are what the verifier reads.

A chain's states are those of three layers at the positions that choose its tokens. Each is scaled to a root mean square
of 1. Their mean over the chain and their last value make one vector, `[2 * 3 * hidden]`.
"""

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..upstream import embed_tokens, module_copy, to_device
from .attention import take_rows
from .spans import without_cudnn_attention

_DEPTHS = (0.5, 0.75, 1.0)  # of the layers that are read, as shares of all the layers

_recording: ContextVar[dict[int, Tensor] | None] = ContextVar("layer_outputs", default=None)


def watched_layers(model: PreTrainedModel) -> list[nn.Module]:
    """The layers that are read. There are none if the model has no list of decoder layers."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = (part for part in model.get_decoder().modules() if isinstance(part, nn.ModuleList) and len(part) == count)
    layers = next(lists, None)
    return [layers[max(round(depth * len(layers)), 1) - 1] for depth in _DEPTHS] if layers else []


def watch_layers(model: PreTrainedModel) -> None:
    """A change for `module_copy`, after which the layers hand their outputs to `recorded_states`."""
    layers = watched_layers(model)
    for layer in set(layers):
        numbers = [number for number, other in enumerate(layers) if other is layer]
        vars(layer)["forward"] = partial(_watched, numbers, copy.copy(layer).forward)  # the copy avoids a cycle


def _watched(numbers: list[int], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    if (outputs := _recording.get()) is not None:
        outputs |= dict.fromkeys(numbers, output if isinstance(output, Tensor) else output[0])
    return output


@contextmanager
def recorded_states() -> Iterator[Callable[[Sequence[int] | None], Tensor | None]]:
    """Watch this thread's forward pass on one row. Gives a function from positions to `[positions, 3 * hidden]`.

    It takes None for all the positions, and gives None if no layer is watched.
    """
    outputs: dict[int, Tensor] = {}

    def at(positions: Sequence[int] | None) -> Tensor | None:
        if not outputs:
            return None
        states = torch.stack([outputs[number][0].to(outputs[0].device) for number in sorted(outputs)], 1)
        states = (states if positions is None else take_rows(states, positions)).float()
        return torch.rms_norm(states, states.shape[-1:]).flatten(1)

    token = _recording.set(outputs)
    try:
        yield at
    finally:
        _recording.reset(token)


class StateSums:
    """The sum of each running chain's states so far. It stays on the device, as a row of one table."""

    def __init__(self) -> None:
        self.table: Tensor | None = None
        self.rows: dict[Hashable, int] = {}
        self.free: list[int] = []

    def add(self, chains: Sequence[Hashable], states: Tensor) -> None:
        """Give each chain the states, `[chains, width]`, from which its next token was chosen."""
        table = states[:0] if self.table is None else self.table
        if new := [chain for chain in chains if chain not in self.rows]:
            if (missing := len(new) - len(self.free)) > 0:
                table = self.table = torch.cat([table, states.new_empty(missing, states.shape[1])])
                self.free += range(len(table) - missing, len(table))
            self.rows |= {chain: self.free.pop() for chain in new}
            table.index_fill_(0, self._indices(new, states), 0)
        table.index_add_(0, self._indices(chains, states), states)

    def vectors(self, chains: Sequence[Hashable], last_states: Tensor, lengths: Sequence[int]) -> Tensor:
        """The vectors of chains that have finished, on the CPU."""
        assert self.table is not None
        vectors = torch.cat([self.table.index_select(0, self._indices(chains, last_states)), last_states], 1).cpu()
        vectors[:, : last_states.shape[1]] /= torch.tensor(lengths)[:, None]
        return vectors

    def drop(self, chains: Iterable[Hashable]) -> None:
        self.free += [self.rows.pop(chain) for chain in chains if chain in self.rows]

    def _indices(self, chains: Sequence[Hashable], like: Tensor) -> Tensor:
        return to_device(torch.tensor([self.rows[chain] for chain in chains]), like.device)


@torch.no_grad()
@without_cudnn_attention()
def read_chain(model: PreTrainedModel, prompt: Tensor, tokens: Sequence[int]) -> Tensor:
    """The vector of a chain that has been written, from one more pass. Continuous batching needs no such pass."""
    embeds = torch.cat([prompt, embed_tokens(model, torch.tensor(tokens[:-1], dtype=torch.long)).to(prompt)])
    with recorded_states() as states_at:
        module_copy(model, watch_layers).base_model(inputs_embeds=embeds[None], use_cache=False)
    states = states_at(range(len(prompt) - 1, len(embeds)))
    assert states is not None
    return torch.cat([states.mean(0), states[-1]]).cpu()
