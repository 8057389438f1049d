import json
import re

import pytest

from cli.test_file_safety import contents


@pytest.mark.parametrize(
    ("task", "rows", "caveat"),
    [
        ("tickets", "zero-shot few-shot softcot prompt-tuning mean", "generated messages to a shop"),
        ("word-problems", "zero-shot softcot mean", "generated one-step word problems"),
    ],
)
def test_a_demo_with_an_assistant_trains_saves_compares_and_goes_on(softcot, tiny, tmp_path, task, rows, caveat):
    models = ["--backbone", tiny("llama", max_position_embeddings=2048), "--assistant", tiny("qwen2")]
    command = ["demo", *models, "--max-steps=2", "--limit=4", "--max-new-tokens=4", "--output-dir", tmp_path]
    printed = softcot(*command, "--task", task)
    assert re.findall(r"^([a-z-]+)  +\d", printed, re.MULTILINE) == rows.split() and "The first test problem" in printed
    assert (tmp_path / "model/model.safetensors").exists()
    assert caveat in softcot(*command)


@pytest.mark.slow
def test_the_default_demo_trains_as_softcot_train_does_and_shows_a_reply_of_each(softcot, refused, tiny, tmp_path):
    command = ["demo", "--backbone", tiny("llama", max_position_embeddings=2048), "--output-dir", tmp_path]
    command += ["--limit=4", "--max-new-tokens=4"]
    printed = softcot(*command, "--max-steps=1").partition("The first test problem: Hi, this is")[2]
    methods = ["zero-shot", "few-shot", "prompt-tuning"]
    assert re.findall(r"^  (\S+) \(wrong\):$", printed, re.MULTILINE) == methods
    assert re.findall(r"^([a-z-]+)  +\d", printed, re.MULTILINE) == methods
    training = json.loads((tmp_path / "model/config.json").read_text())["training"]
    assert (training["data"], training["recipe"]) == ("wages", "gold, then grpo")
    assert "a week's pay" in softcot(*command, "--max-steps=1")
    assert "holds the demo wages" in refused(*command, "--task=tickets")


def test_the_demo_does_not_train_on_under_its_results(softcot, refused, tiny, tmp_path):
    models = ["--backbone", tiny("llama"), "--assistant", tiny("qwen2"), "--task=word-problems"]
    command = ["demo", *models, "--limit=2", "--max-new-tokens=2", "--output-dir", tmp_path]
    assert "zero-shot" in softcot(*command, "--max-steps=1")
    before = contents(tmp_path)
    assert "holds a demo of 1 steps" in refused(*command, "--max-steps=2") and contents(tmp_path) == before
