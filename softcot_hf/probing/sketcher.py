"""From the assistant's reading of a question to a sketch of its reply."""

from collections.abc import Iterable, Sequence
from typing import cast

from torch import Tensor, nn

from .fields import Field, sketch
from .probes import PROBES, Probe, Values
from .reading import Reading, Tokens

FOLDS = 5
# The probes that read each token are fitted on the first rows that fit in these, which bound the fit's time and memory.
MAX_TOKENS, MAX_BYTES = 2**16, 2**30

_Chosen = dict[str, list[list[str]]]  # by probe, the values of each of its fields


class Sketcher(nn.ModuleDict):
    """A probe of each sort that the fields need."""

    def __init__(self, fields: Sequence[Field], width: int) -> None:
        own = {name: [field for field in fields if field.probe == name] for name in PROBES}
        super().__init__({name: PROBES[name](part, width) for name, part in own.items() if part})
        self.fields = fields

    @property
    def probes(self) -> dict[str, Probe]:
        return cast(dict[str, Probe], dict(self.items()))

    def forward(self, reading: Reading) -> str:
        return self._sketch({name: probe(probe.inputs(reading), reading.tokens) for name, probe in self.probes.items()})

    def fit(self, readings: Iterable[Reading], answers: Sequence[Values]) -> dict[str, str]:
        """Fit the probes to rows in a random order.

        A probe is almost always right on its own rows. So each of those questions is also sketched by probes that were
        fitted without it, and training on these sketches meets the mistakes that new questions will bring.

        Returns:
            Those sketches, by question.
        """
        rows: list[Tokens] = []
        inputs: dict[str, list[Tensor]] = {name: [] for name in self}
        tokens = 0
        for reading in readings:
            rows.append(reading.tokens)
            for name, probe in self.probes.items():
                if not probe.reads_tokens or tokens < min(MAX_TOKENS, MAX_BYTES // probe.weight[0].nbytes):
                    inputs[name].append(probe.inputs(reading))
            tokens += len(reading.states)

        folds: dict[str, int] = {}  # a repeated question is in one fold
        fold_of = [folds.setdefault(row.question, len(folds) % FOLDS) for row in rows]
        chosen: list[_Chosen] = [{} for _ in rows]
        for name, probe in self.probes.items():
            own = inputs.pop(name)
            for fold in (*range(FOLDS), None):
                if kept := [number for number in range(len(own)) if fold_of[number] != fold]:
                    probe.fit([own[n] for n in kept], [rows[n] for n in kept], [answers[n] for n in kept])
                for number in (number for number in range(len(own)) if fold_of[number] == fold):
                    chosen[number][name] = probe(own[number], rows[number])
        whole = ((row, own) for row, own in zip(rows, chosen, strict=True) if len(own) == len(self))
        return {row.question: self._sketch(own) for row, own in whole}

    def _sketch(self, chosen: _Chosen) -> str:
        values = {name: iter(own) for name, own in chosen.items()}
        return sketch(self.fields, [next(values[field.probe]) for field in self.fields])
