"""The settings that sentence-transformers stores beside an encoder: its prompt, and how many tokens it reads."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

_PROMPT_NAMES = ("classification", "Classification", "query")  # the first that it has suits labelling best


def sentence_settings(find_file: Callable[[str], str | None], tokenizer_length: int) -> dict[str, Any]:
    """The config's `assistant_prefix` and `assistant_length`. `find_file` gives the path of one of its files."""

    def read(name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(Path(path).read_bytes()).items()) if (path := find_file(name)) else {}
        except (ValueError, AttributeError, RecursionError) as error:
            raise ValueError(f"The assistant's {name} is not a JSON object ({error}).") from error

    whole, body = read("config_sentence_transformers.json"), read("sentence_bert_config.json")
    prompts = whole.get("prompts") or {}
    prefix = next(
        (prompts[name] for name in (whole.get("default_prompt_name"), *_PROMPT_NAMES) if name in prompts), None
    )
    # Its later releases leave the length to the tokenizer, where a huge number means none.
    length = body.get("max_seq_length") or (tokenizer_length if (whole or body) and tokenizer_length < 2**31 else None)
    if length is not None and not (isinstance(length, int | float) and length >= 1 and length % 1 == 0):
        raise ValueError(f"The assistant's max_seq_length must be a whole number, at least 1, not {length!r:.40}.")
    return {"assistant_prefix": prefix or None, "assistant_length": length and int(length)}
