"""Folders that earlier releases wrote still open, and mean the same."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from cli.test_file_safety import contents
from plain import QUESTIONS, prompt, prompts
from released.stored import CHECKSUMS, checksum, restore
from released.write import (
    ORDERS,
    STOPPED,
    STOPPED_GRPO,
    STOPPED_RESULTS,
    TICKETS,
    behaviour,
    confidences,
    frozen_models_by_name,
)
from released.write import QUESTIONS as WRITTEN_QUESTIONS
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer

from softcot_hf.evaluation.results import ResultFolder
from softcot_hf.evaluation.summary import summarise

FORMS = ["fitted", "plain", "softcot++", "prompt-tuning", "lora", "coconut", "converted"]
# Both "1" and "19e75b3" have format 1, as its first and its last release wrote it.
MODELS = {"1": FORMS, "19e75b3": ["plain"], "2": ["fitted"], "3": FORMS, "4": ["mean", "examples"]}


@pytest.fixture
def released(request, tmp_path, monkeypatch):
    """Work in a copy of one release's folders, with their frozen models at hand."""
    monkeypatch.chdir(restore(request.param, tmp_path / "released"))
    with frozen_models_by_name(tmp_path / "cache"):
        yield


def recorded(name):
    found = json.loads(Path("recorded.json").read_text())[name]
    return found | ({"loss": pytest.approx(found["loss"], rel=1e-4)} if "loss" in found else {})


@pytest.mark.parametrize("release", MODELS)
def test_a_releases_folders_come_out_as_it_wrote_them(release, tmp_path):
    assert checksum(restore(release, tmp_path / "released")) == json.loads(CHECKSUMS.read_text())[release]


@pytest.mark.parametrize(
    ("released", "name"), [(release, name) for release in MODELS for name in MODELS[release]], indirect=["released"]
)
def test_each_form_of_model_gives_its_recorded_tokens_and_loss(released, name):
    assert behaviour(name) == recorded(name)
    AutoModel.from_pretrained(name).save_pretrained("again")
    assert behaviour("again") == recorded(name)
    assert load_file("again/model.safetensors").keys() == load_file(f"{name}/model.safetensors").keys()


@pytest.mark.parametrize("released", ["4"], indirect=True)
def test_worked_examples_mean_thoughts_and_a_token_limit_outlast_a_save_and_are_exported(released, softcot):
    AutoModel.from_pretrained("mean").save_pretrained("again")
    (example,) = json.loads(Path("mean/config.json").read_text())["examples"]
    for folder in ("mean", "again"):
        model = AutoModel.from_pretrained(folder)
        assert all(turn["content"] in model.tokenizer.decode(prompt(model, QUESTIONS[0])) for turn in example)
        assert torch.equal(model.mean_thoughts, load_file("mean/mean_thoughts.safetensors")["thoughts"])
        assert model.generation_config.max_new_tokens == 520
    assert "On 2 held-out questions" in softcot("export", "mean", "--standalone", "--output-dir=ordinary")


@pytest.mark.parametrize("released", ["1"], indirect=True)
def test_a_stopped_run_ends_as_its_own_release_would_have_ended_it(released, softcot, kill_after):
    name = "stopped"
    begun, kind = kill_after(99), json.loads(Path(name, "checkpoint-2/config.json").read_text())["kind"]
    softcot(*STOPPED[name].split(), "--output-dir", name)
    assert len(begun) == 2 and behaviour(name) == recorded(name)
    kinds = {json.loads(path.read_text())["kind"] for path in Path(name).glob("**/config.json")}
    assert kinds == {kind}


@pytest.mark.parametrize(
    ("released", "name", "questions"),
    [
        ("19e75b3", "labels", ORDERS),
        ("19e75b3", "penalised", None),
        ("2", "probes", TICKETS),
        ("3", "probes", TICKETS),
    ],
    indirect=["released"],
)
def test_probes_and_a_penalty_give_what_they_gave_and_are_saved_as_todays(released, name, questions):
    AutoModel.from_pretrained(name).save_pretrained("again")
    assert json.loads(Path("again/config.json").read_text())["format_version"] == 4
    for folder in (name, "again"):
        sketches = {"sketches": AutoModel.from_pretrained(folder).method.sketches(questions)} if questions else {}
        assert behaviour(folder) | sketches == recorded(name)


@pytest.mark.parametrize("released", ["3"], indirect=True)
def test_a_frame_a_verifier_and_probes_give_their_recorded_tokens_and_confidences(released):
    expected = recorded("verified")
    assert confidences("verified", WRITTEN_QUESTIONS, kind="text") == pytest.approx(
        expected.pop("confidences"), abs=1e-3
    )
    assert behaviour("verified") == expected
    found = confidences("labels", ["Box 3 is red", "Hello"], constrain_labels=True)
    assert found == pytest.approx(recorded("labels")["confidences"], abs=1e-3)


@pytest.mark.parametrize("released", ["3"], indirect=True)
def test_a_stopped_run_of_grpo_takes_its_last_rounds_with_its_instruction(released, softcot, kill_after):
    rounds, before = kill_after(99), AutoModel.from_pretrained("stopped-grpo/checkpoint-2")
    turns = torch.load("stopped-grpo/checkpoint-2/optimizer.pt")["param_groups"][0]["grpo"]["turns"]
    softcot(*STOPPED_GRPO.split(), "--output-dir", "stopped-grpo")
    with safe_open("stopped-grpo/checkpoint-4/grpo_state.safetensors", "pt") as file:
        now = json.loads(file.metadata()["turns"])
    assert {row: now[row] for row in turns} == turns and sum(map(bool, now)) == 16  # so no row came twice
    assert (
        len(rounds) == 2 and AutoModel.from_pretrained("stopped-grpo").config.instruction == before.config.instruction
    )


