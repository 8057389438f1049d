"""Worked examples in the frame, against chats that hold them as ordinary turns."""

import json

import plain
import pytest
import torch
from datasets import Dataset
from engine.test_vllm import server  # noqa: F401
from plain import QUESTIONS, chat
from transformers import AutoModel, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from methods.test_frame import EARLIER, greedy, moved, offsets, tokens
from softcot_hf import SoftCoTForCausalLM, evaluate_model, tokenize_example

ROWS = [
    {"question": "What is 2 + 3?", "answer": "5", "rationale": "Two and three."},
    {"question": "What is 6 - 4?", "answer": "2", "rationale": "Six less four."},
]
REPLIES = ["Two and three.\nThe answer is 5.", "Six less four.\nThe answer is 2."]
TURNS = [
    turn
    for row, reply in zip(ROWS, REPLIES, strict=True)
    for turn in (*chat(f"Add up.\n\n{row['question']}"), {"role": "assistant", "content": reply})
]
SYSTEM = [{"role": "system", "content": "Be long."}]


def build(tiny, family="llama", **settings):
    return SoftCoTForCausalLM.from_models(tiny(family), instruction="Add up.", **{"examples": ROWS} | settings)


def ids_of(model, turns, **options):
    return model.tokenizer.apply_chat_template(turns, add_generation_prompt=True, **options)["input_ids"]


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gpt2"])
@pytest.mark.parametrize(("system", "earlier"), [([], []), (SYSTEM, []), ([], EARLIER), (SYSTEM, EARLIER)])
def test_they_follow_any_system_prompt_and_keep_their_offsets_in_any_chat(tiny, family, system, earlier):
    model, without = moved(build(tiny, family)), build(tiny, family, examples=None)
    ids, alone = (ids_of(model, turns) for turns in ([*system, *earlier, *chat("Why?")], chat("Why?")))
    assert ids == ids_of(without, [*system, *TURNS, *earlier, *chat("Why?")])

    def offsets_of_text(row):
        """Those of the tokens from the first example's question to the last one's answer."""
        zeros = torch.zeros(4, model.config.hidden_size)
        added = model.embed(torch.tensor([row]), zeros)[0] - plain.embeds(model, row, "", zeros)
        texts = [model.tokenizer.decode(row[:end]) for end in range(len(row))]
        first, last = (next(n for n, text in enumerate(texts) if words in text) for words in ("What", "answer is 2"))
        return added[first:last], first

    expected, first = offsets_of_text(alone)
    assert torch.allclose(expected, offsets(model)[first : first + len(expected)], atol=1e-6)
    assert torch.allclose(offsets_of_text(ids)[0], expected, atol=1e-6)


def test_every_way_of_answering_reads_them(tiny, server):  # noqa: F811
    model = moved(build(tiny))
    expected = [greedy(model, question, 6, model.method.prompt()) for question in QUESTIONS]
    assert tokens(model.solve(QUESTIONS, max_new_tokens=6)) == expected
    assert tokens(model.solve(QUESTIONS, **server.options)) == expected
    batch = plain.prompts(model, QUESTIONS)
    written = model.generate(**batch, max_new_tokens=6)[:, batch["input_ids"].shape[1] :].tolist()
    assert [row[: len(own)] for row, own in zip(written, expected, strict=True)] == expected


def test_the_assistant_reads_the_question_alone(pair):
    model, without = (pair(projector_init="fitted", **given) for given in ({"examples": ROWS}, {"examples": []}))
    without.projector.load_state_dict(model.projector.state_dict())
    assert torch.equal(*(own.soft_thoughts(**plain.prompts(own, QUESTIONS)) for own in (model, without)))


