"""The operations in a training step and a decoding step, against transformers' own, on the paths that a GPU takes.

Each operation that is no view launches at least one kernel on a GPU. They are counted on a CPU, in a narrow model with
Llama-3.1-8B's 32 layers. The count includes the few that a GPU run would do on the host.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM

from softcot_hf.engine import Request, Settings, attention, open_engine
from softcot_hf.engine.loss import packed_loss

SLOT, PROMPT, REPLY = 500, 24, 8
_NO_KERNEL = ("empty", "lift_fresh", "_unsafe_view", "_local_scalar_dense")


class Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:
            parts = func.decompose(*args, **kwargs or {})  # in inference mode, composite operations arrive whole
        if parts is not NotImplemented:
            return parts
        self.count += not func.is_view and not any(name in str(func) for name in _NO_KERNEL)
        return func(*args, **kwargs or {})


def operations(work: Callable[[], Any]) -> int:
    with Counter() as counter:
        work()
    return counter.count


def padded_batch(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    ids = torch.randint(1, SLOT, (rows, PROMPT + REPLY))
    ids[:, PROMPT - 4 : PROMPT] = SLOT
    return ids, (torch.arange(ids.shape[1]) >= torch.arange(rows)[:, None] % 8).long()


def training(model: Any, rows: int) -> tuple[int, int]:
    """transformers' own step, which is the default on a GPU, and the packed one."""
    ids, mask = padded_batch(rows)
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < PROMPT, -100)
    embeds = model.get_input_embeddings()(ids).requires_grad_()
    stock = operations(
        lambda: model(inputs_embeds=embeds, attention_mask=mask, labels=labels, use_cache=False).loss.backward()
    )
    return stock, operations(lambda: packed_loss(model, embeds, ids, mask, labels, SLOT, None).backward())


def decoding(model: Any, rows: int) -> tuple[int, int]:
    """Each is the difference between writing four tokens and writing three."""
    ids, mask = padded_batch(rows)
    config = GenerationConfig(do_sample=True, repetition_penalty=1.1, pad_token_id=0)
    prompts, settings = [row[keep.bool()] for row, keep in zip(ids, mask, strict=True)], Settings(config, SLOT)

    def stock(tokens: int) -> None:
        model.generate(ids, config, attention_mask=mask, max_new_tokens=tokens)

    def ours() -> int:
        engine = open_engine(model)
        for prompt in prompts:
            engine.add(Request(prompt.tolist(), partial(model.get_input_embeddings(), prompt), [0], 99, settings))
        for _ in range(4):  # until every prompt has joined
            engine.step()
        return operations(engine.step)

    return operations(partial(stock, 4)) - operations(partial(stock, 3)), ours()


if __name__ == "__main__":
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8, "num_key_value_heads": 2}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=512, eos_token_id=None, **shape)).eval().requires_grad_(False)
    with patch.object(attention, "rows_run_together", lambda _: True):
        for step in (training, decoding):
            for size in (8, 64):
                theirs, packed = step(llama, size)
                print(f"{step.__name__}, batch {size}: stock {theirs}, packed {packed}, ratio {packed / theirs:.2f}")
