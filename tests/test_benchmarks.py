"""The benchmarks' peers do the same work as the library. No time is checked."""

import json
import re
import runpy

import pytest
from conftest import ROOT

from softcot_hf.data.generated import ticket_rows
from softcot_hf.evaluation.results import ResultFolder
from softcot_hf.scoring import make_scorer

pytestmark = pytest.mark.slow


def test_the_decoding_peers_write_the_same_chains(python, saved):
    flags = ["--model", saved, "--data=demo", "--questions=8", "--tokens=4", "--every=2"]
    printed = python(ROOT / "benchmarks/decoding.py", *flags)
    assert printed.count("8 of 8 chains identical") == 3 and "4 questions (4 identical)" in printed


def test_the_plain_loop_has_the_same_loss(python, saved):
    printed = python(ROOT / "benchmarks/training.py", "--model", saved, "--data=demo", "--rows=16")
    ours, plain = map(float, re.findall(r"3 epochs: .* loss (.*)", printed))
    assert ours == pytest.approx(plain, rel=1e-3)


def test_two_result_folders_are_paired_by_question(python, tmp_path):
    def folder(name, method, scores):
        results = ResultFolder(tmp_path / name)
        results.path.mkdir()
        results.claim({"data": name, "methods": [method], "seeds": [0], "questions": len(scores)}, {})
        for number, (question, correct) in enumerate(scores.items()):
            sample = {"method": method, "seed": 0, "gold": "1", "answer": str(int(correct)), "chains": []}
            results.append(sample | {"id": str(number), "question": question, "correct": correct})
        return results.path

    ours = folder("ours", "softcot", {"a": True, "b": True, "c": False, "d": True, "only ours": True})
    theirs = folder("theirs", "zero-shot", {"d": False, "c": True, "b": False, "a": True})
    printed = python(ROOT / "benchmarks/compare.py", ours, theirs)
    assert "+25.0 points" in printed and "won 2, lost 1 of 4" in printed


def test_the_gpu_check_prints_its_whole_table_from_tiny_models_on_a_cpu(python):
    printed = python(ROOT / "benchmarks/gpu.py", "--tiny", "--no-tests")
    assert (
        len(re.findall(r"^\| [\w ,]+ \| [\d,.]+ (?:tokens/s|s)", printed, re.MULTILINE)) == 6
        and "Failed" not in printed
    )
    ours, plain = map(float, re.findall(r"epochs: .* loss (.*)", printed)[-2:])
    assert ours == pytest.approx(plain, rel=1e-3)


def test_the_int8_benchmark_compares_with_fp32(python, saved):
    flags = ["--model", saved, "--data=demo", "--questions=8", "--singles=1", "--scored=4", "--tokens=4"]
    printed = python(ROOT / "benchmarks/int8.py", *flags)
    assert "float32: drafts changed 0 replies" in printed and re.search(r"int8: [\d.]+% of \d+ tokens", printed)


def test_the_sketch_benchmark_scores_each_baseline_on_the_same_questions(python, tiny, encoder, tmp_path):
    (folder := tmp_path / "nlupp/hotels").mkdir(parents=True)
    for fold in range(20):
        rows = [(ticket["question"], json.loads(ticket["answer"])) for ticket in ticket_rows("train")[3 * fold :][:3]]
        slots = [{"order": {"text": answer["order"]}} if answer["order"] else {} for _, answer in rows]
        rows = [
            {"text": text, "intents": [own["queue"]], "slots": s} for (text, own), s in zip(rows, slots, strict=True)
        ]
        (folder / f"fold{fold}.json").write_text(json.dumps(rows))
    flags = ["--backbone", tiny("llama", max_position_embeddings=2048), "--assistant", encoder(), "--data-dir=."]
    flags += ["--output-dir=out", "--tasks=nlupp-hotels", "--tokens=2", "--examples=2", "--long-minutes=0.01"]
    printed = python(ROOT / "benchmarks/sketches.py", *flags)
    sketches = json.loads((tmp_path / "out/nlupp-hotels/test-12/probes.json").read_text())["answers"]
    test = runpy.run_path(str(ROOT / "benchmarks/sketch_data.py"))["splits"](tmp_path, "nlupp-hotels")["test"]
    expected = make_scorer("json").figures([(own, row["answer"]) for own, row in zip(sketches, test, strict=True)])
    assert f"| probes | {100 * expected['field_f1']:.1f} (" in printed and len(re.findall(r"\n\| [a-z]", printed)) == 9
