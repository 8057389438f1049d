"""From the assistant's reading of a question to a sketch of its reply."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from tempfile import TemporaryFile
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .fields import Field
from .linear import MAX_PASSES, PROBES, Block, Findings, Probe, Store, regress
from .reading import Reading, Tokens
from .sketch import AnswerSplitter, sketch

FOLDS = 5
_BLOCK_SIZE = 2**22  # numbers in a block's inputs and scores, which bounds the memory of a step of the fit

_Row = tuple[Tokens, Findings, dict[str, Tensor]]  # with its gold values, and each probe's inputs


class Sketch(NamedTuple):
    text: str
    certainty: float  # the probes' own probability of all their choices, which is not calibrated


@dataclass(frozen=True)
class _Rows:
    """Some rows of one fold."""

    fold: int
    tokens: list[Tokens]
    lengths: dict[str, list[int]]  # by probe, of each row's inputs
    blocks: dict[str, Block]


class Sketcher(nn.ModuleDict):
    """A probe of each sort that the fields need."""

    directions: Tensor | None  # in which the training questions' mean states lie, for `SketchCalibration`

    def __init__(self, fields: Sequence[Field], width: int, directions: int = 0) -> None:
        needed = {field.probe for field in fields}
        super().__init__({probe.name: probe(fields, width) for probe in PROBES if probe.name in needed})
        self.fields = fields
        self.register_buffer("directions", torch.zeros(directions, width, dtype=torch.float32) if directions else None)
        self.register_load_state_dict_pre_hook(_keep_own_weights)

    @property
    def probes(self) -> dict[str, Probe]:
        return cast(dict[str, Probe], dict(self.items()))

    @property
    def has_weights(self) -> bool:
        return any(bool(weight.any()) for weight in self.buffers())

    def forward(self, reading: Reading) -> Sketch:
        return self._sketch(self._inputs(reading), reading.tokens)

    def start_from(self, other: "Sketcher") -> None:
        """Take the weights of each value and span that `other` has too."""
        for name in self.probes.keys() & other.probes.keys():
            probe, old = self.probes[name], other.probes[name]
            rows = {output: row for row, output in enumerate(old.outputs())}
            shared = {row: rows[output] for row, output in enumerate(probe.outputs()) if output in rows}
            features = min(probe.weight.shape[1], old.weight.shape[1])  # those of the earlier turns come last
            probe.weight[list(shared), :features] = old.weight[list(shared.values()), :features]
            probe.bias[list(shared)] = old.bias[list(shared.values())]

    def fit(self, readings: Iterable[Reading], answers: Sequence[Any], progress: bool = False) -> dict[str, Sketch]:
        """Fit the probes to all the rows, which come in a random order. Weights that they have are where they start.

        A probe is almost always right on its own rows. So each of those questions is also sketched by probes that were
        fitted without it, and training on these sketches meets the mistakes that new questions will bring. Of rows too
        many for memory, one fifth is sketched so.

        Returns:
            Those sketches, by the text that was read.
        """
        bar: dict[str, Any] = {"disable": not progress, "delay": 2}
        readings = tqdm(readings, "Assistant reading the rows", len(answers), unit="row", **bar)
        starts = {name: (own.weight.cpu().clone(), own.bias.cpu().clone()) for name, own in self.probes.items()}
        unseen: dict[str, Sketch] = {}
        with TemporaryFile() as file:
            store = Store(file)
            parts = list(self._in_blocks(readings, answers, store))
            folds = [*range(1 if store.uses_disk else FOLDS), None]
            with tqdm(None, "Fitting the probes", len(folds) * len(self) * MAX_PASSES, unit="pass", **bar) as passes:
                for fold in folds:
                    for name, probe in self.probes.items():
                        blocks, end = [own.blocks[name] for own in parts if own.fold != fold], passes.n + MAX_PASSES
                        weight, bias = regress(blocks, *starts[name], probe.penalty, passes.update)
                        probe.weight.copy_(weight)
                        probe.bias.copy_(bias)
                        passes.update(end - passes.n)
                    for part in parts:
                        unseen |= self._sketch_again(part) if part.fold == fold else {}
        return unseen

    def _in_blocks(self, readings: Iterable[Reading], answers: Sequence[Any], store: Store) -> Iterator[_Rows]:
        splitter = AnswerSplitter(self.fields)
        folds: dict[str, int] = {}  # a repeated question is in one fold
        waiting: list[list[_Row]] = [[] for _ in range(FOLDS)]
        sizes = [0] * FOLDS
        for reading, answer in zip(readings, answers, strict=True):
            row, inputs = reading.tokens, self._inputs(reading)
            found, fold = splitter.found(row.text, answer), folds.setdefault(row.text, len(folds) % FOLDS)
            inputs = {name: probe.select(inputs[probe.source], row, found) for name, probe in self.probes.items()}
            waiting[fold].append((row, found, inputs))
            sizes[fold] += sum(len(inputs[name]) * sum(probe.weight.shape) for name, probe in self.probes.items())
            if sizes[fold] >= _BLOCK_SIZE:
                yield self._stored(fold, waiting[fold], store)
                waiting[fold], sizes[fold] = [], 0
        yield from (self._stored(fold, rows, store) for fold, rows in enumerate(waiting) if rows)

    def _stored(self, fold: int, rows: list[_Row], store: Store) -> _Rows:
        tokens, gold, inputs = map(list, zip(*rows, strict=True))
        blocks = {
            name: Block(store.keep(torch.cat([own[name] for own in inputs])), probe.loss(tokens, gold))
            for name, probe in self.probes.items()
        }
        return _Rows(fold, tokens, {name: [len(own[name]) for own in inputs] for name in self}, blocks)

    def _sketch_again(self, rows: _Rows) -> dict[str, Sketch]:
        inputs = {name: block.inputs().split(rows.lengths[name]) for name, block in rows.blocks.items()}
        return {
            row.text: self._sketch({name: own[number] for name, own in inputs.items()}, row)
            for number, row in enumerate(rows.tokens)
        }

    def _inputs(self, reading: Reading) -> dict[str, Tensor]:
        return {name: probe.inputs(reading) for name, probe in self.probes.items() if probe.source == name}

    def _sketch(self, inputs: Mapping[str, Tensor], row: Tokens) -> Sketch:
        found: Findings = [[] for _ in self.fields]
        certainty = prod(probe(inputs[probe.source], row, found) for probe in self.probes.values())
        return Sketch(sketch(self.fields, found, row.text), certainty)


def _keep_own_weights(sketcher: Sketcher, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A checkpoint's probes may be for other fields, or the same in another order, and no step changes them."""
    if sketcher.has_weights:
        for name in [name for name in state if name.startswith(prefix)]:
            del state[name]  # `state` is a copy of the caller's
        state |= sketcher.state_dict(prefix=prefix)
