"""Four sorts of linear probe, and the logistic regression that fits them to any number of rows in bounded memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import IO, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from .fields import Field, Found, Span, copied, list_of, whole_words
from .reading import DEPTHS, NEIGHBOURS, Reading, Tokens

Loss = Callable[[Tensor], Tensor]  # the summed loss, from the scores of a block's inputs

MEMORY_BYTES = 2**30  # for all the inputs. The rest go to disk
ITERATIONS, MAX_PASSES = 60, 75
_WEIGHT_SCALE = 3  # puts the weights' curvature nearer to the bias's, and L-BFGS then needs fewer steps
Findings = list[list[Found]]  # for one question, the values of each of the task's fields
# The penalties and these three were chosen on validation rows of Banking77 and NLU++, and are flat near these values.
_SOME_THRESHOLD = -0.75  # as a logit. F1 is best below a probability of a half
_OUTSIDE_COST, _SWITCH_COST = 1.0, 3.0  # for a token that is in no span, and between two spans that touch
_NO_TARGET = -100  # which `cross_entropy` ignores


@dataclass(frozen=True)
class Block:
    inputs: Callable[[], Tensor]  # [count, features]
    loss: Loss


class Store:
    """Keeps tensors in memory while they fit, and after that in `file`, in half precision."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.bytes = file, 0

    @property
    def uses_disk(self) -> bool:
        return self.bytes > MEMORY_BYTES

    def keep(self, tensor: Tensor) -> Callable[[], Tensor]:
        self.bytes += tensor.nbytes
        if not self.uses_disk:
            return lambda: tensor
        start, shape = self.file.seek(0, 2), tensor.shape
        self.file.write(tensor.half().numpy().tobytes())

        def load() -> Tensor:
            self.file.seek(start)
            return torch.from_numpy(np.fromfile(self.file, np.float16, shape.numel())).float().view(shape)

        return load


def regress(
    blocks: Sequence[Block], weight: Tensor, bias: Tensor, penalty: float, one_pass_done: Callable[[], object]
) -> tuple[Tensor, Tensor]:
    """The weight and bias with the least loss, plus a penalty on how far the weight moves in standardised units."""
    count, sums, squares = 0, torch.zeros(weight.shape[1]).double(), torch.zeros(weight.shape[1]).double()
    for inputs in (block.inputs().double() for block in blocks):
        count, sums, squares = count + len(inputs), sums + inputs.sum(0), squares + inputs.square().sum(0)
    if not count:
        return weight, bias
    centre, variance = (sums / count).float(), (squares / count - (sums / count) ** 2).clamp_min(0).float()
    scale = _WEIGHT_SCALE / ((variance + variance.mean()) / 2 * len(centre)).sqrt().clamp_min(1e-4)
    move, shift = torch.zeros_like(weight), torch.zeros_like(bias)

    def moved() -> tuple[Tensor, Tensor]:
        change = move * scale
        return weight + change, bias + shift - change @ centre

    def one_pass() -> Tensor:
        now_weight, now_bias = moved()
        weight_slope, bias_slope = torch.zeros_like(weight), torch.zeros_like(bias)
        total = penalty / 2 * _WEIGHT_SCALE**2 * move.square().sum().double()
        for block in blocks:
            inputs = block.inputs()
            loss = block.loss(scores := torch.addmm(now_bias, inputs, now_weight.T).requires_grad_())
            (slope,) = torch.autograd.grad(loss, scores)
            weight_slope.addmm_(slope.T, inputs)
            bias_slope += slope.sum(0)
            total += loss.detach()
        move.grad = weight_slope.addr_(bias_slope, centre, alpha=-1).mul_(scale)
        move.grad.add_(move, alpha=penalty * _WEIGHT_SCALE**2)
        shift.grad = bias_slope
        one_pass_done()
        return total

    options = {"max_iter": ITERATIONS, "max_eval": MAX_PASSES, "history_size": 10}
    torch.optim.LBFGS([move, shift], line_search_fn="strong_wolfe", **options).step(one_pass)  # type: ignore[arg-type]
    return moved()


