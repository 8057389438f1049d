"""Prompt tuning, LoRA and Coconut, and what every trained method must do."""

import json

import plain
import pytest
import torch
from evaluation.test_evaluation import texts
from peft import AutoPeftModelForCausalLM, PeftModel
from plain import QUESTIONS, prompt, prompts
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, DataCollatorForSeq2Seq, Trainer, TrainingArguments, pipeline

from softcot_hf import SoftCoTForCausalLM, load_task
from softcot_hf.methods import coconut

OTHER_METHODS = ["prompt-tuning", "lora", "coconut"]
RATIONALE = "First 3 + 4 = 7.\n\nThen 7 - 1 = 6.\nSo 6.\nAnd that is all."


@pytest.fixture(scope="session")
def build(tiny):
    """A model whose trained weights have moved, as an untrained LoRA's have not."""

    def build(method, family="llama", **options):
        folder = tiny(family)
        torch.manual_seed(0)
        model = SoftCoTForCausalLM.from_models(folder, method=method, **options)
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                weight.data += torch.randn_like(weight) * (0.0002 if name == "prompt.weight" else 0.05)
        return model

    return build


def plain_embeds(model, ids):
    """Each of Coconut's thoughts from a whole pass of its own, with no cache."""
    table, count = model.language_model.get_input_embeddings(), ids.count(model.slot_id)
    if not count:
        return table(torch.tensor(ids))
    first = ids.index(model.slot_id)
    before, after = (table(torch.tensor(part)) for part in (ids[:first], ids[first + count :]))
    if model.config.method == "prompt-tuning":
        return torch.cat([before, model.method.prompt.gain * model.method.prompt.weight, after])
    start, end = (model.method.markers.gain * model.method.markers.weight)[:, None]
    sequence = torch.cat([before, start])
    for _ in range(count - 2):
        states = model.method.tuned(inputs_embeds=sequence[None], output_hidden_states=True).hidden_states[-1]
        sequence = torch.cat([sequence, states[0, -1:]])
    return torch.cat([sequence, end, after])


@torch.no_grad()
def plain_greedy(model, question, steps):
    sequence, new = plain_embeds(model, prompt(model, question)), []
    while len(new) < steps and model.tokenizer.eos_token_id not in new:
        new.append(int(model.language_model(inputs_embeds=sequence[None]).logits[0, -1, : model.slot_id].argmax()))
        sequence = torch.cat([sequence, model.language_model.get_input_embeddings()(torch.tensor(new[-1:]))])
    return new


CASES = [
    ("prompt-tuning", "llama", {}, 0),
    ("lora", "llama", {}, 0),
    ("lora", "gpt2", {}, 0),
    ("coconut", "gpt2", {}, 0),
    ("coconut", "gpt2", {}, 3),
    ("coconut", "llama", {"lora_rank": 4}, 1),
    ("coconut", "mistral", {"lora_rank": 4}, 4),
    ("coconut", "gemma2", {}, 2),
]


@pytest.mark.parametrize("path", ["fast", "stock", "checkpointed"])
@pytest.mark.parametrize(("method", "family", "options", "stage"), CASES)
def test_loss_and_gradients_are_the_plain_ones(build, method, family, options, stage, path):
    model = build(method, family, **options).train()
    examples = [model.training_examples(q, "6", RATIONALE * (1 + i))[stage] for i, q in enumerate(QUESTIONS[1:4])]
    terms = []
    for example in examples:
        scores = (
            model.language_model(inputs_embeds=plain_embeds(model, example["input_ids"])[None])
            .logits[0]
            .log_softmax(-1)
        )
        terms += [-scores[i, label] for i, label in enumerate(example["labels"][1:]) if label != -100]
    expected = torch.stack(terms).mean()
    if path == "checkpointed":
        model.gradient_checkpointing_enable()
    loss = model(**DataCollatorForSeq2Seq(model.tokenizer)(examples), skip_logits=path != "stock").loss
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    ours, theirs = (
        torch.cat([part.flatten() for part in torch.autograd.grad(value, trained, materialize_grads=True)])
        for value in (loss, expected)
    )
    assert (ours - theirs).norm() < 0.002 * theirs.norm()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("method", OTHER_METHODS)
