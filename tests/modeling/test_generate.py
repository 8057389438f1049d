import warnings

import plain
import pytest
import torch
from plain import QUESTIONS, chat, prompt, prompts
from tiny import FAMILIES
from transformers import AutoModelForCausalLM, GenerationConfig, TextIteratorStreamer, pipeline

STEPS = 8


def expected(model, question, steps=STEPS):
    return plain.greedy(model, prompt(model, question), question, steps)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_is_the_prompt_then_the_plain_tokens(pair, family, side):
    model = pair(family)
    model.tokenizer.padding_side = side
    inputs = prompts(model, QUESTIONS)
    output, width = model.generate(**inputs, max_new_tokens=STEPS), inputs.input_ids.shape[1]
    assert torch.equal(output[:, :width], inputs.input_ids)
    for row, question in zip(output[:, width:].tolist(), QUESTIONS, strict=True):
        tokens = expected(model, question)
        assert row[: len(tokens)] == tokens


def test_the_thoughts_change_what_these_tests_see(model):
    inputs = prompts(model, QUESTIONS)
    with model.disable_thoughts():
        bare = model.generate(**inputs, max_new_tokens=STEPS)
    assert (bare != model.generate(**inputs, max_new_tokens=STEPS)).any(1).all()
    ids = [i for i in prompt(model, QUESTIONS[1]) if i != model.config.slot_id]
    assert bare[1, -STEPS:].tolist() == plain.greedy(model, ids, None, STEPS)


def twin(model, question):
    """A stock causal LM that has this question's thoughts as four more words, and the prompt in its vocabulary."""
    stock = AutoModelForCausalLM.from_pretrained(model.backbone.name_or_path)
    table = stock.get_input_embeddings().weight
    rows = torch.cat([table, plain.thoughts(model, question, 4)]).detach()
    stock.set_input_embeddings(torch.nn.Embedding.from_pretrained(rows))
    stock.generation_config, words = model.generation_config, iter(range(len(table), len(rows)))
    return stock, torch.tensor([[next(words) if i == model.config.slot_id else i for i in prompt(model, question)]])


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 2},
        {"num_beams": 2, "do_sample": True},
        {"max_new_tokens": None, "max_length": 60},
        {"cache_implementation": "static"},
        {"use_cache": False},
        {"no_repeat_ngram_size": 2, "min_new_tokens": 4},
        {"generation_config": GenerationConfig(num_beams=2, max_new_tokens=5), "max_new_tokens": 5},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_act_as_on_a_stock_model(model, options):
    options = {name: value for name, value in ({"max_new_tokens": STEPS} | options).items() if value is not None}
    stock, ids = twin(model, QUESTIONS[0])
    torch.manual_seed(0)
    wanted = stock.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, ids.shape[1] :]
    torch.manual_seed(0)
    assert torch.equal(model.generate(**prompts(model, QUESTIONS[:1]), **options)[:, ids.shape[1] :], wanted)
    assert wanted.numel()


def test_the_repetition_penalty_covers_the_prompt_and_the_reply(model):
    ids = prompt(model, QUESTIONS[2])
    for _ in range(20):
        scores = plain.logits(model, ids, QUESTIONS[2])[-1].detach()
        for seen in set(ids) - {model.config.slot_id}:
            scores[seen] *= 1 / 3 if scores[seen] > 0 else 3
        ids.append(int(scores.argmax()))
    assert ids[-20:] != expected(model, QUESTIONS[2], 20)
    assert (
        model.generate(**prompts(model, QUESTIONS[2:3]), max_new_tokens=20, repetition_penalty=3.0)[0].tolist() == ids
    )
    assert model.solve(QUESTIONS[2:3], max_new_tokens=20, repetition_penalty=3.0)[0].chains[0].token_ids == ids[-20:]


def test_streamers_stop_strings_and_dictionaries(model):
    inputs, tokens = prompts(model, QUESTIONS[:1]), expected(model, QUESTIONS[0], 20)
    streamer = TextIteratorStreamer(model.tokenizer, skip_prompt=True)
    output = model.generate(
        **inputs, max_new_tokens=20, streamer=streamer, return_dict_in_generate=True, output_scores=True
    )
    assert "".join(streamer) == model.tokenizer.decode(tokens)
    assert output.sequences[0].tolist() == inputs.input_ids[0].tolist() + tokens
    assert [int(scores.argmax()) for scores in output.scores] == tokens

    stop = next(text for i in tokens[2:] if (text := model.tokenizer.decode([i])).isascii() and len(text) > 2)
    length = next(n for n in range(20) if stop in model.tokenizer.decode(tokens[:n]))
    options = {"max_new_tokens": 20, "stop_strings": [stop]}
    stopped = model.generate(**inputs, **options, tokenizer=model.tokenizer)
    assert stopped[0, inputs.input_ids.shape[1] :].tolist() == tokens[:length]
    chain = model.solve(QUESTIONS[:2], **options)[0].chains[0]
    assert (chain.token_ids, chain.truncated) == (tokens[:length], False)


