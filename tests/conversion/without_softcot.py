"""Run exported folders with transformers alone. Reads a list of jobs from a file, and writes their results over it."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.modules["softcot_hf"] = None  # so that importing it raises


def answer(folder, cases):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    padding = list(range(len(tokenizer), model.config.vocab_size))  # which only a random model would write
    for chat, variables in cases:
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", **variables)
        length, logits = inputs["input_ids"].shape[1], model(**inputs).logits[0]
        tokens = model.generate(**inputs, max_new_tokens=4, suppress_tokens=padding)[0, length:].tolist()
        yield {"logits": logits, "tokens": tokens, "class": type(model).__name__}


if __name__ == "__main__":
    with torch.no_grad():
        torch.save([list(answer(*job)) for job in torch.load(sys.argv[1])], sys.argv[1])
