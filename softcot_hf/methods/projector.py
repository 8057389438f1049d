"""The projector: one affine map from the assistant's states to the backbone's embeddings. Also learned vectors."""

import torch
from torch import Tensor, nn

# Adam moves each parameter by about the learning rate. At the Trainer's default of 5e-5, this gain makes that a
# quarter of a token embedding's typical entry, whatever the scale of the backbone's embeddings.
_GAIN = 5000.0
_RIDGE = 0.3  # for each state, in units of its variance; the best of 0.1 to 10 on validation rows of ASDiv


def spread_of(states: Tensor) -> Tensor:
    """Of `[samples, ..., width]`. Half the variance is pooled over the width, so no still dimension is blown up."""
    variance = states.float().var(0, correction=0)
    return ((variance + variance.mean(-1, keepdim=True)) / 2).sqrt().clamp_min(1e-6)


class ScaledProjector(nn.Linear):
    """`gain * (weight @ standardised state / width + bias)`: affine, in units that one learning rate suits.

    Raw states are far larger than token embeddings and nearly the same for every question, so a plain `Linear` starts
    with thoughts that the backbone cannot read and learns slowly what sets a question apart.
    """

    centre: Tensor
    spread: Tensor
    gain: Tensor

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, dtype=torch.float32)
        self.register_buffer("centre", torch.zeros(in_features, dtype=torch.float32))
        self.register_buffer("spread", torch.ones(in_features, dtype=torch.float32))
        self.register_buffer("gain", torch.ones((), dtype=torch.float32))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    @torch.no_grad()
    def calibrate(self, states: Tensor, neutral: Tensor, embeddings: Tensor) -> None:
        """Fit the units to sample `states` and token `embeddings`, and start every thought at `neutral`."""
        self.centre.copy_(states.float().mean(0))
        self.spread.copy_(spread_of(states))
        self.gain.copy_(_GAIN * embeddings.float().square().mean().sqrt())
        self.bias.copy_(neutral.to(self.bias) / self.gain)

    @torch.no_grad()
    def regress(self, states: Tensor, thoughts: Tensor) -> None:
        """Become the ridge regression from `states` to `thoughts`, both `[..., slots, width]`."""
        inputs, targets = (states.to(self.centre) - self.centre) / self.spread, thoughts.to(self.gain) / self.gain
        inputs, targets = (part.cpu().reshape(-1, *self.bias.shape[:-1], part.shape[-1]) for part in (inputs, targets))
        x, y = ((part - part.mean(0)).flatten(0, -2) for part in (inputs, targets))
        weight = torch.linalg.solve(x.T @ x + _RIDGE * len(x) * torch.eye(self.in_features), x.T @ y)
        self.weight.copy_(weight.T * self.in_features)
        self.bias.copy_(targets.mean(0) - inputs.mean(0) @ weight)

    def forward(self, states: Tensor) -> Tensor:
        return self.gain * super().forward((states - self.centre) / (self.spread * self.in_features))


class FittedProjector(ScaledProjector):
    """A scaled projector whose centre, spread and bias are each slot's own. More slots than it has repeat them.

    Most of the states' variance is between the placeholders. With that taken out, the weight learns from the question.
    """

    def __init__(self, in_features: int, out_features: int, slots: int) -> None:
        super().__init__(in_features, out_features)
        self.resize(slots)

    def resize(self, slots: int) -> None:
        """Keep the first so many slots, repeated if there are too few."""
        own = [torch.atleast_2d(tensor.detach()) for tensor in (self.centre, self.spread, self.bias)]
        self.centre, self.spread, bias = (tensor[torch.arange(slots) % len(tensor)] for tensor in own)
        self.bias = nn.Parameter(bias)

    @torch.no_grad()
    def calibrate(self, states: Tensor, neutral: Tensor, embeddings: Tensor) -> None:
        super().calibrate(states, neutral, embeddings)
        self.standardise(states.unflatten(0, (-1, len(self.bias))))

    @torch.no_grad()
    def standardise(self, states: Tensor) -> None:
        """From `[questions, slots, width]`."""
        if states.shape[1] != len(self.bias):
            self.resize(states.shape[1])
        self.centre.copy_(states.float().mean(0))
        self.spread.copy_(spread_of(states))

    def forward(self, states: Tensor) -> Tensor:
        slots = torch.arange(states.shape[-2], device=states.device) % len(self.bias)
        standard = (states - self.centre[slots]) / (self.spread[slots] * self.in_features)
        return self.gain * (standard @ self.weight.T + self.bias[slots])


class Vectors(nn.Module):
    """Learned embeddings, `gain * weight`. At a `pace` of 1 they learn as fast as a scaled projector's bias."""

    gain: Tensor

    def __init__(self, count: int, width: int, pace: float = 1) -> None:
        super().__init__()
        self.pace = pace
        self.weight = nn.Parameter(torch.zeros(count, width, dtype=torch.float32))
        self.register_buffer("gain", torch.ones((), dtype=torch.float32))

    @torch.no_grad()
    def calibrate(self, start: Tensor, embeddings: Tensor) -> None:
        """Fit the units to sample token `embeddings`, and begin at `start`."""
        self.gain.copy_(self.pace * _GAIN * embeddings.float().square().mean().sqrt())
        self.weight.copy_(start.to(self.weight) / self.gain)

    def forward(self) -> Tensor:
        return self.gain * self.weight


def build_projector(init: str, in_features: int, out_features: int, slots: int) -> nn.Linear:
    if init == "scaled":
        return ScaledProjector(in_features, out_features)
    if init == "fitted":
        return FittedProjector(in_features, out_features, slots)
    if init == "plain":
        return nn.Linear(in_features, out_features, dtype=torch.float32)
    raise ValueError(f"projector_init must be 'scaled', 'fitted' or 'plain', not {init!r}.")
