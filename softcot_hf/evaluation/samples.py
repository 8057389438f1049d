"""Sampling and marking answers to rows. A launcher's processes share the rows, and store each answer as it finishes."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol

from tqdm.auto import tqdm

from ..data.rows import Row
from ..engine.prompts import Prompt
from ..engine.solver import Solver
from ..engine.voting import Solution
from ..prompting.reader import PromptTooLongError
from ..scoring import Scorer
from ..utils.processes import own_share, process_state
from .results import ResultFolder, Sample


class Prompter(Protocol):
    """Decides each row's prompt."""

    @property
    def seeded(self) -> bool:
        """Whether the seed changes the prompt."""

    def prepare(self, rows: Sequence[Row], batch_size: int | None) -> None:
        """Do in batches the work that would be slow for one row at a time."""

    def prompt(self, row: Row, seed: int) -> Prompt: ...


def store_samples(
    folder: ResultFolder,
    name: str,
    prompter: Prompter,
    solver: Solver,
    scorer_for: Callable[[Row], Scorer],
    rows: Sequence[Row],
    seeds: Sequence[int],
    progress: str | None = None,
    on_answer: Callable[[int], None] | None = None,
) -> None:
    """Answer this process's share of `rows` by the method `name`, and add to `folder` the samples that it lacks.

    `progress` is the label of a progress bar. After each sample, `on_answer` is called with the number that are left.
    """
    share = own_share(rows)
    done = {(sample["seed"], sample["id"]) for sample in folder.samples() if sample["method"] == name}
    missing = {seed: [row for row in share if (seed, row["id"]) not in done] for seed in seeds}
    total, left = len(share) * len(seeds), sum(map(len, missing.values()))
    solve = partial(_solve, prompter, solver, scorer_for)

    if prompter.seeded or solver.settings.do_sample or len(seeds) == 1:
        samples = ((seed, sample) for seed in seeds for sample in solve(missing[seed], seed))
    else:  # every seed would write the same chains, so they are written once
        wanted = {row["id"]: row for seed in seeds for row in missing[seed]}
        stored = {s["id"]: s for s in folder.samples() if s["method"] == name and s["id"] in wanted}
        once = itertools.chain(stored.values(), solve([row for key, row in wanted.items() if key not in stored], 0))
        samples = ((seed, sample) for sample in once for seed in seeds if (seed, sample["id"]) not in done)

    quiet = not (progress and left and process_state().is_main_process)
    with tqdm(desc=progress, total=total, initial=total - left, unit="answer", disable=quiet) as bar:
        for seed, sample in samples:
            folder.append({"method": name, "seed": seed} | sample | {"seed": seed})
            bar.update()
            left -= 1
            if on_answer:
                on_answer(left)


def rescore(folder: ResultFolder, scorer_for: Callable[[Row], Scorer], rows: Sequence[Row]) -> None:
    """Mark the stored chains afresh, since the scorer, or anything that it calls, may have changed.

    `rows` are those of the folder. Call this in one process, before any process adds samples.
    """
    by_id = {row["id"]: row for row in rows}
    folder.revise(lambda sample: _marked(sample, by_id[sample["id"]], scorer_for(by_id[sample["id"]])))


def _solve(
    prompter: Prompter, solver: Solver, scorer_for: Callable[[Row], Scorer], rows: Sequence[Row], seed: int
) -> Iterator[Sample]:
    clock = time.perf_counter()
    prompter.prepare(rows, solver.batch_size)
    jobs, asked = [], []
    for row in rows:
        try:
            jobs.append(solver.job(prompter.prompt(row, seed), (seed, row["id"])))
            asked.append(row)
        except PromptTooLongError:
            yield _sample(row, Solution(None, []), scorer_for(row)) | {
                "prompt_tokens": 0,
                "seconds": 0,
                "too_long": True,
            }
    for index, solution in solver.run(jobs, list(map(scorer_for, asked))):
        # Chains are written together, so each answer is charged the time since the one before it.
        costs = {"prompt_tokens": len(jobs[index].ids), "seconds": round(time.perf_counter() - clock, 4)}
        yield _sample(asked[index], solution, scorer_for(asked[index])) | costs
        clock = time.perf_counter()


def _sample(row: Row, solution: Solution, scorer: Scorer) -> Sample:
    written = [
        {"text": chain.text, "tokens": len(chain.token_ids), "truncated": chain.truncated}
        | ({} if chain.confidence is None else {"confidence": chain.confidence, "weight": chain.weight})
        for chain in solution.chains
    ]
    sample = {
        "id": row["id"],
        "question": row["question"],
        **({"earlier_turns": row["earlier_turns"]} if row.get("earlier_turns") else {}),
        "gold": row["answer"],
        "kind": row["kind"],
        **({} if solution.confidence is None else {"confidence": solution.confidence}),
        "chains": written,
    }
    return _marked(sample, row, scorer)


def _marked(sample: Sample, row: Row, scorer: Scorer) -> Sample:
    """Return the sample with a new answer and score for each chain, and for their vote."""
    chains = sample["chains"]
    marks = scorer.mark([chain["text"] for chain in chains], row) if chains else []
    weights = [chain.get("weight", 1) for chain in chains]
    winner = marks[scorer.vote([mark.answer for mark in marks], weights) or 0] if marks else None
    score = winner.score if winner else 0.0
    return {
        **{name: value for name, value in sample.items() if name != "metric"},
        **({"metric": scorer.metric} if scorer.metric else {}),
        "answer": winner.answer if winner else None,
        "correct": score == 1,
        "score": score,
        "chains": [
            chain | {"answer": mark.answer if mark.parsed else None, "score": mark.score}
            for chain, mark in zip(chains, marks, strict=True)
        ],
    }
