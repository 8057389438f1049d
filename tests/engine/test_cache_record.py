"""What a caller's cache notes of its inputs stays true to its keys."""

import torch
from tiny import stock_model
from transformers import DynamicCache

from softcot_hf.engine.kept_cache import cut_to_prompt, note_inputs
from softcot_hf.upstream import embed_tokens, with_cache


def test_a_cache_that_was_cropped_and_refilled_is_not_taken_for_its_first_prompt():
    model, mask = stock_model("llama"), torch.ones(1, 9)
    first, second = (embed_tokens(model, torch.tensor([[5, 6, 7, *range(n, n + 6)]])) for n in (20, 40))
    cache = DynamicCache(config=model.config)

    def read(embeds, start):
        model(inputs_embeds=embeds[:, start:], **with_cache(model, cache))
        note_inputs(cache, model, embeds[:, start:], mask[:, start:], start)

    read(first, 0)
    cache.crop(-6)
    read(second, 3)
    cut_to_prompt(cache, model, first, mask, 0)
    assert cache.get_seq_length() == 3
