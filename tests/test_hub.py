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
    python(ROOT / "examples/train.py", "--backbone=maker/big", "--assistant=maker/small", "--max-steps=2", **author)
    python(ROOT / "examples/push.py", "softcot-model", "user/thinker", **author)
    local = python(ROOT / "examples/generate.py", "softcot-model", question, **author)

    files = hub.files("user/thinker")
    card, config = ModelCard(files["README.md"].decode()), json.loads(files["config.json"])
    assert card.data.base_model == ["maker/big", "maker/small"] and "softcot" in card.data.tags
    assert "| learning rate | 5e-05 |" in card.text and "| steps | 2 |" in card.text
    assert config["backbone_revision"] == next(iter(hub.repos["maker/big"]))
    assert len(files["model.safetensors"]) < 8000

    # The backbone moves on, and the projector still gets the revision that it was trained with.
    commit(hub.repos, "maker/big", {"model.safetensors": b"broken"})
    snippet = re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1]
    assert "'user/thinker'" in snippet and "softcot_hf" not in snippet
    pushed = python("-c", snippet, **hub.environment("reader"))
    assert pushed.strip() and local.startswith(pushed)


def test_the_trainer_pushes_the_projector_with_our_card(hub, python, data):
    models = ["--backbone=maker/big", "--assistant=maker/small", "--push-to-hub", "--hub-model-id=user/trained"]
    python("-m", "softcot_hf", "train", *models, "--data", data, "--output-dir=out", **hub.environment("author"))
    files = hub.files("user/trained")
    card = ModelCard(files["README.md"].decode())
    assert card.data.base_model == ["maker/big", "maker/small"] and "name = 'user/trained'" in card.text
    assert {"model.safetensors", "tokenizer.json", "softcot_remote.py"} <= set(files)
    assert not [name for name in files if name.startswith((".", "_", "checkpoint"))]

    script = """
import softcot_hf, transformers as t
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
