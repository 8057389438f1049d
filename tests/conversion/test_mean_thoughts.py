import json
import shlex
import shutil
from pathlib import Path

import plain
import pytest
import torch
from checkpoints.test_released import released  # noqa: F401
from plain import QUESTIONS, prompts
from transformers import AutoModel

from softcot_hf import evaluate_model, export_mean_thoughts
from softcot_hf.evaluation.results import ResultFolder

ROWS = [{"question": question, "answer": 7} for question in QUESTIONS]


def replies(folder, method):
    samples = (sample for sample in ResultFolder(folder).samples() if sample["method"] == method)
    return {sample["id"]: (sample["prompt_tokens"], sample["chains"]) for sample in samples}


@pytest.mark.filterwarnings("ignore:A tuned prompt has one set")
@pytest.mark.parametrize("released", ["1"], indirect=True)
@pytest.mark.parametrize("name", ["model", "fitted", "plain", "converted", "softcot++"])
def test_each_form_of_projector_exports_the_mean_controls_replies(released, name):  # noqa: F811
    frozen = {"backbone": "tiny/llama", "assistant": "tiny/qwen2"} if name == "model" else {}
    model = AutoModel.from_pretrained(name, dtype=torch.float32, **frozen)
    export_mean_thoughts(model, ROWS, "exported")
    exported = AutoModel.from_pretrained("exported", dtype=torch.float32, backbone=frozen.get("backbone"))
    with torch.no_grad():
        each = torch.stack([model.soft_thoughts(**plain.prompts(model, [question]))[0] for question in QUESTIONS])
    assert torch.allclose(exported.method.prompt(), each.mean(0), atol=1e-5) and exported.assistant is None
    assert plain.prompt(exported, QUESTIONS[0]) == plain.prompt(model, QUESTIONS[0])
    assert exported.training_questions == model.training_questions
    assert exported.config.backbone_revision == model.config.backbone_revision
    for own, method in ((model, "mean"), (exported, "prompt-tuning")):
        evaluate_model(own, ROWS, f"by-{method}", methods=[method], max_new_tokens=8, progress=False)
    assert replies("by-mean", "mean") == replies("by-prompt-tuning", "prompt-tuning") != {}


def test_it_keeps_the_prompt_settings_labels_and_generation_config_and_needs_no_answers(pair, tmp_path):
    settings = {"instruction": "Sort it.", "system_prompt": "Be kind.", "chat_template_kwargs": {"tone": "dry"}}
    settings |= {"labels": ["bug", "wish"], "prompt_date": "2025-02-03", "num_thoughts": 3}
    model = pair(**settings)
    model.generation_config.repetition_penalty = 1.3
    exported = export_mean_thoughts(model, [{"question": question} for question in QUESTIONS], tmp_path, limit=2)
    assert {name: getattr(exported.config, name) for name in settings} == settings
    assert (exported.config.kind, exported.generation_config.repetition_penalty) == ("label", 1.3)
    assert exported.config.backbone_fingerprint == model.config.backbone_fingerprint
    with torch.no_grad():
        mean = sum(plain.thoughts(model, text, 3) for text in QUESTIONS[:2]) / 2
        torch.testing.assert_close(exported.method.prompt(), mean)
    assert "the first 2 rows" in (tmp_path / "README.md").read_text(encoding="utf-8")


def test_the_command_that_eval_names_gives_its_mean_replies(softcot, saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "softcot_hf.cli.result_commands.can_export", lambda _: True
    )  # a random model gets nothing right
    flags = ["--data=demo", "--split=validation", "--sample=5", "--num-thoughts=2", "--max-new-tokens=6"]
    printed = softcot("eval", saved, *flags, "--instruction=Add up.", "--output-dir=first")
    assert printed.startswith("softcot (")
    command = shlex.split(printed.partition("without the assistant: softcot ")[2].splitlines()[0])
    assert "a random sample of 5 rows of the validation split of demo" in softcot(*command)
    folder = command[-1].removeprefix("--output-dir=")
    softcot("eval", folder, *flags, "--output-dir=second")
    assert replies("first", "mean") == replies("second", "prompt-tuning") != replies("first", "softcot")
    softcot(*command)  # an earlier export may be replaced


def test_it_replaces_no_other_model_or_file_and_needs_an_assistant(softcot, refused, saved, tmp_path):
    own, command = shutil.copytree(saved, tmp_path / "own"), ["--data=demo", "--limit=2", "--output-dir"]
    assert "no earlier export" in refused("export", own, *command, own)
    assert (own / "model.safetensors").read_bytes() == Path(saved, "model.safetensors").read_bytes()
    (tmp_path / "config.json").write_text(json.dumps({"mine": 1}))
    assert "config.json" in refused("export", own, *command, tmp_path)
    softcot("export", own, *command, tmp_path / "prompt")
    assert "has no assistant" in refused("export", tmp_path / "prompt", *command, tmp_path / "again")


@pytest.mark.parametrize("sketches", [False, True])
def test_eval_advises_no_export_where_the_thoughts_hold_a_sketch(softcot, tiny, encoder, tmp_path, sketches):
    rows = [
        {"question": f"Ticket {i} is {('broken', 'lost')[i % 2]}", "answer": ("bug", "wish")[i % 2]} for i in range(24)
    ]
    (data := tmp_path / "rows.json").write_text(json.dumps(rows))
    (tmp_path / "rules.py").write_text("def right(completions):\n    return [1] * len(completions)\n")
    flags = ["--data", data, "--kind=label", "--max-new-tokens=2"]
    models = ["--backbone", tiny("llama"), "--assistant", encoder() if sketches else tiny("qwen2")]
    models += [] if sketches else ["--projector-init=plain"]
    softcot("train", *models, *flags, "--max-steps=1", "--validation-rows=0", "--output-dir", model := tmp_path / "m")
    assert bool(json.loads((model / "config.json").read_text()).get("sketch_fields")) == sketches
    flags += [f"--scorer={tmp_path}/rules.py:right", "--limit=4", "--output-dir", tmp_path / "out"]
    for printed in (softcot("eval", model, *flags), softcot("report", tmp_path / "out")):
        printed = " ".join(printed.split())
        assert "does not beat the mean thought" in printed and ("softcot export" in printed) != sketches


def test_an_earlier_export_is_kept_when_another_replaces_it(model, tmp_path):
    first = export_mean_thoughts(model, ROWS, tmp_path, limit=2)
    export_mean_thoughts(model, ROWS, tmp_path, limit=2)
    assert not list(tmp_path.glob("earlier-model-*"))
    with pytest.warns(UserWarning, match="The earlier export is kept"):
        export_mean_thoughts(model, ROWS, tmp_path)
    (kept,) = tmp_path.glob("earlier-model-*")
    assert AutoModel.from_pretrained(kept).method.prompt().equal(first.method.prompt())


def test_the_worked_examples_and_their_offsets_are_kept(pair, tmp_path):
    model = pair(examples=[{"question": "Dan has 2 pens and gets 5. How many?", "answer": "7"}])
    model.method.frame.weight.data.normal_(std=1e-3)
    exported = export_mean_thoughts(model, [{"question": QUESTIONS[0], "answer": "7"}], tmp_path)
    assert exported.config.examples == model.config.examples
    found, expected = (own.prompt_embeds(**prompts(own, QUESTIONS[:1])) for own in (exported, model))
    torch.testing.assert_close(found, expected)
