"""The weights of the `probes` projector, and how they turn a sketch into thoughts."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..vectors import Vectors, spread_of
from .sketcher import Sketcher

CLOSING = 2  # learned vectors after the sketch
VECTORS = 64  # learned in all. They fill the slots from the end, and more slots repeat the first
_MULTIPLIER = 0.2  # with a sketch, the vectors start as words that nearly work, and large steps would lose that


class ProbesProjector(nn.Module):
    """The learned vectors around the sketch also move with the question, by a linear map of its mean state."""

    centre: Tensor
    spread: Tensor

    def __init__(self, in_features: int, out_features: int, sketcher: Sketcher) -> None:
        super().__init__()
        self.in_features, self.sketcher = in_features, sketcher
        self.vectors = Vectors(VECTORS, out_features, _MULTIPLIER if sketcher.fields else 1)
        self.weight = nn.Parameter(torch.zeros(out_features, in_features, dtype=torch.float32))
        self.register_buffer("centre", torch.zeros(in_features, dtype=torch.float32))
        self.register_buffer("spread", torch.ones(in_features, dtype=torch.float32))

    def forward(self, mean: Tensor, sketch: Tensor, count: int) -> Tensor:
        """`[count, hidden]`, from a question's mean state and its sketch's embeddings, which push the first out."""
        shift = self.weight @ ((mean.to(self.centre) - self.centre) / (self.spread * self.in_features))
        learned = self.vectors()[torch.arange(-count, 0).clamp_min(-VECTORS)] + self.vectors.gain * shift
        room = room_for_sketch(count)
        return torch.cat([learned[len(sketch) : room], sketch.to(learned), learned[room:]])

    def standardise(self, means: Sequence[Tensor]) -> None:
        self.centre.copy_(torch.stack(list(means)).mean(0))
        self.spread.copy_(spread_of(torch.stack(list(means))))


def room_for_sketch(count: int) -> int:
    """The tokens of a sketch that fit in so many slots."""
    return count - min(CLOSING, count // 2)
