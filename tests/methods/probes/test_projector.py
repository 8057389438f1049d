"""SoftCoT with the `probes` projector, and with an encoder as its assistant."""

import json
import random
import re
from functools import partial
from pathlib import Path
from statistics import fmean

import plain
import pytest
import torch
from engine.test_vllm import server  # noqa: F401
from plain import prompt, prompts
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from softcot_hf import ProjectorTrainingArguments, SoftCoTForCausalLM, evaluate_model, fit_probes, train_projector
from softcot_hf.data.generated import demo_rows, ticket_rows
from softcot_hf.data.source import as_source
from softcot_hf.methods.interface import Question
from softcot_hf.methods.probes.fields import BEFORE_SKETCH
from softcot_hf.methods.probes.fitting import AnswersToSketch

TICKETS = ticket_rows("train")[:60]
LABELS = [row | {"answer": json.loads(row["answer"])["queue"]} for row in TICKETS]
COPIES = [{"question": f"Hello, ref A{number} is late.", "answer": f"A{number}"} for number in range(100, 140)]
ASKED = [row["question"] for row in ticket_rows("test")[:4]]


@pytest.fixture(scope="module")
def probed(tiny, encoder):
    model = SoftCoTForCausalLM.from_models(tiny("llama"), encoder())
    fit_probes(model, TICKETS)
    noise = torch.Generator().manual_seed(0)
    for weight in model.projector.parameters():
        weight.data += 1e-3 * torch.randn(weight.shape, generator=noise)
    return model


def plain_thoughts(model, question, count, sketch=None):
    """From the stored weights, as docs/probes.md gives them."""
    stored = {name.removeprefix("projector."): value for name, value in model.state_dict(keep_vars=True).items()}
    ids = AutoTokenizer.from_pretrained(model.assistant.name_or_path).encode(question)
    last = model.assistant.base_model(torch.tensor([ids])).last_hidden_state[0]
    mean = (last / last.norm(dim=1, keepdim=True)).mean(0)
    shift = stored["weight"] @ ((mean - stored["centre"]) / stored["spread"]) / len(mean)
    learned = list(stored["vectors.gain"] * (stored["vectors.weight"] + shift))
    sketch = model.method.sketches([question])[0] if sketch is None else sketch
    words = model.backbone.get_input_embeddings().weight[model.tokenizer.encode(sketch, add_special_tokens=False)]
    whole = [*[learned[0]] * count, *learned[:-2], *words[: count - 2], *learned[-2:]]
    return torch.stack(whole[-count:])


def short_run(folder, **changes):
    return ProjectorTrainingArguments(str(folder), **{"max_steps": 4, "eval_strategy": "no"} | changes)


@pytest.mark.parametrize("count", [None, 150])
def test_generate_and_solve_give_the_plain_tokens(probed, count):
    options = {"num_thoughts": count or probed.config.num_thoughts}
    given = [plain_thoughts(probed, question, options["num_thoughts"]) for question in ASKED]
    expected = [plain.greedy(probed, prompt(probed, q, **options), q, 5, t) for q, t in zip(ASKED, given, strict=True)]
    torch.testing.assert_close(probed.soft_thoughts(**prompts(probed, ASKED, **options)), torch.stack(given))
    assert probed.generate(**prompts(probed, ASKED, **options), max_new_tokens=5)[:, -5:].tolist() == expected
    assert [s.chains[0].token_ids for s in probed.solve(ASKED, max_new_tokens=5, **options)] == expected


def test_a_sketch_that_needs_more_slots_gets_them(probed):
    def length(text):
        return len(probed.tokenizer.encode(text, add_special_tokens=False))

    asked = [*ASKED, "Where is my desk?"]
    lengths = list(map(length, probed.method.sketches(asked)))
    few = min(lengths) + 2
    counts = [few if own + 2 <= few else length(BEFORE_SKETCH) + own + 2 for own in lengths]
    assert len(set(counts)) > 1
    expected = [
        plain.greedy(probed, prompt(probed, q, num_thoughts=n), q, 5, plain_thoughts(probed, q, n))
        for q, n in zip(asked, counts, strict=True)
    ]
    assert [s.chains[0].token_ids for s in probed.solve(asked, max_new_tokens=5, num_thoughts=few)] == expected
    batch = prompts(probed, asked, num_thoughts=few)
    assert probed.generate(**batch, max_new_tokens=5)[:, -5:].tolist() == expected
    for call in (probed, probed.soft_thoughts, probed.prompt_embeds):
        with pytest.raises(ValueError, match=f"do not fit in {few} slots.*num_thoughts={max(counts)}"):
            call(**batch)


