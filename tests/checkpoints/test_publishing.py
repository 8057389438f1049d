"""What a push may publish and replace, against a stand-in Hub in this process."""

import json
import warnings
from pathlib import Path

import pytest
import torch
from hub import READ_ONLY_TOKEN, Hub, commit
from huggingface_hub import ModelCard, constants
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from huggingface_hub.utils import _http
from plain import QUESTIONS
from training.test_verifier import with_random_verifier
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from softcot_hf import (
    ProjectorTrainer,
    ProjectorTrainingArguments,
    SoftCoTForCausalLM,
    fit_probes,
    tokenize_example,
    train_projector,
)

TOKEN = "hf_MADE_UP"
PATIENTS = [
    {"question": f"I have {sign}, visit {number}", "answer": {"ward": ward}}
    for number in range(10)
    for sign, ward in (("a cough", "lungs"), ("a rash", "skin"))
]


@pytest.fixture
def hub(serve, monkeypatch):
    server = serve(Hub)
    server.repos, server.private = {}, set()
    server.files = lambda repo="user/m": list(server.repos[repo].values())[-1]
    server.history = lambda: [content for files in server.repos["user/m"].values() for content in files.values()]
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", "stand-in")
    return server


@pytest.fixture
def with_values(tiny, encoder):
    model = SoftCoTForCausalLM.from_models(tiny("llama"), encoder())
    fit_probes(model, PATIENTS)
    return model


def stock_trainer(model, folder, trainer=Trainer, **options):
    args = TrainingArguments(str(folder), max_steps=2, use_cpu=True, hub_model_id="user/m", **options)
    return trainer(model, args, train_dataset=[tokenize_example(model.tokenizer, "Why?", "1")])


def downloaded(files, folder):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("trainer", [Trainer, ProjectorTrainer])
def test_no_trainer_publishes_a_token_a_path_a_hash_or_another_file(hub, model, tmp_path, trainer):
    (out := tmp_path / "out").mkdir()
    (out / "customers.csv").write_text("Private rows")
    options = {"push_to_hub": True, "hub_token": TOKEN, "hub_strategy": "checkpoint", "save_steps": 1}
    trainer = stock_trainer(model, out, trainer, **options)
    trainer.train()
    trainer.push_to_hub(license="mit")
    secrets = [TOKEN, "Private rows", str(tmp_path.parent), *model.training_questions]
    assert len(secrets) == 4 and not [word for word in secrets for file in hub.history() if word.encode() in file]
    assert not [path for path in out.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]
    assert trainer.args.hub_token == TOKEN and ModelCard(hub.files()["README.md"].decode()).data.license == "mit"

    checkpoint = downloaded(hub.files(), tmp_path / "copy") / "last-checkpoint"
    longer = stock_trainer(model, tmp_path / "longer")
    longer.args.max_steps = 3
    assert longer.train(resume_from_checkpoint=str(checkpoint)).global_step == 3


def test_a_trainer_with_another_model_pushes_as_it_always_did(hub, model, tiny, tmp_path):
    stock_trainer(model, tmp_path / "ours")
    other = Trainer(AutoModelForCausalLM.from_pretrained(tiny("llama")), TrainingArguments(str(tmp_path), use_cpu=True))
    other.args.hub_token = TOKEN
    other.save_model()
    other.create_model_card()
    assert torch.load(tmp_path / "training_args.bin", weights_only=False).hub_token == TOKEN
    assert "generated_from_trainer" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("method", ["softcot", "lora"])
def test_a_model_on_local_folders_is_pushed_without_their_paths_and_then_asks_for_them(hub, tiny, tmp_path, method):
    copies = {"backbone": tiny("llama"), "assistant": tiny("qwen2")}
    model = SoftCoTForCausalLM.from_models(**copies, method=method)
    model.config.training = {"data": "clients/acme", "recipe": "gold"}
    model.push_to_hub("user/m")
    assert not [file for file in hub.history() if b"acme" in file or str(tmp_path.parent).encode() in file]
    assert model.config.backbone_name_or_path == tiny("llama") and b'backbone="YOUR COPY' in hub.files()["README.md"]

    folder = downloaded(hub.files(), tmp_path)
    with pytest.raises(ValueError, match=r"does not name its backbone.*`backbone=\.\.\.`"):
        SoftCoTForCausalLM.from_pretrained(folder)
    again = SoftCoTForCausalLM.from_pretrained(folder, **copies)
    assert again.solve(QUESTIONS, max_new_tokens=4) == model.solve(QUESTIONS, max_new_tokens=4)
    assert again.config.backbone_name_or_path == tiny("llama")


def test_values_from_the_rows_go_to_a_private_repo_unless_a_public_one_is_asked_for(hub, with_values, tmp_path):
    with pytest.warns(UserWarning, match="in the fields ward. So it goes to user/m as a private repo"):
        stock_trainer(with_values, tmp_path).push_to_hub()
    assert hub.private == {"user/m"} and b"of ward, listed in config.json" in hub.files()["README.md"]

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*private repo")
        with_values.push_to_hub("user/open", private=False)
    assert hub.private == {"user/m"} and b"lungs" in hub.files("user/open")["config.json"]


