"""System prompts, template variables, the date, chats, and the forms of thinking models."""

import json
import shutil
from datetime import datetime
from pathlib import Path
from threading import Thread

import mistral_common
import plain
import pytest
import torch
from plain import QUESTIONS, chat, prompt, prompts
from transformers import AutoModel, AutoTokenizer

from softcot_hf import SoftCoTForCausalLM, evaluate_model, tokenize_example
from softcot_hf.engine import Engine, Written
from softcot_hf.evaluation.results import ResultFolder
from softcot_hf.prompting.template import chat_text, dated_template

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n"
# Each is the form of a family's template, with the tokens that it needs, and the reply that it should be trained on.
FORMS = {
    "qwen3": (
        TURNS + "{% if m.role == 'assistant' and loop.last %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
        "{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
        "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}{% endif %}",
        ["<think>", "</think>"],
        "<think>\n\n</think>\n\nThe answer is 7.<|im_end|>",
    ),
    "deepseek": (
        TURNS + "{{ m.content.split('</think>')[-1] }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}{% endif %}",
        [],
        "\n</think>\n\nThe answer is 7.<|im_end|>",
    ),
    "gpt-oss": (
        "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}<|channel|>final{% endif %}"
        "<|message|>{{ m.content }}{{ '<|return|>' if m.role == 'assistant' and loop.last else '<|end|>' }}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
        ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>"],
        "<|channel|>final<|message|>The answer is 7.<|return|>",
    ),
}
THINKING = {
    "qwen3": "<think>\nIs the answer 5?</think>\n\n",
    "deepseek": "Is the answer 5?</think>\n\n",
    "gpt-oss": "<|channel|>analysis<|message|>Is the answer 5?<|end|><|start|>assistant<|channel|>final<|message|>",
}
DATED = (
    "{% if strftime_now is defined %}{% set today = strftime_now('%d %b %Y, %A') %}{% endif %}Today: {{ today }}, "
    "{{ tone | default('plain') }}\n" + TURNS + "{{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant\n"
)


@pytest.fixture
def templated(tiny, tmp_path):
    def build(template, specials=()):
        folder = shutil.copytree(tiny("qwen2"), tmp_path / "backbone")
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens(list(specials), special_tokens=True)
        tokenizer.chat_template = template
        tokenizer.save_pretrained(folder)
        return folder

    return build


def reply(tokenizer, example):
    return tokenizer.decode([i for i in example["labels"] if i != -100])


def test_the_date_is_pinned_and_stored(templated, tmp_path):
    folder = templated(DATED)
    for date, written in ((None, "01 Jan 2026, Thursday"), ("2024-02-29", "29 Feb 2024, Thursday")):
        SoftCoTForCausalLM.from_models(folder, folder, prompt_date=date).save_pretrained(tmp_path / "model")
        for tokenizer in (
            AutoTokenizer.from_pretrained(tmp_path / "model"),
            AutoModel.from_pretrained(tmp_path / "model").tokenizer,
        ):
            assert tokenizer.apply_chat_template(chat("Why?"), tokenize=False).startswith(f"Today: {written},")
    own = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat("Why?"), tokenize=False)
    assert str(datetime.now().year) in own  # so the backbone's template does ask for the day
    with pytest.raises(ValueError, match="prompt_date must be a date"):
        SoftCoTForCausalLM.from_models(folder, folder, prompt_date="today")


