"""The model's tokenizer: the backbone's, plus the slot token and a chat template that places the slots."""

import json
import os
from collections.abc import Iterable
from typing import Any

from jinja2 import TemplateError
from transformers import AddedToken, PreTrainedTokenizerBase

from ..prompts import MINIMAL_INSTRUCTION, PLAIN_CHAT_TEMPLATE, SLOT_TOKEN, Layout

_PLAIN_LAYOUT = Layout()
_QUESTION = "SOFTCOTQUESTION"
_WORD_JOINER = "\u2060"
_END_OF_PRELUDE = "{#- The backbone's own template follows. -#}\n"
_START_OF_POSTLUDE = "{# The slots open the reply. #}"
_POSTLUDE = "{% if add_generation_prompt %}{{ softcot_state.slots }}{% endif %}"

# Rewrites `messages`, then hands over to the backbone's template.
_PRELUDE = """\
{%- set softcot_count = softcot.num_thoughts if num_thoughts | default(none) is none else num_thoughts -%}
{%- if softcot_count is not integer or softcot_count < 0 -%}
  {{- raise_exception('num_thoughts must be a whole number, at least 0.') -}}
{%- endif -%}
{%- set softcot_state = namespace(last=-1, messages=[], text='', slots='') -%}
{%- for message in messages -%}
  {%- if message['role'] == 'user' -%}{%- set softcot_state.last = loop.index0 -%}{%- endif -%}
{%- endfor -%}
{%- for message in messages -%}
  {%- if message['content'] is defined and message['content'] is not none -%}
    {%- if message['content'] is string -%}
      {%- set softcot_state.text = message['content'] -%}
    {%- else -%}
      {%- if message['content'] | rejectattr('text', 'defined') | list -%}
        {{- raise_exception('SoftCoT reads text alone.') -}}
      {%- endif -%}
      {%- set softcot_state.text = message['content'] | map(attribute='text') | join -%}
    {%- endif -%}
    {%- for text in softcot.escaped + (softcot.headers if loop.index0 == softcot_state.last else []) -%}
      {%- if text in softcot_state.text -%}
        {%- set softcot_state.text = softcot_state.text.replace(text, text[0] ~ softcot.joiner ~ text[1:]) -%}
      {%- endif -%}
    {%- endfor -%}
    {%- if loop.index0 == softcot_state.last -%}
      {%- set softcot_slots = softcot.before ~ softcot.slot * (softcot_count + softcot.markers) ~ softcot.after -%}
      {%- set softcot_state.slots = softcot_slots if softcot_count else '' -%}
      {%- set softcot_state.text = softcot.lead ~ softcot_state.text -%}
      {%- if not softcot.in_reply -%}
        {%- set softcot_state.text = softcot_state.text ~ softcot_state.slots -%}
      {%- endif -%}
    {%- elif softcot.in_reply and message['role'] == 'assistant' -%}
      {%- set softcot_state.text = softcot_state.slots ~ softcot_state.text -%}
      {%- set softcot_state.slots = '' -%}
    {%- endif -%}
    {%- set softcot_state.messages = softcot_state.messages + [dict(message, content=softcot_state.text)] -%}
  {%- else -%}
    {%- set softcot_state.messages = softcot_state.messages + [message] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = softcot_state.messages -%}
"""

# What can come before the last user turn.
_OPENINGS: tuple[list[dict[str, str]], ...] = (
    [],
    [{"role": "system", "content": "1"}],
    [{"role": "user", "content": "2"}, {"role": "assistant", "content": "3"}],
)


