"""The next-token loss of a backbone, with or without activation checkpointing.

A layer of transformers checkpoints only in training mode, which also turns dropout on. A frozen model has to stay in
eval mode, so the checkpointing is done by a copy of its layers.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import Cache, PreTrainedModel

from ..prompting.examples import IGNORED, unpadded
from ..upstream import checkpoint_function, copy_modules, module_copy, on_host, to_device
from .architectures import passes_trial, per_model
from .attention import Packing, Segment, take_rows, use_packed_attention
from .kernels import lean_layers
from .prefill import Prompts, read_prompts
from .spans import without_cudnn_attention

_LOGITS_AT_A_TIME = 2**25  # which bounds their memory, whatever the batch and the vocabulary


@per_model
def training_copy(model: PreTrainedModel) -> PreTrainedModel:
    """Return the model with packed attention, and with activation checkpointing or else the fastest layers."""
    lean = [] if checkpointed_layers(model) else lean_layers(model)
    return module_copy(model, use_packed_attention, *lean, use_checkpointing)


@per_model
def _loss_setup(model: PreTrainedModel) -> tuple[PreTrainedModel, bool]:
    """Both at the cost of one look-up, which has to check all the model's modules for changes."""
    return training_copy(model), head_runs_alone(model)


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
    shared: int = 0,
) -> Tensor:
    """Compute the backbone's next-token loss, without the work that cannot change it or its gradients.

    Padding is dropped. The rows' common start runs once. In a frozen backbone, what comes before the first slot runs
    without gradients. Only the positions that predict a label get logits, a few hundred at a time. Nothing waits for
    the device, if the ids, the mask and the labels are on the host.

    Args:
        backbone: A model for which `can_pack` is true. Activation checkpointing applies if it is enabled.
        labels: `[batch, length]`, not shifted.
        slot_id: The slots' id, if the embeddings before each row's first slot are those of its ids. Otherwise None.
        num_items_in_batch: What the summed loss is divided by. Default: the number of labels.
        row_weights: `[batch]`, a factor for each row's share of the loss.
        cached: Prompts that have been read already. It is emptied if a weight of the backbone trains.
        shared: How many leading tokens have the same embeddings in all rows. Their gradient goes to the first row.
    """
    (packed, in_chunks), real = _loss_setup(backbone), on_host(mask).bool()
    rows = take_rows(embeds.flatten(0, 1), real.flatten().nonzero()[:, 0].tolist()).split(real.sum(1).tolist())
    # For each row, the places that predict a label, and those labels.
    targets = [{i: label for i, label in enumerate(row[1:]) if label != IGNORED} for row in unpadded(labels, real)]

    if slot_id is None or any(weight.requires_grad for weight in backbone.parameters()):
        starts = [Segment(rows[0][:shared])] * len(rows)
        if cached:
            cached.clear()
    else:
        pairs = zip(unpadded(input_ids, real), targets, strict=True)
        prompts = [tuple(ids[: min([ids.index(slot_id), *places])]) for ids, places in pairs]
        starts = _frozen_prompts(packed, rows, prompts, cached or {})
    parts = zip(starts, rows, targets, strict=True)
    packing = Packing([start.continued(row[: max([start.end, *places]) + 1]) for start, row, places in parts])

    logits_at = []
    for segment, places in zip(packing.segments, targets, strict=True):
        indices = packing.indices(segment)
        logits_at += [indices[i - segment.end] for i in places]
    wanted = torch.tensor([label for row in targets for label in row.values()], dtype=torch.long)
    weights = torch.ones(len(rows)) if row_weights is None else on_host(row_weights).float()
    weights = weights.repeat_interleave(torch.tensor(list(map(len, targets))))
    if in_chunks:
        total = _loss_in_chunks(packed, packing.hidden_states(packed, logits_at), wanted, weights)
    else:
        total = _summed_loss(packing.run(packed, logits_at), wanted, weights)
    return _mean(total.to(embeds.device), len(wanted), num_items_in_batch)  # a Trainer needs it on the first device


def _frozen_prompts(
    packed: PreTrainedModel, rows: Sequence[Tensor], prompts: list[tuple[int, ...]], cached: Prompts
) -> list[Segment]:
    """Return the prompt that each row starts with, from the cache or from a pass apart from the thoughts' gradient."""
    missing = {ids: row[: len(ids)].detach() for ids, row in zip(prompts, rows, strict=True) if ids not in cached}
    read = read_prompts(packed, list(missing.values()), list(missing)) if missing else {}
    return [cached.get(prompt) or read[prompt] for prompt in prompts]


