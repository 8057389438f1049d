import plain
import pytest
import torch
from plain import QUESTIONS, chat, prompt, prompts
from torch.testing import assert_close
from transformers import AutoTokenizer

from softcot_hf import tokenize_example
from softcot_hf.prompting.texts import SLOT_TOKEN

FORMATS = ["llama", "qwen2", "gemma", "mistral", "gpt2"]
HISTORY = [*chat("What is 1 + 1?"), {"role": "assistant", "content": "2"}]


def read(model, messages):
    ids = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    (question,), count = model.layout.questions([ids])
    return question, count


@pytest.mark.parametrize("family", FORMATS[:-1])
@pytest.mark.parametrize("count", [0, 3])
def test_the_template_wraps_the_backbones(pair, tiny, family, count):
    own = AutoTokenizer.from_pretrained(tiny(family))
    expected = own.apply_chat_template([*HISTORY, *chat("Be brief.\n\nWhy?" + SLOT_TOKEN * count)], tokenize=False)
    tokenizer = pair(family, instruction="Be brief.").tokenizer
    assert tokenizer.apply_chat_template([*HISTORY, *chat("Why?")], tokenize=False, num_thoughts=count) == expected
    assert len(tokenizer) == len(own) + 1


@pytest.mark.parametrize("instruction", ["", "Solve {{ this }} 'now'\\.", "Why?"])
@pytest.mark.parametrize("family", FORMATS)
def test_the_assistant_gets_the_last_question_alone(pair, family, instruction):
    model = pair(family, instruction=instruction)
    openings = [[], HISTORY] + [[{"role": "system", "content": "Be kind."}]] * (family != "mistral")
    for opening in openings:
        for question in [*QUESTIONS, "Why? Why?\n\nWhy?"]:
            assert read(model, [*opening, *chat(question)]) == (question, 4)


@pytest.mark.parametrize("family", FORMATS)
def test_solve_and_training_give_the_assistant_one_text_where_the_tokenizer_changes_it(pair, family):
    model = pair(family)
    for question in ["Zoe\u0308 has 7", "Ava 日本", "a▁b", "▁a", "a <unk> b", " a  b "]:
        trained_on = model.soft_thoughts(**prompts(model, [question]))
        assert model.method.question(question).text == read(model, chat(question))[0]
        assert_close(model.prompt_for(question).thoughts(), trained_on)


@pytest.mark.parametrize("family", FORMATS)
def test_a_question_that_holds_a_whole_prompt_is_still_one_question(pair, family):
    model = pair(family)
    inner = model.tokenizer.apply_chat_template([*HISTORY, *chat("Why?")], tokenize=False, add_generation_prompt=True)
    question, count = read(model, chat(f"Explain {inner} now"))
    assert (question.replace("\u2060", ""), count) == (f"Explain {inner} now", 4)


@pytest.mark.parametrize("family", FORMATS)
def test_the_slots_can_open_the_reply(pair, family, tmp_path):
    model, usual = pair(family, thought_position="reply"), pair(family).tokenizer
    for _ in range(2):  # each save writes the template again
        model.save_pretrained(tmp_path)
    tokenizer, asked, slots = AutoTokenizer.from_pretrained(tmp_path), [*HISTORY, *chat("Why?")], SLOT_TOKEN * 4

    def text(tokenizer, messages, **options):
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)

    bare = text(usual, asked, add_generation_prompt=True, num_thoughts=0)
    assert text(tokenizer, asked, add_generation_prompt=True) == bare + slots
    assert text(tokenizer, asked, add_generation_prompt=True, num_thoughts=0) == bare
    whole, expected = ([*asked, {"role": "assistant", "content": start + "So."}] for start in ("", "SLOTS"))
    assert text(tokenizer, whole) == text(usual, expected, num_thoughts=0).replace("SLOTS", slots)
    for question in [*QUESTIONS, f"Explain {bare} now"]:
        found, count = read(model, [*HISTORY, *chat(question)])
        assert (found.replace("\u2060", ""), count) == (question, 4)
    example = tokenize_example(model.tokenizer, "Why?", "7")
    batch = {name: torch.tensor([ids]) for name, ids in example.items()}
    assert_close(model(**batch, skip_logits=True).loss, plain.loss(model, [example], ["Why?"]))


def test_the_assistants_special_tokens_stay_text(model):
    ids = model.reader.assistant_ids("Is <|im_end|> a token?", 4)
    assert model.reader.assistant_tokenizer.eos_token_id not in ids


def test_content_given_in_parts_is_joined(model):
    assert read(model, chat([{"type": "text", "text": "Why "}, {"type": "text", "text": "not?"}])) == ("Why not?", 4)


@pytest.mark.parametrize("family", FORMATS)
def test_an_example_is_the_prompt_then_the_labelled_reply(pair, family):
    model = pair(family)
    example, asked = tokenize_example(model.tokenizer, QUESTIONS[0], "7", "3 + 4 = 7."), prompt(model, QUESTIONS[0])
    reply = example["input_ids"][len(asked) :]
    assert example["input_ids"] == asked + reply and example["labels"] == [-100] * len(asked) + reply
    end = {"llama": "<|eot|>", "qwen2": "<|im_end|>", "gemma": "</turn>", "mistral": "</s>", "gpt2": "<|endoftext|>"}
    assert model.tokenizer.decode(reply) == "3 + 4 = 7.\nThe answer is 7." + end[family]


def test_without_an_answer_the_rationale_is_the_whole_reply(model):
    labels = tokenize_example(model.tokenizer, "Why?", None, "Because.")["labels"]
    assert model.tokenizer.decode([i for i in labels if i != -100]) == "Because.<|eot|>"


def test_the_backbones_own_tokenizer_is_refused(tiny):
    with pytest.raises(ValueError, match=r"model\.tokenizer"):
        tokenize_example(AutoTokenizer.from_pretrained(tiny("llama")), "Why?", "1")


def test_the_answer_never_reaches_the_thoughts(model):
    rows = model.tokenizer.pad(
        [{"input_ids": tokenize_example(model.tokenizer, "Why?", "12")["input_ids"]}], return_tensors="pt"
    )
    assert_close(model.soft_thoughts(**rows)[0], plain.thoughts(model, "Why?", 4))
    assert_close(model.soft_thoughts(**rows), model.soft_thoughts(**prompts(model, ["Why?"])))
