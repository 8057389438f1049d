"""The model's tokenizer: the backbone's, plus the slot token and a chat template that places the slots."""

import json
import os
from collections.abc import Iterable
from datetime import datetime
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError
from transformers import AddedToken, PreTrainedTokenizerBase

from ..configuration_softcot import DEFAULT_PROMPT_DATE, SoftCoTConfig
from ..utils.limits import check_text
from .texts import MINIMAL_INSTRUCTION, PLAIN_CHAT_TEMPLATE, SLOT_TOKEN, Layout

_PLAIN_LAYOUT = Layout()
_QUESTION, _EARLIER_QUESTION, _EARLIER_REPLY = "SOFTCOTQUESTION", "SOFTCOTEARLIER", "SOFTCOTREPLY"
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
{%- if softcot.system and messages[0]['role'] not in ('system', 'developer') -%}
  {%- set messages = [{'role': 'system', 'content': softcot.system}] + messages | list -%}
{%- endif -%}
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
    {%- set softcot_given = softcot_state.text -%}
    {%- set softcot_headers = softcot.headers if loop.index0 == softcot_state.last else [] -%}
    {%- for text in softcot.escaped + softcot_headers if text in softcot_given -%}
      {%- set softcot_state.text = softcot_state.text.replace(text, text[0] ~ softcot.joiner ~ text[1:]) -%}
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

# Takes the place of transformers' own `strftime_now`. Jinja cannot format a date, so the parts are written out.
_FIXED_DATE = """\
{%- macro strftime_now(format) -%}
  {%- set softcot_date = namespace(text=format) -%}
  {%- for code, value in softcot.date.items() -%}
    {%- set softcot_date.text = softcot_date.text.replace(code, value) -%}
  {%- endfor -%}
  {{- softcot_date.text -}}
{%- endmacro -%}
"""
_RESERVED_VARIABLES = ("messages", "add_generation_prompt", "num_thoughts")

# What can come before the last user turn.
_CHAT_OPENINGS: tuple[list[dict[str, str]], ...] = (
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
    *,
    system_prompt: str | None = None,
    variables: dict[str, Any] | None = None,
    date: str = DEFAULT_PROMPT_DATE,
) -> list[str]:
    """Give `tokenizer` the slot token and a chat template that places it. Doing so again replaces the settings.

    Args:
        tokenizer: The backbone's tokenizer. It is changed in place.
        instruction: The text that comes before the question.
        num_thoughts: The default number of slots for thoughts.
        num_markers: Further slots, for a method that encloses its thoughts.
        layout: The text between the parts of the prompt.
        in_reply: Whether the slots open the reply. Otherwise they end the last user turn.
        system_prompt: The system prompt for chats that have none.
        variables: Defaults for the variables of the backbone's template.
        date: The date that the backbone's template writes as today's.

    Returns:
        The texts that the template escapes inside a question.
    """
    check_text(instruction, "the instruction")
    check_text(system_prompt or "", "the system prompt")
    tokenizer.add_tokens([AddedToken(SLOT_TOKEN, special=True, normalized=False)], special_tokens=True)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "left"  # only init_kwargs is saved

    template = tokenizer.get_chat_template() if tokenizer.chat_template else PLAIN_CHAT_TEMPLATE
    # Jinja drops one line break from the end of a template, so the postlude takes its place.
    template = template.rpartition(_END_OF_PRELUDE)[2].replace(_START_OF_POSTLUDE + _POSTLUDE, "\n")
    defaults = _variable_defaults(variables or {})
    samples = _render_samples(tokenizer, SLOT_TOKEN, chat_template=defaults + template)
    header = _common_end([before for before, _ in samples], tokenizer)
    lead = instruction or ("" if header else MINIMAL_INSTRUCTION)
    headers = [text for text in (header or lead.strip(), samples[0][1].strip()) if len(text) > 1]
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
        "headers": headers,
        "system": system_prompt or "",
    }
    if "strftime_now" in template:
        settings["date"], defaults = _date_parts(date), defaults + _FIXED_DATE
    assignment = "{%- set softcot = " + json.dumps(settings, ensure_ascii=False) + " -%}\n"
    if in_reply:
        template = template.removesuffix("\n") + _START_OF_POSTLUDE + _POSTLUDE
    tokenizer.chat_template = assignment + defaults + _PRELUDE + _END_OF_PRELUDE + template
    if system_prompt:
        _check_system_prompt(tokenizer)
    return [*special_tokens(tokenizer), *headers]


def configure_tokenizer(tokenizer: PreTrainedTokenizerBase, config: SoftCoTConfig, num_markers: int) -> list[str]:
    """`prepare_tokenizer` with a model's settings."""
    return prepare_tokenizer(
        tokenizer,
        config.instruction or "",
        config.num_thoughts,
        num_markers,
        Layout(**config.layout or {}),
        config.thought_position == "reply",
        system_prompt=config.system_prompt,
        variables=config.chat_template_kwargs,
        date=config.prompt_date,
    )


def writes_date(tokenizer: PreTrainedTokenizerBase) -> bool:
    return "strftime_now" in str(tokenizer.chat_template)


def dated_template(tokenizer: PreTrainedTokenizerBase, date: str) -> str:
    """A stock tokenizer's chat template, changed to write `date` as today's date."""
    template = tokenizer.get_chat_template() if tokenizer.chat_template else PLAIN_CHAT_TEMPLATE
    return "{%- set softcot = " + json.dumps({"date": _date_parts(date)}) + " -%}\n" + _FIXED_DATE + template


