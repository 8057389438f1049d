"""The paper's step 2: the projector, which turns each of the assistant's states into a thought."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .vectors import spread_of

_RIDGE = 0.3  # for each state, in units of its variance; the best of 0.1 to 10 on validation rows of ASDiv


class AffineProjector(nn.Module):
    """One affine map. The three built-in projectors all compute `forward`, and differ only in their units."""

    bias: Tensor
    centre: Tensor
    spread: Tensor
    gain: Tensor
    has_units = True  # whether `centre`, `spread` and `gain` are fitted and stored

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.divisor = in_features if self.has_units else 1
        layer = nn.Linear(in_features, out_features, dtype=torch.float32)
        self.weight, self.bias = layer.weight, layer.bias
        for name, start in {"centre": [0] * in_features, "spread": [1] * in_features, "gain": 1}.items():
            self.register_buffer(name, torch.tensor(start, dtype=torch.float32), persistent=self.has_units)

    def forward(self, states: Tensor) -> Tensor:
        """Step 2: `[..., slots, assistant hidden]` to `[..., slots, backbone hidden]`."""
        centre, spread, bias = self.centre, self.spread, self.bias
        if bias.ndim == 2:  # a fitted projector has a row of each for every slot, and more slots repeat them
            slots = torch.arange(states.shape[-2], device=states.device) % len(bias)
            centre, spread, bias = centre[slots], spread[slots], bias[slots]
        return self.gain * (linear((states - centre) / (spread * self.divisor), self.weight) + bias)


class PlainProjector(AffineProjector):
    """The paper's projector, which is a `Linear`."""

    has_units = False


class ScaledProjector(AffineProjector):
    """The same map, in units that one learning rate suits.

    Raw states are far larger than token embeddings and nearly the same for every question, so a plain `Linear` starts
    with thoughts that the backbone cannot read, and learns slowly what sets a question apart.
    """

    def calibrate(self, states: Tensor, thoughts: Tensor, gain: Tensor) -> None:
        """Fit the units to these states and this `gain`, and start as `thoughts`, `[slots, hidden]`."""
        self.standardise(states)
        self.gain.copy_(gain)
        self.weight.zero_()
        self.bias.copy_((thoughts if self.bias.ndim == 2 else thoughts.mean(0)).to(self.bias) / self.gain)

    def standardise(self, states: Tensor) -> None:
        samples = states.reshape(-1, *self.centre.shape)
        self.centre.copy_(samples.mean(0))
        self.spread.copy_(spread_of(samples))

    def regress(self, states: Tensor, thoughts: Tensor) -> None:
        """Become the ridge regression from `states` to `thoughts`, both `[..., slots, width]`."""
        inputs, targets = (states - self.centre) / self.spread, thoughts.to(self.gain) / self.gain
        inputs, targets = (part.cpu().reshape(-1, *self.bias.shape[:-1], part.shape[-1]) for part in (inputs, targets))
        x, y = ((part - part.mean(0)).flatten(0, -2) for part in (inputs, targets))
        weight = torch.linalg.solve(x.T @ x + _RIDGE * len(x) * torch.eye(self.in_features), x.T @ y)
        self.weight.copy_(weight.T * self.in_features)
        self.bias.copy_(targets.mean(0) - inputs.mean(0) @ weight)


class FittedProjector(ScaledProjector):
    """A scaled projector whose centre, spread and bias are each slot's own.

    Most of the states' variance is between the placeholders. With that taken out, the weight learns from the question.
    """

    def __init__(self, in_features: int, out_features: int, slots: int) -> None:
        super().__init__(in_features, out_features)
        self.centre, self.spread = self.centre.repeat(slots, 1), self.spread.repeat(slots, 1)
        self.bias = nn.Parameter(self.bias.detach().repeat(slots, 1))


PROJECTORS: dict[str, type[nn.Module]] = {"scaled": ScaledProjector, "fitted": FittedProjector, "plain": PlainProjector}
