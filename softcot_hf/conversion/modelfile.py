"""Ollama's `Modelfile`. Ollama ignores Jinja, so a Go template is made from what the chat template writes."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, pairwise
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.template import WORD_JOINER, chat_text, encode
from .new_tokens import PREFIX, SAMPLE_CHATS

GGUF_NAME = "model.gguf"
_ROOM_FOR_CHAT = 8192  # tokens, beside the fixed prompt and the reply
_SYSTEM, _TURN = "SOFTCOTSYSTEM", "SOFTCOTTURN"
# The roles of chats that together have every step from one turn to the next. The question is the last user turn.
_CHATS = (
    ("question",),
    ("user", "assistant", "user", "assistant", "question"),
    ("assistant", "question"),
    ("user", "question"),
)
# Go's templates cannot replace text, so "text" copies it a byte at a time. Nor can they raise, so "step" ends in an
# index that is out of range, which Ollama shows with its message.
_TEMPLATE = """\
{{- define "text" }}{{ $text := . }}
  {{- range $i := len $text }}{{ $rest := slice $text $i }}{{ slice $rest 0 1 }}
    {{- if IS_ESCAPED }}{{ JOINER }}{{ end }}
  {{- end }}
{{- end }}
{{- $own := and .System (ne .System MODELS_SYSTEM) }}{{ $last := -1 }}{{ $before := "start" }}
{{- range $i, $_ := .Messages }}{{ if eq .Role "user" }}{{ $last = $i }}{{ end }}{{ end }}
{{- range $i, $_ := .Messages }}{{ if ne .Role "system" }}
  {{- $role := .Role }}{{ if eq $i $last }}{{ $role = "question" }}{{ end }}
  {{- $step := print $before " " $role }}{{ $before = $role }}
  {{- if eq $step "question assistant" }}{{ $before = "reply" }}{{ ENDING }}
STEPS
  {{- else }}{{ index "This model takes plain chats alone." 99 }}{{ end }}
  {{- template "text" .Content }}
{{- end }}{{ end }}
{{- if eq $before "question" }}{{ ENDING }}{{ end }}"""


def modelfile(model: SoftCoTForCausalLM, tokenizer: PreTrainedTokenizerBase, generation: dict[str, Any]) -> str:
    """The `Modelfile` for the export that has this tokenizer and these generation settings."""
    # Ollama would otherwise cut a long prompt from the front, where the tuned tokens are.
    needed = len(encode(tokenizer, chat_text(tokenizer, SAMPLE_CHATS[0]))) + generation["max_new_tokens"]
    context = min(needed + _ROOM_FOR_CHAT, model.config.max_position_embeddings or needed + _ROOM_FOR_CHAT)
    ends = generation["eos_token_id"]
    settings = [
        *[("temperature", 0), ("repeat_penalty", generation["repetition_penalty"])],
        *[("num_ctx", context), ("num_predict", generation["max_new_tokens"])],
        *(("stop", f'"{tokenizer.decode([end])}"') for end in (ends if isinstance(ends, list) else [ends])),
    ]
    parameters = "".join(f"PARAMETER {name} {value}\n" for name, value in settings)
    return f'FROM ./{GGUF_NAME}\n{parameters}TEMPLATE """{_go_template(model, tokenizer)}"""\n'


def _go_template(model: SoftCoTForCausalLM, tokenizer: PreTrainedTokenizerBase) -> str:
    branches = []
    for has_system in (False, True):
        steps = dict(_steps(tokenizer, has_system))
        if not has_system:
            ending = steps["question end"]
        for step, text in steps.items():
            parts = ("{{ " + _literal(part) + " }}" for part in text.split(_SYSTEM))
            condition = f'and ({"" if has_system else "not "}$own) (eq $step "{step}")'
            if not step.endswith("end"):
                branches.append("  {{- else if " + condition + " }}" + '{{ template "text" $.System }}'.join(parts))

    # As in the chat template, these get a word joiner after their first character, so that they stay text.
    escaped = sorted({text for text in (PREFIX, *model.layout.escaped) if text[0].isascii()}, key=_size)
    tests = (
        f"(and (ge (len $rest) {size}) (eq (slice $rest 0 {size}) {' '.join(map(_literal, sorted(texts)))}))"
        for size, texts in groupby(escaped, _size)
    )
    starts = " ".join(map(_literal, sorted({text[0] for text in escaped})))
    parts_of_template = {
        "IS_ESCAPED": f"and (eq (slice $rest 0 1) {starts}) (or {' '.join(tests)})",
        "JOINER": _literal(WORD_JOINER),
        "MODELS_SYSTEM": _literal(model.config.system_prompt or ""),
        "ENDING": _literal(ending),
        "STEPS": "\n".join(branches),
    }
    return re.sub("|".join(parts_of_template), lambda found: parts_of_template[found[0]], _TEMPLATE)


def _steps(tokenizer: PreTrainedTokenizerBase, has_system: bool) -> Iterator[tuple[str, str]]:
    """For each step from one role to the next, the text that the chat template writes between their contents."""
    system = [{"role": "system", "content": _SYSTEM}] * has_system
    for roles in _CHATS:
        chat = [{"role": role.replace("question", "user"), "content": _TURN} for role in roles]
        with suppress(ValueError):  # the template may refuse a system turn, or roles that do not alternate
            texts = chat_text(tokenizer, system + chat).split(_TURN)
            if len(texts) == len(roles) + 1:
                yield from zip(map(" ".join, pairwise(["start", *roles, "end"])), texts, strict=True)


def _size(text: str) -> int:
    return len(text.encode())


def _literal(text: str) -> str:
    """A Go string in ASCII, because the reader of a `Modelfile` drops the characters that it cannot print."""
    return re.sub(r"[^ -~]", lambda found: f"\\U{ord(found[0]):08x}", json.dumps(text, ensure_ascii=False))
