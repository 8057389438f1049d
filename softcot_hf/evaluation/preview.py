"""Showing the first row as the model will read it, so that a misread file is caught before a long run."""

import re
import sys
import textwrap

from ..data.rows import Row
from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.examples import prompt_text
from ..prompting.texts import SLOT_TOKEN

_MOST_CHARACTERS, _MOST_THOUGHTS = 1200, 8


def show_first_row(
    model: SoftCoTForCausalLM,
    row: Row,
    num_thoughts: int | None,
    reply: str | None = None,
    reader: str = "the backbone",
) -> None:
    """Print the row's prompt to stderr, with its answer and with the `reply` that is trained on, if there is one."""
    prompt = prompt_text(model.tokenizer, row["question"], num_thoughts, row.get("earlier_turns") or ())
    if (count := prompt.count(SLOT_TOKEN)) > _MOST_THOUGHTS:
        prompt = prompt.replace(SLOT_TOKEN * count, f"[{count} thoughts]")
    parts = {f"The first row, as {reader} reads it": prompt.replace(SLOT_TOKEN, "[thought]")}
    if reply:
        parts["The reply that it learns"] = reply
    if row["answer"] and row["answer"] != reply:
        parts[f"Its answer, of the kind {row['kind']}"] = row["answer"]
    for title, text in parts.items():
        print(f"{title}:\n{textwrap.indent(_printable(text), '  | ', lambda _: True)}", file=sys.stderr, flush=True)


def _printable(text: str) -> str:
    """Cut the middle out of a long text, and escape the control characters that a terminal would obey."""
    if (extra := len(text) - _MOST_CHARACTERS) > 0:
        text = f"{text[: _MOST_CHARACTERS // 2]} [{extra:,} more characters] {text[-_MOST_CHARACTERS // 2 :]}"
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text.rstrip("\n"))
