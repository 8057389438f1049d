"""The next-token loss through a frozen backbone, with or without activation checkpointing.

A layer of transformers checkpoints only in training mode, which also turns dropout on. A frozen model has to stay in
eval mode, so the checkpointing is done by a copy of its layers.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import Cache, PreTrainedModel

from ..prompting.examples import IGNORED
from ..upstream import checkpoint_function, input_device, module_copy
from .architectures import can_pack
from .attention import KeyValues, Packing, Segment, shared_length, use_packed_attention
from .prefill import Prompts, read_prompts

# On a GPU the packed loss launches more kernels than transformers' own, so it is used only on these devices.
PACKED_LOSS_DEVICES = {"cpu"}


def packs_loss(backbone: PreTrainedModel) -> bool:
    return input_device(backbone).type in PACKED_LOSS_DEVICES and can_pack(backbone)


def packed_loss(
    backbone: PreTrainedModel,
    embeds: Tensor,
    input_ids: Tensor,
    mask: Tensor,
    labels: Tensor,
    slot_id: int | None,
    num_items_in_batch: Tensor | int | None,
    row_weights: Tensor | None = None,
    cached: Prompts | None = None,
) -> Tensor:
    """Compute the backbone's next-token loss, without the work that cannot change it or its gradients.

    Padding is dropped. The rows' common start runs once. What comes before the first slot does not depend on the
    projector, so it runs without gradients. Only the positions that predict a label get logits.

    Args:
        backbone: A model for which `can_pack` is true. Activation checkpointing applies if it is enabled.
        embeds: `[batch, length, hidden]`, with the thoughts in place.
        input_ids: `[batch, length]`.
        mask: `[batch, length]`, 0 for padding.
        labels: `[batch, length]`, not shifted.
        slot_id: The slots' id, or None if the backbone or a frame is trained, and all of a row needs gradients. The
            gradient for `embeds` in the rows' common start is then summed in the first row.
        num_items_in_batch: What the summed loss is divided by. Default: the number of labels.
        row_weights: `[batch]`, a factor for each row's share of the loss.
        cached: The keys and values of prompts that have been read already.

    Returns:
        The loss.
    """
    packed = module_copy(backbone, use_packed_attention, use_checkpointing)
    real = mask.bool().cpu()
    rows = [row[keep.to(row.device)] for row, keep in zip(embeds, real, strict=True)]
    ids = [row[keep].tolist() for row, keep in zip(input_ids.cpu(), real, strict=True)]
    targets = [row[keep][1:].tolist() for row, keep in zip(labels.cpu(), real, strict=True)]
    labelled = [[i for i, target in enumerate(row) if target != IGNORED] for row in targets]

    packing = Packing()
    if slot_id is None:
        # Keys that are kept for other rows would hold on to the activations that checkpointing frees.
        length = 0 if checkpointed_layers(backbone) else _common_start(rows, ids, labelled)
        common: KeyValues = {}
        if length:  # the common start joins the pass, so that gradients flow through it
            packing.segments.append(Segment(rows[0][:length], keep=common))
        starts, pasts = [length] * len(rows), [[common] if length else []] * len(rows)
    else:
        starts = [min([row.index(slot_id), *places[:1]]) for row, places in zip(ids, labelled, strict=True)]
        before = [tuple(row[:start]) for row, start in zip(ids, starts, strict=True)]
        pasts = _frozen_pasts(packed, rows, before, cached)

    logits_at, expected, offset = [], [], sum(len(segment.embeds) for segment in packing.segments)
    for row, start, past, places, target in zip(rows, starts, pasts, labelled, targets, strict=True):
        end = max([start, *places]) + 1
        packing.segments.append(Segment(row[start:end], start, past))
        logits_at += [offset + i - start for i in places]
        expected += [target[i] for i in places]
        offset += end - start
    logits = packing.run(packed, logits_at).float()
    losses = cross_entropy(logits, torch.tensor(expected, dtype=torch.long, device=logits.device), reduction="none")
    if row_weights is not None:
        losses = losses * row_weights.cpu().repeat_interleave(torch.tensor(list(map(len, labelled)))).to(losses)
    return _mean(losses.sum(), len(expected), num_items_in_batch)


def _frozen_pasts(
    packed: PreTrainedModel, rows: list[Tensor], prompts: list[tuple[int, ...]], cached: Prompts | None
) -> list[list[KeyValues]]:
    """Return the keys and values of the prompt that each row starts with, from the cache or read without gradients."""
    known = {prompt: cached[prompt] for prompt in prompts if cached and prompt in cached}
    missing = {prompt: row[: len(prompt)] for prompt, row in zip(prompts, rows, strict=True) if prompt not in known}
    if missing:
        known |= zip(missing, read_prompts(packed, list(missing.values()), list(missing)), strict=True)
    return [known[prompt] for prompt in prompts]


def _common_start(rows: list[Tensor], ids: list[list[int]], labelled: list[list[int]]) -> int:
    """Count the leading tokens that all rows share and that predict no label. Every row keeps a token of its own."""
    length = shared_length([row[: places[0] if places else -1] for row, places in zip(ids, labelled, strict=True)])
    starts = torch.stack([row[:length].detach() for row in rows])  # slots have the same id, but different thoughts
    return int((starts == starts[0]).all(2).all(0).cumprod(0).sum())


def weighted_loss(
    logits: Tensor, labels: Tensor, row_weights: Tensor, num_items_in_batch: Tensor | int | None
) -> Tensor:
    """Compute the next-token loss of a padded batch, with a weight for each row.

    Args:
        logits: `[batch, length, vocabulary]`.
        labels: `[batch, length]`, not shifted.
        row_weights: `[batch]`, a factor for each row's share of the loss.
        num_items_in_batch: What the summed loss is divided by. Default: the number of labels.

    Returns:
        The loss.
    """
    targets = labels[:, 1:].to(logits.device)
    losses = cross_entropy(logits[:, :-1].float().transpose(1, 2), targets, reduction="none").sum(1)
    return _mean((losses * row_weights.to(losses)).sum(), int((targets != IGNORED).sum()), num_items_in_batch)


def _mean(total: Tensor, labels: int, num_items_in_batch: Tensor | int | None) -> Tensor:
    return total / torch.as_tensor(labels if num_items_in_batch is None else num_items_in_batch).to(total.device)


def checkpointed_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Return the layers for which the user has enabled activation checkpointing."""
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
    yield module_copy(backbone, use_checkpointing) if training and checkpointed_layers(backbone) else backbone


def use_checkpointing(model: PreTrainedModel) -> None:
    for layer in checkpointed_layers(model):
        forward = copy.copy(layer).forward  # the layer's own would make a cycle, which delays freeing the weights
        vars(layer)["forward"] = partial(_checkpointed, checkpoint_function(layer), forward)


def _checkpointed(checkpoint: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # The backward pass runs the layer again, which would write to a cache twice.
    if not torch.is_grad_enabled() or any(isinstance(value, Cache) for value in (*args, *kwargs.values())):
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args)
