"""A new token for each tuned vector, and the chat template that writes them.

The template renders the model's own layout as text, and then replaces the frame's runs and the slots in that text.
`PromptLayout.frame_places` finds the same runs in token ids, so the places where the two could differ are tried here.
"""

import json
import re
from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import AddedToken

from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.layout import END_OF_PRELUDE, backbone_template, common_start
from ..prompting.template import chat_text, encode, escape
from ..prompting.texts import CALIBRATION_QUESTIONS, SLOT_TOKEN

PREFIX = "<|tuned_"  # of every new token
_QUESTION = [{"role": "user", "content": CALIBRATION_QUESTIONS[0]}]
SAMPLE_CHATS = (
    _QUESTION,
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": CALIBRATION_QUESTIONS[1]}],
    [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "How can I help?"}, *_QUESTION],
)
# A tokenizer may join the start of each of these to the text before it.
_MERGING = (" \n", "  ", *(f" {digit}" for digit in range(10)), "\n", "\r", "\t", " ", "/", ".")

_TEMPLATE = """\
{%- if softcot is defined -%}
  {{- raise_exception('This model is itself a standalone export. Use the one that it was made from.') -}}
{%- endif -%}
{%- set softcot_tuned = true if tuned | default(none) is none else tuned -%}
{%- if softcot_tuned is not boolean -%}{{- raise_exception('tuned must be true or false.') -}}{%- endif -%}
{%- set softcot_new = NEW_TOKENS -%}
{#- llama.cpp, which alone sets `datetime`, cannot see through this template that a system turn is refused. -#}
{%- if datetime is defined and not softcot_new.takes_system and messages[1:] and messages[0]['role'] == 'system' -%}
  {%- set softcot_first = messages[0]['content'] ~ '\\n' ~ messages[1]['content'] -%}
  {%- set messages = [{'role': messages[1]['role'], 'content': softcot_first}] + messages[2:] -%}
{%- endif -%}
{%- if softcot_tuned -%}
  {#- llama.cpp also sets `date_string` to today's date, which the model was not trained with. -#}
  {%- if datetime is defined -%}{%- set date_string = softcot_undefined -%}{%- endif -%}
  {%- set softcot_prompt %}
LAYOUT{{ '' }}{% endset -%}
{%- else -%}
  {%- set softcot_prompt %}
ORIGINAL{{ '' }}{% endset -%}
{%- endif -%}
{%- set softcot_out = namespace(text=softcot_prompt.replace(softcot_new.prefix, softcot_new.escaped)) -%}
{%- if softcot_tuned and softcot_new.slot in softcot_out.text -%}
  {%- set parts = softcot_out.text.split(softcot_new.slots.text) -%}
  {%- if parts | length != 2 or softcot_new.slot in parts[0] ~ parts[1] -%}
    {{- raise_exception('This model has a fixed number of thoughts.') -}}
  {%- endif -%}
  {%- set softcot_out.text = parts[0] -%}
  {%- if softcot_new.lead is defined and softcot_new.lead.text in parts[0] -%}
    {%- set turns = parts[0].split(softcot_new.lead.text) -%}
    {%- set softcot_out.text = turns[:-1] | join(softcot_new.lead.text) -%}
    {%- for run in softcot_new.before_lead -%}
      {%- set around = softcot_out.text.split(run.text) -%}
      {%- if around | length > 1 and not (run.opens and around[0]) -%}
        {%- set softcot_out.text = around[0] ~ run.tokens ~ around[1:] | join(run.text) -%}
      {%- endif -%}
    {%- endfor -%}
    {%- set softcot_out.text = softcot_out.text ~ softcot_new.lead.tokens ~ turns[-1] -%}
  {%- endif -%}
  {%- set softcot_out.text = softcot_out.text ~ softcot_new.slots.tokens ~ parts[1] -%}
  {%- for fix in softcot_new.fixes -%}
    {%- set softcot_out.text = softcot_out.text.replace(fix[0], fix[1]) -%}
  {%- endfor -%}
{%- endif -%}
{{- softcot_out.text -}}
"""
_NO_ORIGINAL = "{{ raise_exception('The adapters are merged into this model, so it does not take tuned=false.') }}"


