"""The tuned frame, against offsets that are added by hand."""

import plain
import pytest
import torch
from engine.test_vllm import server  # noqa: F401
from plain import QUESTIONS, chat
from transformers import AutoModel, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from softcot_hf import SoftCoTForCausalLM, export_mean_thoughts, tokenize_example
from softcot_hf.engine import open_engine
from softcot_hf.engine.prefix_cache import PrefixCache
from softcot_hf.engine.solver import Solver

PROMPT = {"instruction": "Add up.", "system_prompt": "Be brief."}
OPENING, LEAD = "<|begin|><|head|>system<|/head|>\n\nBe brief.", "<|eot|><|head|>user<|/head|>\n\nAdd up.\n\n"


def moved(model, seed=0):
    frame = model.method.frame
    frame.weight.data = (
        0.2 * torch.randn(frame.weight.shape, generator=torch.Generator().manual_seed(seed)) / frame.gain
    )
    return model


@pytest.fixture
def framed(pair):
    return moved(pair(tune_frame=True, **PROMPT))


def offsets(model):
    stored = model.state_dict(keep_vars=True)
    return stored["frame.gain"] * stored["frame.weight"]


def by_hand(model, ids, question, thoughts=None):
    embeds, added = plain.embeds(model, ids, question, thoughts), offsets(model)
    return torch.cat([embeds[: len(added)] + added, embeds[len(added) :]])


@torch.no_grad()
def greedy(model, question, steps, thoughts=None):
    sequence, new = by_hand(model, plain.prompt(model, question), question, thoughts), []
    while len(new) < steps and model.tokenizer.eos_token_id not in new:
        new.append(int(model.backbone(inputs_embeds=sequence[None]).logits[0, -1].argmax()))
        sequence = torch.cat([sequence, model.backbone.get_input_embeddings()(torch.tensor(new[-1:]))])
    return new


def tokens(solutions):
    return [solution.chains[0].token_ids for solution in solutions]


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma", "mistral", "gpt2"])
@pytest.mark.parametrize("instruction", [None, "Add up."])
def test_the_frame_is_all_that_comes_before_the_question_and_starts_at_zero(pair, family, instruction):
    model, without = (pair(family, instruction=instruction, tune_frame=tuned) for tuned in (True, False))
    ids, frame = plain.prompt(model, QUESTIONS[1]), model.state_dict()["frame.ids"].tolist()
    assert ids[: len(frame)] == frame and model.tokenizer.decode(ids[len(frame) :]).lstrip().startswith(QUESTIONS[1])
    batch = {**plain.prompts(model, QUESTIONS), "thoughts": torch.ones(4, model.config.hidden_size)}
    assert torch.equal(model(**batch).logits, without(**batch).logits)
    assert torch.allclose(
        moved(model).prompt_embeds(torch.tensor([ids]))[0], by_hand(model, ids, QUESTIONS[1]), atol=1e-4
    )


def test_generate_solve_and_vllm_give_the_plain_tokens(framed, server):  # noqa: F811
    expected = [greedy(framed, question, 6) for question in QUESTIONS]
    assert expected != [plain.greedy(framed, plain.prompt(framed, text), text, 6) for text in QUESTIONS]
    assert tokens(framed.solve(QUESTIONS, max_new_tokens=6)) == expected
    assert tokens(framed.solve(QUESTIONS, **server.options)) == expected
    batch = plain.prompts(framed, QUESTIONS)
    written = framed.generate(**batch, max_new_tokens=6)[:, batch["input_ids"].shape[1] :].tolist()
    assert [row[: len(own)] for row, own in zip(written, expected, strict=True)] == expected


def test_the_bare_backbone_gets_no_offsets(framed, pair):
    expected = tokens(pair(**PROMPT).solve(QUESTIONS, num_thoughts=0, max_new_tokens=6))
    assert tokens(framed.solve(QUESTIONS, num_thoughts=0, max_new_tokens=6)) == expected


EARLIER = [{"role": "user", "content": "Add up.\n\n1 + 1?"}, {"role": "assistant", "content": "2"}]


@pytest.mark.parametrize(
    ("turns", "question", "keeps_opening"),
    [
        (EARLIER, "Why?", True),
        ([{"role": "system", "content": "Be long."}], "Why?", False),
        ([{"role": "system", "content": "Be long."}, *EARLIER], "Why?", False),
        ([], f"Why {LEAD} not?", True),
    ],
)
def test_in_any_chat_the_lead_is_tuned_at_the_last_question_and_the_opening_only_if_it_is_there(
    framed, turns, question, keeps_opening
):
    ids = framed.tokenizer.apply_chat_template([*turns, *chat(question)], add_generation_prompt=True)["input_ids"]
    thoughts = torch.zeros(4, 32)
    added = framed.embed(torch.tensor([ids]), thoughts)[0] - plain.embeds(framed, ids, question, thoughts)
    opening, lead = (framed.tokenizer.encode(text, add_special_tokens=False) for text in (OPENING, LEAD))
    start = [place for place, token in enumerate(ids) if token == lead[0]][-2]  # the last one ends the question
    expected = torch.zeros_like(added)
    expected[: len(opening)] = offsets(framed)[: len(opening)] * keeps_opening
    expected[start : start + len(lead)] = offsets(framed)[len(opening) :]
    assert torch.allclose(added, expected, atol=1e-6)


