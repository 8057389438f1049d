"""What the package changes in the stock Trainer. What a push may publish is in test_publishing.py."""

import ast
import inspect
import re

import pytest
from conftest import ROOT
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

from softcot_hf import tokenize_example


def patched():
    return {
        name for name, own in vars(Trainer).items() if "trainer_patches" in getattr(own, "__code__", own).__repr__()
    }


def test_the_trainer_uploads_and_pickles_only_in_methods_that_are_patched():
    methods = [node for node in ast.parse(inspect.getsource(Trainer)).body[0].body if isinstance(node, ast.FunctionDef)]
    risky = ("upload_folder(", "create_repo(", "torch.save(self.args")
    found = {method.name for method in methods if any(call in ast.unparse(method) for call in risky)}
    assert {"push_to_hub", "_save"} <= found - {"_save_tpu"} <= patched()


def test_the_docs_list_every_patch():
    section = (ROOT / "docs/model.md").read_text().partition("## Changes to the Trainer")[2].partition("\n## ")[0]
    first_cells = " ".join(line.split("|")[1] for line in section.splitlines() if line.startswith("|"))
    assert set(re.findall(r"`(\w+)`", first_cells)) == patched()


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["softcot_hf, transformers.trainer", "transformers.trainer, softcot_hf"])
def test_the_patches_are_on_whichever_is_imported_first(python, imports):
    script = f"import {imports}\nfrom transformers import Trainer\nprint(Trainer.push_to_hub.__code__.co_filename)"
    assert python("-c", script).strip().endswith("trainer_patches.py")


def test_with_several_gpus_the_stock_trainer_trains_on_one(model, tmp_path):
    rows = [tokenize_example(model.tokenizer, f"What is {n} + 1?", str(n + 1)) for n in range(8)]
    args, sizes = TrainingArguments(str(tmp_path), per_device_train_batch_size=2, max_steps=2), []
    args._n_gpu = 2  # as on a machine that has two
    trainer = Trainer(model, args, train_dataset=rows, data_collator=DataCollatorForSeq2Seq(model.tokenizer))
    model.register_forward_pre_hook(lambda _, __, inputs: sizes.append(len(inputs["input_ids"])), with_kwargs=True)
    trainer.train()
    assert sizes == [2, 2] and not model.is_untrained


@pytest.mark.parametrize(
    ("other", "cause"), [({"backbone": "mistral"}, "backbone"), ({"projector_init": "plain"}, "projector")]
)
def test_another_models_checkpoint_is_not_resumed(pair, tmp_path, other, cause):
    def trainer(model):
        rows, args = [tokenize_example(model.tokenizer, "Why?", "7")], TrainingArguments(str(tmp_path), max_steps=1)
        return Trainer(model, args, train_dataset=rows, data_collator=DataCollatorForSeq2Seq(model.tokenizer))

    trainer(pair()).train()
    with pytest.raises(ValueError, match=cause):
        trainer(pair(**other)).train(resume_from_checkpoint=True)