class Probe(nn.Module, ABC):
    """One affine map for all the fields of its sort. It is fitted before training, and then stays as it is."""

    name: ClassVar[str]
    source: ClassVar[str]  # the probe whose `inputs` it reads
    penalty: ClassVar[float] = 0.01
    widths: ClassVar[int] = DEPTHS  # its inputs, in widths of the assistant
    weight: Tensor
    bias: Tensor

    def __init__(self, fields: Sequence[Field], width: int) -> None:
        super().__init__()
        self.fields = {number: field for number, field in enumerate(fields) if field.probe == self.name}
        self.reads_earlier_turns = any(field.reads_earlier_turns for field in fields)
        self.positions = [{value: n for n, value in enumerate(field.values)} for field in self.fields.values()]
        shape = len(self.outputs()), (self.widths + DEPTHS * self.reads_earlier_turns) * width
        self.register_buffer("weight", torch.zeros(shape, dtype=torch.float32))
        self.register_buffer("bias", torch.zeros(shape[0], dtype=torch.float32))

    @abstractmethod
    def outputs(self) -> list[Hashable]:
        """What each of its scores stands for."""

    @abstractmethod
    def loss(self, rows: Sequence[Tokens], gold: Sequence[Findings]) -> Loss:
        """The summed loss, as a function of the scores of these rows' inputs."""

    @abstractmethod
    def choose(self, scores: Tensor, row: Tokens, found: Findings) -> None:
        """Add its fields' values to `found`."""

    @abstractmethod
    def certainty(self, scores: Tensor) -> float:
        """The probability that it gives to all its likeliest choices together."""

    def inputs(self, reading: Reading) -> Tensor:
        """What this probe sees of a question, `[tokens or 1, features]`."""
        own = reading.states if self.widths == DEPTHS else reading.in_context()
        return torch.cat([own, reading.earlier_states()], 1) if self.reads_earlier_turns else own

    def select(self, inputs: Tensor, row: Tokens, found: Findings) -> Tensor:
        """What it scores, from the inputs of its `source` and what the probes before it have found."""
        return inputs

    def forward(self, inputs: Tensor, row: Tokens, found: Findings) -> float:
        """Add its fields' values to `found`, and give its certainty."""
        with torch.autocast(self.weight.device.type, enabled=False):
            scores = self.select(inputs, row, found).to(self.weight) @ self.weight.T + self.bias
        self.choose(scores := scores.float().cpu(), row, found)
        return self.certainty(scores)


class OneProbe(Probe):
    """A softmax over each field's values and none, from the mean of the tokens' states."""

    name = source = "one"

    def outputs(self) -> list[Hashable]:
        return [(field.path, value) for field in self.fields.values() for value in (*field.values, None)]

    def inputs(self, reading: Reading) -> Tensor:
        means = [reading.question_mean()]
        if self.reads_earlier_turns:
            means.append(reading.earlier_states().sum(0) / max(reading.tokens.earlier, 1))
        return torch.cat(means)[None]

    def places(self, found: Findings, field: Field) -> list[tuple[Span | None, bool]]:
        """For each row of the scores, the anchor that it is about, and whether this field applies there."""
        return [(None, True)]

    def loss(self, rows: Sequence[Tokens], gold: Sequence[Findings]) -> Loss:
        targets = []
        for (number, field), positions in zip(self.fields.items(), self.positions, strict=True):
            own = []
            for found in gold:
                chosen = {value.span: positions[value.value] for value in found[number]}
                places = self.places(found, field)
                own += [chosen.get(span, len(positions)) if applies else _NO_TARGET for span, applies in places]
            targets.append(torch.tensor(own, dtype=torch.long))

        def total(scores: Tensor) -> Tensor:
            parts = zip(self._by_field(scores), targets, strict=True)
            return torch.stack([cross_entropy(part, target, reduction="sum") for part, target in parts]).sum()

        return total

    def choose(self, scores: Tensor, row: Tokens, found: Findings) -> None:
        for (number, field), part in zip(self.fields.items(), self._by_field(scores), strict=True):
            for (span, applies), best in zip(self.places(found, field), part.argmax(1).tolist(), strict=True):
                if applies and best < len(field.values):
                    found[number].append(Found(field.values[best], span))

    def certainty(self, scores: Tensor) -> float:
        return prod(map(_likeliest, self._by_field(scores)))

    def _by_field(self, scores: Tensor) -> Sequence[Tensor]:
        return scores.split([len(field.values) + 1 for field in self.fields.values()], 1)


class ItemProbe(OneProbe):
    """The same softmax for each item of a list, from the tokens of the item's anchor."""

    name, source = "item", "span"
    widths = DEPTHS + len(NEIGHBOURS)

    def __init__(self, fields: Sequence[Field], width: int) -> None:
        super().__init__(fields, width)
        self.anchors = {number: list_of(field.path) for number, field in enumerate(fields) if field.is_anchor}

    def select(self, inputs: Tensor, row: Tokens, found: Findings) -> Tensor:
        tokens = [_tokens_in(value.span, row) for number in self.anchors for value in found[number]]
        return torch.cat([inputs[:0], *(inputs[own].sum(0, keepdim=True) / max(len(own), 1) for own in tokens)])

    def places(self, found: Findings, field: Field) -> list[tuple[Span | None, bool]]:
        own = list_of(field.path)
        return [(value.span, items == own) for number, items in self.anchors.items() for value in found[number]]


