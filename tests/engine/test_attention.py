import copy
import gc
import weakref
from itertools import chain

import pytest
import torch
from accelerate import hooks
from tiny import stock_model
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from engine.test_engine import PROMPTS, SLOT, decoded, expected, request
from softcot_hf import upstream
from softcot_hf.engine import check_embeddings, open_engine
from softcot_hf.engine.loss import checkpointed_layers, checkpointing_copy, packed_loss, weighted_loss
from softcot_hf.upstream import keep_4bit_trainable

CLOSE = {"atol": 2e-4, "rtol": 2e-4}


def batch(model):
    """Embeddings, ids, mask and labels, padded on the right. Each row's last three tokens are its reply."""
    rows = [[*ids, 30, 31, 32] for ids in PROMPTS[:3]]
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    labels = pad_sequence([torch.tensor([-100] * (len(row) - 3) + row[-3:]) for row in rows], True, -100)
    return pad_sequence([request(model, row).embeds().detach() for row in rows], True), ids, (ids != 0).long(), labels


def plain_loss(model, embeds, ids, mask, labels, *_):
    return model(inputs_embeds=embeds, attention_mask=mask, labels=labels, use_cache=False).loss


def checkpointed_loss(model, *inputs):
    return plain_loss(checkpointing_copy(model), *inputs)


def loss_and_gradient(loss, model, inputs):
    """The loss, and its gradient for the thoughts."""
    embeds, ids = inputs[0].clone().requires_grad_(), inputs[1]
    value = loss(model, embeds, *inputs[1:], SLOT, None)
    value.backward()
    return value.detach(), embeds.grad[ids == SLOT]


def assert_acts_plainly(model):
    inputs, requests = batch(model), [request(model, ids, steps=3) for ids in PROMPTS[:2]]
    wanted = loss_and_gradient(plain_loss, model, inputs)
    for loss in (packed_loss, checkpointed_loss):
        assert_close(loss_and_gradient(loss, model, inputs), wanted, **CLOSE)
    assert decoded(open_engine(model), requests) == expected(model, requests)


def test_row_weights_scale_each_rows_loss():
    model, weights = stock_model("llama"), torch.tensor([2.0, 0.0, -1.0])
    embeds, _, mask, labels = inputs = batch(model)
    wanted = sum(weights[row] * plain_loss(model, *(part[row, None] for part in inputs)) * 3 for row in range(3)) / 20
    assert_close(packed_loss(model, *inputs, SLOT, 20, weights), wanted, **CLOSE)
    assert_close(weighted_loss(model(inputs_embeds=embeds, attention_mask=mask).logits, labels, weights, 20), wanted)


def test_the_users_model_is_not_changed_even_while_it_runs():
    model, seen = stock_model("gemma3"), []
    model.gradient_checkpointing_enable()

    def state():
        configs = model.config, model.config.text_config
        return [[type(part), *map(id, vars(part).values())] for part in (*model.modules(), *configs)]

    model.lm_head.register_forward_hook(lambda *_: seen.append(state()))
    before = state()
    assert_acts_plainly(model)
    assert len(seen) > 8 and all(during == before for during in seen)


def test_module_copies_are_built_once_and_follow_the_model(monkeypatch):
    model, built, copy_modules = stock_model("llama"), [], upstream.copy_modules
    monkeypatch.setattr(upstream, "copy_modules", lambda model: built.append(1) or copy_modules(model))
    assert_acts_plainly(model)
    count = len(built)
    model.model.layers[0].mlp.up_proj.weight = torch.nn.Parameter(torch.randn(64, 32), requires_grad=False)
    assert_acts_plainly(model.train().eval().double())
    assert len(built) == count > 0
    model.model.layers[1].mlp = torch.nn.Tanh()
    assert_acts_plainly(model)
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: -output)
    assert_acts_plainly(model)


def test_a_dropped_model_is_freed_at_once():
    model = stock_model("llama")
    model.gradient_checkpointing_enable()
    model.disable_input_require_grads()
    assert_acts_plainly(model)
    weights = [weakref.ref(weight) for weight in model.parameters()]
    gc.disable()
    try:
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


