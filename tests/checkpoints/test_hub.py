"""Pushing and loading by id, against a stand-in. huggingface_hub reads its endpoint on import, hence the processes."""

import json
import re
from pathlib import Path

import pytest
from conftest import ROOT
from hub import Hub, commit
from huggingface_hub import ModelCard

pytestmark = pytest.mark.slow


@pytest.fixture
def hub(serve, tiny, tmp_path):
    server = serve(Hub)
    server.repos = {}
    for repo, family in (("maker/big", "llama"), ("maker/small", "qwen2")):
        commit(server.repos, repo, {path.name: path.read_bytes() for path in Path(tiny(family)).iterdir()})
    server.files = lambda repo: list(server.repos[repo].values())[-1]
    server.environment = lambda home: {
        **{"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / home), "HF_HUB_CACHE": str(tmp_path / home / "hub")},
        **{"HF_TOKEN": "stand-in", "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"},
    }
    return server


def test_the_examples_train_push_and_generate_and_the_cards_snippet_runs(hub, python):
    author, question = hub.environment("author"), "A crate holds 6 jars. How many jars are in 7 crates?"
    flags = ["--backbone=maker/big", "--assistant=maker/small", "--data=demo", "--num-examples=0", "--max-steps=2"]
    python(ROOT / "examples/train.py", *flags, **author)
    python(ROOT / "examples/push.py", "softcot-model", "user/thinker", **author)
    local = python(ROOT / "examples/generate.py", "softcot-model", question, **author)

    files = hub.files("user/thinker")
    card, config = ModelCard(files["README.md"].decode()), json.loads(files["config.json"])
    assert card.data.base_model == ["maker/big", "maker/small"] and "softcot" in card.data.tags
    assert "| backbone | maker/big at " in card.text and "| assistant | maker/small at " in card.text
    assert config["backbone_revision"] == next(iter(hub.repos["maker/big"]))
    assert len(files["model.safetensors"]) < 8000

    # The backbone moves on, and the projector still gets the revision that it was trained with.
    commit(hub.repos, "maker/big", {"model.safetensors": b"broken"})
    snippet = re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1]
    assert "'user/thinker'" in snippet and "softcot_hf" not in snippet
    pushed = python("-c", snippet, **hub.environment("reader"))
    assert pushed.strip() and local.startswith(pushed)


def test_a_run_pushes_only_the_models_files_and_no_token_and_every_push_loads(hub, python, data, tmp_path):
    (out := tmp_path / "out").mkdir()
    for name in ("private.jsonl", "samples.jsonl", "summary.json"):
        (out / name).write_text("{}")
    flags = ["--backbone=maker/big", "--assistant=maker/small", "--push-to-hub", "--hub-model-id=user/trained"]
    flags += ["--hub-token=hf_SECRET", "--hub-strategy=checkpoint", "--max-steps=2", "--max-new-tokens=4"]
    flags += ["--recipe=gold"]
    python("-m", "softcot_hf", "train", *flags, "--data", data, "--output-dir=out", **hub.environment("author"))
    files, (first, early), *_ = hub.files("user/trained"), *list(hub.repos["user/trained"].items())[1:]
    card = ModelCard(files["README.md"].decode())
    assert card.data.base_model == ["maker/big", "maker/small"] and "name = 'user/trained'" in card.text
    assert "| learning rate | 5e-05 |" in card.text and "## Against the untrained backbone" in card.text
    own = {name for name in files if not name.startswith("last-checkpoint/")}
    assert all(name.startswith("last-checkpoint/") for name in early) and "last-checkpoint/optimizer.pt" in files
    assert own == {
        *("README.md", "config.json", "generation_config.json", "model.safetensors", "softcot_remote.py"),
        *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "mean_thoughts.safetensors"),
    }
    stored = [*files.values(), *(path.read_bytes() for path in out.rglob("*") if path.is_file())]
    assert not any(b"hf_SECRET" in content for content in stored)

    script = f"""
import softcot_hf, transformers as t
checkpoint = t.AutoModel.from_pretrained("user/trained", revision="{first}", subfolder="last-checkpoint")
checkpoint.solve(["Why?"], max_new_tokens=1)
print(type(t.AutoConfig.from_pretrained("user/trained")).__name__)
print(type(t.AutoModelForCausalLM.from_pretrained("user/trained")).__name__)
for name in ("maker/gated", "maker/bgi"):
    try:
        softcot_hf.SoftCoTForCausalLM.from_models(name, "maker/small")
    except OSError as error:
        print(error)
"""
    config, model, gated, misspelt = python("-c", script, **hub.environment("reader")).splitlines()
    assert (config, model) == ("SoftCoTConfig", "SoftCoTForCausalLM")
    assert "gated. Accept its terms" in gated and "'maker/bgi': check the spelling" in misspelt


def test_a_bare_trainers_pushes_load_and_its_card_names_both_models(hub, python):
    script = """
import softcot_hf as s, transformers as t
model = s.SoftCoTForCausalLM.from_models("maker/big", "maker/small")
args = t.TrainingArguments("out", max_steps=1, push_to_hub=True, hub_model_id="user/bare", use_cpu=True)
trainer = t.Trainer(model, args, train_dataset=[s.tokenize_example(model.tokenizer, "Why?", "1")])
trainer.train()
pushed = t.AutoModel.from_pretrained("user/bare")
assert pushed.solve(["Why?"], max_new_tokens=4) == model.solve(["Why?"], max_new_tokens=4)
trainer.push_to_hub()
"""
    python("-c", script, **hub.environment("author"))
    card = ModelCard(hub.files("user/bare")["README.md"].decode())
    assert card.data.base_model == ["maker/big", "maker/small"] and "softcot" in card.data.tags