def _summed_loss(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    losses = cross_entropy(logits.float(), to_device(targets, logits.device), reduction="none")
    return (losses * to_device(weights, losses.device)).sum()


def _loss_in_chunks(model: PreTrainedModel, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """The summed loss. Each chunk's gradient is taken at once, so that its logits are neither kept nor recomputed."""
    if any(weight.requires_grad for weight in model.get_output_embeddings().parameters()):
        return _summed_loss(_logits(model, hidden), targets, weights)
    size, losses, gradients = max(_LOGITS_AT_A_TIME // model.config.get_text_config().vocab_size, 1), [], list[Tensor]()
    for states, *wanted in zip(hidden.detach().split(size), targets.split(size), weights.split(size), strict=True):
        logits = _logits(model, states.requires_grad_(hidden.requires_grad))
        target, weight = (to_device(part[:, None], logits.device) for part in wanted)
        log_probs = logits.detach().log_softmax(-1, torch.float32)
        losses.append(-(log_probs.gather(1, target) * weight).sum())
        if hidden.requires_grad:  # the loss's slope is the probabilities, less 1 at the target
            slope = log_probs.exp_().mul_(weight).scatter_add_(1, target, -weight)
            gradients += torch.autograd.grad(logits, states, slope.to(logits.dtype))
    total = torch.stack(losses).sum()
    if not gradients:
        return total
    return total + ((hidden - hidden.detach()).float() * torch.cat(gradients)).sum().to(total)  # this adds 0


def after_head(model: PreTrainedModel) -> dict[str, float | None]:
    """What Granite, Cohere, Falcon-H1 and Gemma do to their head's output, by the names that trl looks for."""
    config = model.config.get_text_config()
    scale = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1
    scale /= getattr(config, "logits_scaling", None) or 1
    cap = getattr(config, "final_logit_softcapping", None)
    return {"logit_scale": None if scale == 1 else scale, "final_logit_softcapping": cap}


def _logits(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    logits, (scale, cap) = model.get_output_embeddings()(hidden), after_head(model).values()
    logits = logits * scale if scale else logits
    return (logits / cap).tanh() * cap if cap else logits


@per_model
def head_runs_alone(model: PreTrainedModel) -> bool:
    @without_cudnn_attention()
    def trial(row: Tensor, other: Tensor, known: int) -> Tensor:
        copied = copy_modules(model)
        return _logits(copied, copied.base_model(inputs_embeds=row[None], use_cache=False).last_hidden_state[0, known:])

    return passes_trial(model, trial, "when its head runs apart", "computes a batch's logits at once, in more memory")


def weighted_loss(
    logits: Tensor, labels: Tensor, row_weights: Tensor, num_items_in_batch: Tensor | int | None
) -> Tensor:
    """Compute the loss of a padded batch from its logits. The other arguments are as for `packed_loss`."""
    targets = labels[:, 1:].to(logits.device)
    losses = cross_entropy(logits[:, :-1].float().transpose(1, 2), targets, reduction="none").sum(1)
    return _mean((losses * row_weights.to(losses)).sum(), int((targets != IGNORED).sum()), num_items_in_batch)


def _mean(total: Tensor, labels: int, num_items_in_batch: Tensor | int | None) -> Tensor:
    count = labels if num_items_in_batch is None else num_items_in_batch
    return total / (to_device(count, total.device) if isinstance(count, Tensor) else count)


def checkpointed_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Return the layers for which the user has enabled activation checkpointing."""
    return [layer for layer in model.modules() if checkpoint_function(layer)]


def checkpointing_copy(model: PreTrainedModel) -> PreTrainedModel:
    """Return the model itself or, if activation checkpointing is enabled, a copy in which that acts in eval mode."""
    return module_copy(model, use_checkpointing) if checkpointed_layers(model) else model


def use_checkpointing(model: PreTrainedModel) -> None:
    for layer in checkpointed_layers(model):
        forward = copy.copy(layer).forward  # the layer's own would make a cycle, which delays freeing the weights
        vars(layer)["forward"] = partial(_checkpointed, checkpoint_function(layer), forward)


def _checkpointed(checkpoint: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # The backward pass runs the layer again, which would write to a cache twice.
    if not torch.is_grad_enabled() or any(isinstance(value, Cache) for value in (*args, *kwargs.values())):
        return forward(*args, **kwargs)
    # The second run must choose the same kernels as the first. The reentrant kind would save no more memory, and gives
    # no gradient through kept keys, nor for the weights of a layer whose input needs none.
    return checkpoint(without_cudnn_attention()(partial(forward, **kwargs)), *args, use_reentrant=False)
