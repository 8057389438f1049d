import csv
import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from conftest import ROOT
from evaluation.test_evaluation import texts
from scipy import stats
from transformers import AutoModel

from softcot_hf import evaluate_model
from softcot_hf.cli.parser import read_yaml
from softcot_hf.data.generated import demo_rows
from softcot_hf.data.tasks import TASKS
from softcot_hf.evaluation.results import ResultFolder
from softcot_hf.experiments.grid import Grid

EXAMPLES = sorted((ROOT / "examples/sweeps").glob("*/*.yaml"))
SPLITS = {"train": slice(4), "test": slice(4, None)}


@pytest.fixture
def sweep(tiny, data, tmp_path):
    """Write a sweep file, and give its command."""

    def write(**changes):
        values = {"backbone": tiny("llama"), "assistant": tiny("qwen2"), "data": {"train": data, "test": "demo"}}
        values |= {
            "train": {"recipe": "gold", "max_steps": 2, "eval_strategy": "no"},
            "eval": {"limit": 3, "max_new_tokens": 4},
        }
        (tmp_path / "grid.yaml").write_text(yaml.safe_dump(values | {"methods": ["softcot"]} | changes))
        return ["sweep", tmp_path / "grid.yaml", "--output-dir", tmp_path / "out"]

    return write


def cells(command):
    return Grid(read_yaml(command[1]), command[3]).cells


def test_a_method_gets_a_cell_only_for_the_settings_that_it_depends_on(sweep):
    methods = dict.fromkeys(["assist-cot", "lora", "prompt-tuning", "mean"]) | {
        "softcot": {"train": {"num_thoughts": 9}}
    }
    found = cells(sweep(assistant=["a/x", "b/x"], num_thoughts=[1, 2, 3], methods=methods))
    expected = {"zero-shot": 1, "lora": 1, "prompt-tuning": 3, "assist-cot": 6, "softcot": 6, "mean": 6}
    assert Counter(cell.method for cell in found) == expected
    trained = {cell.train["output_dir"]: cell.train for cell in found if cell.train}.values()
    assert Counter(train["method"] for train in trained) == {"lora": 1, "prompt-tuning": 3, "softcot": 2}
    assert {cell.method: cell.num_thoughts for cell in cells(sweep(methods=["coconut", "softcot", "few-shot"]))} == {
        **{"zero-shot": None, "few-shot": None, "coconut": 6, "softcot": 4}
    }


@pytest.fixture
def made_up(monkeypatch):
    """For result folders that a test writes, whose settings no run would have."""
    monkeypatch.setattr("softcot_hf.experiments.sweep.check_cells", lambda cells: None)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_sweep_that_differs_from_its_folder_changes_nothing_and_shows_nothing(softcot, refused, sweep, data, tiny):
    def command(train=None, test=None, **changes):
        train = {"recipe": "gold", "max_steps": 2, "eval_strategy": "no", "learning_rate": "1e-3"} | (train or {})
        test = {"limit": 3, "max_new_tokens": 4} | (test or {})
        return sweep(methods=["prompt-tuning"], train=train, eval=test, **changes)

    printed = softcot(*command())
    before = files(folder := command()[3])
    others = {
        "max_steps": {"train": {"max_steps": 4}},
        "learning_rate": {"train": {"learning_rate": None}},
        "validation_rows": {"train": {"validation_rows": 2}},
        "max_new_tokens": {"test": {"max_new_tokens": 5}},
        "data": {"test": {"limit": 4}},
        "backbone": {"backbone": tiny("gpt2"), "data": {"train": data, "test": data}},
    }
    for name, changes in others.items():
        assert name in refused(*command(**changes))
        assert name == "backbone" or name in refused(*command(**changes), "--report-only")
    rows = Path(data).read_text()
    Path(data).write_text(rows + json.dumps(demo_rows("train")[30]) + "\n")
    assert "data was" in refused(*command()) and "data was" in refused(*command(), "--report-only")
    assert files(folder) == before
    Path(data).write_text(rows)
    assert softcot(*command()) == printed and files(folder) == before


