import json
import re
import shutil
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from softcot_hf.evaluation.results import ResultFolder
from softcot_hf.evaluation.summary import summarise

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
                sample = {"method": method, "seed": seed, "id": str(i), "question": f"{QUESTION} {i}", "gold": "1"}
                folder.append(sample | {"answer": answer, "correct": i < count, "chains": [chain], "seconds": 0.5})
    return folder


@pytest.fixture
def runs(tmp_path):
    results(tmp_path / "runs/a", "first", {"zero-shot": (4, 4), "softcot": (14, 16)})
    results(tmp_path / "runs/b", "x|y$_$.csv", {"zero-shot": (10, 10), "softcot": (9, 9)})
    return tmp_path / "runs"


@pytest.mark.parametrize(
    ("method", "right", "is_explained"), [("untuned", 5, False), ("untuned", 18, True), ("softcot", 5, True)]
)
def test_a_chance_gap_between_untrained_prompts_is_not_explained(tmp_path, method, right, is_explained):
    summary = summarise(results(tmp_path / "a", "t", {"zero-shot": (4, 4), method: (right, right)}, unparsed=True))
    assert any("parsing could explain" in line for line in summary["verdict"]) == is_explained


def test_the_figures_follow_from_the_samples(tmp_path):
    right = {"zero-shot": (4, 4), "softcot": (14, 16), "shuffled": (14, 15)}
    summary = summarise(results(tmp_path / "a", "t", right, unparsed=True))
    expected = {"accuracy": 0.75, "accuracy_sd": 0.005**0.5, "truncated": 0.05, "unparsed": 0.25}
    expected |= {"tokens_per_answer": 9.5, "seconds": 10}
    assert {key: summary["methods"]["softcot"][key] for key in expected} == pytest.approx(expected)
    better, thoughts, correction, parsing = summary["verdict"]
    assert better.startswith("softcot is better than zero-shot (+55.0 points") and "for 3 comparisons" in correction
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


def test_an_unfinished_run_is_shown_as_such(softcot, runs):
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


def answered(path, kind, golds, answers, scores=None, texts=None, **settings):
    """A result folder of one seed. `answers` and `scores` hold a list for each method."""
    folder = results(path, "t", {}, methods=list(answers), seeds=[0], questions=len(golds), **settings)
    for method, own in answers.items():
        for i, (gold, answer) in enumerate(zip(golds, own, strict=True)):
            score = scores[method][i] if scores else float(answer == gold)
            sample = {"method": method, "seed": 0, "id": str(i), "question": texts[i] if texts else f"Q{i}"}
            sample |= {"gold": gold, "kind": kind, "answer": answer, "score": score, "correct": score == 1}
            folder.append(sample | {"chains": [{"text": f"{method} on {i}", "answer": answer, "truncated": False}]})
    return folder


def test_labels_get_macro_f1_and_their_commonest_confusions_as_text(softcot, tmp_path):
    odd = "<i>a|b</i>"
    answers = {"zero-shot": ["bug", "bug", "bug", None], "softcot": [odd, odd, "bug", "bug"]}
    folder = answered(tmp_path / "a", "label", [odd, odd, "bug", "bug"], answers, labels=[odd, "bug"])
    figures = summarise(folder)["methods"]["zero-shot"]
    assert figures["macro_f1"] == pytest.approx((0 + 2 / 5) / 2)
    assert figures["confusions"] == [[odd, "bug", 2], ["bug", None, 1]]
    printed = softcot("report", folder.path)
    assert re.search(r"macro-F1 .*\nzero-shot +25.0 +20.0 ", printed) and re.search(r"bug +\(no label\) +1", printed)
    assert r"| zero-shot | &lt;i&gt;a\|b&lt;/i&gt; | bug | 2 |" in softcot("report", folder.path, "--format=markdown")
    page = (folder.path / "report.html").read_text(encoding="utf-8")
    assert "<td>&lt;i&gt;a|b&lt;/i&gt;</td><td>bug</td><td>2</td>" in page and "macro-F1" in page and "<i>" not in page


def test_json_gets_field_level_f1_beside_exact_match(softcot, tmp_path):
    folder = answered(tmp_path / "a", "json", ['{"a": 1, "b": 2}'], {"zero-shot": ['{"a": 1, "b": 3}']})
    assert re.search(r"accuracy +field F1 .*\nzero-shot +0.0 +50.0 ", softcot("report", folder.path))


def test_a_users_scorer_gives_a_mean_score_and_a_repeat_is_shown_once(softcot, tmp_path):
    scores = {"zero-shot": [0.25, 0.25, 0.5], "softcot": [0.75, 0.75, 0.25]}
    answers = dict.fromkeys(scores, "xyz")
    folder = answered(tmp_path / "a", "text", [""] * 3, answers, scores, ["One?", "one", "Two?"], scorer="<passes>")
    printed = softcot("report", folder.path)
    assert re.search(r"softcot +50.0 +\+12.5 ", printed) and "Score in per cent" in printed
    assert "accuracy" not in printed.lower() and "1 of the 3 questions are repeats" in printed
    page = (folder.path / "report.html").read_text(encoding="utf-8")
    assert "won 1 question " in page and "lost 1 question " in page and "(score 0.75)" in page
    assert "scored by &lt;passes&gt;" in page and "Gold answer" not in page


@pytest.mark.parametrize("name", ["report.html", "accuracy.png", "difference.png"])
def test_a_users_own_file_is_not_replaced(refused, runs, name):
    if name == "accuracy.png":
        Figure().savefig(runs / name)
    else:
        (runs / name).write_text("<!doctype html><title>Mine</title></html>")
    before = (runs / name).read_bytes()
    assert f"{name} would be replaced" in refused("report", runs)
    assert (runs / name).read_bytes() == before and {path.name for path in runs.iterdir()} == {"a", "b", name}


