"""A cache that the caller keeps gives what no cache gives."""

import copy

import pytest
import torch
from plain import QUESTIONS, chat, prompts
from torch.testing import assert_close
from transformers import DynamicCache, StaticCache

from softcot_hf import SoftCoTForCausalLM
from softcot_hf.upstream import with_cache

SCORED = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def build(tiny, family="llama", **settings):
    model = SoftCoTForCausalLM.from_models(tiny(family), tiny("qwen2"), instruction="Solve it.", **settings)
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.data += 0.01 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    return model


def inputs(model, turns):
    return model.tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")


def assert_same_as_without(model, batch, cache):
    kept = model.generate(**batch, **with_cache(model.backbone, cache), **SCORED)
    assert_close(kept.logits, model.generate(**batch, **SCORED).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"tune_frame": True, "thought_position": "reply"}),
        ("llama", {"method": "lora"}),
        ("llama", {"method": "coconut", "lora_rank": 2}),
        ("gemma3_text", {}),  # whose sliding window cannot go back
    ],
)
@pytest.mark.parametrize("kind", [DynamicCache, lambda config: StaticCache(config, 256)])
def test_every_turn_of_a_chat(tiny, family, settings, kind):
    model, turns = build(tiny, family, **settings), []
    cache = kind(config=model.config)
    for question in QUESTIONS[1:4]:
        turns += chat(question)
        for _ in range(2):  # the second time, the cache holds all of this prompt and a reply
            assert_same_as_without(model, inputs(model, turns), cache)
        turns.append({"role": "assistant", "content": "It is 5."})


def test_the_turns_that_stay_the_same_are_not_read_again(tiny):
    model, read = build(tiny, system_prompt="You count things, and say little else."), []
    turns, cache = chat(QUESTIONS[0]), DynamicCache(config=model.config)
    first = inputs(model, turns)["input_ids"][0]
    model.generate(first[None], **with_cache(model.backbone, cache), max_new_tokens=2)
    second = inputs(model, [*turns, {"role": "assistant", "content": "7"}, *chat("Why?")])["input_ids"][0]
    model.backbone.model.norm.register_forward_hook(lambda _, __, states: read.append(states.shape[1]))
    model.generate(second[None], **with_cache(model.backbone, cache), max_new_tokens=1)
    shared = int((first == second[: len(first)]).cumprod(0).sum())
    assert shared > 10 and read == [len(second) - shared]


@pytest.mark.parametrize("settings", [{}, {"tune_frame": True}, {"method": "lora"}])
def test_a_cache_from_forward_from_generate_or_from_the_bare_backbone(tiny, settings):
    model = build(tiny, **settings)
    first, second = (prompts(model, [question]) for question in QUESTIONS[:2])
    with torch.no_grad():
        outputs = [model(**first, use_cache=True), model.generate(**first, **SCORED)]
        outputs.append(model.backbone(second["input_ids"][:, :8], use_cache=True))
        with model.disable_thoughts():
            outputs.append(model.generate(**second, **SCORED))
    for output in outputs:
        assert_same_as_without(model, second, copy.deepcopy(output.get("cache", output.get("past_key_values"))))