@pytest.mark.parametrize("released", ["1"], indirect=True)
def test_a_fitted_projector_of_version_1_loads_with_another_number_of_thoughts(released):
    fewer, stored = AutoModel.from_pretrained("fitted", num_thoughts=2), AutoModel.from_pretrained("fitted")
    assert fewer.solve(QUESTIONS, max_new_tokens=4) == stored.solve(QUESTIONS, num_thoughts=2, max_new_tokens=4)


@pytest.mark.parametrize("released", ["19e75b3"], indirect=True)
def test_a_stopped_run_with_probes_takes_its_last_steps(released, softcot, kill_after):
    """Its sketches have been corrected since, so the weights are not the recorded ones."""
    name = "stopped-labels"
    steps, before = kill_after(99), AutoModel.from_pretrained(f"{name}/checkpoint-2").config
    assert "Trained for 4 steps" in softcot(*STOPPED[name].split(), "--output-dir", name) and len(steps) == 2
    model = AutoModel.from_pretrained(name)
    assert (model.config.kind, model.config.num_thoughts) == (before.kind, before.num_thoughts)
    assert model.method.sketches(["Box 3 is red", "Box 4 is wet"]) == ["red", "wet"]


@pytest.mark.parametrize("released", ["1"], indirect=True)
def test_a_run_whose_labels_were_read_as_text_is_refused_with_the_cause_and_still_opens(released, softcot, refused):
    before = contents("stopped-text") | contents("stopped-results")
    training = refused(*STOPPED["stopped-text"].split(), "--output-dir=stopped-text")
    evaluation = refused(*STOPPED_RESULTS.split(), "--dtype=float32", "--output-dir=stopped-results")
    assert all("an earlier release read them differently" in line for line in (training, evaluation))
    assert contents("stopped-text").items() | contents("stopped-results").items() >= before.items()
    assert AutoModel.from_pretrained("stopped-text/checkpoint-2").config.kind == "text"
    assert "zero-shot" in softcot("report", "stopped-results")


@pytest.mark.parametrize("released", ["19e75b3"], indirect=True)
def test_a_stopped_evaluation_goes_on_under_its_own_kind(released, softcot):
    before = Path("stopped-results/samples.jsonl").read_text()
    softcot(*STOPPED_RESULTS.split(), "--dtype=float32", "--output-dir=stopped-results")
    samples = list(ResultFolder("stopped-results").samples())
    kept = [json.loads(line)["seconds"] for line in before.splitlines()]
    assert [sample["seconds"] for sample in samples[: len(kept)]] == kept  # so they were not answered again
    assert {f"{s['method']} {s['id']}": s["chains"][0]["text"] for s in samples} == recorded("stopped-results")
    assert len(samples) == 24 and {sample["kind"] for sample in samples} == {json.loads(before.splitlines()[0])["kind"]}


def test_a_model_folder_gives_the_prompt_and_thoughts_that_its_files_describe(tiny, tmp_path):
    folder = restore("1", tmp_path / "released") / "model"
    model = AutoModel.from_pretrained(folder, backbone=tiny("llama"), assistant=tiny("qwen2"))
    ids = prompt(model, QUESTIONS[0])
    found = model.soft_thoughts(**prompts(model, QUESTIONS[:1]))[0]
    as_stored = SimpleNamespace(tokenizer=AutoTokenizer.from_pretrained(folder))  # with its own chat template
    assert ids == prompt(as_stored, QUESTIONS[0])

    config, reader = json.loads((folder / "config.json").read_text()), AutoTokenizer.from_pretrained(tiny("qwen2"))
    read = (
        reader.encode(f"{config['assistant_instruction']}\n\n{QUESTIONS[0]}\n\n")
        + reader.encode(config["placeholder"])[:4]
    )
    states = model.assistant.base_model(torch.tensor([read])).last_hidden_state[0, -4:]
    stored = {name.removeprefix("projector."): value for name, value in load_file(folder / "model.safetensors").items()}
    standard = (states - stored["centre"]) / (stored["spread"] * 48)
    assert torch.allclose(found, stored["gain"] * (standard @ stored["weight"].T + stored["bias"]), atol=1e-4)
    assert model.training_questions == set((folder / "training_questions.txt").read_text().split())


def test_a_result_folder_gives_its_stored_summary_and_a_report(softcot, tmp_path):
    folder = restore("1", tmp_path / "released") / "results"
    stored, summary = json.loads((folder / "summary.json").read_text()), summarise(ResultFolder(folder))
    assert summary["methods"].keys() == stored["methods"].keys()
    for name, figures in stored["methods"].items():
        assert summary["methods"][name]["against"].keys() == figures["against"].keys()
        for figure in ("accuracy", "tokens_per_answer"):
            assert summary["methods"][name][figure] == pytest.approx(figures[figure])
    assert "cannot tell softcot from shuffled" in " ".join(softcot("report", folder).split())
