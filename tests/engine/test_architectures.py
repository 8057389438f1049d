import warnings
from contextlib import nullcontext

import pytest
import torch
from tiny import make_tokenizer, stock_model
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import GenerationConfig

from engine.test_attention import batch, loss_and_gradient, plain_loss
from engine.test_engine import PROMPTS, SLOT, decoded, expected, request, settings
from softcot_hf import SoftCoTForCausalLM
from softcot_hf.engine import check_embeddings, generate_from_embeds, open_engine
from softcot_hf.engine.architectures import can_pack
from softcot_hf.engine.attention import Packing
from softcot_hf.engine.loss import packed_loss
from softcot_hf.engine.pool import Step
from softcot_hf.upstream import embed_tokens

PACKED = "gemma gemma3 gemma3_text gpt2 granite llama mistral olmo2 phi3 qwen2 qwen3 smollm3".split()
PACKED += ["granitemoehybrid", "mixtral", "qwen3_moe", "cohere", "gpt_neox", "starcoder2"]
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
PLAIN = {"rope_type": "default", "rope_theta": 1e4}


def assert_decodes_plainly(model):
    check_embeddings(model)
    requests = [request(model, ids, settings(eos_token_id=None), steps=5) for ids in PROMPTS[:3]]
    assert decoded(open_engine(model, 2), requests) == expected(model, requests)


@pytest.mark.parametrize("model_type", PACKED)
def test_each_packed_architecture_gives_the_plain_tokens_loss_and_gradients(model_type):
    model = stock_model(model_type)
    assert can_pack(model)
    assert_decodes_plainly(model)
    inputs = batch(model)
    found, wanted = (loss_and_gradient(loss, model, inputs) for loss in (packed_loss, plain_loss))
    assert_close(found, wanted, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("falcon_h1", {}),
        ("gpt_oss", {}),
        ("lfm2", {}),
        ("rwkv", {"attention_hidden_size": 32}),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}),
        ("llama", {"rope_parameters": DYNAMIC}),
        ("gemma3", {"rope_parameters": {"full_attention": DYNAMIC, "sliding_attention": PLAIN}}),
        ("gemma2", {}),
        ("stablelm", {}),
    ],
)
def test_the_others_are_not_packed_and_give_the_plain_tokens(model_type, changes):
    model = stock_model(model_type, **changes)
    with pytest.warns(
        UserWarning, match=f"The {model_type} model takes transformers' own, slower path, because"
    ) as said:
        assert not can_pack(model)
        assert_decodes_plainly(model)
    assert sum("slower path" in str(warning.message) for warning in said) == 1


def test_a_model_that_mixes_tokens_in_a_way_that_its_config_hides_is_found_out():
    model = stock_model("llama")
    assert can_pack(model)
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output + output.cumsum(1) / 9)
    with pytest.warns(UserWarning, match="it gives other logits on packed rows"):
        assert not can_pack(model)


