"""Sampling and scoring answers to rows. A launcher's processes share the rows, and store each answer as it finishes."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from tqdm.auto import tqdm

from ..data.rows import Row
from ..engine.solver import Solver
from ..engine.voting import Chain, Solution
from ..prompting.reader import PromptTooLongError
from ..scoring.row_scorers import RowScorers
from ..scoring.scorer import Mark
from ..utils.processes import own_share, process_state
from ..utils.storage import reading
from .baselines import EvaluatedMethod
from .results import SAMPLES_NAME, ResultFolder, Sample


def store_samples(
    folder: ResultFolder,
    name: str,
    method: EvaluatedMethod,
    solver: Solver,
    seeds: Sequence[int],
    progress: str | None = None,
    on_answer: Callable[[int], None] | None = None,
) -> None:
    """Answer this process's share of the method's rows, and add to `folder` the samples that it lacks.

    `progress` is the label of a progress bar. After each sample, `on_answer` is called with the number that are left.
    """
    share = own_share(method.rows)
    done = {(sample["seed"], sample["id"]) for sample in folder.samples() if sample["method"] == name}
    missing = {seed: [row for row in share if (seed, row["id"]) not in done] for seed in seeds}
    total, left = len(share) * len(seeds), sum(map(len, missing.values()))
    solve = partial(_solve, method, solver)

    if method.seeded or solver.settings.do_sample or len(seeds) == 1:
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


def rescore(folder: ResultFolder, scorers: RowScorers, rows: Sequence[Row]) -> None:
    """Score the stored chains again, since the scorer, or anything that it calls, may have changed.

    `rows` are those of the folder. Call this in one process, before any process adds samples.
    """
    by_id = {row["id"]: row for row in rows}

    def scored_again(sample: Sample) -> Sample:
        with reading(f"The sample {sample['id']!r} in {folder.path / SAMPLES_NAME}", "Delete its line."):
            row, texts = by_id[sample["id"]], [chain["text"] for chain in sample["chains"]]
        return _scored(sample, texts, row, scorers)

    folder.revise(scored_again)


def _solve(method: EvaluatedMethod, solver: Solver, rows: Sequence[Row], seed: int) -> Iterator[Sample]:
    clock, scorers = time.perf_counter(), method.scorers
    method.prepare(rows, solver.batch_size)
    jobs, asked = [], []
    for row in rows:
        try:
            jobs.append(solver.job(method.prompt(row, seed), (seed, row["id"])))
            asked.append(row)
        except PromptTooLongError:
            yield _sample(row, Solution(None, []), scorers) | {"prompt_tokens": 0, "seconds": 0, "too_long": True}
    for index, solution in solver.run(jobs, list(map(scorers, asked))):
        # Chains are written together, so an answer's time is the time since the one before it.
        costs = {"prompt_tokens": len(jobs[index].ids), "seconds": round(time.perf_counter() - clock, 4)}
        yield _sample(asked[index], solution, scorers) | costs
        clock = time.perf_counter()


def _sample(row: Row, solution: Solution, scorers: RowScorers) -> Sample:
    sample = {
        "id": row["id"],
        "question": row["question"],
        **({"earlier_turns": row["earlier_turns"]} if row.get("earlier_turns") else {}),
        "gold": row["answer"],
        "kind": row["kind"],
        **({} if solution.confidence is None else {"confidence": solution.confidence}),
        "chains": [_stored(chain, with_ids=bool(scorers.function)) for chain in solution.chains],
    }
    return _scored(sample, [chain.text for chain in solution.chains], row, scorers)


def _stored(chain: Chain, with_ids: bool) -> dict[str, Any]:
    """A reward function may ask for the token ids, so they are kept for when it scores the chain again."""
    return {
        **{"text": chain.text, "tokens": len(chain.token_ids), "truncated": chain.truncated and not chain.error},
        **({"error": chain.error} if chain.error else {}),
        **({"token_ids": chain.token_ids} if with_ids else {}),
        **({} if chain.confidence is None else {"confidence": chain.confidence, "weight": chain.weight}),
    }


def _scored(sample: Sample, texts: list[str], row: Row, scorers: RowScorers) -> Sample:
    """Return the sample with a new answer and score for each chain, and for their vote."""
    chains, scorer = sample["chains"], scorers(row)
    token_ids = [chain["token_ids"] for chain in chains] if all("token_ids" in chain for chain in chains) else None
    results = scorer.mark(texts, row, token_ids) if chains else []
    answers, weights = [result.answer for result in results], [chain.get("weight", 1) for chain in chains]
    winner = results[scorer.vote(answers, weights) or 0] if results else Mark(None, 0.0, False)
    return {
        **{name: value for name, value in sample.items() if name != "metric"},
        **({"metric": scorer.metric} if scorer.metric else {}),
        **{"answer": winner.answer, "correct": winner.correct, "score": winner.score},
        "chains": [
            chain | {"answer": result.answer if result.parsed else None, "score": result.score}
            for chain, result in zip(chains, results, strict=True)
        ],
    }
