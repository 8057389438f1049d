"""Three sorts of linear probe, which find the values of a task's fields. Each is fitted by logistic regression."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from .fields import Field, Path, locate
from .reading import DEPTHS, NEIGHBOURS, Reading, Tokens

Values = dict[Path, list[str]]  # of one answer
Loss = Callable[[Tensor], Tensor]

# The penalties and these three were chosen on validation rows of Banking77 and NLU++, and are flat near these values.
_SOME_THRESHOLD = -0.75  # as a logit. F1 is best below a probability of a half
_OUTSIDE_COST, _SWITCH_COST = 1.0, 3.0  # for a token that is in no span, and between two spans that touch
_ITERATIONS = 60
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,99})(\.\d{1,99})?", re.ASCII)
_WORD = re.compile(r"[^\W_\u0e00-\U0010ffff]+")  # letters and digits, of the scripts that put spaces between words


class Probe(nn.Module, ABC):
    """One affine map for all the fields of its sort. It is fitted before training, and then stays as it is."""

    penalty: ClassVar[float]
    blocks: ClassVar[int] = DEPTHS  # its inputs, in widths of the assistant
    reads_tokens: ClassVar[bool] = True  # or only their mean
    weight: Tensor
    bias: Tensor

    def __init__(self, fields: Sequence[Field], width: int) -> None:
        super().__init__()
        self.fields, self.sizes = fields, self.outputs(fields)
        self.register_buffer("weight", torch.zeros(sum(self.sizes), self.blocks * width, dtype=torch.float32))
        self.register_buffer("bias", torch.zeros(sum(self.sizes), dtype=torch.float32))

    @staticmethod
    @abstractmethod
    def outputs(fields: Sequence[Field]) -> list[int]:
        """The sizes of the parts of its scores."""

    @abstractmethod
    def inputs(self, reading: Reading) -> Tensor:
        """`[tokens or 1, features]`."""

    @abstractmethod
    def loss(self, rows: Sequence[Tokens], answers: Sequence[Values]) -> Loss:
        """The summed loss, as a function of the scores of these rows' inputs."""

    @abstractmethod
    def choose(self, scores: Tensor, row: Tokens) -> list[list[str]]:
        """Each field's values."""

    def forward(self, inputs: Tensor, row: Tokens) -> list[list[str]]:
        with torch.autocast(self.weight.device.type, enabled=False):
            return self.choose((inputs.to(self.weight) @ self.weight.T + self.bias).float().cpu(), row)

    def fit(self, inputs: Sequence[Tensor], rows: Sequence[Tokens], answers: Sequence[Values]) -> None:
        x, loss = torch.cat(list(inputs)), self.loss(rows, answers)
        centre, variance = x.mean(0), x.var(0, correction=0)
        spread = ((variance + variance.mean()) / 2 * x.shape[1]).sqrt().clamp_min(1e-4)
        x.sub_(centre).div_(spread)
        weight, bias = (torch.zeros(own.shape, requires_grad=True) for own in (self.weight, self.bias))
        optimiser = torch.optim.LBFGS(
            [weight, bias], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
        )

        def step() -> Tensor:
            optimiser.zero_grad()
            # The factor puts the weights' curvature nearer to the bias's, and L-BFGS then needs fewer steps.
            total = loss(x @ (3 * weight).T + bias) + self.penalty / 2 * (3 * weight).square().sum()
            total.backward()
            return total

        optimiser.step(step)
        fitted = 3 * weight.detach() / spread
        self.weight.copy_(fitted)
        self.bias.copy_(bias.detach() - fitted @ centre)


class OneProbe(Probe):
    """A softmax over each field's values and none, from the mean of the tokens' states."""

    penalty, reads_tokens = 0.01, False

    @staticmethod
    def outputs(fields: Sequence[Field]) -> list[int]:
        return [len(field.values) + 1 for field in fields]

    def inputs(self, reading: Reading) -> Tensor:
        return reading.states.mean(0, keepdim=True)

    def loss(self, rows: Sequence[Tokens], answers: Sequence[Values]) -> Loss:
        targets = [
            torch.tensor([next(map(field.values.index, field.held_by(own)), len(field.values)) for own in answers])
            for field in self.fields
        ]

        def total(scores: Tensor) -> Tensor:
            parts = zip(scores.split(self.sizes, 1), targets, strict=True)
            return torch.stack([cross_entropy(part, target, reduction="sum") for part, target in parts]).sum()

        return total

    def choose(self, scores: Tensor, row: Tokens) -> list[list[str]]:
        best = (int(part.argmax()) for part in scores[0].split(self.sizes))
        return [list(field.values[index : index + 1]) for field, index in zip(self.fields, best, strict=True)]


