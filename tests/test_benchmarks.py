"""The benchmarks' peers do the same work as the library. No time is checked."""

import re

import pytest
from conftest import ROOT

pytestmark = pytest.mark.slow


def test_the_decoding_peers_write_the_same_chains(python, saved):
    flags = ["--model", saved, "--data=demo", "--questions=8", "--tokens=4", "--every=2"]
    printed = python(ROOT / "benchmarks/decoding.py", *flags)
    assert printed.count("8 of 8 chains identical") == 3 and "4 questions (4 identical)" in printed


def test_the_plain_loop_has_the_same_loss(python, saved):
    printed = python(ROOT / "benchmarks/training.py", "--model", saved, "--data=demo", "--rows=16")
    ours, plain = map(float, re.findall(r"3 epochs: .* loss (.*)", printed))
    assert ours == pytest.approx(plain, rel=1e-3)
