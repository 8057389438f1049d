"""What the probes read, and what they are trained to give: long questions, chats, people, and bare answers."""

import json

import pytest
import torch
from released.stored import restore
from released.write import ORDERS, frozen_models_by_name
from transformers import DataCollatorForSeq2Seq

from methods.probes.test_projector import sketches_whole_reply
from softcot_hf import SoftCoTForCausalLM, fit_probes
from softcot_hf.data.source import DataSource, as_source
from softcot_hf.methods.probes.fields import stored_value_fields
from softcot_hf.methods.probes.reading import read, tokenize

TOPICS = {"card": "my card is late", "refund": "send the money back", "login": "i cannot log in"}


def fitted(tiny, encoder, rows):
    fit_probes(model := SoftCoTForCausalLM.from_models(tiny("llama"), encoder()), rows)
    return model


def chat(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def trained_reply(model, *row):
    return model.tokenizer.decode([i for i in model.training_examples(*row)[0]["labels"][:-1] if i != -100])


def test_windows_read_every_token_once_with_the_instruction_and_some_context(tiny, encoder):
    model = SoftCoTForCausalLM.from_models(tiny("llama"), encoder())
    tokenizer, text = model.reader.assistant_tokenizer, " ".join(map(str, range(150)))
    tokens, whole = tokenize(model.assistant, tokenizer, "a\n\n", text), tokenizer.encode(f"a\n\n{text}")
    assert len(tokens.windows) > 2 and [i for window in tokens.windows for i in window.ids[window.kept]] == whole
    assert all(own.ids[:2] == whole[:2] and own.ids[-1] == whole[-1] and len(own.ids) <= 96 for own in tokens.windows)
    assert all(window.kept.start > 2 for window in tokens.windows[1:])
    last = [model.assistant.base_model(torch.tensor([own.ids]))[0][0, own.kept] for own in tokens.windows]
    (reading,) = read(model.assistant, [tokens])
    torch.testing.assert_close(reading.states.chunk(4, 1)[-1], torch.nn.functional.normalize(torch.cat(last)))


def test_an_affine_projector_reads_the_end_of_a_question_that_is_too_long_for_it(tiny):
    model = SoftCoTForCausalLM.from_models(tiny("llama"), tiny("qwen2"))
    question = " ".join(map(str, range(60)))
    whole = model.reader.assistant_ids(question, 4)
    opening = len(model.reader.assistant_tokenizer.encode(model.config.assistant_instruction))
    model.assistant.config.max_position_embeddings = opening + 30
    assert model.reader.assistant_ids(question, 4) == whole[:opening] + whole[-30:]
    assert len(model.solve(["Why?", question], max_new_tokens=1)) == 2


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
@pytest.mark.parametrize(
    "settings", [{}, {"instruction": "Sort.", "system_prompt": "Be kind.", "thought_position": "reply"}]
)
def test_the_earlier_turns_are_found_in_a_prompt_without_the_system_prompt(tiny, encoder, family, settings):
    layout = SoftCoTForCausalLM.from_models(tiny(family), encoder(), **settings).layout
    for opening in ([], [{"role": "system", "content": "You sort."}]):
        assert layout.earlier_as_in_prompt(opening) == ""
        assert layout.earlier_as_in_prompt(opening + chat("One a", "Two", "Three", "Four")) == "One a\nTwo\nThree\nFour"


def test_the_earlier_turns_reach_the_probes_by_every_route(tiny, encoder):
    chats = [chat(f"{TOPICS[key]} {n}", "Open a ticket?", "yes", key) for n in range(12) for key in TOPICS]
    model = fitted(tiny, encoder, [{"messages": own} for own in chats])
    asked = [chat(f"{TOPICS[key]} 5 5", "Open a ticket?", "yes") for key in TOPICS]
    assert model.method.sketches(asked) == list(TOPICS)
    sketched, table = [], model.backbone.get_input_embeddings()
    labels = {key: table(torch.tensor(model.method.sketch_ids(key))) for key in TOPICS}
    model.projector.register_forward_pre_hook(
        lambda _, inputs: sketched.extend(key for key, embeds in labels.items() if embeds.equal(inputs[1]))
    )
    batch = model.tokenizer.apply_chat_template(asked, add_generation_prompt=True, padding=True, return_tensors="pt")
    examples = [model.training_examples("yes", "card", earlier_turns=own[:2])[0] for own in chats[:3]]
    model.solve(asked, max_new_tokens=1)
    [model.prompt_for("yes", own[:2]).thoughts() for own in asked]  # as the server and evaluation do
    model.generate(**batch, max_new_tokens=1)
    model(**batch)
    model.train()(**DataCollatorForSeq2Seq(model.tokenizer)(examples))
    assert sketched == list(TOPICS) * 5


def test_the_backbone_is_not_trained_reply_an_email_that_the_question_lacks(tiny, encoder):
    answers = [{"topic": "ab"[n % 2] * 2, "email": f"p{n % 4}@inn.example"} for n in range(24)]
    rows = [{"question": f"hi {n}" + f" {own['email']}" * bool(n % 3), "answer": own} for n, own in enumerate(answers)]
    model = fitted(tiny, encoder, rows)
    assert "inn.example" not in model.config.to_json_string()
    replies = [json.loads(trained_reply(model, row["question"], json.dumps(row["answer"]))) for row in rows[:2]]
    assert replies == [{"topic": "aa"}, answers[1]]


def test_a_released_model_that_stored_emails_gives_one_only_if_the_question_has_it(tmp_path):
    folder = restore("19e75b3", tmp_path / "released") / "orders"
    with frozen_models_by_name(tmp_path):
        model = SoftCoTForCausalLM.from_pretrained(folder, dtype="float32")
    sketches = list(map(json.loads, model.method.sketches(ORDERS)))
    assert [own.get("email") for own in sketches] == ["p2@inn.example", None, None]
    assert sketches[0]["items"] == [{"dish": "tea", "size": "small"}, {"dish": "soup", "size": "large"}]


@pytest.mark.parametrize(("written", "bare"), [(["Yes", "no", "No"], ["yes", "no", "no"]), (["(A)", "B", "C"], "ABC")])
def test_a_yes_a_no_or_a_letter_is_sketched_and_trained_reply_bare(tiny, encoder, written, bare):
    pairs = list(zip(TOPICS.values(), written, strict=True))
    rows = [{"question": f"{text} {n}", "answer": answer} for n in range(10) for text, answer in pairs]
    model = fitted(tiny, encoder, rows)
    assert model.config.kind in ("yes_no", "choice") and sketches_whole_reply(model, as_source(rows).rows("train"))
    assert model.method.sketches(list(TOPICS.values())) == [trained_reply(model, *pair) for pair in pairs] == list(bare)


def test_a_set_of_labels_is_sketched_and_trained_reply_in_one_order(tiny, encoder):
    answers = ['["bb", "aa"]', '["aa", "bb"]', '["cc", "aa"]']
    rows = [
        {"question": f"{text} {n}", "answer": own} for n in range(8) for text, own in zip("xxy", answers, strict=True)
    ]
    model = fitted(tiny, encoder, source := DataSource(rows, kind="labels"))
    assert model.method.sketches(["y 3"]) == [trained_reply(model, "y 3", answers[2])] == ['["aa", "cc"]']
    assert sketches_whole_reply(model, source.rows("train")) and not stored_value_fields(model.config)


def test_one_reply_that_the_fields_cannot_rebuild_is_work_for_the_backbone(tiny, encoder):
    rows = as_source(
        [{"question": f"ref {n}", "answer": json.dumps(["aa", "bb"][: 1 + n % 2])} for n in range(12)],
    ).rows("train")
    model = fitted(tiny, encoder, rows)
    assert sketches_whole_reply(model, rows)
    for change in ({"answer": '["bb", "aa"]'}, {"answer": '["aa", "aa"]'}, {"completion": 'Here: ["aa"]'}):
        assert not sketches_whole_reply(model, [rows[0] | change, *rows[1:]])