def test_the_controls_keep_one_number_of_slots_where_sketches_need_more(probed, tmp_path):
    rows = [*ticket_rows("test")[:4], TICKETS[0] | {"question": "Where is my desk?"}]
    sketches = probed.method.sketches([row["question"] for row in rows])
    few = min(len(probed.method.sketch_ids(sketch)) for sketch in sketches) + 2
    summary = evaluate_model(probed, rows, tmp_path, num_thoughts=few, max_new_tokens=2, progress=False)
    tokens = {name: figures["prompt_tokens"] for name, figures in summary["methods"].items()}
    assert tokens["softcot"] > tokens["shuffled"] == tokens["mean"] and summary["complete"]


def test_in_training_a_sketch_that_does_not_fit_ends_in_dots(probed):
    encode = partial(probed.tokenizer.encode, add_special_tokens=False)
    ids = encode(probed.method.sketches(ASKED[:1])[0])[: 10 - len(encode("..."))] + encode("...")
    thoughts = probed.method.thoughts([Question(ASKED[0])], 12)[:, 0]
    assert thoughts[0, :10].equal(probed.backbone.get_input_embeddings().weight[ids])


def test_training_reads_the_sketches_of_probes_that_did_not_see_the_row(probed):
    unseen = {question: sketch for question, (_, sketch) in probed.method.for_training.items()}
    row = next(row for row in TICKETS if unseen[row["question"]] != row["answer"])
    assert probed.method.sketches([row["question"]]) == [row["answer"]]
    example = probed.training_examples(row["question"], row["answer"])[0]
    ours = probed.train()(**DataCollatorForSeq2Seq(probed.tokenizer)([example]), skip_logits=True).loss
    probed.eval().config.training = None
    given = plain_thoughts(probed, row["question"], probed.config.num_thoughts, unseen[row["question"]])
    embeds = plain.embeds(probed, example["input_ids"], row["question"], given)
    theirs = probed.backbone(inputs_embeds=embeds[None], labels=torch.tensor([example["labels"]])).loss
    weights = list(probed.projector.parameters())
    found, expected = ([loss, *torch.autograd.grad(loss, weights)] for loss in (ours, theirs))
    assert all((a - b).norm() < 1e-3 * b.norm() for a, b in zip(found, expected, strict=True))


def test_it_is_saved_loaded_and_served(probed, server, tmp_path):  # noqa: F811
    probed.save_pretrained(tmp_path / "model")
    expected = probed.solve(ASKED, max_new_tokens=6)
    assert AutoModel.from_pretrained(tmp_path / "model").solve(ASKED, max_new_tokens=6) == expected
    light = SoftCoTForCausalLM.from_pretrained(tmp_path / "model", embeddings_only=True)
    assert light.solve(ASKED, **server.options) == expected
    fewer = AutoModel.from_pretrained(tmp_path / "model", num_thoughts=9).solve(ASKED, max_new_tokens=6)
    assert fewer == probed.solve(ASKED, max_new_tokens=6, num_thoughts=9)
    assert "not the one of" in (tmp_path / "model/README.md").read_text()
    with pytest.raises(ValueError, match="assist-cot needs an assistant that can write"):
        evaluate_model(probed, TICKETS[:4], tmp_path / "results", methods=["assist-cot"])


def test_the_stock_trainer_trains_the_vectors_and_leaves_the_probes(tiny, encoder, tmp_path):
    model = SoftCoTForCausalLM.from_models(tiny("llama"), encoder())
    fit_probes(model, LABELS)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    examples = [model.training_examples(row["question"], row["answer"])[0] for row in LABELS]
    args, collator = TrainingArguments(tmp_path, max_steps=2, use_cpu=True), DataCollatorForSeq2Seq(model.tokenizer)
    Trainer(model, args, train_dataset=examples, data_collator=collator).train()
    changed = {name for name, weight in model.state_dict().items() if not torch.equal(weight, before[name])}
    assert changed == {"projector.weight", "projector.vectors.weight"} and len(model.config.labels) == 6
    with pytest.raises(ValueError, match="needs a softcot model that has probes"):
        fit_probes(SoftCoTForCausalLM.from_models(tiny("llama"), tiny("qwen2"), projector_init="plain"), LABELS)
    with pytest.raises(ValueError, match="nothing to find"):
        fit_probes(SoftCoTForCausalLM.from_models(tiny("llama"), encoder()), "demo")