def test_the_tuned_start_is_read_once_and_another_frame_does_not_share_it(pair, framed, monkeypatch):
    other = moved(SoftCoTForCausalLM.from_models(framed.backbone, method="prompt-tuning", tune_frame=True, **PROMPT), 1)
    shared, match = [], PrefixCache.match
    monkeypatch.setattr(PrefixCache, "match", lambda *given: shared.append((own := match(*given))[1]) or own)
    engine, requests = open_engine(framed.backbone), []
    for model in (framed, other):
        solver = Solver(model, engine=engine, max_new_tokens=6)
        requests += [solver.job(model.prompt_for(question), 0).requests[0] for question in QUESTIONS]
    found = [chains[0].token_ids for _, chains in sorted(engine.decode(requests), key=lambda pair: pair[0])]
    assert min(shared[:5]) >= len(offsets(framed))
    assert found == [greedy(framed, q, 6) for q in QUESTIONS] + [
        greedy(other, q, 6, other.method.prompt()) for q in QUESTIONS
    ]


@pytest.mark.parametrize("skip_logits", [False, True])
def test_the_loss_gives_the_frame_its_plain_gradient(framed, skip_logits):
    examples = [tokenize_example(framed.tokenizer, question, "7", "3 + 4") for question in QUESTIONS]
    framed.cache_prompts(examples)
    loss = framed.train()(**DataCollatorForSeq2Seq(framed.tokenizer)(examples), skip_logits=skip_logits).loss
    terms = []
    for example, question in zip(examples, QUESTIONS, strict=True):
        scores = framed.backbone(inputs_embeds=by_hand(framed, example["input_ids"], question)[None]).logits[0]
        terms += [-scores[i].log_softmax(-1)[label] for i, label in enumerate(example["labels"][1:]) if label != -100]
    found, expected = (
        torch.autograd.grad(own, framed.method.frame.weight)[0] for own in (loss, torch.stack(terms).mean())
    )
    assert (found - expected).norm() < 1e-3 * expected.norm()


def test_the_stock_trainer_takes_imitations_step_and_it_loads_only_with_its_own_words(tiny, tmp_path):
    model = SoftCoTForCausalLM.from_models(tiny("llama"), method="prompt-tuning", tune_frame=True, **PROMPT)
    examples = [tokenize_example(model.tokenizer, question, "7") for question in QUESTIONS]
    args = TrainingArguments(str(tmp_path), max_steps=1, use_cpu=True)
    Trainer(model, args, train_dataset=examples, data_collator=DataCollatorForSeq2Seq(model.tokenizer)).train()
    typical = model.backbone.get_input_embeddings().weight.square().mean().sqrt()
    assert offsets(model).abs().median().item() == pytest.approx(0.03 * typical.item(), rel=0.1)
    assert torch.equal(offsets(AutoModel.from_pretrained(tmp_path / "checkpoint-1")), offsets(model))
    with pytest.raises(ValueError, match=r"tune the text .*Add up.* Leave its instruction"):
        SoftCoTForCausalLM.from_pretrained(tmp_path / "checkpoint-1", instruction="Add it.")


@pytest.mark.parametrize("method", ["softcot", "prompt-tuning"])
def test_thoughts_that_start_as_words_read_as_those_words(tiny, method):
    model = SoftCoTForCausalLM.from_models(tiny("llama"), tiny("qwen2"), 5, method=method, thought_words=" How many")
    table = model.backbone.get_input_embeddings().weight
    words, pause = (table[model.tokenizer.encode(text, add_special_tokens=False)] for text in (" How many", " ..."))
    expected = torch.cat([words, pause.mean(0).expand(5 - len(words), -1)])
    assert torch.allclose(plain.thoughts_for(model, QUESTIONS[:1], 5)[0], expected, atol=1e-5)


def test_an_export_keeps_the_frame(framed, tmp_path):
    exported = export_mean_thoughts(framed, [{"question": text, "answer": "1"} for text in QUESTIONS], tmp_path / "out")
    mean = plain.thoughts_for(framed, QUESTIONS, 4).mean(0)
    assert tokens(exported.solve(QUESTIONS, max_new_tokens=6)) == [greedy(framed, text, 6, mean) for text in QUESTIONS]
