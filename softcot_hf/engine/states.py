"""The backbone's own states while it writes a chain, which are what the verifier reads.

A chain's states are those of three layers at the positions that choose its tokens. Each is scaled to a root mean square
of 1. Their mean over the chain and their last value make one vector, `[2 * 3 * hidden]`.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..upstream import embed_tokens, module_copy, to_device
from .attention import take_rows
from .running import RunningChain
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
    """The sum of each unfinished chain's states so far. It stays on the device, as a row of one table."""

    def __init__(self) -> None:
        self.table = torch.empty(0)
        self.rows: dict[RunningChain, int] = {}

    def add(self, chains: Sequence[RunningChain], states: Tensor) -> None:
        """Give each chain the states, `[chains, width]`, from which its next token was chosen."""
        if new := [chain for chain in chains if chain not in self.rows]:
            kept = [chain for chain in self.rows if not chain.stopped]
            self.table = torch.cat([self._sums(kept).to(states), states.new_zeros(len(new), states.shape[1])])
            self.rows = {chain: row for row, chain in enumerate(kept + new)}
        self.table.index_add_(0, to_device(torch.tensor([self.rows[chain] for chain in chains]), states.device), states)

    def vectors(self, chains: Sequence[RunningChain], last_states: Tensor) -> Tensor:
        """The vectors of chains that have finished, on the CPU."""
        lengths = to_device(torch.tensor([len(chain.tokens) for chain in chains]), last_states.device)
        return torch.cat([self._sums(chains) / lengths[:, None], last_states], 1).cpu()

    def _sums(self, chains: Sequence[RunningChain]) -> Tensor:
        return take_rows(self.table, [self.rows[chain] for chain in chains])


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