def test_a_reloaded_model_solves_and_generates_the_plain_tokens(build, tmp_path, method, family):
    model = build(method, family)
    expected = [plain_greedy(model, question, 6) for question in QUESTIONS]
    model.save_pretrained(tmp_path)
    again = AutoModel.from_pretrained(tmp_path)
    assert type(again) is type(model) and again.assistant is None
    assert [solution.chains[0].token_ids for solution in again.solve(QUESTIONS, max_new_tokens=6)] == expected
    written = again.generate(**prompts(again, QUESTIONS), max_new_tokens=6)[:, -6:].tolist()
    assert [row[: len(want)] for row, want in zip(written, expected, strict=True)] == expected
    (reply,) = pipeline("text-generation", str(tmp_path))(plain.chat(QUESTIONS[0]), max_new_tokens=6, do_sample=False)
    assert reply["generated_text"][-1]["content"] == model.tokenizer.decode(expected[0], skip_special_tokens=True)


@pytest.mark.parametrize("method", OTHER_METHODS)
def test_the_stock_trainer_leaves_the_backbone_bare_and_stores_none_of_it(tiny, tmp_path, method):
    backbone, bare = (AutoModelForCausalLM.from_pretrained(tiny("llama")) for _ in range(2))
    model = SoftCoTForCausalLM.from_models(backbone, method=method)
    before = {name: weight.detach().clone() for name, weight in model.method.named_parameters() if weight.requires_grad}
    data = [model.training_examples(question, "6", RATIONALE)[-1] for question in QUESTIONS]
    args = TrainingArguments(str(tmp_path), max_steps=3, use_cpu=True, disable_tqdm=True)
    Trainer(model, args, DataCollatorForSeq2Seq(model.tokenizer), data).train()
    stored = load_file(tmp_path / "checkpoint-3/model.safetensors")
    assert {name for name in stored if not name.endswith(".gain")} == before.keys()
    assert not any(torch.equal(stored[name], weight) for name, weight in before.items())
    inputs = prompts(model, QUESTIONS[:1], num_thoughts=0)
    with model.disable_thoughts():
        assert torch.equal(model(**inputs).logits, bare(**inputs).logits)
    assert torch.equal(backbone(**inputs).logits, bare(**inputs).logits)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_lora_folder_is_a_peft_adapter(build, tiny, tmp_path, family):
    model = build("lora", family)
    model.save_pretrained(tmp_path)
    inputs = prompts(model, QUESTIONS[:1])
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny(family)), tmp_path)
    assert torch.allclose(adapted(**inputs).logits, model(**inputs).logits, atol=1e-5)
    assert not torch.allclose(model.backbone(**inputs).logits, model(**inputs).logits, atol=0.01)
    automatic = AutoPeftModelForCausalLM.from_pretrained(tmp_path)(**inputs).logits
    assert torch.allclose(automatic[..., : model.slot_id], model(**inputs).logits, atol=1e-5)


def test_each_stage_of_coconut_trades_one_line_for_two_thoughts(build):
    model = build("coconut")
    stages = model.training_examples(QUESTIONS[0], "6", RATIONALE)
    lines = ["First 3 + 4 = 7.", "Then 7 - 1 = 6.", "So 6.", "And that is all.", "The answer is 6.<|eot|>"]
    assert [stage["input_ids"].count(model.slot_id) for stage in stages] == [0, 2 + 2, 4 + 2, 6 + 2, 6 + 2]
    replies = [model.tokenizer.decode([i for i in stage["labels"] if i != -100]) for stage in stages]
    assert replies == ["\n".join(lines[k:]) for k in range(5)]


def test_coconut_takes_lora_above_a_size(build, monkeypatch):
    assert build("coconut").config.lora_rank == 0
    monkeypatch.setattr(coconut, "_LARGEST_TUNED_WHOLE", 1000)
    model = build("coconut")
    assert model.config.lora_rank == 16 and all(
        "lora_" in name for name in model.state_dict() if name.startswith("tuned.")
    )


