import json

import plain
import pytest
import torch
from plain import QUESTIONS, prompts
from tiny import stock_model
from transformers import AutoModel, BitsAndBytesConfig, DataCollatorForSeq2Seq

from engine.test_engine import PROMPTS, decoded, expected, request
from softcot_hf import SoftCoTForCausalLM, tokenize_example, upstream
from softcot_hf.engine import int8, open_engine
from softcot_hf.engine.int8 import int8_copy

pytestmark = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="int8 is for x86.")
IDS = torch.arange(1, 40)[None]


def error(found, wanted):
    return float((found.float() - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("product", [upstream.int8_product, upstream._onednn_product])
def test_each_private_kernel_is_an_exact_integer_product(product):
    torch.manual_seed(0)
    inputs, weights, scales = 253 * torch.rand(2, 5, 96) - 126.5, torch.randint(-63, 64, (7, 96)), torch.rand(7)
    found = product(weights.to(torch.int8), scales)(inputs / 4, 0.25)
    assert error(found, (inputs.round() / 4) @ weights.T.float() * scales) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model_type", ["llama", "qwen2", "gpt2", "phi3", "granitemoehybrid", "gemma2"])
def test_logits_are_close_and_the_users_model_is_unchanged(model_type, dtype):
    model = stock_model(model_type, initializer_range=0.05)
    wanted, before = model(IDS).logits, model.to(dtype)(IDS).logits
    assert 1e-4 < error(int8_copy(model)(IDS).logits, wanted) < 0.05
    assert torch.equal(model(IDS).logits, before) and int8_copy(model) is int8_copy(model)


@pytest.mark.parametrize("change", ["loaded", "replaced", "unfrozen", "hook", "merged"])
def test_the_copy_follows_a_model_that_changes_after_its_first_use(change):
    model = stock_model("llama", initializer_range=0.05)
    if change == "merged":
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(lora_alpha=64, target_modules=["down_proj"], init_lora_weights=False)
        model = peft.inject_adapter_in_model(config, model)
    layer = model.model.layers[0].mlp.down_proj
    int8_copy(model)
    {
        "loaded": lambda: layer.load_state_dict({"weight": -layer.weight}),
        "replaced": lambda: setattr(layer.weight, "data", -layer.weight),
        "unfrozen": lambda: layer.weight.requires_grad_(True).data.neg_(),
        "hook": lambda: model.model.norm.register_forward_hook(lambda *given: -given[2]),
        "merged": lambda: layer.merge(),
    }[change]()
    assert 1e-4 < error(int8_copy(model)(IDS).logits.detach(), model(IDS).logits.detach()) < 0.05


def test_an_outlier_does_not_swamp_the_other_channels():
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(256, 64).requires_grad_(False), torch.randn(9, 256)
    inputs[:, 7], layer.weight[:, 7], inputs[8] = 100, 0, 0
    step = inputs.abs().amax(1, keepdim=True).clamp_min(1) / 127
    unrotated = error(layer((inputs / step).round() * step), layer(inputs))
    assert error(int8._Product([layer.weight], [layer.bias])(inputs, torch.float32), layer(inputs)) < unrotated / 2


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_both_engines_give_the_int8_models_plain_tokens_at_any_batch_size(model_type):
    model = int8_copy(stock_model(model_type))
    requests = [request(model, ids, steps=4) for ids in PROMPTS]
    assert (
        decoded(open_engine(model, 1), requests) == decoded(open_engine(model), requests) == expected(model, requests)
    )


def test_it_serves_the_assistant_and_decoding_and_the_logits_of_forward_stay_exact(saved, model, monkeypatch):
    quick, widths, multiply = AutoModel.from_pretrained(saved, quantization="int8"), set(), int8._Product.__call__
    monkeypatch.setattr(
        int8._Product, "__call__", lambda self, x, dtype: widths.add(x.shape[-1]) or multiply(self, x, dtype)
    )
    inputs = prompts(model, QUESTIONS[:1])
    first = quick.generate(**inputs, max_new_tokens=1)[0, -1]
    assert widths >= {32, 48}
    widths.clear()
    assert quick.solve(QUESTIONS[:1], max_new_tokens=1)[0].chains[0].token_ids == [first] and widths >= {32, 48}

    example = tokenize_example(model.tokenizer, QUESTIONS[0], "7")
    batch = DataCollatorForSeq2Seq(model.tokenizer)([example])
    wanted = model.backbone(
        inputs_embeds=plain.embeds(model, example["input_ids"], None, quick.soft_thoughts(**inputs)[0])[None],
        labels=batch.labels,
    )
    assert quick(**batch).loss.item() == pytest.approx(wanted.loss.item(), rel=1e-5)


@pytest.mark.parametrize("settings", [{"method": "lora"}, {"tune_frame": True}, {"tune_frame": False}])
def test_a_training_step_takes_its_gradients_through_int8(tiny, monkeypatch, settings):
    model = SoftCoTForCausalLM.from_models(tiny("llama", initializer_range=0.05), quantization="int8", **settings)
    examples = [tokenize_example(model.tokenizer, question, "7", "3 + 4") for question in QUESTIONS]
    batch, trained = (
        DataCollatorForSeq2Seq(model.tokenizer)(examples),
        [w for w in model.parameters() if w.requires_grad],
    )
    model.cache_prompts(examples)
    passes, backward = [], int8._StraightThrough.backward
    monkeypatch.setattr(int8._StraightThrough, "backward", lambda *given: passes.append(1) or backward(*given))

    def gradient(fast):
        loss = model.train()(**batch, skip_logits=fast).loss
        return torch.cat([own.flatten() for own in torch.autograd.grad(loss, trained)])

    exact = gradient(False)
    assert not passes and (gradient(True) - exact).norm() < 0.1 * exact.norm() and passes


def test_adapters_go_on_learning_beside_the_int8_layers(tiny):
    model = SoftCoTForCausalLM.from_models(tiny("llama", initializer_range=0.05), method="lora", quantization="int8")
    quick = model.for_decoding(model.language_model)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    assert model.for_decoding(model.language_model) is quick
    assert (
        error(quick(IDS).logits, model.language_model(IDS).logits)
        < 0.05
        < error(quick(IDS).logits, model.backbone(IDS).logits)
    )


def test_the_flag_trains_and_is_recorded_in_results(softcot, refused, train, tmp_path):
    softcot(*train, "--quantization=int8", "--output-dir", tmp_path / "model")
    command = [
        "eval",
        tmp_path / "model",
        "--data=demo",
        "--limit=2",
        "--max-new-tokens=2",
        "--output-dir",
        tmp_path / "out",
    ]
    softcot(*command, "--quantization=int8")
    assert json.loads((tmp_path / "out/settings.json").read_text())["settings"]["quantization"] == "int8"
    assert "quantization was 'int8', now None" in refused(*command)


@pytest.mark.parametrize(
    ("flags", "models"), [(["--recipe=grpo"], 2), (["--method=lora", "--recipe=gold"], 1)], ids=str
)
def test_training_rounds_each_models_weights_once(softcot, guess_command, tmp_path, monkeypatch, flags, models):
    built = []
    monkeypatch.setattr(int8, "check_int8", built.append)
    softcot(*guess_command, tmp_path, "--max-steps=2", "--quantization=int8", *flags)
    assert len(built) == len(set(built)) >= models


def test_what_int8_cannot_do_is_named(tiny):
    with pytest.raises(ValueError, match="must be 'int8' or None"):
        SoftCoTForCausalLM.from_models(tiny("llama"), method="lora", quantization="int4")
    both = {"quantization": "int8", "quantization_config": BitsAndBytesConfig(load_in_8bit=True)}
    with pytest.raises(ValueError, match="unquantized model on a CPU"):
        SoftCoTForCausalLM.from_models(tiny("llama"), method="lora", **both)


@pytest.mark.slow
def test_a_cpu_without_vnni_does_not_overflow(python):
    script = """
import torch
from softcot_hf.engine import int8
torch.cpu.get_capabilities = lambda: {"avx2": True}
layer = torch.nn.Linear(64, 8, bias=False).requires_grad_(False)
inputs = (torch.ones(4, 2, 32) @ int8._hadamard(32)).flatten(1)  # turned, every value is the largest
layer.weight[:] = inputs[0]
print(float((int8._Product([layer.weight], [layer.bias])(inputs, torch.float32) / layer(inputs)).min()))
"""
    assert float(python("-c", script, ONEDNN_MAX_CPU_ISA="AVX2", FBGEMM_ENABLE_INSTRUCTIONS="AVX2")) == pytest.approx(
        1, abs=0.01
    )


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "gpt2", "granitemoehybrid"])
def test_a_gradient_passes_straight_through(model_type):
    model = stock_model(model_type, initializer_range=0.05).requires_grad_(False)
    embeds = model.get_input_embeddings()(IDS).requires_grad_()
    losses = (own(inputs_embeds=embeds, labels=IDS).loss for own in (int8_copy(model), model))
    found, wanted = (torch.autograd.grad(loss, embeds)[0] for loss in losses)
    assert 1e-4 < error(found, wanted) < 0.1


def test_a_layer_whose_bias_trains_stays_as_it_is():
    model = stock_model("qwen2", initializer_range=0.05)
    bias = model.model.layers[0].self_attn.v_proj.bias.requires_grad_(True)
    found, wanted = (torch.autograd.grad(own(IDS, labels=IDS).loss, bias)[0] for own in (int8_copy(model), model))
    assert error(found, wanted) < 0.1
