"""Result folders: the identity of an evaluation, and the samples that it has finished."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from math import isfinite
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..checkpoints.migrations import methods_to_answer_again, upgrade_result_settings, upgrade_sample
from ..utils.storage import (
    StoredSettings,
    check_types,
    read_json,
    reading,
    refuse_other_settings,
    write_json,
    writing_to,
)

SAMPLES_NAME, SETTINGS_NAME, SUMMARY_NAME = "samples.jsonl", "settings.json", "summary.json"
_SETTING_TYPES = {"methods": list, "seeds": list, "questions": int, "num_chains": int, "scorer": str | None}
_FIELDS = ("method", "seed", "id", "gold", "answer", "correct", "chains")  # that every sample has
_COUNTS = ("tokens", "prompt_tokens", "truncated", "seconds")
_FIELD_TYPES = {  # in a sample or in one of its chains
    **dict.fromkeys(("method", "id", "question", "text"), str),
    **dict.fromkeys(("gold", "answer", "kind"), str | None),
    **dict.fromkeys(("seed", "tokens", "prompt_tokens", "truncated"), int),
    **{"seconds": int | float, "weight": int | float, "chains": list},
}

Sample = dict[str, Any]


class ResultFolder:
    """The settings and the samples of one evaluation. What is read from it has today's form."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._samples = self.path / SAMPLES_NAME

    def header(self) -> dict[str, Any]:
        """`settings`, which decide the results, and `about`, which only describes them."""
        if not (path := self._header_path()):
            raise FileNotFoundError(f"{self.path} has no {SETTINGS_NAME} or {SUMMARY_NAME} from `softcot eval`.")
        content = read_json(path)
        with reading(path):
            settings = StoredSettings(upgrade_result_settings(content["settings"]))
            check_types({"methods": None, "seeds": None, "questions": None} | settings, _SETTING_TYPES)
            settings.path = path
            return {"settings": settings, "about": dict(content["about"])}

    def stored_settings(self) -> dict[str, Any]:
        """The settings of the run in this folder. They are empty if there is no run."""
        return self.header()["settings"] if self._header_path() or self._samples.exists() else {}

    def claim(self, settings: dict[str, Any], about: dict[str, Any]) -> None:
        """Start a run here, or check that the one here is the same."""
        outdated: set[str] = set()
        if stored := self.stored_settings():
            wanted = upgrade_result_settings(settings)
            refuse_other_settings(self.path, stored, wanted, "Choose another --output-dir.")
            if outdated := methods_to_answer_again(stored, wanted, self.samples()):
                self.revise(lambda sample: None if sample["method"] in outdated else sample)
        if outdated or not (self.path / SETTINGS_NAME).exists():
            write_json(self.path / SETTINGS_NAME, {"settings": settings, "about": about})

    def samples(self) -> Iterator[Sample]:
        """The finished samples. A last line with no line break was cut short by a kill."""
        if not self._samples.exists():
            return
        has_any_range = bool(self.stored_settings()["scorer"])
        scores: dict[tuple[str, int, str], float | None] = {}
        with self._samples.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if line.endswith(b"\n") and line.strip():
                    with reading(f"{self._samples}, line {number}", "Delete the line, and run the command again."):
                        sample = _checked(json.loads(line), has_any_range)
                        key = sample["method"], sample["seed"], sample["id"]
                        if scores.setdefault(key, sample["score"]) != sample["score"]:
                            raise ValueError("an earlier line has the same method, seed and id, and another score")
                    yield sample

    def update_about(self, **about: Any) -> None:
        """Change what describes the run."""
        header = self.header()
        if any(header["about"].get(name) != value for name, value in about.items()):
            write_json(self.path / SETTINGS_NAME, header | {"about": header["about"] | about})

    def revise(self, change: Callable[[Sample], Sample | None]) -> None:
        """Change all the samples or, after an error or a kill, none. Nothing may append meanwhile.

        A sample for which `change` gives None is dropped.
        """
        partial, changed = self.path / f".{SAMPLES_NAME}.partial", False
        try:
            with writing_to(self._samples), partial.open("wb") as file:
                for sample in self.samples():
                    revised = change(sample)
                    changed |= revised != sample
                    if revised is not None:
                        file.write(json.dumps(revised).encode() + b"\n")
            if changed:
                write_json(self.path / SETTINGS_NAME, self.header())  # which may have been in the summary alone
                (self.path / SUMMARY_NAME).unlink(missing_ok=True)
                partial.replace(self._samples)
        finally:
            partial.unlink(missing_ok=True)

    def append(self, sample: Sample) -> None:
        """Safe from several processes at once."""
        with writing_to(self._samples), FileLock(self.path / ".append.lock"), self._samples.open("a+b") as file:
            if file.tell():
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":  # drop the line that a kill cut short
                    file.seek(0)
                    file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
            file.write(json.dumps(sample).encode() + b"\n")

    def _header_path(self) -> Path | None:
        return next((path for name in (SETTINGS_NAME, SUMMARY_NAME) if (path := self.path / name).exists()), None)


def _checked(sample: Sample, has_any_range: bool) -> Sample:
    """A stored sample in today's form. Only the user's function may give a score outside 0 to 1."""
    sample = upgrade_sample(sample | {name: sample[name] for name in _FIELDS})
    for part in (sample, *sample["chains"]):
        check_types(part, _FIELD_TYPES)
        if not all(0 <= part.get(name, 0) <= sys.maxsize for name in _COUNTS):
            raise ValueError("a count or a time is out of range")
        score, confidence = part.get("score") or 0, part.get("confidence") or 0
        if not (isfinite(score) if has_any_range else 0 <= score <= 1) or not 0 <= confidence <= 1:
            raise ValueError(f"its score is {score}, and its confidence {confidence}")
    return sample