@pytest.mark.parametrize(
    ("method", "steps"), [("prompt-tuning", 3), ("lora", 3), ("softcot++", 3), ("coconut", 8), ("coconut", 10)]
)
def test_the_same_command_goes_on_exactly_after_a_kill(softcot, refused, train, tmp_path, kill_after, method, steps):
    command = [*train, "--method", method, "--save-steps=2", "--eval-strategy=no", "--output-dir"]
    softcot(*command, tmp_path / "whole")
    begun = kill_after(steps)
    with pytest.raises(SystemExit):
        softcot(*command, tmp_path / "killed")
    assert "method was" in refused(*command, tmp_path / "killed", "--method=softcot")
    for _ in ("resumed", "already finished"):
        softcot(*command, tmp_path / "killed")
    whole, killed = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "killed"))
    assert all(torch.equal(whole[name], killed[name]) for name in whole)
    assert len(begun) == (20 if method == "coconut" else 4) + 1 + steps % 2  # only unsaved steps are taken again
    assert not list((tmp_path / "killed").glob("_stage-*"))


def test_eval_scores_other_methods_beside_softcot_and_zero_shot_stays_bare(softcot, build, model, saved, tmp_path):
    models = {name: build(name) for name in OTHER_METHODS}
    for name, own in models.items():
        own.save_pretrained(tmp_path / name)
    flags = ["--data=demo", "--limit=3", "--max-new-tokens=5", "--output-dir"]
    printed = softcot("eval", saved, *flags, tmp_path / "all", "--rivals", *(tmp_path / name for name in OTHER_METHODS))
    questions = list(load_task("demo")["question"])[:3]

    def decoded(rows):
        return [model.tokenizer.decode(row, skip_special_tokens=True) for row in rows]

    bare = decoded(plain.greedy(model, prompt(model, q, num_thoughts=0), q, 5) for q in questions)
    for name, own in models.items():
        expected = decoded(plain_greedy(own, question, 5) for question in questions)
        softcot("eval", tmp_path / name, *flags, alone := tmp_path / "alone" / name)
        assert texts(tmp_path / "all", name) == texts(alone, name) == expected != bare
        assert texts(alone, "zero-shot") == bare and f"cannot tell softcot from {name}" in printed
        assert list(json.loads((alone / "summary.json").read_text())["methods"]) == ["zero-shot", name]
    assert softcot("report", tmp_path / "alone", "--format=markdown").startswith("| method | demo |\n")
    some = [
        "eval",
        saved,
        "--methods",
        "softcot",
        "zero-shot",
        "--rivals",
        tmp_path / "lora",
        *flags,
        tmp_path / "some",
    ]
    assert softcot(*some) == softcot(*some)  # the same command goes on in its own folder


def test_what_a_method_cannot_do_is_named(refused, build, saved, train, tmp_path):
    for name in OTHER_METHODS:
        build(name).save_pretrained(tmp_path / name)
    build("lora", "gpt2").save_pretrained(tmp_path / "other")
    flags = ["--data=demo", "--output-dir", tmp_path / "out"]
    lora = ["eval", tmp_path / "lora", *flags]
    assert "has no thoughts" in refused(*lora, "--num-thoughts=2")
    assert "goes with a SoftCoT model" in refused(*lora, "--methods=mean")
    assert "give its folder" in refused(*lora, "--methods=softcot")
    assert "Two of the models are lora" in refused(*lora, "--rivals", tmp_path / "lora")
    assert "cannot use the vllm engine" in refused(*lora, "--engine=vllm", "--base-url=unused")
    assert "own backbone" in refused("eval", saved, *flags, "--rivals", tmp_path / "other")
    assert "has 4 vectors" in refused("eval", tmp_path / "prompt-tuning", *flags, "--num-thoughts=2")
    assert "multiple of thoughts_per_step" in refused(*train, "--method=coconut", "--num-thoughts=5", *flags[1:])
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_two_processes_train_coconut_as_one_does(softcot, two_processes, train, tmp_path):
    # Two thoughts: through more, a random model's gradients magnify the rounding.
    flags = [*train, "--method=coconut", "--num-thoughts=2", "--max-steps=1", "--optim=sgd", "--learning-rate=0.01"]
    flags += ["--validation-rows=8", "--max-new-tokens=4"]
    softcot(*flags, "--output-dir", tmp_path / "one", "--per-device-train-batch-size=8")
    two_processes("-m", "softcot_hf", *flags, "--output-dir", tmp_path / "two", "--per-device-train-batch-size=4")
    one, two = (load_file(tmp_path / name / "model.safetensors") for name in ("one", "two"))
    assert all(torch.allclose(one[name], two[name], atol=1e-6) for name in one)
