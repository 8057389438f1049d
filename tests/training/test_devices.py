"""Several devices and processes, simulated on a CPU. test_gpu.py is for a real GPU."""

from datetime import timedelta

import pytest
import torch
from accelerate import dispatch_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainingArguments

from softcot_hf import ProjectorTrainingArguments, SoftCoTForCausalLM, tokenize_example, train_gold


@pytest.fixture
def two_gpus(monkeypatch):
    """What `TrainingArguments` reports on a machine with two GPUs and no launcher."""
    check = TrainingArguments.__post_init__

    def with_two(self):
        check(self)
        self._n_gpu = 2

    monkeypatch.setattr(TrainingArguments, "__post_init__", with_two)


@pytest.mark.parametrize("arguments", [ProjectorTrainingArguments, TrainingArguments])
def test_two_gpus_and_no_launcher_train_on_one(model, data, tmp_path, two_gpus, arguments):
    called = []
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: called.append(type(module))):
        trainer = train_gold(model, data, arguments(str(tmp_path / "out"), max_steps=1), max_new_tokens=2)
    assert SoftCoTForCausalLM in called and torch.nn.DataParallel not in called
    assert trainer.args.train_batch_size == model.config.training["batch_size"] == 8


def test_a_bare_trainer_is_kept_from_data_parallel_or_told_what_to_do(model, tmp_path, two_gpus):
    args = ProjectorTrainingArguments(str(tmp_path), max_steps=1, eval_strategy="no")
    assert Trainer(model, args, train_dataset=[tokenize_example(model.tokenizer, "Why?", "1")]).args.n_gpu == 1
    with pytest.raises(ValueError, match=r"DataParallel.*torchrun"):
        model._replicate_for_data_parallel()


def test_the_trainer_sees_that_the_backbone_is_quantized(model, tiny):
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True)}
    quantized = SoftCoTForCausalLM.from_models(tiny("llama", hidden_size=64, head_dim=32), method="lora", **options)
    assert quantized.is_loaded_in_4bit and not quantized.is_loaded_in_8bit and not model.is_loaded_in_4bit


@pytest.mark.parametrize(
    ("variable", "value", "name"),
    [("ACCELERATE_USE_FSDP", "true", "FSDP"), ("ACCELERATE_DEEPSPEED_ZERO_STAGE", "3", "ZeRO-3")],
)
def test_sharded_training_is_refused_before_anything_is_sampled(
    refused, train, tmp_path, monkeypatch, variable, value, name
):
    monkeypatch.setenv(variable, value)
    assert f"{name} is not supported" in refused(*train, "--output-dir", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("flags", [["--quantization=8bit"], ["--assistant=unused/model"]])
def test_baselines_load_the_backbone_once_and_no_other_model(softcot, tiny, tmp_path, monkeypatch, flags):
    loaded, load = [], AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *a, **k: loaded.append(a) or load(*a, **k))
    command = ["eval", "--backbone", tiny("llama"), "--data=demo", "--limit=2", "--max-new-tokens=1", *flags]
    softcot(*command, "--methods", "zero-shot", "cot-unk", "--output-dir", tmp_path)
    assert len(loaded) == 1


def test_training_gives_its_process_group_a_long_timeout(tmp_path):
    assert ProjectorTrainingArguments(str(tmp_path)).ddp_timeout_delta == timedelta(days=7)


@pytest.mark.slow
def test_processes_wait_for_a_slow_one_whoever_made_their_group(two_processes, tmp_path):
    (tmp_path / "wait.py").write_text("""
import time, torch.distributed as distributed
from datetime import timedelta
from softcot_hf.utils.processes import wait_for_everyone
distributed.init_process_group("gloo")
wait_for_everyone()
distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
time.sleep(3 * distributed.get_rank())
wait_for_everyone()
print("met")
""")
    assert two_processes("wait.py").count("met") == 2


def test_a_model_in_int8_stays_on_its_cpu_where_the_trainer_would_take_a_gpu(pair, data, tmp_path):
    args = TrainingArguments(str(tmp_path / "out"), max_steps=1)
    vars(args)["_setup_devices"] = torch.device("meta")  # what it has chosen stands in for a GPU
    trainer = train_gold(model := pair(quantization="int8"), data, args, max_new_tokens=2)
    assert trainer.args.use_cpu and model.backbone.device.type == "cpu" and args.device.type == "meta"


def test_coconut_tunes_a_copy_of_a_split_backbone(tiny):
    backbone = dispatch_model(AutoModelForCausalLM.from_pretrained(tiny("llama")), {"": "cpu"}, force_hooks=True)
    model = SoftCoTForCausalLM.from_models(backbone, method="coconut", lora_rank=0)
    assert model.method.tuned is not backbone and not any(weight.requires_grad for weight in backbone.parameters())


@pytest.mark.parametrize(("bits", "name"), [(4, "quant_state"), (8, "state")])
def test_lora_makes_no_copy_of_a_quantized_backbone(tiny, bits, name):
    options = {"method": "lora", "quantization_config": BitsAndBytesConfig(**{f"load_in_{bits}bit": True})}
    model = SoftCoTForCausalLM.from_models(tiny("llama", hidden_size=64, head_dim=32), **options)
    own, tuned = (part.model.layers[0].mlp.up_proj for part in (model.backbone, model.method.tuned))
    assert getattr(tuned.base_layer, name) is getattr(own, name) is not None
    ids = model.tokenizer("Why not?", return_tensors="pt").input_ids
    model.train()(ids, labels=ids).loss.backward()
    assert tuned.lora_B["default"].weight.grad.any()