def test_a_setting_that_is_deleted_from_the_file_is_refused_as_a_changed_one_is(softcot, refused, sweep):
    def command(without=None):
        train = {"recipe": "gold", "lora_rank": 2, "system_prompt": "Add.", "max_steps": 1, "eval_strategy": "no"}
        test = {"limit": 1, "max_new_tokens": 2, "repetition_penalty": 1.5, "batch_size": 3}
        train, test = ({name: value for name, value in own.items() if name != without} for own in (train, test))
        return sweep(methods=["lora"], train=train, eval=test)

    printed = softcot(*command())
    before = files(folder := command()[3])
    for name in ("lora_rank", "recipe", "system_prompt", "repetition_penalty"):
        assert f"{name} was" in refused(*command(name)) and f"{name} was" in refused(*command(name), "--report-only")
    assert softcot(*command("batch_size")) == printed and files(folder) == before
    for path in (cells(command())[1].model, cells(command())[1].results.path):  # the run is then free to differ
        shutil.rmtree(path)
    softcot(*command("lora_rank"))
    assert json.loads(Path(cells(command())[1].model, "config.json").read_text())["lora_rank"] == 16


def test_the_table_and_its_json_carry_the_warnings(softcot, sweep, data, tmp_path):
    rows = [*demo_rows("train")[:2], {"question": "Why? " * 400, "answer": "4"}]
    (test := tmp_path / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    methods = {"prompt-tuning": {"train": {"instruction": "Think."}}}
    printed = softcot(*sweep(methods=methods, data={"train": data, "test": str(test)}))
    for text in (" ".join(printed.split()), *((tmp_path / f"out/grid.{end}").read_text() for end in ("md", "json"))):
        assert "2 of 3 test questions occur in the training data. (In prompt-tuning.)" in text
        assert "different instructions" in text and "1 of 3 questions are too long for zero-shot" in text


def test_a_cell_that_diverged_is_measured_and_named(softcot, sweep):
    train = {"recipe": "gold", "max_steps": 30, "eval_strategy": "no", "learning_rate": 1e38}
    test = {"limit": 2, "max_new_tokens": 2, "min_confidence": 0.5}
    softcot(*(command := sweep(methods=["lora"], train=train, eval=test, num_chains=2)))
    figures = json.loads((command[3] / "grid.json").read_text())
    assert [point["reply_tokens"] for point in figures["points"]] == [4, 4]  # neither can stop when sure
    assert cells(command)[1].model in figures["warnings"][-1]


def test_a_baseline_that_was_never_asked_has_no_score_and_rewards_are_no_percentages(softcot, sweep, made_up):
    zero_shot, own = cells(command := sweep())
    finish(zero_shot, "abcdefgh", [("a", 0)], scorer="paid")
    zero_shot.results.revise(lambda sample: sample | {"chains": [], "too_long": True})
    finish(own, "abcdefgh", [("a", -2.5)], scorer="paid")
    printed, points = measured(softcot, command)
    assert [(point["accuracy"], point["against_zero_shot"]) for point in points] == [(None, None), (-2.5, None)]
    assert " no score " in printed and " -2.5 (-2.5 to " in printed and "per cent" not in printed


@pytest.mark.slow
def test_a_killed_sweep_goes_on_and_gives_what_the_commands_give(softcot, sweep, tiny, tmp_path, monkeypatch):
    command = sweep(assistant=[tiny("qwen2"), tiny("gpt2")], num_thoughts=[1, 2], methods=["softcot", "assist-cot"])
    append, written = ResultFolder.append, []

    def dying(folder, sample):
        written.append(sample)
        if len(written) == 8:
            raise KeyboardInterrupt
        append(folder, sample)

    monkeypatch.setattr(ResultFolder, "append", dying)
    with pytest.raises(SystemExit):
        softcot(*command)
    assert "7 of 9 cells are unfinished" in " ".join(softcot(*command, "--report-only").split())
    printed = softcot(*command)
    assert len(written) == 9 * 3 + 1 and printed.count("\ndemo ") == 9 and "unfinished" not in printed
    assert {path.name for path in command[3].glob("*.png")} == {"grid-num-thoughts.png", "grid-assistant.png"}

    cell = next(c for c in cells(command) if (c.method, c.assistant, c.num_thoughts) == ("softcot", tiny("gpt2"), 2))
    model = AutoModel.from_pretrained(cell.train["output_dir"])
    assert (model.config.assistant_name_or_path, model.config.num_thoughts) == (tiny("gpt2"), 2)
    evaluate_model(model, "demo", tmp_path / "alone", limit=3, max_new_tokens=4)
    assert texts(cell.results.path, "softcot") == texts(tmp_path / "alone", "softcot")


def test_a_model_that_is_worse_than_zero_shot_is_kept_and_measured(softcot, sweep, harmful, data, tmp_path):
    train = {"scorer": f"{tmp_path / 'rules.py'}:as_bare", "max_steps": 2, "validation_rows": 12, "max_new_tokens": 4}
    command = sweep(data={"train": data, "test": data}, train=train, eval={"max_new_tokens": 4})
    softcot(*command)
    config = json.loads(Path(cells(command)[1].train["output_dir"], "config.json").read_text())
    assert "softcot is worse than zero-shot" in " ".join(config["training"]["validation"])
    assert json.loads((command[3] / "grid.json").read_text())["points"][1]["against_zero_shot"]["verdict"] == "worse"


def test_each_vote_is_of_the_first_chains_and_stands_beside_its_published_figure(
    softcot, sweep, tiny, tmp_path, made_up
):
    header = "Published figures\nBackbone;Assistant;Method;Task;Chains;Accuracy"
    (tmp_path / "paper.csv").write_text(f"{header}\n{tiny('llama')};{tiny('qwen2')};softcot;demo;3;12.34\n")
    command = sweep(num_chains=[1, 3], published="paper.csv")
    answers = {"zero-shot": [["1", "2", "2"]] * 8, "softcot": [["2", "1.0", "1"]] * 7 + [["1", None, None]]}
    for cell in cells(command):
        cell.results.path.mkdir(parents=True)
        folder = cell.results
        folder.claim({"methods": [cell.method], "seeds": [0], "questions": 8, "num_chains": 3, "data": "d"}, {})
        for i, own in enumerate(answers[cell.method]):
            sample = {"method": cell.method, "seed": 0, "id": str(i), "gold": "1", "kind": "number", "answer": None}
            folder.append(sample | {"correct": False, "chains": [{"answer": a, "truncated": False} for a in own]})
    printed = softcot(*command, "--report-only")
    points = json.loads((tmp_path / "out/grid.json").read_text())["points"]
    assert [point["accuracy"] for point in points] == [1, 0, 1 / 8, 1]
    assert [point["against_zero_shot"]["difference"] for point in points[2:]] == [-7 / 8, 1]
    assert points[3]["interval"] == pytest.approx([8 / (8 + stats.norm.ppf(0.975) ** 2), 1])
    (line,) = (line for line in printed.splitlines() if "12.34" in line)
    assert "100.0 (67.6 to 100.0)" in line and "↑" in line and (tmp_path / "out/grid-num-chains.png").exists()


def finish(cell, questions, chains, **settings):
    """Give each question these chains, as (answer, score)."""
    cell.results.path.mkdir(parents=True)
    folder = cell.results
    shared = {"methods": [cell.method], "seeds": [0], "questions": len(questions), "num_chains": len(chains)}
    folder.claim(shared | {"data": str(questions)} | settings, {})
    for i, question in enumerate(questions):
        sample = {"method": cell.method, "seed": 0, "id": str(i), "question": question, "gold": "", "kind": "text"}
        stored = [{"answer": answer, "score": score, "truncated": False} for answer, score in chains]
        folder.append(sample | {"answer": None, "correct": False, "chains": stored})


def measured(softcot, command):
    printed = " ".join(softcot(*command, "--report-only").split())
    return printed, json.loads((command[3] / "grid.json").read_text())["points"]


def test_votes_take_the_stored_scores_a_repeat_counts_once_and_all_comparisons_are_corrected_for(
    softcot, sweep, made_up
):
    command = sweep(num_chains=[1, 3], methods=["softcot", "few-shot"])
    chains = {"zero-shot": [("a", 0.0)] * 3, "softcot": [("a", 0.25), ("b", 0.5), ("b", 0.5)]}
    for cell in cells(command):
        finish(cell, list("abcdefg") * 3, chains.get(cell.method, chains["zero-shot"]), scorer="passes")
    printed, points = measured(softcot, command)
    own = [point for point in points if point["method"] == "softcot"]
    assert [(point["accuracy"], point["questions"], point["repeats"]) for point in own] == [(0.25, 7, 14), (0.5, 7, 14)]
    assert points[0]["interval"] == pytest.approx(stats.binomtest(0, 7).proportion_ci(method="wilson"))
    assert own[0]["against_zero_shot"]["p_value"] == 4 * 2 / 2**7 and printed.count("↑") == 1  # in the legend
    assert "corrected for 4 comparisons" in printed and "Score in per cent" in printed and "one seed" in printed


@pytest.mark.parametrize(
    ("questions", "settings", "note"),
    [
        ("abcdef", {}, "paired on 4 questions"),
        ("xyz", {}, "not paired: no question has a score from both"),
        ("abcd", {"scorer": "passes"}, "not paired: scored as text, and zero-shot as passes"),
        ("", {}, "not paired: zero-shot is unfinished"),
    ],
)
def test_a_cell_is_paired_on_the_questions_in_common_or_says_why_not(
    softcot, sweep, made_up, questions, settings, note
):
    zero_shot, own = cells(command := sweep())
    finish(zero_shot, questions, [("a", 0)], **settings)
    finish(own, "dcba", [("a", 1)])
    printed, points = measured(softcot, command)
    assert note in printed and bool(points[-1]["against_zero_shot"]) == note.startswith("paired")


@pytest.mark.parametrize("name", ["grid.json", "grid.md", "grid-num-chains.png"])
def test_a_users_own_file_is_refused_before_any_cell_runs(refused, sweep, tmp_path, name):
    (tmp_path / name).write_text(mine := '[{"question": "1 + 1?", "answer": "2"}]')
    command = sweep(num_chains=[1, 2])
    assert f"{name} would be replaced" in refused(*command[:3], tmp_path)
    assert (tmp_path / name).read_text() == mine and not (tmp_path / "results").exists()


def test_its_own_files_are_replaced_but_not_with_a_users_notes(softcot, refused, sweep, made_up):
    command = sweep(num_chains=[1, 2])
    for cell in cells(command):
        finish(cell, "ab", [("a", 1)] * 2)
    _, points = measured(softcot, command)
    table = command[3] / "grid.md"
    assert measured(softcot, command)[1] == points
    table.write_bytes(table.read_bytes() + b"My notes.\n")
    assert "grid.md would be replaced" in refused(*command, "--report-only")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "lora"}, "has 'method'"),
        ({"methods": ["best"]}, "has 'best'"),
        ({"num_thoughts": [4, "many"]}, "num_thoughts must be"),
        ({"assistant": None}, "softcot needs an assistant"),
        ({"methods": ["untuned"]}, "untuned takes the prompt of the first trained method"),
        ({"data": "rows.jsonl"}, "softcot needs training data"),
        ({"data": {"train": "demo", "test": ["demo", "absent.csv"]}}, "There is no file"),
        ({"eval": {"num_chains": 3}}, "eval cannot hold num_chains"),
        ({"methods": {"lora": {"train": {"rank": 4}}}}, "has 'rank'"),
        ({"train": {"max_steps": "few"}}, "grid.yaml: argument --max_steps/--max-steps: invalid int value"),
        ({"eval": {"breakdown": True}}, "eval cannot hold breakdown"),
        ({"num_thoughts": list(range(1, 300)), "assistant": list(map(str, range(300)))}, "more than 1,000 rows"),
        ({"num_chains": 10**9}, "num_chains"),
        ({"published": "absent.csv"}, "absent.csv"),
    ],
)
def test_a_mistake_shows_before_any_cell_runs(refused, sweep, tmp_path, changes, message):
    assert message in refused(*sweep(**changes)) and not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def stand_in_data(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("data"), demo_rows("train")
    sums = [{"question": row["question"], "answer": f"{row['rationale']}\n#### {row['answer']}"} for row in rows[:6]]
    choice = {"question": "Which?", "options": ["A)1", "B)2"], "rationale": "So.", "correct": "A"}
    files = {
        **{f"{task}/{split}.jsonl": sums[at] for task in ("gsm8k", "asdiv-aug") for split, at in SPLITS.items()},
        "gsm8k/train_socratic.jsonl": sums[SPLITS["train"]],
        "aqua/train.json": [choice | {"question": "Which one?"}],
        "aqua/test.json": [choice],
        "strategyqa/strategyqa_train.json": [
            {"question": f"Is {i} odd?", "answer": bool(i % 2), "facts": ["So."]} for i in range(6)
        ],
        "date-understanding/date_understanding.json": [{"input": "When?\n(A) now\n(B) then", "target": "(B)"}],
    }
    for name, records in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_each_shipped_file_runs_unchanged_on_stand_ins(softcot, tiny, stand_in_data, tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)  # a folder here that has a model's name stands in for it
    monkeypatch.setitem(TASKS, "strategyqa", replace(TASKS["strategyqa"], cuts=SPLITS))
    monkeypatch.setattr("softcot_hf.experiments.cells.clear_device_cache", lambda **_: None)  # slower than a tiny cell
    plan = Grid(read_yaml(path), tmp_path)
    for name in {plan.backbone, *(cell.assistant for cell in plan.cells if cell.assistant)}:
        shutil.copytree(tiny("qwen2" if "Qwen" in name else "gpt2" if "gpt2" in name else "llama"), name)
    softcot(
        "sweep",
        path,
        "--output-dir=out",
        "--data-dir",
        stand_in_data,
        "--max-steps=1",
        "--limit=1",
        "--max-new-tokens=2",
    )
    points = json.loads(Path("out", f"{path.stem}.json").read_text())["points"]
    assert len(points) == len(plan.cells) * len(plan.num_chains)
    assert any(point["published"] for point in points) == bool(plan.values.get("published"))
    for config in (json.loads((path / "config.json").read_text()) for path in Path("out/models").iterdir()):
        assert config["training"]["recipe"] == "gold" and not config.get("tune_frame") and not config.get("examples")


@pytest.mark.parametrize("num_examples", [0, 1])
def test_a_trained_method_is_tested_against_the_best_untrained_prompt(softcot, sweep, tmp_path, num_examples):
    train = {"recipe": "gold", "max_steps": 1, "eval_strategy": "no", "num_examples": num_examples}
    printed = softcot(*sweep(assistant=None, methods=["few-shot", "untuned", "prompt-tuning"], train=train))
    points = {point["method"]: point for point in json.loads((tmp_path / "out/grid.json").read_text())["points"]}
    assert ("untuned" in points) == bool(num_examples) and "unfinished" not in printed and "best prompt" in printed
    trained = points.pop("prompt-tuning")
    best = max(point["accuracy"] for point in points.values())
    assert trained["against_best_prompt"]["means"] == [trained["accuracy"], best]
    assert trained["against_best_prompt"]["comparisons"] == 3 and not points["few-shot"]["best_prompt"]


def test_the_papers_files_have_a_cell_for_every_published_figure(tmp_path):
    covered = set()
    for path in EXAMPLES:
        plan = Grid(read_yaml(path), tmp_path)
        for cell in plan.cells if plan.values.get("published") else ():
            covered |= {(plan.backbone, cell.assistant or "", cell.method, cell.task, str(n)) for n in plan.num_chains}
    with (ROOT / "examples/sweeps/paper/published.csv").open() as file:
        _, *rows = csv.reader(file)
    assert len(rows) > 70 and {tuple(row[:5]) for row in rows} <= covered


def test_the_papers_files_sample_and_train_as_the_authors_do(tmp_path):
    paper = [path for path in EXAMPLES if path.parent.name == "paper" and path.stem != "gpt2"]
    cells = [cell for path in paper for cell in Grid(read_yaml(path), tmp_path).cells]
    assert {(cell.eval["top_p"], cell.eval["penalize_prompt"]) for cell in cells} == {(1, False)}
    assert {cell.trained_on for cell in cells if cell.train and cell.task == "gsm8k"} == {"gsm8k-socratic"}