@pytest.mark.parametrize("family", ["bert", "roberta", "mpnet", "distilbert", "deberta-v2", "modernbert", "gpt2"])
def test_any_encoder_or_decoder_is_read_alike_in_a_batch_and_past_its_limit(tiny, encoder, family):
    model = SoftCoTForCausalLM.from_models(tiny("llama"), tiny(family) if family == "gpt2" else encoder(family))
    fit_probes(model, LABELS)
    model.projector.weight.data.fill_(1e-3)
    assert model.method.sketches([row["question"] for row in LABELS]) == [row["answer"] for row in LABELS]
    expected = torch.stack([plain_thoughts(model, question, model.config.num_thoughts) for question in ASKED])
    torch.testing.assert_close(model.soft_thoughts(**prompts(model, ASKED)), expected, atol=1e-4, rtol=1e-4)
    if family != "gpt2":  # they read 96 positions, some of them from after the padding's
        assert len(model.solve(["a " * words for words in (1, 92, 93, 94, 95, 130)], max_new_tokens=1)) == 6


def test_special_tokens_in_a_question_or_a_sketch_stay_text(probed):
    specials = set(probed.tokenizer.added_tokens_decoder)
    assert not specials & set(probed.method.sketch_ids('{"order": "<|eot|><|softcot_thought|>"}'))
    assert probed.method._tokens(Question("a [SEP] b")).windows[0].ids.count(3) == 1


@pytest.mark.parametrize(
    ("rows", "assistant", "settings", "said"),
    [
        (LABELS, "qwen2", {}, "probes, with .* because the answers have values that recur"),
        (LABELS, "qwen2", {"projector_init": "scaled"}, "scaled, with 4 thoughts, because it was asked for"),
        (LABELS, "qwen2", {"placeholder": "So"}, "fitted, with 4 thoughts"),
        (LABELS, "qwen2", {"method": "softcot++"}, "scaled, with 4 thoughts"),
        (COPIES, "qwen2", {}, "fitted"),
        (
            COPIES,
            "bert",
            {},
            r"probes, with \d\d thoughts.*\nOn rows that they were not fitted to, .* sketch (9\d|100).\d%",
        ),
        (demo_rows("train")[:24], "qwen2", {}, "fitted, with 4 thoughts, because it suits the recipe"),
        (demo_rows("train")[:24], "bert", {}, "probes, with 4 thoughts, because the assistant is an encoder"),
        ([row | {"rationale": None} for row in demo_rows("train")[:24]], "bert", {}, "grpo.*\n.* probes, with 4"),
    ],
)
def test_training_picks_the_projector_and_says_why(tiny, encoder, tmp_path, capsys, rows, assistant, settings, said):
    model = SoftCoTForCausalLM.from_models(
        tiny("llama"), encoder() if assistant == "bert" else tiny(assistant), **settings
    )
    train_projector(model, rows, short_run(tmp_path, max_steps=1), max_new_tokens=4, keep_worse=True)
    assert re.search(said, capsys.readouterr().out)
    assert AutoModel.from_pretrained(tmp_path).solve(ASKED, max_new_tokens=3) == model.solve(ASKED, max_new_tokens=3)


def test_a_whole_sketch_takes_few_steps_unless_a_length_is_given(tiny, encoder, tmp_path):
    def steps(name, rows, **changes):
        model = SoftCoTForCausalLM.from_models(tiny("llama"), encoder())
        args = short_run(tmp_path / name, max_steps=-1, save_strategy="no", per_device_train_batch_size=6, **changes)
        return train_projector(model, rows, args, validation_rows=0).state.global_step

    noted = [row | {"answer": {"queue": row["answer"], "note": f"No {i}"}} for i, row in enumerate(LABELS)]
    assert [steps("a", LABELS), steps("b", LABELS, num_train_epochs=3), steps("c", noted)] == [24, 30, 30]