def test_the_system_prompt_and_variables_reach_training_and_every_method(
    softcot, refused, templated, data, tmp_path, monkeypatch
):
    folder, seen, decode = templated(DATED), [], Engine.decode
    monkeypatch.setattr(Engine, "decode", lambda self, requests: seen.extend(requests) or decode(self, requests))
    flags = ["--system-prompt=Be {{ kind }}.", '--chat-template-kwargs={"tone": "dry", "unused": [null, true]}']
    shared = ["--data", data, "--max-new-tokens=2", "--output-dir"]
    training = ["--recipe=gold", "--tune-frame", "--max-steps=1"]
    softcot("train", f"--backbone={folder}", f"--assistant={folder}", *flags, *training, *shared, tmp_path / "m")
    evaluate = ["eval", tmp_path / "m", "--limit=2", "--methods", "zero-shot", "few-shot", "cot-unk", "softcot", "mean"]
    softcot(*evaluate, *shared, tmp_path / "r")
    model = AutoModel.from_pretrained(tmp_path / "m")
    model.solve(["Why?"], max_new_tokens=1)
    read = [*(request.ids for request in seen), tokenize_example(model.tokenizer, "Why?", "1")["input_ids"]]
    start = "Today: 01 Jan 2026, Thursday, dry\n<|im_start|>system\nBe {{ kind }}.<|im_end|>"
    assert len(read) > 12 and all(model.tokenizer.decode(ids).startswith(start) for ids in read)

    own = model.tokenizer.apply_chat_template(
        [{"role": "system", "content": "Mine."}, *chat("Why?")], tokenize=False, tone="warm"
    )
    assert ", warm\n<|im_start|>system\nMine.<|im_end|><|im_start|>user" in own
    assert "Leave its instruction, examples, system" in refused(
        *evaluate, "--system-prompt=Other.", *shared, tmp_path / "o"
    )
    bare = ["eval", f"--backbone={folder}", "--limit=1", *shared, tmp_path / "bare"]
    softcot(*bare, *flags)
    assert "system_prompt was" in refused(*bare, *flags, "--system-prompt=Other.")


def test_a_system_prompt_or_variable_that_cannot_work_is_named(tiny):
    with pytest.raises(ValueError, match=r"No system turn.*`instruction`"):
        SoftCoTForCausalLM.from_models(tiny("mistral"), method="lora", system_prompt="Be kind.")
    with pytest.raises(ValueError, match="cannot set 'a b'"):
        SoftCoTForCausalLM.from_models(tiny("llama"), method="lora", chat_template_kwargs={"a b": 1})


@pytest.mark.parametrize("position", ["question", "reply"])
@pytest.mark.parametrize("form", FORMS)
def test_a_thinking_model_trains_on_its_own_form_and_is_marked_after_thinking(templated, monkeypatch, form, position):
    template, specials, expected = FORMS[form]
    model = SoftCoTForCausalLM.from_models(
        templated(template, specials), method="prompt-tuning", thought_position=position
    )
    tokenizer, example = model.tokenizer, tokenize_example(model.tokenizer, "Why?", "7")
    assert reply(tokenizer, example) == expected and example["input_ids"][: example["labels"].count(-100)] == prompt(
        model, "Why?"
    )

    end = example["input_ids"][-1]
    finished, unfinished = (
        [*tokenizer.encode(text), end] for text in (THINKING[form] + "It is 7.", THINKING[form].partition("?")[0])
    )
    monkeypatch.setattr(
        Engine, "decode", lambda *_: enumerate([[Written(finished, False)], [Written(unfinished, False)]])
    )
    (whole,), (cut,) = (solution.chains for solution in model.solve(["Why?", "How?"]))
    assert (whole.answer, whole.truncated, cut.answer, cut.truncated) == ("7", False, None, True)
    # Self-distillation trains on the very tokens that were sampled.
    assert tokenize_example(tokenizer, "Why?", None, whole.text)["input_ids"] == prompt(model, "Why?") + finished


def test_with_thinking_turned_off_the_reply_has_no_block_of_its_own(templated):
    options = {"method": "lora", "chat_template_kwargs": {"enable_thinking": False}}
    tokenizer = SoftCoTForCausalLM.from_models(templated(*FORMS["qwen3"][:2]), **options).tokenizer
    for rationale in (None, "<think>Hm.</think>"):
        example = tokenize_example(tokenizer, "Why?", "7", rationale)
        assert reply(tokenizer, example) == "The answer is 7.<|im_end|>"
        assert tokenizer.decode(example["input_ids"]).count("</think>") == 1


