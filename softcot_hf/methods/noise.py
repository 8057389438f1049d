"""Noise on the embeddings of the training questions, which carries what is learned over to other wordings.

It is like NEFTune (Jain et al., 2023), but leaves the fixed start of the prompt and the reply as they are.
"""

import torch
from torch import Tensor

from ..prompting.examples import IGNORED
from ..prompting.layout import PromptLayout
from ..upstream import to_device
from .interface import Inputs


def with_question_noise(embeds: Tensor, inputs: Inputs, layout: PromptLayout, deviation: Tensor) -> Tensor:
    """Add Gaussian noise to `embeds`, `[batch, length, hidden]`, from each row's last question up to its reply."""
    assert inputs.labels is not None
    is_noisy = torch.zeros_like(inputs.mask, dtype=torch.bool)
    for number, (ids, mask, labels) in enumerate(zip(inputs.input_ids, inputs.mask, inputs.labels, strict=True)):
        prompt = (mask.bool() & (labels == IGNORED)).nonzero()[:, 0]
        is_noisy[number, prompt[layout.question_start(ids[prompt].tolist()) :]] = True
    return embeds + to_device(is_noisy[..., None], embeds.device) * deviation.to(embeds) * torch.randn_like(embeds)
