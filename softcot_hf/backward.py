"""Training through the frozen backbone: the fast loss, and activation checkpointing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from .decoding.packed import Packing, Segment, attention_implementation, key_values, shared_length
from .processing.examples import IGNORED


def packed_loss(
    backbone: PreTrainedModel,
    embeds: Tensor,
    input_ids: Tensor,
    mask: Tensor,
    labels: Tensor,
    slot_id: int | None,
    num_items_in_batch: Tensor | int | None,
    row_weights: Tensor | None = None,
) -> Tensor:
    """The backbone's next-token loss and its gradients, without the work that cannot change them.

    Padding is dropped. The rows' common start runs once. What comes before the first slot does not depend on the
    projector, so it runs without gradients. Only the positions that predict a label get logits. A backbone whose own
    weights are trained gives no `slot_id`, and all of it runs with gradients.
    """
    real = mask.bool().cpu()
    rows = [row[keep.to(row.device)] for row, keep in zip(embeds, real, strict=True)]
    ids = [row[keep].tolist() for row, keep in zip(input_ids.cpu(), real, strict=True)]
    targets = [row[keep][1:].tolist() for row, keep in zip(labels.cpu(), real, strict=True)]
    labelled = [[i for i, target in enumerate(row) if target != IGNORED] for row in targets]
    starts = [
        0 if slot_id is None else min([row.index(slot_id), *at[:1]]) for row, at in zip(ids, labelled, strict=True)
    ]

    common = shared_length([row[:start] for row, start in zip(ids, starts, strict=True)])
    shared = list(filter(None, key_values(backbone, [Segment(rows[0][:common])])))
    before = key_values(backbone, [Segment(row[common:n], common, shared) for row, n in zip(rows, starts, strict=True)])

    packing, logits_at, expected, offset = Packing(), [], [], 0
    for row, start, own, at, target in zip(rows, starts, before, labelled, targets, strict=True):
        end = max([start, *at]) + 1
        packing.segments.append(Segment(row[start:end], start, [*shared, own] if own else shared))
        logits_at += [offset + i - start for i in at]
        expected += [target[i] for i in at]
        offset += end - start
    logits = packing.run(backbone, logits_at).float()
    losses = cross_entropy(logits, torch.tensor(expected, dtype=torch.long, device=logits.device), reduction="none")
    if row_weights is not None:
        losses = losses * row_weights.cpu().repeat_interleave(torch.tensor(list(map(len, labelled)))).to(losses)
    return _mean(losses.sum(), len(expected), num_items_in_batch)


def weighted_loss(
    logits: Tensor, labels: Tensor, row_weights: Tensor, num_items_in_batch: Tensor | int | None
) -> Tensor:
    """The next-token loss of a padded batch, with a weight for each row."""
    targets = labels[:, 1:].to(logits.device)
    losses = cross_entropy(logits[:, :-1].float().transpose(1, 2), targets, reduction="none").sum(1)
    return _mean((losses * row_weights.to(losses)).sum(), int((targets != IGNORED).sum()), num_items_in_batch)


def _mean(total: Tensor, labels: int, num_items_in_batch: Tensor | int | None) -> Tensor:
    return total / torch.as_tensor(labels if num_items_in_batch is None else num_items_in_batch).to(total.device)


def checkpointed_layers(model: PreTrainedModel) -> list[GradientCheckpointingLayer]:
    return [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer) and m.gradient_checkpointing]


@contextmanager
def checkpointing_in_eval_mode(backbone: PreTrainedModel, training: bool) -> Iterator[None]:
    """Let activation checkpointing, if it is enabled, act on the frozen backbone.

    A layer checkpoints only in training mode, which also turns dropout on. So each layer is in training mode while it
    decides, and back in eval mode while it computes.
    """
    layers = checkpointed_layers(backbone) if training else []
    stock = [layer._gradient_checkpointing_func for layer in layers]
    for layer, checkpoint in zip(layers, stock, strict=True):
        layer.training = True
        layer._gradient_checkpointing_func = partial(_checkpoint, checkpoint, backbone, layer)
    try:
        yield
    finally:
        for layer, checkpoint in zip(layers, stock, strict=True):
            layer.training, layer._gradient_checkpointing_func = False, checkpoint


def _checkpoint(
    checkpoint: Callable[..., Any], backbone: PreTrainedModel, layer: nn.Module, forward: Callable[..., Any], *args: Any
) -> Any:
    attention = backbone.config._attn_implementation

    def replayable(*inputs: Any) -> Any:
        # The backward pass runs this again, after the caller has put the usual attention back.
        training, layer.training = layer.training, False
        try:
            with attention_implementation(backbone, attention):
                return forward(*inputs)
        finally:
            layer.training = training

    return checkpoint(replayable, *args) if torch.is_grad_enabled() else replayable(*args)