def test_solve_takes_chats(model):
    turns = [
        {"role": "system", "content": "Be kind."},
        *chat(QUESTIONS[0]),
        {"role": "assistant", "content": "7"},
        *chat(QUESTIONS[1]),
    ]
    ids = model.tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    with_history, alone = model.solve([turns, QUESTIONS[1]], max_new_tokens=6)
    assert with_history.chains[0].token_ids == plain.greedy(model, ids, QUESTIONS[1], 6) != alone.chains[0].token_ids
    with pytest.raises(ValueError, match="must end with the user's turn"):
        model.solve([turns[:3]])
    with pytest.raises(TypeError, match="list of questions or chats"):
        model.solve(turns)


def test_solve_reads_no_question_back_from_ids_and_agrees_with_generate(model, monkeypatch, tmp_path):
    questions = ["  Why <|eot|> not?\n", QUESTIONS[0]]
    expected = [
        model.generate(**prompts(model, [question]), max_new_tokens=5)[0, -5:].tolist() for question in questions
    ]
    monkeypatch.delattr(type(model.layout), "questions")
    assert [solution.chains[0].token_ids for solution in model.solve(questions, max_new_tokens=5)] == expected
    evaluate_model(model, [{"question": question, "answer": 1} for question in questions], tmp_path, max_new_tokens=1)
    assert len(list(ResultFolder(tmp_path).samples())) == 8


def test_disabling_thoughts_leaves_other_threads_alone(model):
    expected, found = model.solve(QUESTIONS, max_new_tokens=5), []
    with model.disable_thoughts():
        thread = Thread(target=lambda: found.append(model.solve(QUESTIONS, max_new_tokens=5)))
        thread.start()
        bare = model.solve(QUESTIONS, max_new_tokens=5)
        thread.join()
    assert found == [expected] != [bare]


def test_a_tekken_tokenizer_loads_beside_mistral_common(tiny, tmp_path):
    folder = shutil.copytree(tiny("mistral"), tmp_path / "mistral")
    tekken = json.loads(Path(mistral_common.__file__).with_name("data").joinpath("tekken_240718.json").read_bytes())
    tekken["vocab"], tekken["config"]["default_vocab_size"] = tekken["vocab"][:300], 1300
    (folder / "tekken.json").write_text(json.dumps(tekken))
    assert type(AutoTokenizer.from_pretrained(folder)).__name__ == "MistralCommonBackend"
    model, usual = (SoftCoTForCausalLM.from_models(name, name) for name in (folder, tiny("mistral")))
    assert torch.equal(
        model.prompt_embeds(**prompts(model, QUESTIONS)), usual.prompt_embeds(**prompts(usual, QUESTIONS))
    )


def test_an_assistants_own_template_takes_the_prompt_date(tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny("qwen2"))
    tokenizer.chat_template = "{{ strftime_now('%d %B %Y') }}: {{ messages[0].content }}"
    template = dated_template(tokenizer, "2025-02-03")
    assert chat_text(tokenizer, chat("Why?"), chat_template=template) == "03 February 2025: Why?"


@pytest.mark.real
@pytest.mark.parametrize("thinking", [True, False])
def test_smollm3s_own_template_gives_the_training_example(tiny, thinking):
    own = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM3-3B")
    options = {"chat_template_kwargs": {"enable_thinking": thinking}, "backbone_kwargs": {"tokenizer": own}}
    backbone = tiny("llama", vocab_size=len(own))
    model = SoftCoTForCausalLM.from_models(backbone, method="prompt-tuning", system_prompt="Be kind.", **options)
    turns = [
        {"role": "system", "content": "Be kind."},
        *chat("Why?"),
        {"role": "assistant", "content": "The answer is 7."},
    ]
    expected = own.apply_chat_template(turns, tokenize=False, enable_thinking=thinking)
    expected = expected.replace(datetime.now().strftime("%d %B %Y"), "01 January 2026")
    assert (
        model.tokenizer.decode(tokenize_example(model.tokenizer, "Why?", "7", None, 0)["input_ids"])
        == expected.rstrip()
    )
    assert model.layout.questions([prompt(model, "Why?")]) == (["Why?"], 4)
