"""The benchmarks' peers do the same work as the library. No time is checked."""

import re

import pytest
from conftest import ROOT

from softcot_hf.results import ResultFolder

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
    def folder(name, method, marks):
        results = ResultFolder(tmp_path / name)
        results.path.mkdir()
        results.claim({"data": name}, {})
        for number, (question, correct) in enumerate(marks.items()):
            sample = {"method": method, "seed": 0, "gold": "1", "answer": str(int(correct)), "chains": []}
            results.append(sample | {"id": str(number), "question": question, "correct": correct})
        return results.path

    ours = folder("ours", "softcot", {"a": True, "b": True, "c": False, "d": True, "only ours": True})
    theirs = folder("theirs", "zero-shot", {"d": False, "c": True, "b": False, "a": True})
    printed = python(ROOT / "benchmarks/compare.py", ours, theirs)
    assert "+25.0 points" in printed and "won 2, lost 1 of 4" in printed


def test_a_decoding_step_launches_no_more_than_transformers_own_at_any_batch_size(python):
    printed = python(ROOT / "benchmarks/launches.py")
    counts = re.findall(r"decoding, batch \d+: stock (\d+), packed (\d+)", printed)
    assert len(counts) == 2 and all(1000 < int(ours) <= int(stock) for stock, ours in counts)


def test_the_int8_benchmark_compares_with_fp32(python, saved):
    flags = ["--model", saved, "--data=demo", "--questions=8", "--singles=1", "--scored=4", "--tokens=4"]
    printed = python(ROOT / "benchmarks/int8.py", *flags)
    assert "float32: drafts changed 0 replies" in printed and re.search(r"int8: [\d.]+% of \d+ tokens", printed)