@pytest.mark.parametrize("loss", [packed_loss, checkpointed_loss])
def test_checkpointing_enabled_later_keeps_fewer_activations_and_no_dropout(loss):
    model = stock_model("gpt2", num_hidden_layers=4)
    embeds, *others = inputs = batch(model)

    def kept():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.nbytes * t.requires_grad) or t, lambda t: t
        ):
            loss(model, embeds.clone().requires_grad_(), *others, SLOT, None)
        return sum(sizes)

    everything, wanted = kept(), loss_and_gradient(plain_loss, model, inputs)
    model.gradient_checkpointing_enable()
    assert len(checkpointed_layers(model)) == 4 and kept() < 0.3 * everything
    assert_close(loss_and_gradient(loss, model, inputs), wanted, **CLOSE)
    checkpointed = checkpointing_copy(model)
    assert_close(loss_and_gradient(loss, checkpointed, inputs), wanted, **CLOSE)
    assert len(checkpointed(inputs_embeds=embeds, output_hidden_states=True).hidden_states) == 5
    assert len(model(inputs_embeds=embeds, output_hidden_states=True).hidden_states) == 5


def test_adapters_are_trained_and_followed():
    peft, base = pytest.importorskip("peft"), stock_model("llama")
    shared = {id(tensor): tensor for tensor in chain(base.parameters(), base.buffers())}
    adapted = peft.get_peft_model(copy.deepcopy(base, shared), peft.LoraConfig(r=2, target_modules="all-linear"))
    model, inputs = adapted.get_base_model().eval(), batch(base)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for _ in range(2):
        gradients = torch.autograd.grad(packed_loss(model, *inputs, None, None), weights)
        assert_close(gradients, torch.autograd.grad(plain_loss(model, *inputs), weights), **CLOSE)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.data -= 0.05 * gradient
        assert_acts_plainly(model)
    with adapted.disable_adapter():
        assert_close(packed_loss(model, *inputs, None, None), plain_loss(base, *inputs), **CLOSE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    stock_model("llama", hidden_size=64, head_dim=32, initializer_range=0.1).save_pretrained(folder)
    return folder


def test_offloaded_weights_are_fetched_and_put_back(folder, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folder, device_map={"": "disk"}, offload_folder=tmp_path)
    model.requires_grad_(False).gradient_checkpointing_enable()
    check_embeddings(model)
    requests = [request(model, ids, steps=3) for ids in PROMPTS[:2]]
    assert decoded(open_engine(model), requests) == expected(model, requests)
    assert all(weight.is_meta for weight in model.parameters())
    assert_acts_plainly(model)
    dropped = weakref.ref(model)
    del model, requests
    gc.collect()
    assert dropped() is None


@pytest.mark.parametrize(
    "bits", [{"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, {"load_in_8bit": True}], ids=str
)
def test_quantised_layers_train_and_decode(folder, bits):
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=BitsAndBytesConfig(**bits))
    check_embeddings(model.requires_grad_(False))  # which must not repack the weights
    keep_4bit_trainable(model)
    inputs, requests = batch(model), [request(model, PROMPTS[0], steps=2)]
    found, wanted = (loss_and_gradient(loss, model, inputs) for loss in (packed_loss, plain_loss))
    assert_close(found[0], wanted[0], rtol=0.01, atol=0)
    assert (found[1] - wanted[1]).norm() < 0.1 * wanted[1].norm()
    assert decoded(open_engine(model), requests) == expected(model, requests)


def test_the_positions_of_the_logits_do_not_go_to_the_first_device():
    class FirstDevice(hooks.ModelHook):
        """With `device_map`, accelerate moves all arguments to the first device. Here "meta" stands for that."""

        def pre_forward(self, module, *args, **kwargs):
            return args, kwargs | {"logits_to_keep": hooks.send_to_device(kwargs.get("logits_to_keep", 0), "meta")}

    assert_acts_plainly(hooks.add_hook_to_module(stock_model("llama"), FirstDevice()))
