"""The check that ends a standalone export. It reads the new folder through transformers alone."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase

from ..checkpoints.frozen import Frozen
from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.template import chat_text, encode
from ..upstream import embed_tokens
from .new_tokens import SAMPLE_CHATS
from .weight_files import WeightFiles

MAX_PROBABILITY = 1e-4  # of the new tokens together
_TOOL = {"name": "add", "description": "Add numbers.", "parameters": {"type": "object", "properties": {}}}
_VARIABLES = (
    {"tools": [{"type": "function", "function": _TOOL}]},
    {"enable_thinking": True},
    {"enable_thinking": False},
)
_REPLY = "17 times 6 is 17 * 6 = 102, so the answer is 102."


def check_embeddings(
    model: SoftCoTForCausalLM, thoughts: Tensor | None, folder: Path, tokenizer: PreTrainedTokenizerBase
) -> tuple[Tensor, int]:
    """Raise unless the folder's ids for a few chats give the embeddings that `model` reads, as rounded for storing.

    Gives the folder's embeddings of a chat with a reply, and the length of that reply.
    """
    dtype = WeightFiles.in_folder(folder).dtype
    exported = Frozen("backbone", folder, {"dtype": dtype}).model(embeddings_only=True)
    cases: list[tuple[Any, Any]] = [(chat, {}) for chat in SAMPLE_CHATS] + [
        (SAMPLE_CHATS[0], own) for own in _VARIABLES
    ]
    for chat, variables in cases:
        try:
            source_ids = torch.tensor([encode(model.tokenizer, chat_text(model.tokenizer, chat, **variables))])
        except ValueError:  # the backbone's template refuses such a chat
            continue
        is_mean = thoughts is not None and model.config.assistant_hidden_size
        expected = (model.embed(source_ids, thoughts) if is_mean else model.prompt_embeds(source_ids))[0].cpu()
        ids = torch.tensor(encode(tokenizer, chat_text(tokenizer, chat, **variables)))
        found = embed_tokens(exported, ids)
        # Scaling a stored row rounds it once more.
        is_scaled = not torch.equal(found, exported.get_input_embeddings().weight[ids])
        tolerance = 2 * max(torch.finfo(dtype).eps, torch.finfo(expected.dtype).eps) if is_scaled else 0
        rounded = found.to(expected.dtype).to(dtype).float(), expected.to(dtype).float()
        if found.shape != expected.shape or not torch.allclose(*rounded, rtol=tolerance, atol=1e-7):
            raise ValueError(
                f"The export failed its check, and was not kept: for the chat {chat}, with the variables "
                f"{list(variables)}, its {len(found)} tokens do not give the model's {len(expected)} embeddings. The "
                "backbone's tokenizer may split text otherwise beside a new token. Use `softcot serve`."
            )
    prompt, reply = encode(tokenizer, chat_text(tokenizer, SAMPLE_CHATS[0])), encode(tokenizer, _REPLY)
    return embed_tokens(exported, torch.tensor(prompt + reply)).float(), len(reply)


def new_token_probability(folder: Path, scratch: Path, embeds: Tensor, reply_length: int, new_ids: range) -> float:
    """The most probability that the new tokens get at a step of the reply. One layer at a time is in memory."""
    # Loading in another dtype would read every weight at once, so each is converted only as it is used.
    files = WeightFiles.in_folder(folder)
    options = {"dtype": files.dtype, "device_map": {"": "disk"}, "offload_folder": scratch}
    exported, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    if report["missing_keys"]:
        raise ValueError(f"The export failed its check, and was not kept: it lacks {min(report['missing_keys'])}.")
    exported.set_output_embeddings(_HeadOnDisk(files, reply_length + 1))
    chances = exported.float()(inputs_embeds=embeds[None], use_cache=False).logits[0].softmax(-1)
    probability = float(chances[:, new_ids.start : new_ids.stop].sum(-1).max())
    if not probability < MAX_PROBABILITY:
        warnings.warn(
            f"The backbone is so unsure of its next token that the new ones get up to {probability:.1e} of the "
            "probability. They are never the greedy choice, but a runtime that samples may draw one.",
            stacklevel=4,
        )
    return probability


class _HeadOnDisk(nn.Module):
    """Gives the logits of the last `steps` positions, from a few of the head's rows at a time."""

    def __init__(self, files: WeightFiles, steps: int) -> None:
        super().__init__()
        self.files, self.steps = files, steps

    def forward(self, states: Tensor) -> Tensor:
        files, last = self.files, states[:, -self.steps :]
        logits = torch.cat([last @ files.read(files.head)[rows].float().T for rows in files.chunks(files.head)], -1)
        return logits + (files.read(files.bias) if files.bias else 0)