class InTF32(TorchDispatchMode):
    """Round the factors of each matrix product to 10 bits."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in ("mm", "bmm", "linear", "matmul", "_linear_pointwise"):
            args = *((x.view(torch.int32) + 2**12 & -(2**13)).view(torch.float32) for x in args[:2]), *args[2:]
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
@pytest.mark.parametrize("path", [Packing, Step])
@pytest.mark.parametrize("fault", [None, "no positions", "scale"])
def test_a_trial_passes_a_right_path_and_catches_a_planted_fault(fault, path, precision, monkeypatch):
    """As in trained models, the logits have a large constant, beside which a fault looks small."""
    model = stock_model("llama", hidden_size=128, head_dim=32, initializer_range=0.07)
    model.lm_head.bias = torch.nn.Parameter(torch.full([96], 8.0), requires_grad=False)
    model.to(torch.bfloat16 if precision == "bf16" else torch.float32)
    inputs, attend = path.inputs, path.attend
    if fault == "no positions":
        monkeypatch.setattr(path, "inputs", lambda own: (inputs(own)[0], 0 * inputs(own)[1]))
    elif fault == "scale":
        monkeypatch.setattr(path, "attend", lambda *given: attend(*given[:5], 1.41 * given[5], given[6]))
    said = pytest.warns(UserWarning, match="other logits") if fault else warnings.catch_warnings(action="error")
    with said, InTF32() if precision == "tf32" else nullcontext():
        assert open_engine(model).decoders[0].accepts(settings()) == (not fault)


def test_a_window_that_only_the_mask_applies_is_found_out():
    model = stock_model("qwen2", sliding_window=50)  # wider than the trial
    model.model.layers[0].self_attn.sliding_window = None
    with pytest.warns(UserWarning, match="sliding window"):
        assert not can_pack(model)


@pytest.mark.parametrize(("model_type", "argument"), [("gemma2", "softcap"), ("gpt_oss", "s_aux")])
def test_an_attention_argument_that_is_not_implemented_is_never_dropped(model_type, argument):
    model = stock_model(model_type)
    with pytest.raises(ValueError, match=argument):
        loss_and_gradient(packed_loss, model, batch(model))


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"use_cache": False}], ids=str)
@pytest.mark.parametrize("model_type", ["gemma3", "falcon_h1"])
def test_generate_reads_the_embeddings_as_it_would_read_their_ids(model_type, options):
    model, options = stock_model(model_type), options | {"max_new_tokens": 4}
    ids = torch.tensor([[0, 0, 5, 6, 7, 8], [9, 10, 11, 12, 13, 14]])
    slotted, mask = ids.index_fill(1, torch.tensor([3, 4]), SLOT), (ids != 0).long()
    inputs = {"prompt": slotted, "ids": slotted, "embeds": embed_tokens(model, ids), "mask": mask}
    found = generate_from_embeds(model, GenerationConfig(pad_token_id=0), SLOT, **inputs, **options)
    assert torch.equal(found[:, 6:], model.generate(ids, attention_mask=mask, **options)[:, 6:])
    assert torch.equal(found[:, :6], slotted) and "prepare_inputs_for_generation" not in vars(model)


@pytest.mark.parametrize(
    ("model_type", "cause"), [("gemma3n_text", "other logits"), ("gemma4_text", "needs token ids")]
)
def test_a_model_that_needs_token_ids_is_refused_in_one_line(model_type, cause):
    with pytest.raises(ValueError, match=rf"^The {model_type} architecture [^\n]*{cause}[^\n]*$"):
        check_embeddings(stock_model(model_type))


def test_the_check_takes_bf16_and_dropout_and_changes_nothing():
    model = stock_model("gpt2").bfloat16().train()
    state = torch.get_rng_state()
    check_embeddings(model)
    check_embeddings(model.base_model)  # as loaded for a vLLM server
    assert torch.equal(state, torch.get_rng_state()) and all(module.training for module in model.modules())


@pytest.fixture
def folder_of(tmp_path):
    def save(model_type):
        stock_model(model_type, vocab_size=400).save_pretrained(tmp_path / model_type)
        make_tokenizer("llama").save_pretrained(tmp_path / model_type)
        return tmp_path / model_type

    return save


@pytest.mark.parametrize("model_type", ["gemma3", "falcon_h1"])
def test_a_model_whose_generate_refuses_embeddings_trains_and_answers(softcot, train, folder_of, tmp_path, model_type):
    folder = folder_of(model_type)
    flags = ["--backbone", folder, "--assistant", folder, "--max-steps=1", "--output-dir", tmp_path / "out"]
    assert "held-out questions" in softcot(*train, *flags)
    model = SoftCoTForCausalLM.from_pretrained(tmp_path / "out")
    ids = model.prompt_for("What is 9 - 2?").ids
    for _ in range(3):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    assert model.generate(torch.tensor([ids[:-3]]), max_new_tokens=3)[0].tolist() == ids
    assert model.solve(["What is 9 - 2?"], max_new_tokens=3)[0].chains[0].token_ids == ids[-3:]


def test_a_backbone_that_cannot_read_thoughts_is_refused_as_it_loads(refused, train, folder_of, tmp_path):
    line = refused(*train, "--backbone", folder_of("gemma3n_text"), "--output-dir", tmp_path / "out")
    assert "gemma3n_text architecture cannot read soft thoughts" in line and not (tmp_path / "out").exists()
