"""The tuned frame: a learned offset for each of the prompt's fixed tokens before the question.

`PromptLayout` says which tokens those are.
"""

import torch
from torch import Tensor, nn

from ..prompting.layout import PromptLayout
from ..prompting.template import decode
from ..upstream import to_device


class Frame(nn.Module):
    """Offsets that start at zero, `gain * weight`, for the tokens `ids`."""

    ids: Tensor
    gain: Tensor

    def __init__(self, layout: PromptLayout, width: int, gain: Tensor) -> None:
        super().__init__()
        if not layout.lead_ids:
            raise ValueError("This chat template has no fixed text before the question to tune. Give an `instruction`.")
        self.layout, self.tokens = layout, layout.frame_ids
        self.weight = nn.Parameter(torch.zeros(len(self.tokens), width, dtype=torch.float32))
        self.register_buffer("ids", torch.tensor(self.tokens, dtype=torch.long))
        self.register_buffer("gain", gain.detach().to("cpu", torch.float32))

    def forward(self, embeds: Tensor, input_ids: Tensor, mask: Tensor | None) -> Tensor:
        """Add the offsets to `embeds`, `[batch, length, hidden]`, at the frame's tokens in each row."""
        self.check_tokens(self.tokens)
        real = torch.ones_like(input_ids) if mask is None else mask
        found = []  # the place in the flattened batch, and the offset's number
        for number, (ids, keep) in enumerate(zip(input_ids.tolist(), real.tolist(), strict=True)):
            columns = [column for column, is_real in enumerate(keep) if is_real]
            in_frame = self.layout.frame_places([ids[column] for column in columns])
            found += [(number * len(ids) + columns[place], offset) for place, offset in in_frame.items()]
        places, offsets = to_device(torch.tensor(found, dtype=torch.long).reshape(-1, 2), embeds.device).T
        flat, learned = embeds.flatten(0, 1), (self.gain * self.weight).to(embeds.device)
        tuned = flat.index_select(0, places) + learned.index_select(0, offsets)  # summed in fp32
        return flat.index_copy(0, places, tuned.to(embeds.dtype)).view_as(embeds)

    def check_tokens(self, tokens: list[int]) -> None:
        """Raise unless the prompt still has the tokens that some offsets were learned for."""
        if tokens != self.layout.frame_ids:
            raise ValueError(
                f"These weights tune the text {decode(self.layout.tokenizer, tokens)!r:.400} before the question, and "
                "this model's prompt has another. Leave its instruction, examples, system prompt, template variables "
                "and date as they were in training. A chat may still bring a system prompt of its own."
            )
