"""Learned embeddings, in units that let one learning rate suit any backbone."""

import torch
from torch import Tensor, nn

# Adam moves each parameter by about the learning rate. At the Trainer's default of 5e-5, this gain makes that a
# quarter of a token embedding's typical entry, whatever the scale of the backbone's embeddings.
GAIN = 5000.0
# A frame has many more vectors, so in imitation they and the thoughts beside them take steps of 0.03 of that entry.
FRAME_MULTIPLIER = 0.12
# Whatever learns from its own samples takes steps of 0.003. Ten times that makes the replies collapse.
GRPO_MULTIPLIER = 0.012


class Vectors(nn.Module):
    """Learned embeddings, `gain * weight`. The `multiplier` scales their learning rate."""

    gain: Tensor

    def __init__(self, count: int, width: int, multiplier: float = 1) -> None:
        super().__init__()
        self.multiplier = multiplier
        self.weight = nn.Parameter(torch.zeros(count, width, dtype=torch.float32))
        self.register_buffer("gain", torch.ones((), dtype=torch.float32))

    @torch.no_grad()
    def calibrate(self, start: Tensor, embedding_size: Tensor) -> None:
        """Fit the units to the typical entry of a token's embedding, and begin at `start`."""
        self.gain.copy_(self.multiplier * GAIN * embedding_size)
        self.weight.copy_(start.to(self.weight) / self.gain)

    def forward(self) -> Tensor:
        return self.gain * self.weight


def spread_of(states: Tensor) -> Tensor:
    """The spread of `[samples, ..., width]`. Half the variance is pooled, so no still dimension is blown up."""
    variance = states.float().var(0, correction=0)
    return ((variance + variance.mean(-1, keepdim=True)) / 2).sqrt().clamp_min(1e-6)