def test_too_few_thoughts_for_the_sketch_are_named(tiny, encoder):
    with pytest.warns(UserWarning, match=r"60 of 60 replies do not fit in 6 thoughts.* --num-thoughts \d\d"):
        fit_probes(model := SoftCoTForCausalLM.from_models(tiny("llama"), encoder(), 6), TICKETS)
    assert not sketches_whole_reply(model, as_source(TICKETS).rows("train"))


def test_a_killed_run_ends_with_the_same_weights(softcot, kill_after, tiny, encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in TICKETS))
    command = ["train", "--backbone", tiny("llama"), "--assistant", encoder(), "--data=rows.jsonl", "--max-steps=4"]
    command += ["--max-new-tokens=4", "--save-steps=2", "--eval-steps=2", "--output-dir"]
    softcot(*command, "whole")
    begun = kill_after(2)
    with pytest.raises(SystemExit):
        softcot(*command, "killed")
    softcot(*command, "killed")
    whole, killed = (load_file(f"{name}/model.safetensors") for name in ("whole", "killed"))
    assert len(begun) == 5 and all(torch.equal(whole[name], killed[name]) for name in whole)


def test_an_encoder_is_refused_where_it_cannot_work(tiny, encoder):
    for models, options in [
        ((tiny("llama"), encoder("distilbert")), {"method": "softcot++"}),
        ([encoder("mpnet")] * 2, {}),
    ]:
        with pytest.raises(ValueError, match="is an encoder, which can only be the assistant of"):
            SoftCoTForCausalLM.from_models(*models, **options)


@pytest.mark.real
def test_the_real_encoder_routes_other_wordings():
    models = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
    model, rows = SoftCoTForCausalLM.from_models(*models), ticket_rows("test")
    fit_probes(model, ticket_rows("train")[:240])
    sketches = model.method.sketches([row["question"] for row in rows])
    assert sum(sketch == row["answer"] for sketch, row in zip(sketches, rows, strict=True)) > len(rows) / 2


def test_the_confidence_is_calibrated_to_labels_that_are_partly_noise(tiny, encoder, tmp_path):
    rows = [row | {"answer": json.loads(row["answer"])["queue"]} for row in ticket_rows("train")]
    draw, labels = random.Random(0), sorted({row["answer"] for row in rows})
    rows = [row | {"answer": draw.choice(labels)} if draw.random() < 0.4 else row for row in rows]
    model = SoftCoTForCausalLM.from_models(tiny("llama"), encoder())
    fit_probes(model, rows[:400], progress=False)
    model.save_pretrained(tmp_path)
    model, unseen = AutoModel.from_pretrained(tmp_path), rows[400:]
    sketches = model.method.sketches([row["question"] for row in unseen])
    judges = [model.prompt_for(row["question"]).confidence for row in unseen]
    chances = [judge(sketch) for judge, sketch in zip(judges, sketches, strict=True)]
    right = fmean(sketch == row["answer"] for sketch, row in zip(sketches, unseen, strict=True))
    assert 0.3 < right < 0.8 and fmean(chances) == pytest.approx(right, abs=0.08)
    assert judges[0](next(label for label in labels if label != sketches[0])) < chances[0]
    (solution,) = model.solve([unseen[0]["question"]], constrain_labels=True)
    assert solution.confidence == pytest.approx(judges[0](solution.answer), abs=1e-3)


@pytest.mark.real
def test_a_question_about_something_else_has_little_confidence(tiny):
    model = SoftCoTForCausalLM.from_models(tiny("llama"), "sentence-transformers/all-MiniLM-L6-v2")
    fit_probes(model, [row | {"answer": json.loads(row["answer"])["queue"]} for row in ticket_rows("train")], False)
    asked = ["What is the capital of France?", *(row["question"] for row in ticket_rows("test")[:20])]
    pairs = zip(asked, model.method.sketches(asked), strict=True)
    unrelated, *related = (model.prompt_for(question).confidence(sketch) for question, sketch in pairs)
    assert unrelated < 0.2 and fmean(related) > 0.6


def sketches_whole_reply(model, rows):
    return AnswersToSketch(rows, model.config.kind, model.config.labels).are_whole_replies(model.method)