def _date_parts(date: str) -> dict[str, str]:
    day = datetime.fromisoformat(date)
    parts = {f"%{letter}": day.strftime(f"%{letter}") for letter in "aAbBcdHIjmMpSUwWxXyYzZ"}
    # Windows' strftime lacks these.
    return parts | {"%-d": str(day.day), "%-m": str(day.month), "%e": f"{day.day:2}", "%F": date, "%T": "00:00:00"}


def check_variable(name: str, reserved: Iterable[str] = ()) -> None:
    if not str(name).isidentifier() or name in (*_RESERVED_VARIABLES, *reserved) or name.startswith("softcot"):
        raise ValueError(f"chat_template_kwargs cannot set {name!r:.80}: it is no variable of the backbone's template.")


def _variable_defaults(variables: dict[str, Any]) -> str:
    """Jinja that sets each variable, unless the caller of `apply_chat_template` has."""
    lines = []
    for name, value in variables.items():
        check_variable(name)
        literal = repr(json.loads(json.dumps(value)))  # Jinja reads plain values as Python writes them
        lines.append(f"{{%- if {name} | default(none) is none -%}}{{%- set {name} = {literal} -%}}{{%- endif -%}}\n")
    return "".join(lines)


def _check_system_prompt(tokenizer: PreTrainedTokenizerBase) -> None:
    try:
        chat_text(tokenizer, [{"role": "user", "content": "?"}])
    except ValueError as error:
        raise ValueError(f"{error} Give the text as `instruction` in place of `system_prompt`.") from error


def question_marker(tokenizer: PreTrainedTokenizerBase) -> str:
    """The text that comes right before the question in any decoded prompt, and never inside it."""
    starts = [before.rpartition(_QUESTION)[0] for before, _ in _render_samples(tokenizer, _QUESTION, num_thoughts=1)]
    marker = _common_end([decode(tokenizer, encode(tokenizer, start)) for start in starts], tokenizer)
    if not marker:
        raise ValueError("This tokenizer cannot write the text before the question. Give another `instruction`.")
    return marker


def frame_ids(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """The tokens before the question in a chat of one turn: those that open it, and those that end it in any chat."""
    samples = _render_samples(tokenizer, _QUESTION, num_thoughts=1)
    starts = [_before_question(tokenizer, before.rpartition(_QUESTION)[0]) for before, _ in samples]
    backwards = zip(*map(reversed, starts), strict=False)
    lead = [ids[0] for ids in takewhile(lambda ids: len(set(ids)) == 1, backwards)][::-1]
    if not lead:
        raise ValueError("This chat template has no fixed text before the question to tune. Give an `instruction`.")
    return starts[0][: -len(lead)], lead


def _before_question(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The tokens of `text` as they are when a word follows it. Alone, its last line breaks may be merged."""
    pairs = zip(encode(tokenizer, f"{text}What"), encode(tokenizer, f"{text}How"), strict=False)
    return [ids[0] for ids in takewhile(lambda ids: ids[0] == ids[1], pairs)]


def question_end(tokenizer: PreTrainedTokenizerBase) -> str:
    """The text between the question and the slots in any decoded prompt."""
    between = _render_samples(tokenizer, _QUESTION, num_thoughts=1)[0][0].rpartition(_QUESTION)[2]
    return decode(tokenizer, encode(tokenizer, between)).strip()


def turn_separators(tokenizer: PreTrainedTokenizerBase, marker: str) -> tuple[str, str, str]:
    """In any decoded chat, the text before an earlier user turn, before its reply, and from there to the `marker`."""
    turns = [{"role": "user", "content": _EARLIER_QUESTION}, {"role": "assistant", "content": _EARLIER_REPLY}]
    samples = _render_samples(tokenizer, _QUESTION, turns, num_thoughts=1)
    chats = [decode(tokenizer, encode(tokenizer, before)).rpartition(marker)[0] for before, _ in samples]
    backwards = [encode(tokenizer, chat.partition(_EARLIER_QUESTION)[0])[::-1] for chat in chats]
    shared = takewhile(lambda ids: len(set(ids)) == 1, zip(*backwards, strict=False))  # so no special token is cut
    before_user = decode(tokenizer, [ids[0] for ids in shared][::-1])
    before_reply, _, after_reply = chats[0].partition(_EARLIER_QUESTION)[2].partition(_EARLIER_REPLY)
    return before_user.strip(), before_reply.strip(), after_reply.strip()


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


def chat_text(tokenizer: PreTrainedTokenizerBase, messages: list[dict[str, str]], /, **options: Any) -> str:
    options = {"tokenize": False, "add_generation_prompt": True, **options}
    try:
        return str(tokenizer.apply_chat_template(messages, **options))
    except (TemplateError, TypeError) as error:  # the second, for a variable of the wrong type
        raise ValueError(f"The model's chat template refuses this chat ({error}).") from error


def _render_samples(
    tokenizer: PreTrainedTokenizerBase, content: str, turns: Iterable[dict[str, str]] = (), **options: Any
) -> list[tuple[str, str]]:
    """The text before and after the slot, in chats of each opening that go on with `turns` and end with `content`."""
    samples = []
    for opening in _CHAT_OPENINGS:
        try:
            text = chat_text(tokenizer, [*opening, *turns, {"role": "user", "content": content}], **options)
        except ValueError:  # some templates allow no system turn
            if not opening:
                raise
        else:
            before, _, after = text.partition(SLOT_TOKEN)
            samples.append((before, after))
    return samples


def _common_end(texts: list[str], tokenizer: PreTrainedTokenizerBase) -> str:
    """What all the texts end with, from its last special token on."""
    end = os.path.commonprefix([text[::-1] for text in texts])[::-1]
    return end[max([0, *(end.rfind(special) for special in special_tokens(tokenizer))]) :].strip()