def test_its_own_files_are_replaced_whole_or_not_at_all(softcot, refused, runs, monkeypatch):
    softcot("report", runs)
    page = runs / "report.html"
    softcot("report", runs)
    before = {path: path.read_bytes() for path in runs.glob("*.*")}
    assert b"generator" in before[page] and b"softcot" in before[runs / "accuracy.png"]

    def full_disk(path, _):
        path.write_text("part")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full_disk)
    assert "accuracy.png: No space left on device" in refused("report", runs)
    assert {path: path.read_bytes() for path in runs.glob("*.*")} == before


def test_the_page_and_the_text_lead_with_the_conclusion_which_pairs_few_shot(softcot, tmp_path):
    right = {"zero-shot": (2, 2), "few-shot": (15, 15), "softcot": (16, 16), "mean": (16, 16)}
    folder = results(tmp_path / "a", "t", right)
    paired = summarise(folder)["methods"]["softcot"]["against"]["few-shot"]
    assert (paired["difference"], paired["won"], paired["comparisons"]) == (0.05, 1, 5)
    said = (
        "softcot (80.0%) is better than zero-shot (10.0%), and shows no detectable difference from few-shot (75.0%). "
        "The mean thoughts do no worse, so the assistant may not be needed."
    )
    printed = " ".join(softcot("report", folder.path).split())
    assert printed.startswith(said) and "`softcot export`" in printed
    assert f'</h1>\n<p class="conclusion">{said}</p>' in (folder.path / "report.html").read_text(encoding="utf-8")
    needed = summarise(results(tmp_path / "b", "t", right | {"mean": (2, 2)}))
    assert "export" not in " ".join(needed["verdict"]) and "assistant" not in needed["conclusion"]


def test_each_warning_is_given_once_over_methods_and_folders(softcot, tmp_path):
    for name in "ab":
        right = {"zero-shot": (2, 2), "few-shot": (9, 9), "softcot": (16, 16)}
        results(tmp_path / "runs" / name, name, right, unparsed=True)
    results(tmp_path / "runs/c", "c", {"zero-shot": (2, 2), "softcot": (16, 16)})
    printed = " ".join(softcot("report", tmp_path / "runs").split())
    for text in (printed, (tmp_path / "runs/report.html").read_text(encoding="utf-8")):
        assert text.count("Warning") == 1 and "each of few-shot and softcot: 90.0% of" in text
        assert "(In a and b.)" in text


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"instruction": "Be brief."}, "instructions"),
        ({"system_prompt": "You add."}, "system prompts"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "template variables"),
    ],
)
def test_other_models_with_other_prompts_are_warned_of(softcot, tmp_path, change, words):
    rivals = {"lora": {"instruction": ""} | change, "prompt-tuning": {"instruction": None}}
    folder = results(tmp_path / "a", "t", dict.fromkeys(["softcot", *rivals], (9, 9)), rivals=rivals)
    assert summarise(folder)["verdict"][-1].startswith(f"Warning: lora was trained with other {words} than softcot")
    results(tmp_path / "b", "t", {"softcot": (9, 9)}, method="softcot")
    results(tmp_path / "c", "t", {"softcot": (8, 8)}, method="softcot", **change)
    assert f"had different {words}" in softcot("report", tmp_path / "b", tmp_path / "c")


def test_a_baseline_that_was_never_asked_gives_the_report_no_lead(softcot, tmp_path):
    folder = results(tmp_path / "a", "t", {"zero-shot": (0, 0), "softcot": (20, 20)})
    folder.revise(lambda own: own | {"too_long": True, "chains": []} if own["method"] == "zero-shot" else own)
    printed = softcot("report", folder.path, "--format=markdown")
    assert "| zero-shot | no score |" in printed and "20 of 20 questions are too long for zero-shot" in printed
    for text in (printed, (folder.path / "report.html").read_text(encoding="utf-8")):
        assert "better" not in text and " won " not in text


def test_folders_are_paired_on_the_questions_and_answers_that_they_share(softcot, tmp_path):
    golds, base = ["1"] * 30, ["1"] * 5 + ["2"] * 25
    answered(tmp_path / "runs/a", "number", golds, {"zero-shot": base, "softcot": ["1"] * 22 + ["2"] * 8})
    answered(tmp_path / "runs/b", "number", golds[:20], {"softcot": ["1"] * 9 + ["2"] * 11})
    answered(tmp_path / "runs/other-answers", "number", ["3"] * 30, {"softcot": base})
    answered(tmp_path / "runs/other-scorer", "number", golds, {"softcot": base}, scorer="mine")
    printed = softcot("report", tmp_path / "runs", "--format=markdown")
    rows = [line.strip("| ").split(" | ") for line in printed.splitlines() if re.match(r"\| \S+ \(\w\) ", line)]
    assert [row[:3] + row[5:] for row in rows] == [
        ["softcot (a)", "softcot (b)", "+55.0 ↑", "11", "0", "20"],
        ["softcot (b)", "zero-shot (a)", "+20.0", "4", "0", "20"],
    ]
    assert [row[4] for row in rows] == [f"{2 * 2 * 0.5**won:.3f}" for won in (11, 4)]  # McNemar's, for two pairs
    page = (tmp_path / "runs/report.html").read_text(encoding="utf-8")
    assert '</h1>\n<p class="conclusion">softcot (a) is better than softcot (b)' in page and "Between folders" in page
