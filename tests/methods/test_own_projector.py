"""Projectors that users register or assign, and thoughts that they pass in."""

import plain
import pytest
import torch
from plain import QUESTIONS, prompt, prompts
from torch import nn
from torch.testing import assert_close
from transformers import AutoModel

from softcot_hf import ProjectorTrainingArguments, SoftCoTForCausalLM, register_projector, train_gold
from softcot_hf.methods.projectors import PROJECTORS

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


class MLP(nn.Sequential):
    def __init__(self, in_features, out_features, width=8, activation=nn.GELU):
        super().__init__(nn.Linear(in_features, width), activation(), nn.Linear(width, out_features))


@pytest.fixture
def registered():
    register_projector("mlp", MLP)
    yield
    PROJECTORS.pop("mlp", None)


def logits(model):
    return model(**prompts(model, QUESTIONS[:1])).logits[0]


@pytest.mark.parametrize("method", ["softcot", "softcot++"])
def test_a_registered_projector_trains_saves_and_loads(registered, tiny, data, tmp_path, method):
    model = SoftCoTForCausalLM.from_models(tiny("llama"), tiny("qwen2"), method=method, projector_init="mlp")
    first = model.projector[0].weight.clone()
    args = ProjectorTrainingArguments(str(tmp_path / "model"), max_steps=2, learning_rate=1e-2)
    train_gold(model, data, args, validation_rows=0)
    loaded = AutoModel.from_pretrained(tmp_path / "model")
    assert type(loaded.projector) is MLP and not loaded.projector[0].weight.equal(first)
    assert logits(loaded).equal(logits(model.eval()))
    assert 'register_projector("mlp"' in (tmp_path / "model/README.md").read_text()

    del PROJECTORS["mlp"]
    with pytest.raises(ValueError, match=r"not 'mlp'.*register_projector"):
        AutoModel.from_pretrained(tmp_path / "model")


@pytest.mark.parametrize("through_method", [False, True])
def test_an_assigned_projector_runs_and_is_saved(registered, model, tmp_path, through_method):
    own = MLP(48, 32)
    (model.method if through_method else model).projector = own
    ids, question = prompt(model, QUESTIONS[0]), QUESTIONS[0]
    embeds = plain.embeds(model, ids, question, own(plain.states(model, question, 4)))
    assert_close(logits(model), model.backbone(inputs_embeds=embeds[None]).logits[0], **CLOSE)
    model.save_pretrained(tmp_path)
    assert logits(AutoModel.from_pretrained(tmp_path)).equal(logits(model))


def test_a_part_that_would_not_load_again_cannot_be_assigned(registered, model):
    before = logits(model)
    with pytest.raises(TypeError, match=r"A Linear cannot be the projector.*register_projector"):
        model.projector = nn.Linear(48, 32)
    for other in (MLP(48, 32, width=9), MLP(48, 32, activation=nn.Tanh)):
        with pytest.raises(ValueError, match=r"differs in its layers or settings from MLP\(48, 32\)"):
            model.projector = other
    for name in ("backbone", "assistant", "tokenizer"):
        with pytest.raises(AttributeError, match=f"{name} cannot be replaced"):
            setattr(model, name, model.reader.assistant_tokenizer if name == "tokenizer" else nn.Identity())
    assert logits(model).equal(before) and model.config.projector_init == "scaled"


def test_a_name_is_taken_once(registered):
    register_projector("mlp", MLP)
    with pytest.raises(ValueError, match="exist_ok"):
        register_projector("mlp", nn.Linear)
    for name in ("scaled", "probes"):
        with pytest.raises(ValueError, match="built-in"):
            register_projector(name, MLP, exist_ok=True)
    with pytest.raises(TypeError, match="not an instance"):
        register_projector("other", MLP(2, 2))


def test_given_thoughts_take_the_assistants_place(model, read):
    given = torch.randn(2, 4, 32, generator=torch.Generator().manual_seed(0), requires_grad=True)
    batch = prompts(model, QUESTIONS[:2])
    read.clear()
    found = model(**batch, thoughts=given).logits
    written = model.generate(**batch, thoughts=given, max_new_tokens=3, do_sample=False)
    for row, question in enumerate(QUESTIONS[:2]):
        ids = prompt(model, question)
        expected = model.backbone(inputs_embeds=plain.embeds(model, ids, question, given[row])[None]).logits[0]
        assert_close(found[row, -len(ids) :], expected, **CLOSE)
        assert written[row, -3:].tolist() == plain.greedy(model, ids, question, 3, given[row])
    assert torch.autograd.grad(found.sum(), given)[0].any() and not read
    assert model(**batch, thoughts=given[1]).logits[1].equal(found[1])


@pytest.mark.parametrize("call", ["forward", "generate"])
def test_thoughts_that_do_not_fit_the_slots_are_refused(model, call):
    batch, run = prompts(model, QUESTIONS[:2]), getattr(model, call)
    with pytest.raises(ValueError, match=r"\[2, 4, 32\] for these input_ids, not \[2, 3, 32\]"):
        run(**batch, thoughts=torch.zeros(2, 3, 32))
    with model.disable_thoughts(), pytest.raises(ValueError, match="need slots to fill"):
        run(**batch, thoughts=torch.zeros(2, 4, 32))


class Tied(nn.Sequential):
    def __init__(self, in_features, out_features):
        super().__init__(nn.Linear(in_features, out_features), *[nn.Linear(out_features, out_features)] * 2)


def test_tied_weights_are_saved_and_a_wrong_width_is_named(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(PROJECTORS, "tied", Tied)
    monkeypatch.setitem(PROJECTORS, "same", nn.Identity)
    model = SoftCoTForCausalLM.from_models(tiny("llama"), tiny("qwen2"), projector_init="tied")
    model.save_pretrained(tmp_path)
    assert logits(AutoModel.from_pretrained(tmp_path)).equal(logits(model))
    with pytest.raises(ValueError, match=r"shape \[1, 1, 4, 32\], not \[1, 1, 4, 48\]"):
        logits(SoftCoTForCausalLM.from_models(tiny("llama"), tiny("qwen2"), projector_init="same"))
