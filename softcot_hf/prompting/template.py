"""Working with any tokenizer and its chat template: text that stays text, default variables, and a fixed date."""

import json
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from .texts import PLAIN_CHAT_TEMPLATE

WORD_JOINER = "\u2060"
# Takes the place of transformers' own `strftime_now`. Jinja cannot format a date, so the parts are written out.
_FIXED_DATE = """\
{%- macro strftime_now(format) -%}
  {%- set softcot_today = namespace(text=format) -%}
  {%- for code, value in softcot_date.items() -%}
    {%- set softcot_today.text = softcot_today.text.replace(code, value) -%}
  {%- endfor -%}
  {{- softcot_today.text -}}
{%- endmacro -%}
"""
_RESERVED_VARIABLES = ("messages", "add_generation_prompt", "num_thoughts")


def writes_date(tokenizer: PreTrainedTokenizerBase) -> bool:
    return "strftime_now" in str(tokenizer.chat_template)


def template_of(tokenizer: PreTrainedTokenizerBase) -> str:
    return tokenizer.get_chat_template() if tokenizer.chat_template else PLAIN_CHAT_TEMPLATE


def fixed_date(date: str) -> str:
    """Jinja that makes the template after it write `date` as today's date."""
    day = datetime.fromisoformat(date)
    parts = {f"%{letter}": day.strftime(f"%{letter}") for letter in "aAbBcdHIjmMpSUwWxXyYzZ"}
    # Windows' strftime lacks these.
    parts |= {"%-d": str(day.day), "%-m": str(day.month), "%e": f"{day.day:2}", "%F": date, "%T": "00:00:00"}
    return "{%- set softcot_date = " + json.dumps(parts) + " -%}\n" + _FIXED_DATE


def dated_template(tokenizer: PreTrainedTokenizerBase, date: str) -> str:
    return fixed_date(date) + template_of(tokenizer)


def check_variable(name: str, reserved: Iterable[str] = ()) -> None:
    if not str(name).isidentifier() or name in (*_RESERVED_VARIABLES, *reserved) or name.startswith("softcot"):
        raise ValueError(f"chat_template_kwargs cannot set {name!r:.80}: it is no variable of the backbone's template.")


def variable_defaults(variables: dict[str, Any]) -> str:
    """Jinja that sets each variable, unless the caller of `apply_chat_template` has."""
    lines = []
    for name, value in variables.items():
        check_variable(name)
        literal = repr(json.loads(json.dumps(value)))  # Jinja reads plain values as Python writes them
        lines.append(f"{{%- if {name} | default(none) is none -%}}{{%- set {name} = {literal} -%}}{{%- endif -%}}\n")
    return "".join(lines)


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    added = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    return sorted(text for text in {*added, *tokenizer.all_special_tokens} if len(text) > 1)


def escape(text: str, specials: Iterable[str]) -> str:
    """Keep a special token's text from being read as that token, as the chat template does."""
    for special in specials:
        text = text.replace(special, special[0] + WORD_JOINER + special[1:])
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
