"""Prompts that are far too long are refused from their start alone, and one that fits never is."""

import json
from random import Random

import openai
import pytest
from plain import chat
from tokenizers import Tokenizer, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from serving.test_serving import ask, running
from softcot_hf.prompting.reader import PromptTooLongError
from softcot_hf.serving import protocol
from softcot_hf.serving.protocol import LONG_CHARACTERS, ApiError, ChatRequest, refuse_long_text

LONG = "a " * 100_000


@pytest.fixture(scope="module")
def server(pair):
    with running({"plain": pair()}, max_prompt_tokens=300) as server:
        yield server


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize(
    "messages",
    [
        chat(LONG),
        chat([{"type": "text", "text": LONG[:100]}] * 2000),
        [{"role": "system", "content": LONG}, *chat("?")],
        [*chat("?"), {"role": "assistant", "content": LONG}, *chat("?")],
        chat(LONG[:1000]) * 200,
    ],
    ids=["question", "parts", "system", "earlier", "many"],
)
def test_only_the_start_of_an_oversized_prompt_is_tokenized(server, monkeypatch, messages, bare):
    name, lengths = server.bare if bare else "plain", []
    tokenizer = server.models[name].model.tokenizer
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **given: lengths.append(len(text)) or encode(text, **given))
    with pytest.raises(openai.BadRequestError, check=lambda error: error.code == "context_length_exceeded"):
        ask(server, messages, name)
    assert max(lengths) <= LONG_CHARACTERS


def test_text_that_the_template_drops_does_not_count(server):
    assert ask(server, "Why?" + " " * 200_000, server.bare).usage == ask(server, "Why?", server.bare).usage


def test_a_text_of_long_tokens_and_dropped_characters_passes_at_its_exact_length():
    runs = ["-" * 2**power for power in range(9)]
    core = Tokenizer(models.BPE({run: i for i, run in enumerate(runs)}, [(run, run) for run in runs[:-1]]))
    core.normalizer = normalizers.Replace("x", "")
    tokenizer, text = PreTrainedTokenizerFast(tokenizer_object=core), "x" * 40_001 + runs[-1] * 300
    assert len(tokenizer.encode(text)) == 300
    refuse_long_text(tokenizer, text, 300)


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_a_text_passes_at_its_exact_length_wherever_it_is_cut(tiny, monkeypatch, family):
    tokenizer, random = AutoTokenizer.from_pretrained(tiny(family)), Random(0)
    pieces = [" crates", " the", "   ", "\n", "é", "🙂", "12", tokenizer.eos_token]
    for _ in range(20):
        text = "".join(random.choices(pieces, k=2000))
        monkeypatch.setattr(protocol, "LONG_CHARACTERS", len(text) - random.randint(1, 12))
        refuse_long_text(tokenizer, text, count := len(tokenizer.encode(text, add_special_tokens=False)))
    with pytest.raises(PromptTooLongError):
        refuse_long_text(tokenizer, text * 4, count)


def test_messages_are_counted_before_they_are_checked_and_unused_fields_are_not_kept():
    with pytest.raises(ApiError, match="more messages"):
        ChatRequest.read(json.dumps({"model": "plain", "messages": [{}] * 11}).encode(), 10)
    body = {"model": "plain", "messages": chat("?"), "metadata": {"large": [[]] * 1000}}
    assert "metadata" not in ChatRequest.read(json.dumps(body).encode(), 10).model_dump()