class SomeProbe(Probe):
    """Whether each value is there. Its score is a soft maximum over the tokens, so one word can be enough."""

    name = source = "some"
    _OFFSET = -5.0  # so that the fit starts from "not there"

    def outputs(self) -> list[Hashable]:
        return [(field.path, value) for field in self.fields.values() for value in field.values]

    def loss(self, rows: Sequence[Tokens], gold: Sequence[Findings]) -> Loss:
        columns = {output: column for column, output in enumerate(self.outputs())}
        there = [
            row * len(columns) + columns[field.path, value.value]
            for row, found in enumerate(gold)
            for number, field in self.fields.items()
            for value in found[number]
        ]
        owners = torch.arange(len(rows)).repeat_interleave(torch.tensor([len(row.places) for row in rows]))

        def total(scores: Tensor) -> Tensor:
            targets = torch.zeros(len(rows), scores.shape[1])
            targets.view(-1)[there] = 1
            spread = owners[:, None].expand_as(scores)
            top = torch.zeros_like(targets).scatter_reduce(0, spread, scores.detach(), "amax", include_self=False)
            sums = torch.zeros_like(targets).index_add(0, owners, (scores - top[owners]).clamp_min(-50).exp())
            return binary_cross_entropy_with_logits(sums.log() + top + self._OFFSET, targets, reduction="sum")

        return total

    def choose(self, scores: Tensor, row: Tokens, found: Findings) -> None:
        there = (scores.logsumexp(0) + self._OFFSET > _SOME_THRESHOLD).split(list(map(len, self.positions)))
        for (number, field), own in zip(self.fields.items(), there, strict=True):
            found[number] += [Found(field.values[index]) for index in own.nonzero()[:, 0].tolist()]

    def certainty(self, scores: Tensor) -> float:
        return float((scores.logsumexp(0) + self._OFFSET).abs().double().sigmoid().prod())


class SpanProbe(Probe):
    """For each token, the field whose value it is part of, or none. If values touch, also whether it starts one."""

    name = source = "span"
    penalty, widths = 0.03, DEPTHS + len(NEIGHBOURS)

    def outputs(self) -> list[Hashable]:
        touch = any(field.touches for field in self.fields.values())
        return [*(field.path for field in self.fields.values()), "outside", *["goes on", "starts"] * touch]

    def loss(self, rows: Sequence[Tokens], gold: Sequence[Findings]) -> Loss:
        outside, tags, starts = len(self.fields), [], []
        for row, found in zip(rows, gold, strict=True):
            own_tags, own_starts = [outside] * len(row.places), [_NO_TARGET] * len(row.places)
            for tag, (number, field) in enumerate(self.fields.items()):
                for value in found[number]:
                    for count, token in enumerate(_tokens_in(value.span, row)):
                        own_tags[token], own_starts[token] = tag, int(count == 0) if field.touches else _NO_TARGET
            tags += own_tags
            starts += own_starts
        targets = torch.tensor(tags), torch.tensor(starts)

        def total(scores: Tensor) -> Tensor:
            parts = zip(scores.tensor_split([outside + 1], 1), targets, strict=True)
            return torch.stack([cross_entropy(part, own, reduction="sum") for part, own in parts if part.numel()]).sum()

        return total

    def choose(self, scores: Tensor, row: Tokens, found: Findings) -> None:
        fields, places = list(self.fields.items()), [place for place in row.places if place]
        scores = scores[[number for number, place in enumerate(row.places) if place]]
        logs = scores[:, : len(fields) + 1].log_softmax(1)
        tags = _likeliest_tags(logs)
        runs: list[list[int]] = []
        for token, tag in enumerate(tags):
            if tag < len(fields):
                starts_anew = fields[tag][1].touches and scores[token, -1] > scores[token, -2]
                if not token or tags[token - 1] != tag or starts_anew:
                    runs.append([])
                runs[-1].append(token)
        weights: dict[int, dict[Span, float]] = {}  # by tag
        for run in runs:
            start, end = whole_words(row.text, (places[run[0]][0], places[run[-1]][1]))
            if start < end:
                spans = weights.setdefault(tag := tags[run[0]], {})
                spans[start, end] = max(float(logs[run, tag].exp().sum()), spans.get((start, end), 0))
        for tag, spans in weights.items():
            number, field = fields[tag]
            kept = list(spans) if None in field.path else [max(spans, key=spans.__getitem__)]
            found[number] += [Found(copied(row.text, span, field.is_number), span) for span in kept]

    def certainty(self, scores: Tensor) -> float:
        return _likeliest(scores[:, : len(self.fields) + 1])


def _likeliest(scores: Tensor) -> float:
    """The probability that each row's likeliest column is the right one."""
    return float(scores.double().softmax(1).amax(1).prod())


def _tokens_in(span: Span | None, row: Tokens) -> list[int]:
    assert span
    return [number for number, place in enumerate(row.places) if place and place[0] < span[1] and span[0] < place[1]]


def _likeliest_tags(logs: Tensor) -> list[int]:
    """Find the likeliest tag of each token, by Viterbi's algorithm. The last tag is "outside"."""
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


PROBES: tuple[type[Probe], ...] = (OneProbe, SomeProbe, SpanProbe, ItemProbe)  # in the order in which they run
