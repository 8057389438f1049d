import plain
import pytest
import torch
from plain import QUESTIONS, prompt, prompts
from tiny import CONTEXT, FAMILIES
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, DataCollatorForSeq2Seq

from softcot_hf import SoftCoTForCausalLM, tokenize_example

PAIRS = list(zip(FAMILIES, [*list(FAMILIES)[1:], "llama"], strict=True))
CLOSE = {"atol": 2e-4, "rtol": 2e-4}


def examples(model):
    return [tokenize_example(model.tokenizer, q, str(i), "So " * i) for i, q in enumerate(QUESTIONS)]


def batch(model):
    return DataCollatorForSeq2Seq(model.tokenizer)(examples(model))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("backbone", "assistant"), PAIRS)
def test_loss_and_logits_are_those_of_each_row_alone(pair, backbone, assistant, side):
    model = pair(backbone, assistant)
    model.tokenizer.padding_side = side
    inputs = batch(model)
    output = model(**inputs)
    assert_close(output.loss, plain.loss(model, examples(model), QUESTIONS), **CLOSE)
    for logits, mask, row, question in zip(
        output.logits, inputs.attention_mask, examples(model), QUESTIONS, strict=True
    ):
        assert_close(logits[mask.bool()], plain.logits(model, row["input_ids"], question), **CLOSE)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("skip_logits", [False, True])
@pytest.mark.parametrize(("backbone", "assistant"), PAIRS)
def test_training_gives_the_plain_loss_and_gradients(pair, backbone, assistant, skip_logits, checkpointing):
    model = pair(backbone, assistant, projector_init="plain")
    expected = plain.loss(model, examples(model), QUESTIONS)
    gradients = torch.autograd.grad(expected, list(model.projector.parameters()))
    if checkpointing:
        model.gradient_checkpointing_enable()
    for _ in range(2):  # the second time, the assistant's states come from the cache
        model.train().zero_grad()
        output = model(**batch(model), skip_logits=skip_logits)
        output.loss.backward()
        assert (output.logits is None) == (skip_logits and backbone != "gemma2")
        assert_close(output.loss, expected, **CLOSE)
        assert_close([parameter.grad for parameter in model.projector.parameters()], list(gradients), **CLOSE)


def test_the_fast_loss_takes_one_row_and_labels_on_the_prompt(model):
    inputs = prompts(model, QUESTIONS[:1])
    expected = model(**inputs, labels=inputs.input_ids).loss
    assert_close(model(**inputs, labels=inputs.input_ids, skip_logits=True).loss, expected, **CLOSE)


@pytest.mark.parametrize("skip_logits", [False, True])
def test_checkpointing_keeps_fewer_activations(pair, skip_logits):
    def kept(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.nbytes * t.requires_grad) or t, lambda t: t
        ):
            model.train()(**batch(model), skip_logits=skip_logits)
        return sum(sizes)

    deep = pair("qwen2", "llama")
    everything = kept(deep)
    deep.gradient_checkpointing_enable()
    assert kept(deep) < 0.6 * everything


def test_only_the_projector_is_trained_or_stored(model):
    assert [p for p in model.parameters() if p.requires_grad] == [model.projector.weight, model.projector.bias]
    assert {name.partition(".")[0] for name in model.state_dict()} == {"projector"}


def test_the_scaled_projector_is_affine(model):
    a, b = torch.randn(2, model.projector.in_features, generator=torch.Generator().manual_seed(0))
    assert_close(model.projector(0.3 * a + 0.7 * b), 0.3 * model.projector(a) + 0.7 * model.projector(b), **CLOSE)


def test_one_model_in_both_roles_is_loaded_once(pair):
    model = pair("llama", "llama")
    assert model.backbone is model.assistant
    assert_close(model(**batch(model)).loss, plain.loss(model, examples(model), QUESTIONS), **CLOSE)


def test_loaded_models_are_used_as_they_are(tiny):
    backbone, assistant = (AutoModelForCausalLM.from_pretrained(tiny(name)) for name in ("llama", "gpt2"))
    ids = torch.arange(20)[None]
    before = backbone(ids).logits
    model = SoftCoTForCausalLM.from_models(backbone, assistant)
    assert model.backbone is backbone and torch.equal(backbone(ids).logits, before)