def test_a_chat_of_several_turns_thinks_about_the_last(model):
    turns = [*chat(QUESTIONS[0]), {"role": "assistant", "content": "7"}, *chat(QUESTIONS[1])]
    ids = model.tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    output = model.generate(torch.tensor([ids]), max_new_tokens=STEPS)
    assert output[0].tolist() == ids + plain.greedy(model, ids, QUESTIONS[1], STEPS)


def test_a_returned_cache_continues_the_reply(model):
    first = model.generate(**prompts(model, QUESTIONS[:1]), max_new_tokens=3, return_dict_in_generate=True)
    cache = {name: value for name, value in first.items() if name in ("cache", "past_key_values")}
    output = model.generate(first.sequences, max_new_tokens=STEPS - 3, **cache)
    assert cache and output[0, -STEPS:].tolist() == expected(model, QUESTIONS[0])


def test_a_plain_prompt_gets_thoughts_at_its_end_and_one_warning(model):
    inputs = model.tokenizer(QUESTIONS[:2], padding=True, return_tensors="pt")
    with pytest.warns(UserWarning, match="no slots"):
        output = model.generate(**inputs, max_length=inputs.input_ids.shape[1] + STEPS)
    for row, ids, question in zip(output.tolist(), inputs.input_ids.tolist(), QUESTIONS, strict=False):
        slotted = model.tokenizer.encode(question) + [model.config.slot_id] * 4
        assert row == ids + plain.greedy(model, slotted, question, STEPS)
    with warnings.catch_warnings(action="error", category=UserWarning):
        model.generate(**inputs, max_new_tokens=1)


def test_a_slot_inside_the_vocabulary_is_never_generated(pair):
    model = pair("qwen2")
    slot = model.config.slot_id
    model.backbone.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor([slot]), 1e4))
    assert slot not in model.generate(**prompts(model, QUESTIONS), max_new_tokens=4)[:, -4:]
    assert slot not in model.solve(QUESTIONS[:1], max_new_tokens=4)[0].chains[0].token_ids


@pytest.mark.parametrize(
    "options",
    [
        {"prompt_lookup_num_tokens": 3},
        {"assistant_model": "any model"},
        {"cache_implementation": "paged"},
        {"prefill_chunk_size": 4},
        {"token_healing": True},
        {"labels": torch.zeros(1, 1)},
        {"inputs_embeds": torch.zeros(1, 1, 32)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_cannot_work_is_refused_by_name(model, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        model.generate(**prompts(model, QUESTIONS[:1]), max_new_tokens=2, **options)


def test_a_refused_option_is_found_in_the_generation_config(model):
    model.generation_config.prompt_lookup_num_tokens = 3
    with pytest.raises(ValueError, match="prompt_lookup_num_tokens"):
        model.generate(**prompts(model, QUESTIONS[:1]))
    with pytest.raises(ValueError, match="generate_batch"):
        model.generate_batch([prompt(model, QUESTIONS[0])])


@pytest.mark.filterwarnings("ignore:The prompt has no slots")
def test_the_pipeline_takes_chats_and_strings(model, saved):
    generator = pipeline("text-generation", model=saved, device="cpu")
    options = {"max_new_tokens": STEPS, "do_sample": False, "clean_up_tokenization_spaces": False}
    replies = generator([chat(question) for question in QUESTIONS[:2]], batch_size=2, **options)
    for (reply,), question in zip(replies, QUESTIONS, strict=False):
        text = model.tokenizer.decode(expected(model, question), skip_special_tokens=True)
        assert reply["generated_text"][-1] == {"role": "assistant", "content": text}
    slotted = model.tokenizer.encode(QUESTIONS[0]) + [model.config.slot_id] * 4
    text = model.tokenizer.decode(plain.greedy(model, slotted, QUESTIONS[0], STEPS), skip_special_tokens=True)
    assert generator(QUESTIONS[0], **options)[0]["generated_text"] == QUESTIONS[0] + text
