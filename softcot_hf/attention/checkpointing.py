"""Activation checkpointing for a frozen model.

A layer of transformers checkpoints only in training mode, which also turns dropout on. A frozen model has to stay in
eval mode, so the layers of our own tree do the checkpointing.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import Cache, PreTrainedModel

from ..upstream import checkpoint_function
from .tree import own_tree


def checkpointed_layers(model: PreTrainedModel) -> list[nn.Module]:
    """The layers for which the user has enabled activation checkpointing."""
    return [layer for layer in model.modules() if checkpoint_function(layer)]


@contextmanager
def checkpointing_in_eval_mode(backbone: PreTrainedModel, training: bool) -> Iterator[PreTrainedModel]:
    """Let activation checkpointing, if it is enabled, act on a frozen backbone, which itself is not changed.

    Args:
        backbone: The language model.
        training: Whether a backward pass will follow.

    Returns:
        A context that gives the model to call: `with checkpointing_in_eval_mode(backbone, True) as model`.
    """
    yield own_tree(backbone, use_checkpointing) if training and checkpointed_layers(backbone) else backbone


def use_checkpointing(tree: PreTrainedModel) -> None:
    for layer in checkpointed_layers(tree):
        forward = copy.copy(layer).forward  # the layer's own would make a cycle, which delays freeing the weights
        vars(layer)["forward"] = partial(_checkpointed, checkpoint_function(layer), forward)


def _checkpointed(checkpoint: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # The backward pass runs the layer again, which would write to a cache twice.
    if not torch.is_grad_enabled() or any(isinstance(value, Cache) for value in (*args, *kwargs.values())):
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args)
