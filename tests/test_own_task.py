"""The benchmark of a user's own task: its cells on tiny models, and its table from made-up cells."""

import json
import runpy
import sys

import pytest
from conftest import ROOT

from softcot_hf.data.generated import demo_rows
from softcot_hf.evaluation.results import ResultFolder
from softcot_hf.utils.storage import write_json


@pytest.fixture
def script(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")

    def run(name, *flags):
        monkeypatch.setattr(sys, "argv", [name, *map(str, flags)])
        runpy.run_path(str(ROOT / f"benchmarks/{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_table_takes_the_best_prompt_and_the_rate_that_validates_best(script, tmp_path):
    def cell(name, scores, **facts):
        write_json(tmp_path / "wages" / f"{name}.json", {"commit": "abc", "threads": 2} | facts | {"scores": scores})

    def run(kind, seed, rate, scores, validation="10", **facts):
        facts |= {"kind": kind, "rate": rate, "learning_rate": {"lower": 1, "default": 3, "higher": 9}[rate]}
        name = f"{kind}-seed-{seed}" + f"-{rate}-rate" * (rate != "default")
        cell(name, scores, validation=dict(enumerate(map(int, validation))), **facts)

    (tmp_path / "wages").mkdir()
    for name, scores in {"zero": "0000", "few-0": "1110", "few-1": "0000", "own": "1100"}.items():
        cell(name, scores)
    for seed, scores in enumerate(["1111", "1110"]):
        few = dict.fromkeys(["few-shot", "few-shot, no instruction"], f"few-{seed}")
        run("default", seed, "default", scores, baselines={"zero-shot": "zero", "untuned": "own", **few})
    run("lora", 0, "default", "1111", "11")
    assert "| LoRA, rate chosen | 100.0 (1) |" in script("own_task_table", tmp_path)  # no other rate could win
    run("lora", 0, "default", "1111")
    run("lora", 0, "lower", "1111")
    assert "rate chosen" not in script("own_task_table", tmp_path)
    run("lora", 0, "higher", "1000", "110")
    failed = {"kind": "lora", "rate": "higher", "failure": "Nothing to keep.", "commit": "abc", "threads": 2}
    write_json(tmp_path / "wages/lora-seed-1-higher-rate.json", failed)
    printed = script("own_task_table", tmp_path)
    assert "| few-shot | 37.5 (2) |" in printed and "| the best untrained prompt | 50.0 (2) |" in printed
    assert "| default training | 87.5 (2) |" in printed and "| the best untrained prompt | +37.5 (" in printed
    assert "| LoRA, default rate | 100.0 (1) |" in printed and "| LoRA at 9 | 100.0 |" in printed
    assert "| LoRA, rate chosen | 12.5 (2, 1 with no model) |" in printed


@pytest.mark.slow
def test_each_cell_runs_once_and_its_file_holds_no_row(script, tiny, tmp_path, monkeypatch):
    def briefly(model, data, args, **options):
        """One step of imitation stands in for the minutes."""
        runs.append((model.config.method, args.seed, None if args.has_default_rate else args.learning_rate))
        args.max_steps = 1
        train(model, data, args, recipe="gold", num_examples=1, max_new_tokens=options["max_new_tokens"])

    train, runs = sys.modules["softcot_hf"].train_projector, []
    monkeypatch.setattr("softcot_hf.train_projector", briefly)
    (rows := tmp_path / "rows").mkdir()
    for split in ("train", "test"):
        (rows / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in demo_rows(split)[:20]))
    flags = [
        "--backbone",
        tiny("llama", max_position_embeddings=1024),
        "--assistant",
        tiny("qwen2"),
        "--tasks=gym",
        "--gym-dir",
        rows,
    ]
    flags += ["--results", tmp_path / "results", "--work-dir", tmp_path / "work", "--quantization=none"]
    flags += ["--limit=3", "--max-new-tokens=2", "--seeds", 0, 1]
    script("own_task", *flags, "--cells=default")
    printed = script("own_task", *flags)
    assert [run[:2] for run in runs] == [
        *[("prompt-tuning", 0), ("prompt-tuning", 1), *[("lora", 0)] * 3],
        *[("softcot", 0), ("lora", 1)],
    ]
    assert runs[4][2] == pytest.approx(9 * runs[3][2]) and runs[2][2] is None
    assert all(f"\n| {name} | " in printed for name in ("ratio", "with another question's thoughts", "untuned"))

    results, work = tmp_path / "results/gym", tmp_path / "work/gym"
    cell, stored = json.loads((results / "lora-seed-1.json").read_text()), ResultFolder(work / "lora-seed-1/test")
    assert cell["scores"] == "".join(str(int(s["correct"])) for s in sorted(stored.samples(), key=lambda s: s["id"]))
    assert [len(list(results.glob(f"{name}-*"))) for name in ("zero-shot", "few-shot", "untuned")] == [1, 2, 1]
    assert not any("How many" in path.read_text() for path in results.iterdir())
    monkeypatch.setattr(ResultFolder, "append", None)
    assert printed.endswith(script("own_task", *flags)) and len(runs) == 7
    with pytest.raises(ValueError, match="minutes was 10, now 5"):
        script("own_task", *flags, "--minutes=5")
