import json
import re
import shutil

import pytest

from softcot_hf.evaluation.summary import summarise
from softcot_hf.results import ResultFolder

QUESTION = "<script>alert(1)</script> *Which* one?"


def results(path, task, right, unparsed=False, **more):
    """A result folder of 20 questions, in which each method and seed gets the first so many right."""
    settings = {"task": task, "split": "test", "questions": 20, "data": task, "methods": list(right), "seeds": [1, 2]}
    settings |= {"backbone_name_or_path": "b", "instruction": "", "dtype": "float32", "num_thoughts": 4}
    settings |= {"num_chains": 1, "max_new_tokens": 9, "do_sample": False, **more}
    path.mkdir(parents=True)
    folder = ResultFolder(path)
    folder.claim(settings, {"model": None, "leaked": 0})
    for method, counts in right.items():
        for seed, count in zip((1, 2), counts, strict=True):
            for i in range(20):
                answer = "1" if i < count else None if unparsed else "2"
                chain = {"text": f"{method} on <b>{i}</b>.", "answer": answer, "tokens": i, "truncated": i == 0}
                sample = {"method": method, "seed": seed, "id": str(i), "question": QUESTION, "gold": "1"}
                folder.append(sample | {"answer": answer, "correct": i < count, "chains": [chain], "seconds": 0.5})
    return folder


@pytest.fixture
def runs(tmp_path):
    results(tmp_path / "runs/a", "first", {"zero-shot": (4, 4), "softcot": (14, 16)})
    results(tmp_path / "runs/b", "x|y$_$.csv", {"zero-shot": (10, 10), "softcot": (9, 9)})
    return tmp_path / "runs"


def test_the_figures_follow_from_the_samples(tmp_path):
    right = {"zero-shot": (4, 4), "softcot": (14, 16), "shuffled": (14, 15)}
    summary = summarise(results(tmp_path / "a", "t", right, unparsed=True))
    expected = {"accuracy": 0.75, "accuracy_sd": 0.005**0.5, "truncated": 0.05, "unparsed": 0.25}
    expected |= {"tokens_per_answer": 9.5, "seconds": 10}
    assert {key: summary["methods"]["softcot"][key] for key in expected} == pytest.approx(expected)
    better, parsing, thoughts = summary["verdict"]
    assert better.startswith("softcot is better than zero-shot (+55.0 points")
    assert "parsing could explain" in parsing and thoughts.startswith("No sign that the thoughts depend")


def test_the_table_is_methods_by_tasks(softcot, runs):
    assert softcot("report", runs, "--format=markdown").splitlines()[:4] == [
        r"| method | first | x\|y\$\_\$.csv | mean |",
        "|---|---|---|---|",
        "| zero-shot | 20.0 ± 0.0 | 50.0 ± 0.0 | 35.0 |",
        "| softcot | 75.0 ± 7.1 ↑ | 45.0 ± 0.0 | 60.0 |",
    ]
    assert re.search(r"softcot +75.0 ± 7.1 +\+55.0 ", softcot("report", runs / "a"))
    assert (runs / "accuracy.png").read_bytes().startswith(b"\x89PNG") and (runs / "difference.png").exists()


def test_the_page_stands_alone_and_shows_wins_and_losses_as_text(softcot, runs):
    softcot("report", runs)
    page = (runs / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page and "&lt;script&gt;alert(1)" in page
    assert {source[:14] for source in re.findall(r'(?:src|href)="([^#"][^"]*)', page)} == {"data:image/png"}
    shown = [int(number) for number in re.findall(r"softcot on &lt;b&gt;(\d+)", page)]
    assert shown == [*range(4, 16), 9]


def test_an_unfinished_run_is_marked(softcot, runs):
    path = runs / "a/samples.jsonl"
    path.write_bytes(path.read_bytes()[:-2000])
    printed = softcot("report", runs / "a")
    assert re.search(r"softcot .* \?\n", printed) and "this run is unfinished" in printed


def test_results_go_into_the_card_once_and_only_for_their_own_projector(softcot, refused, saved, runs, tmp_path):
    model, out = shutil.copytree(saved, tmp_path / "model"), tmp_path / "out"
    softcot("eval", model, "--data=demo", "--limit=2", "--max-new-tokens=2", "--output-dir", out)
    for _ in range(2):
        softcot("report", out, "--card", model)
    card = (model / "README.md").read_text(encoding="utf-8")
    assert card.count("| method | demo |") == card.count("# SoftCoT projector") == 1
    other = results(tmp_path / "other", "t", {"softcot": (1, 1)}, projector="0")
    assert "another projector" in refused("report", other.path, "--card", model)


def test_a_newer_or_damaged_folder_is_refused(refused, runs, tmp_path):
    assert "has no settings.json" in refused("report", tmp_path / "nothing")
    settings = runs / "a/settings.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"format_version": 2}))
    assert "format_version 2" in refused("report", runs / "a")
    (runs / "b/samples.jsonl").write_text("{\n")
    assert "line 1 is damaged" in refused("report", runs / "b")
