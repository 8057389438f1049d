"""Each test pins an assumption of softcot_hf/upstream.py about another library."""

import inspect
from pathlib import Path

import pytest
import torch
from accelerate import cpu_offload
from accelerate.hooks import ModelHook, add_hook_to_module
from accelerate.utils import send_to_device
from tiny import stock_model
from torch.testing import assert_close
from transformers import AttentionInterface, AutoModel, DynamicCache, GenerationConfig, Trainer, TrainingArguments

from softcot_hf import upstream

IDS = torch.tensor([[5, 6, 7, 8]])


def test_an_offloaded_table_is_on_meta_and_takes_ids_from_the_cpu():
    model = stock_model("llama")
    wanted = upstream.embed_tokens(model, IDS)
    cpu_offload(model, torch.device("cpu"))
    assert model.get_input_embeddings().weight.is_meta and upstream.input_device(model).type == "cpu"
    assert torch.equal(upstream.embed_tokens(model, IDS), wanted)


@pytest.mark.parametrize("model_type", ["falcon_h1", "gemma", "granite"])
def test_embedded_tokens_give_the_logits_of_their_ids(model_type):
    model = stock_model(model_type)
    assert_close(model(inputs_embeds=upstream.embed_tokens(model, IDS)).logits, model(IDS).logits)


@pytest.mark.parametrize(("model_type", "changes"), [("mamba", {}), ("rwkv", {"attention_hidden_size": 32})])
def test_it_is_known_which_models_read_their_padding(model_type, changes):
    model, mask = stock_model(model_type, **changes), torch.tensor([[0, 1, 1, 1]])
    first, second = (model(IDS + n * (1 - mask), attention_mask=mask).logits[0, -1] for n in (0, 9))
    assert upstream.reads_padding(model) != torch.equal(first, second)


def test_a_4bit_layer_still_passes_gradients_after_inference():
    torch.manual_seed(0)
    layer = pytest.importorskip("bitsandbytes").nn.Linear4bit(64, 64, bias=False, quant_type="nf4").to("cpu").eval()
    upstream.keep_4bit_trainable(layer)
    inputs = torch.randn(2, 64)
    layer(inputs)
    layer(inputs.requires_grad_()).sum().backward()
    assert inputs.grad.abs().sum() > 0


def test_a_model_continues_from_a_cache():
    model = stock_model("llama")
    cache = upstream.with_cache(model, DynamicCache(config=model.config))
    model(IDS[:, :3], **cache)
    assert_close(model(IDS[:, 3:], **cache).logits, model(IDS).logits[:, 3:], atol=1e-4, rtol=1e-4)


def test_a_copy_runs_its_own_modules_on_the_weights_and_buffers_of_the_moment():
    model, ran = stock_model("llama"), []

    class Recorder(ModelHook):
        def post_forward(self, module, output):
            ran.append(module)
            return output

    add_hook_to_module(model.model, Recorder())
    model.model.compile(backend="eager")
    copied = upstream.copy_modules(model)
    model.double()
    assert all(a is b for a, b in zip(model.buffers(), copied.buffers(), strict=True))
    copied.model.norm.register_forward_hook(lambda module, *_: ran.append(module))
    assert copied(IDS).logits.dtype == torch.float64 and ran == [copied.model.norm, copied.model]
    assert set(copied.modules()).isdisjoint(model.modules()) and not model.model.norm._forward_hooks


def test_the_structure_changes_with_hooks_and_the_config_but_not_with_use():
    model = stock_model("llama")
    seen = [upstream.structure(model)]
    model.train()(IDS)
    assert upstream.structure(model) == seen[0]
    for change in (
        lambda: model.lm_head.register_forward_pre_hook(print),
        lambda: model.config.update({"sliding_window": 3}),
        lambda: add_hook_to_module(model.lm_head, ModelHook()),
    ):
        change()
        assert upstream.structure(model) != seen[-1]
        seen.append(upstream.structure(model))


def test_attention_is_set_on_nested_configs_of_the_copy_alone():
    model, masks = stock_model("gemma3"), []
    AttentionInterface.register(
        "recorded", lambda _, q, k, v, mask, **__: (masks.append(mask) or q.transpose(1, 2), None)
    )
    upstream.set_attention(copied := upstream.copy_modules(model), "recorded")
    model(IDS), copied(IDS)
    assert masks == [None, None]


def test_a_layer_holds_its_checkpoint_function_and_ignores_it_in_eval_mode():
    model, runs = stock_model("llama"), []
    layer = model.model.layers[0]
    assert upstream.checkpoint_function(layer) is None
    model.gradient_checkpointing_enable()
    layer.mlp.register_forward_pre_hook(lambda *_: runs.append(1))
    embeds = torch.randn(1, 3, 32, requires_grad=True)
    model(inputs_embeds=embeds).logits.sum().backward()
    assert len(runs) == 1
    upstream.checkpoint_function(layer)(layer.mlp, embeds).sum().backward()
    assert len(runs) == 3


def test_positions_index_the_logits_and_have_no_device():
    model, arguments = stock_model("llama"), upstream.logits_at([3, 1])
    assert_close(model(IDS, **send_to_device(arguments, "meta")).logits, model(IDS).logits[:, [3, 1]])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN.")
def test_onednn_computes_a_linear_layer():
    torch.manual_seed(0)
    inputs, weight, bias = torch.randn(1, 3, 8), torch.randn(5, 8), torch.randn(5)
    assert_close(upstream.onednn_linear(inputs, weight, bias), inputs @ weight.T + bias)


def test_torchs_compiler_still_clears_cublas_workspaces_around_a_capture():
    source = (Path(torch.__file__).parent / "_inductor/cudagraph_trees.py").read_text()
    assert "torch._C._cuda_clearCublasWorkspaces()" in source


def test_generate_takes_embeddings_if_the_signature_names_them():
    model = stock_model("llama")
    embeds, wanted = upstream.embed_tokens(model, IDS), model.generate(IDS, max_new_tokens=3)[:, 4:]
    prepare = model.prepare_inputs_for_generation
    assert "inputs_embeds" in inspect.signature(prepare).parameters
    model.prepare_inputs_for_generation = lambda input_ids, **kwargs: prepare(input_ids, **kwargs)
    with pytest.raises(ValueError, match="inputs_embeds"):
        model.generate(inputs_embeds=embeds, max_new_tokens=3)
    view = upstream.generating_view(model, GenerationConfig(max_new_tokens=3))
    assert torch.equal(view.generate(IDS + 9, inputs_embeds=embeds)[:, 4:], wanted)


def test_the_number_of_gpus_is_still_kept_where_we_change_it(tmp_path):
    args = TrainingArguments(str(tmp_path), use_cpu=True)
    args._n_gpu = 2
    assert args.train_batch_size == 16
    upstream.use_one_gpu(args)
    assert (args.n_gpu, args.train_batch_size) == (1, 8)


def test_the_trainer_still_shifts_labels_for_a_declared_class(model, tmp_path):
    batch = {name: torch.tensor([ids]) for name, ids in model.training_examples("Why?", "7")[0].items()}
    trainer = Trainer(model, TrainingArguments(str(tmp_path), use_cpu=True, label_smoothing_factor=1e-6))
    assert trainer.compute_loss(model, dict(batch)).item() == pytest.approx(model(**batch).loss.item(), rel=1e-4)


def test_loading_options_still_come_through_the_auto_classes(saved):
    assert AutoModel.from_pretrained(saved, attn_implementation="eager").backbone.config._attn_implementation == "eager"
    assert upstream.optional_file(saved, "none.txt") is None and upstream.optional_file(saved, "config.json")