def test_worked_examples_go_to_a_private_repo_and_a_run_that_may_choose_one_asks_first(hub, tiny, data, tmp_path):
    model = SoftCoTForCausalLM.from_models(tiny("llama"), examples=[{"question": "Ada's pay?", "answer": "7"}])
    with pytest.warns(UserWarning, match="worked examples.* So it goes to user/m as a private repo"):
        model.push_to_hub("user/m")
    model.push_to_hub("user/open", private=False)
    assert hub.private == {"user/m"} and b"Ada" not in hub.files()["README.md"]
    args = ProjectorTrainingArguments(str(tmp_path / "out"), push_to_hub=True, hub_model_id="user/open")
    with pytest.raises(ValueError, match=r"user/open is public.*--num-examples 0"):
        train_projector(SoftCoTForCausalLM.from_models(tiny("llama")), data, args)
    assert not (tmp_path / "out").exists()


def test_a_public_repo_that_exists_takes_nothing_private(hub, with_values, model):
    commit(hub.repos, "user/m", {})
    with pytest.raises(ValueError, match=r"user/m is public.*the fields ward"):
        with_values.push_to_hub("user/m")
    with pytest.raises(ValueError, match=r"is public\. A private repo was asked for"):
        model.push_to_hub("user/m", private=True)
    assert not hub.history()


def test_a_list_of_labels_is_public(hub, tiny, encoder):
    model = SoftCoTForCausalLM.from_models(tiny("llama"), encoder())
    fit_probes(model, [{"text": row["question"], "label": row["answer"]["ward"]} for row in PATIENTS])
    model.push_to_hub("user/m")
    assert not hub.private and json.loads(hub.files()["config.json"])["labels"] == ["lungs", "skin"]


def test_a_push_removes_an_earlier_models_files_and_keeps_the_users(hub, model, tiny):
    SoftCoTForCausalLM.from_models(tiny("llama"), method="lora").push_to_hub("user/m")
    commit(hub.repos, "user/m", {"training_questions.txt": b"0123", "LICENSE": b"Mine", "old/config.json": b"{}"})
    model.push_to_hub("user/m")
    model.push_to_hub("user/new")
    assert hub.files().keys() == {*hub.files("user/new"), "LICENSE", "old/config.json"}


def test_a_push_never_replaces_another_type_of_model(hub, model, tiny):
    commit(hub.repos, "user/m", {path.name: path.read_bytes() for path in Path(tiny("llama")).iterdir()})
    with pytest.raises(FileExistsError, match="user/m holds a llama model"):
        model.push_to_hub("user/m")
    assert len(hub.repos["user/m"]) == 1


def test_the_text_of_the_repos_card_survives_an_outage_and_a_trainers_own_card(hub, model, tmp_path, monkeypatch):
    model.push_to_hub("user/m")
    commit(hub.repos, "user/m", {"README.md": hub.files()["README.md"] + b"\nWritten on the Hub.\n"})
    commits, hub.failing = len(hub.repos["user/m"]), {"README.md"}
    monkeypatch.setattr(_http.time, "sleep", lambda _: None)
    with pytest.raises((HfHubHTTPError, LocalEntryNotFoundError)):
        model.push_to_hub("user/m")
    assert len(hub.repos["user/m"]) == commits

    hub.failing = ()
    (tmp_path / "README.md").write_text("Written here.\n")
    for _ in range(2):
        stock_trainer(model, tmp_path).push_to_hub()
    card = hub.files()["README.md"].decode()
    assert [card.count(text) for text in ("Written on the Hub.", "Written here.", "# SoftCoT projector")] == [1, 1, 1]


@pytest.mark.parametrize("exists", [False, True])
def test_a_token_that_may_not_write_fails_before_training(hub, refused, train, model, tmp_path, exists):
    if exists:
        commit(hub.repos, "user/m", {})
    flags = ["--push-to-hub", "--hub-model-id=user/m", f"--hub-token={READ_ONLY_TOKEN}", "--recipe=self-distill"]
    assert "The token may not write to user/m" in refused(*train, *flags, "--output-dir", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(PermissionError, match="may not write"):
        stock_trainer(model, tmp_path, push_to_hub=True, hub_token=READ_ONLY_TOKEN)


def test_a_model_that_is_worse_is_not_pushed_even_in_mid_run(hub, refused, softcot, harmful):
    command = [*harmful, "--push-to-hub", "--hub-model-id=user/m"]
    assert "worse than zero-shot" in refused(*command) and not hub.history()
    softcot(*command, "--keep-worse")
    assert b"is worse than zero-shot" in hub.files()["README.md"]


def test_a_verifier_is_pushed_with_its_model_and_leaves_the_repo_with_it(hub, model, tmp_path):
    backbone, assistant = model.backbone, model.assistant
    with_random_verifier(model).push_to_hub("user/m")
    pushed = SoftCoTForCausalLM.from_pretrained(downloaded(hub.files(), tmp_path), backbone, assistant)
    assert torch.equal(pushed.verifier.weight, model.verifier.weight)
    model.verifier = None
    model.push_to_hub("user/m")
    assert "verifier.safetensors" not in hub.files()
