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

from ..upstream import embed_tokens, module_copy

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
def recorded_states() -> Iterator[Callable[[Sequence[int]], Tensor]]:
    """Watch this thread's forward pass on one row. Gives a function from positions to `[positions, 3 * hidden]`."""
    outputs: dict[int, Tensor] = {}

    def at(positions: Sequence[int]) -> Tensor:
        device = outputs[0].device
        states = torch.stack([outputs[number][0, list(positions)].to(device) for number in sorted(outputs)], 1).float()
        return torch.rms_norm(states, states.shape[-1:]).flatten(1)

    token = _recording.set(outputs)
    try:
        yield at
    finally:
        _recording.reset(token)


@torch.no_grad()
def read_chain(model: PreTrainedModel, prompt: Tensor, tokens: Sequence[int]) -> Tensor:
    """The vector of a chain that has been written, from one more pass. Continuous batching needs no such pass."""
    embeds = torch.cat([prompt, embed_tokens(model, torch.tensor(tokens[:-1], dtype=torch.long)).to(prompt)])
    with recorded_states() as states_at:
        module_copy(model, watch_layers).base_model(inputs_embeds=embeds[None], use_cache=False)
    states = states_at(range(len(prompt) - 1, len(embeds)))
    return torch.cat([states.mean(0), states[-1]]).cpu()
