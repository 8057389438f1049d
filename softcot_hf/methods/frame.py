"""The tuned frame: a learned offset for each of the prompt's fixed tokens before the question.

The frame has two parts. The lead stands right before the last question of any chat: the user's header and the
instruction, after the end of the turn before if there always is one. The opening is what comes before that in a chat of
one turn, such as the default system prompt. A chat that opens otherwise, because it has a system prompt of its own,
gets offsets on its lead alone.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..engine.attention import shared_length
from ..upstream import to_device


class Frame(nn.Module):
    """Offsets that start at zero, `gain * weight`, for the tokens `ids`."""

    ids: Tensor
    gain: Tensor

    def __init__(self, opening: Sequence[int], lead: Sequence[int], width: int) -> None:
        super().__init__()
        self.opening, self.lead = list(opening), list(lead)
        self.weight = nn.Parameter(torch.zeros(len(opening) + len(lead), width, dtype=torch.float32))
        self.register_buffer("ids", torch.tensor([*opening, *lead], dtype=torch.long))
        self.register_buffer("gain", torch.ones((), dtype=torch.float32))

    def forward(self, embeds: Tensor, input_ids: Tensor, mask: Tensor | None, slot_id: int) -> Tensor:
        """Add the offsets to `embeds`, `[batch, length, hidden]`, at the frame's tokens in each row."""
        real = torch.ones_like(input_ids) if mask is None else mask
        found = []  # the place in the flattened batch, and the offset's number
        for number, (ids, keep) in enumerate(zip(input_ids.tolist(), real.tolist(), strict=True)):
            columns = [column for column, is_real in enumerate(keep) if is_real]
            row = [ids[column] for column in columns]
            prompt = row[: row.index(slot_id)] if slot_id in row else []
            found += [(number * len(ids) + columns[place], offset) for place, offset in self.places(prompt).items()]
        places, offsets = to_device(torch.tensor(found, dtype=torch.long).reshape(-1, 2), embeds.device).T
        flat, learned = embeds.flatten(0, 1), (self.gain * self.weight).to(embeds.device)
        tuned = flat.index_select(0, places) + learned.index_select(0, offsets)  # summed in fp32
        return flat.index_copy(0, places, tuned.to(embeds.dtype)).view_as(embeds)

    def places(self, prompt: list[int]) -> dict[int, int]:
        """For each place in a prompt that has a token of the frame, the number of its offset."""
        # A tokenizer may merge the lead's last token with the start of a question, which then gets no offset.
        sought = self.lead[:-1] or self.lead
        starts = (start for start in reversed(range(len(prompt))) if prompt[start : start + len(sought)] == sought)
        if (start := next(starts, None)) is None:
            return {}
        opening = range(len(self.opening) if prompt[:start][: len(self.opening)] == self.opening else 0)
        lead = range(shared_length([prompt[start:], self.lead]))
        return {place: place for place in opening} | {start + place: len(self.opening) + place for place in lead}