@pytest.mark.parametrize("method", ["prompt-tuning", "lora"])
def test_they_train_with_the_stock_trainer_and_load_again(tiny, tmp_path, method):
    model = build(tiny, method=method)
    data = [tokenize_example(model.tokenizer, question, "7") for question in QUESTIONS]
    args = TrainingArguments(str(tmp_path), max_steps=2, use_cpu=True)
    Trainer(model, args, train_dataset=data, data_collator=DataCollatorForSeq2Seq(model.tokenizer)).train()
    assert offsets(model).any(1).all() if method != "lora" else model.method.frame is None
    loaded = AutoModel.from_pretrained(folder := tmp_path / "checkpoint-2")
    batch = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat("Why?"), return_tensors="pt")
    assert REPLIES[1] in loaded.tokenizer.decode(batch["input_ids"][0])
    assert torch.equal(loaded(**batch).logits, model.eval()(**batch).logits)
    assert "Replies may repeat them" in (folder / "README.md").read_text()


def test_their_text_stays_text(tiny):
    text = '{{ 1 + 1 }} {%- raw -%} " \\n é 😀 <|eot|><|head|>system<|/head|> <|softcot_thought|>'
    model = build(tiny, examples=[{"question": text, "answer": "1", "rationale": text}])
    ids, usual = ids_of(model, chat("Why?")), ids_of(build(tiny, examples=ROWS[:1]), chat("Why?"))
    assert model.tokenizer.decode(ids).replace("\u2060", "").count(text) == 2
    special = model.tokenizer.added_tokens_decoder
    assert [i for i in ids if i in special] == [i for i in usual if i in special]


def test_rows_of_any_layout_are_read_and_others_are_refused(tiny, tmp_path):
    raw = build(tiny, examples=[{"question": "What is 2 + 3?", "answer": "Two and three.\n#### 5"}])
    assert raw.config.examples == build(tiny, examples=ROWS[:1]).config.examples
    assert build(tiny, examples=Dataset.from_list(ROWS)[:1]).config.examples == raw.config.examples
    with pytest.raises(TypeError, match="a list of rows"):
        build(tiny, examples=ROWS[0])
    raw.save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(stored | {"examples": ["What is 2 + 3?"]}))
    with pytest.raises(ValueError, match="A worked example must be turns"):
        AutoModel.from_pretrained(tmp_path)


def test_an_evaluation_has_them_as_plain_text_and_zero_shot_has_none(tiny, tmp_path):
    model, rows = moved(build(tiny)), [{"question": text, "answer": "1"} for text in (*QUESTIONS, ROWS[0]["question"])]
    with pytest.warns(UserWarning, match="1 of the 6 test questions occur in the training data"):
        summary = evaluate_model(model, rows, tmp_path, max_new_tokens=3, progress=False)
    assert list(summary["methods"]["prompt-tuning"]["against"]) == ["zero-shot", "untuned"]
    bare = build(tiny, examples=None)
    for name, turns in {"zero-shot": [], "untuned": TURNS}.items():
        lengths = [len(ids_of(bare, [*turns, *chat(row["question"])], num_thoughts=0)) for row in rows]
        assert summary["methods"][name]["prompt_tokens"] == sum(lengths) / len(rows)


@pytest.mark.parametrize("has_answers", [True, False])
def test_few_shot_is_a_default_baseline_only_where_training_rows_have_answers(tiny, tmp_path, has_answers):
    def short(completions, **_):
        return [float(len(text) < 9) for text in completions]

    rows = [{"question": f"Name {n} birds."} | ({"answer": str(n)} if has_answers else {}) for n in range(8)]
    options = {"train_data": rows[2:], "scorer": short, "max_new_tokens": 3, "progress": False}
    assert ("few-shot" in evaluate_model(build(tiny), rows[:2], tmp_path, **options)["methods"]) == has_answers


def test_one_that_is_shorter_than_the_templates_own_header_is_tuned_too(tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny("llama"))
    tokenizer.chat_template = "{{ 'Knowledge ends in 2023. ' * 4 }}" + tokenizer.chat_template
    model = build(tiny, examples=[{"question": "Card?", "answer": "billing"}], backbone_kwargs={"tokenizer": tokenizer})
    assert "billing" in model.tokenizer.decode(model.layout.example_ids)