def prepare_tokenizer(
    tokenizer: PreTrainedTokenizerBase,
    instruction: str,
    num_thoughts: int,
    num_markers: int = 0,
    layout: Layout = _PLAIN_LAYOUT,
    in_reply: bool = False,
) -> None:
    """Make `tokenizer` the model's, in place. Doing it again replaces the settings.

    A prompt with thoughts gets `num_markers` more slots, for a method that encloses them. They end the last user turn
    or, with `in_reply`, open the reply to it.
    """
    tokenizer.add_tokens([AddedToken(SLOT_TOKEN, special=True, normalized=False)], special_tokens=True)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "left"  # only init_kwargs is saved

    template = tokenizer.get_chat_template() if tokenizer.chat_template else PLAIN_CHAT_TEMPLATE
    # Jinja drops one line break from the end of a template, so the postlude takes its place.
    template = template.rpartition(_END_OF_PRELUDE)[2].replace(_START_OF_POSTLUDE + _POSTLUDE, "\n")
    probes = _probe(tokenizer, SLOT_TOKEN, chat_template=template)
    header = _common_end([before for before, _ in probes], tokenizer)
    lead = instruction or ("" if header else MINIMAL_INSTRUCTION)
    settings = {
        "num_thoughts": num_thoughts,
        "markers": num_markers,
        "lead": lead + layout.before_question if lead else "",
        "before": layout.before_thoughts,
        "after": layout.after_thoughts,
        "in_reply": in_reply,
        "slot": SLOT_TOKEN,
        "joiner": _WORD_JOINER,
        "escaped": special_tokens(tokenizer),
        "headers": [text for text in (header or lead.strip(), probes[0][1].strip()) if len(text) > 1],
    }
    assignment = "{%- set softcot = " + json.dumps(settings, ensure_ascii=False) + " -%}\n"
    if in_reply:
        template = template.removesuffix("\n") + _START_OF_POSTLUDE + _POSTLUDE
    tokenizer.chat_template = assignment + _PRELUDE + _END_OF_PRELUDE + template


def question_marker(tokenizer: PreTrainedTokenizerBase) -> str:
    """The text that comes right before the question in any decoded prompt, and never inside it."""
    starts = [before.rpartition(_QUESTION)[0] for before, _ in _probe(tokenizer, _QUESTION, num_thoughts=1)]
    marker = _common_end([decode(tokenizer, encode(tokenizer, start)) for start in starts], tokenizer)
    if not marker:
        raise ValueError("This tokenizer cannot write the text before the question. Give another `instruction`.")
    return marker


def question_end(tokenizer: PreTrainedTokenizerBase) -> str:
    """The text between the question and the slots in any decoded prompt."""
    between = _probe(tokenizer, _QUESTION, num_thoughts=1)[0][0].rpartition(_QUESTION)[2]
    return decode(tokenizer, encode(tokenizer, between)).strip()


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    added = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    return sorted(text for text in {*added, *tokenizer.all_special_tokens} if len(text) > 1)


def escape(text: str, specials: Iterable[str]) -> str:
    """Keep a special token's text from being read as that token, as the chat template does."""
    for special in specials:
        text = text.replace(special, special[0] + _WORD_JOINER + special[1:])
    return text


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def decode(tokenizer: PreTrainedTokenizerBase, ids: list[int], **options: Any) -> str:
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False, **options))


def chat_text(tokenizer: PreTrainedTokenizerBase, messages: list[dict[str, str]], **options: Any) -> str:
    return str(tokenizer.apply_chat_template(messages, tokenize=False, **{"add_generation_prompt": True, **options}))


def _probe(tokenizer: PreTrainedTokenizerBase, content: str, **options: Any) -> list[tuple[str, str]]:
    """The text before and after the slot, in chats of each opening whose last turn is `content`."""
    probes = []
    for opening in _OPENINGS:
        try:
            text = chat_text(tokenizer, [*opening, {"role": "user", "content": content}], **options)
        except TemplateError:  # some templates allow no system turn
            if not opening:
                raise
        else:
            before, _, after = text.partition(SLOT_TOKEN)
            probes.append((before, after))
    return probes


def _common_end(texts: list[str], tokenizer: PreTrainedTokenizerBase) -> str:
    """What all the texts end with, from its last special token on."""
    end = os.path.commonprefix([text[::-1] for text in texts])[::-1]
    return end[max([0, *(end.rfind(special) for special in special_tokens(tokenizer))]) :].strip()