class SomeProbe(Probe):
    """Whether each value is there. Its score is a soft maximum over the tokens, so one word can be enough."""

    penalty = 0.01
    _OFFSET = -5.0  # so that the fit starts from "not there"

    @staticmethod
    def outputs(fields: Sequence[Field]) -> list[int]:
        return [len(field.values) for field in fields]

    def inputs(self, reading: Reading) -> Tensor:
        return reading.states

    def loss(self, rows: Sequence[Tokens], answers: Sequence[Values]) -> Loss:
        held = [[set(field.held_by(own)) for field in self.fields] for own in answers]
        pairs = [(number, value) for number, field in enumerate(self.fields) for value in field.values]
        targets = torch.tensor([[float(value in own[number]) for number, value in pairs] for own in held])
        owners = torch.arange(len(rows)).repeat_interleave(torch.tensor([len(row.ids) for row in rows]))

        def total(scores: Tensor) -> Tensor:
            spread = owners[:, None].expand_as(scores)
            top = torch.zeros_like(targets).scatter_reduce(0, spread, scores.detach(), "amax", include_self=False)
            sums = torch.zeros_like(targets).index_add(0, owners, (scores - top[owners]).clamp_min(-50).exp())
            return binary_cross_entropy_with_logits(sums.log() + top + self._OFFSET, targets, reduction="sum")

        return total

    def choose(self, scores: Tensor, row: Tokens) -> list[list[str]]:
        there = (scores.logsumexp(0) + self._OFFSET > _SOME_THRESHOLD).split(self.sizes)
        return [
            [value for value, found in zip(field.values, own.tolist(), strict=True) if found]
            for field, own in zip(self.fields, there, strict=True)
        ]


class SpanProbe(Probe):
    """For each token, the field whose value it is part of, or none."""

    penalty, blocks = 0.03, DEPTHS + len(NEIGHBOURS)

    @staticmethod
    def outputs(fields: Sequence[Field]) -> list[int]:
        return [len(fields) + 1]

    def inputs(self, reading: Reading) -> Tensor:
        return reading.in_context()

    def loss(self, rows: Sequence[Tokens], answers: Sequence[Values]) -> Loss:
        targets = torch.tensor([tag for pair in zip(rows, answers, strict=True) for tag in self._tags(*pair)])
        return lambda scores: cross_entropy(scores, targets, reduction="sum")

    def choose(self, scores: Tensor, row: Tokens) -> list[list[str]]:
        found: list[list[tuple[float, str]]] = [[] for _ in self.fields]
        inside = [number for number, place in enumerate(row.places) if place]
        logs = scores[inside].log_softmax(1)
        for tag, run in groupby(enumerate(_likeliest_tags(logs)), lambda pair: pair[1]):
            if tag < len(self.fields):
                numbers = [number for number, _ in run]
                places = [place for number in numbers if (place := row.places[inside[number]])]
                if text := _whole_words(row.question, places[0][0], places[-1][1]):
                    is_number = self.fields[tag].is_number and _NUMBER.fullmatch(text)
                    value = text if is_number else json.dumps(text, ensure_ascii=False)
                    found[tag].append((float(logs[numbers, tag].exp().sum()), value))
        return [
            list(dict.fromkeys(value for _, value in (own if None in field.path else sorted(own)[-1:])))
            for field, own in zip(self.fields, found, strict=True)
        ]

    def _tags(self, row: Tokens, answer: Values) -> list[int]:
        spans = [
            (tag, *span)
            for tag, field in enumerate(self.fields)
            for value in field.held_by(answer)
            if (span := locate(value, row.question))
        ]
        return [
            next((tag for tag, start, end in spans if place and place[0] < end and start < place[1]), len(self.fields))
            for place in row.places
        ]


def _likeliest_tags(logs: Tensor) -> list[int]:
    """By Viterbi's algorithm. The last tag is "outside"."""
    count = logs.shape[1]
    moves = torch.zeros(count, count)
    moves[:-1, :-1] = -_SWITCH_COST * (1 - torch.eye(count - 1))
    moves[:, -1] = -_OUTSIDE_COST
    best, came_from = moves[-1].clone(), []
    for number, own in enumerate(logs):
        if number:
            best, previous = (best[:, None] + moves).max(0)
            came_from.append(previous.tolist())
        best = best + own
    backwards = accumulate(reversed(came_from), lambda tag, previous: previous[tag], initial=int(best.argmax()))
    return list(backwards)[: len(logs)][::-1]


def _whole_words(question: str, start: int, end: int) -> str:
    """A span that cuts a word takes the rest of it."""
    for word in _WORD.finditer(question):
        if word.start() < end and start < word.end():
            start, end = min(start, word.start()), max(end, word.end())
    return question[start:end].strip()


PROBES: dict[str, type[Probe]] = {"one": OneProbe, "some": SomeProbe, "span": SpanProbe}