@pytest.mark.parametrize("count", [1, 4, 40])
def test_the_slots_decide_how_many_thoughts_there_are(model, count):
    inputs = prompts(model, QUESTIONS, num_thoughts=count)
    expected = torch.stack([plain.thoughts(model, question, count) for question in QUESTIONS])
    assert_close(model.soft_thoughts(**inputs), expected)
    ids = prompt(model, QUESTIONS[1], num_thoughts=count)
    assert_close(model.prompt_embeds(**inputs)[1, -len(ids) :], plain.embeds(model, ids, QUESTIONS[1]))


def test_disabled_thoughts_leave_the_bare_backbone(model):
    bare = [i for i in prompt(model, QUESTIONS[0]) if i != model.config.slot_id]
    with model.disable_thoughts():
        logits = model(**prompts(model, QUESTIONS[:1])).logits
    assert_close(logits[0, -1], model.backbone(torch.tensor([bare])).logits[0, -1], **CLOSE)
    assert not torch.allclose(model(**prompts(model, QUESTIONS[:1])).logits[0, -1], logits[0, -1], atol=1e-2)


def test_forward_continues_a_cache(model):
    ids = prompt(model, QUESTIONS[0])
    first = model(torch.tensor([ids]), use_cache=True)
    cache = {name: value for name, value in first.items() if name in ("cache", "past_key_values")}
    assert_close(
        model(torch.tensor([[9]]), **cache).logits[0, 0], plain.logits(model, [*ids, 9], QUESTIONS[0])[-1], **CLOSE
    )


def test_input_that_cannot_be_read_is_refused(model):
    ids = prompt(model, QUESTIONS[0])
    fewer = [5 if i == ids.index(model.config.slot_id) else token for i, token in enumerate(ids)]
    for rows, message in [
        ([prompt(model, QUESTIONS[0], num_thoughts=0)], "no slots"),
        ([ids[10:]], "truncated away"),
        ([ids, fewer], "same number of slots"),
        ([ids + ids], "stand together"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(torch.tensor(rows))


@pytest.mark.parametrize("role", ["backbone", "assistant"])
def test_a_prompt_too_long_names_the_model(tiny, role):
    roomy = tiny("llama", max_position_embeddings=4 * CONTEXT)
    model = SoftCoTForCausalLM.from_models(**{"backbone": roomy, "assistant": roomy, role: tiny("gpt2")})
    question = "7 " * CONTEXT
    if role == "assistant":  # it reads the end of any question, but all of its instruction
        model.config.assistant_instruction = question
    inputs = prompts(model, [question])
    for call in (lambda: model(**inputs), lambda: model.generate(**inputs), lambda: model.solve([question])):
        with pytest.raises(ValueError, match=f"too long for the {role}.*Shorten"):
            call()


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.bfloat16},
        {"device_map": "auto"},
        {"device_map": {"backbone": "cpu", "assistant": "disk"}},
        {"device_map": {"backbone": "disk", "assistant": "cpu"}},
        {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")},
        {"backbone_kwargs": {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}},
        {"attn_implementation": "eager"},
    ],
    ids=["bf16", "auto", "assistant on disk", "backbone on disk", "4 bits", "8 bits", "eager"],
)
def test_loading_options_train_generate_and_save(tiny, tmp_path, options):
    wide = tiny("llama", hidden_size=64, head_dim=32, initializer_range=0.05)
    exact = SoftCoTForCausalLM.from_models(wide, tiny("qwen2", hidden_size=64, head_dim=32))
    exact.save_pretrained(tmp_path / "exact")
    model = SoftCoTForCausalLM.from_pretrained(tmp_path / "exact", offload_folder=tmp_path / "disk", **options)
    loss = model.train()(**batch(model), skip_logits=True).loss
    loss.backward()
    assert loss.item() == pytest.approx(exact(**batch(exact)).loss.item(), rel=0.02)
    assert model.projector.weight.grad.dtype == torch.float32 and model.projector.weight.grad.abs().sum() > 0

    inputs = prompts(model.eval(), QUESTIONS[:1])
    first = model.generate(**inputs, max_new_tokens=3)[0, inputs.input_ids.shape[1]]
    assert model.solve(QUESTIONS[:1], max_new_tokens=3)[0].chains[0].token_ids[0] == first
    model.save_pretrained(tmp_path / "again")
    assert (tmp_path / "again/model.safetensors").read_bytes() == (tmp_path / "exact/model.safetensors").read_bytes()