class _Sample:
    """One chat as the source model reads it."""

    def __init__(self, model: SoftCoTForCausalLM, thoughts: Tensor, chat: list[dict[str, str]]) -> None:
        self.text = chat_text(model.tokenizer, chat)
        encoded = model.tokenizer(self.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        self.ids: list[int] = encoded["input_ids"]
        self.starts: list[int] = [0, *(end for _, end in encoded["offset_mapping"])]  # of the tokens, in the text
        self.embeds = model.embed(torch.tensor([self.ids]), thoughts[None])[0].cpu()
        places = model.layout.frame_places(self.ids) if model.method.frame else {}
        self.places = {number: place for place, number in places.items()}  # of each of the frame's tokens

    def between(self, first: int, end: int) -> str:
        return self.text[self.starts[first] : self.starts[end]]


class NewTokens:
    """The `tokens`, the embeddings that the backbone must read for them (`vectors`), and their `chat_template`."""

    def __init__(self, model: SoftCoTForCausalLM, thoughts: Tensor | None) -> None:
        self.model, self.tokens, self.vectors = model, list[AddedToken](), list[Tensor]()
        # Each fix is a text and its replacement, for a place where a tokenizer does not split at the end of a run.
        self._fixes: dict[str, str] = {}
        new: dict[str, Any] = {"prefix": PREFIX, "escaped": escape(PREFIX, [PREFIX]), "slot": SLOT_TOKEN}
        chats = []
        for chat in SAMPLE_CHATS:
            with suppress(ValueError):  # some templates allow no system turn
                chat_text(model.tokenizer, chat)
                chats.append(chat)
        new["takes_system"] = any(chat[0]["role"] == "system" for chat in chats)
        if thoughts is not None:
            new |= self._add_runs([_Sample(model, thoughts, chat) for chat in chats])
        parts = {
            "NEW_TOKENS": json.dumps(new | {"fixes": list(self._fixes.items())}, ensure_ascii=False),
            "LAYOUT": model.tokenizer.chat_template.replace(END_OF_PRELUDE, "{#- The base template. -#}\n"),
            "ORIGINAL": _NO_ORIGINAL if thoughts is None else backbone_template(model.tokenizer),
        }
        self.chat_template = re.sub("|".join(parts), lambda found: parts[found[0]].removesuffix("\n"), _TEMPLATE)

    def _add_runs(self, samples: list[_Sample]) -> dict[str, Any]:
        layout, plain, runs = self.model.layout, samples[0], {}
        opening, examples = len(layout.opening_ids), len(layout.example_ids)
        ends = (0, opening, opening + examples, opening + examples + len(layout.lead_ids))
        for name, (first, end) in zip(("opening", "examples", "lead"), pairwise(ends), strict=True):
            if first < end and self.model.method.frame:
                place = plain.places[first]
                runs[name] = self._add_run(plain, place, place + end - first, name)
                self._fix_start(samples, first, self.tokens[first - end].content)

        slots = "".join(self._add(plain, place) for place, i in enumerate(plain.ids) if i == layout.slot_id)
        found = {"slots": {"text": SLOT_TOKEN * plain.ids.count(layout.slot_id), "tokens": slots}}
        before_lead = [runs[name] for name in ("examples", "opening") if name in runs]
        return found | ({"lead": runs["lead"], "before_lead": before_lead} if runs else {})

    def _add_run(self, sample: _Sample, first: int, end: int, name: str) -> dict[str, Any]:
        """Add a run's tokens. Those that merge with what follows stay text, and then so does all of an opening."""
        names, opens = [self._add(sample, place) for place in range(first, end)], name == "opening"
        sought = end
        if name == "examples" and names[1:]:  # their last token may open the next turn, and tools may come before it
            sought -= 1
            self._fixes[names[-2] + sample.between(sought, end)] = names[-2] + names[-1]
        for following in _MERGING:
            ids = encode(self.model.tokenizer, f"{sample.between(0, end)}{following}What")
            if (kept := len(common_start([ids, sample.ids]))) < end:
                kept = first if opens else max(first, kept)
                self._fixes["".join(names[kept - first :]) + following] = sample.between(kept, end) + following
        return {"text": sample.between(first, sought), "tokens": "".join(names[: sought - first]), "opens": opens}

    def _fix_start(self, samples: list[_Sample], number: int, name: str) -> None:
        """Before a new token, GPT-2 would merge two line breaks that it keeps apart before a word. So one is copied."""
        for sample in samples:
            place = sample.places.get(number)
            if not place or place - 1 in sample.places.values():
                continue
            if encode(self.model.tokenizer, sample.between(0, place)) != sample.ids[:place]:
                self._fixes[sample.between(place - 1, place) + name] = self._add(sample, place - 1) + name
                return

    def _add(self, sample: _Sample, place: int) -> str:
        """Add a token for one place of a sample. It swallows the spaces around it if the token there does."""
        original = self.model.tokenizer.added_tokens_decoder.get(sample.ids[place])
        strips = {side: getattr(original, side, False) for side in ("lstrip", "rstrip")}
        name = f"{PREFIX}{len(self.tokens)}|>"
        self.tokens.append(AddedToken(name, special=True, normalized=False, **strips))
        self.vectors.append(sample.embeds[place])
        return name
