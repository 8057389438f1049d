"""The card of a standalone export, and the commands that run one."""

import json
import os
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from ..checkpoints.card import TAGS, markdown_text, read_card
from ..modeling_softcot import SoftCoTForCausalLM
from .modelfile import GGUF_NAME
from .static_model import FAMILIES

_SNIPPET = """\
from transformers import pipeline

chat = [{{"role": "user", "content": "YOUR QUESTION"}}]
print(pipeline("text-generation", {name!r})(chat)[0]["generated_text"][-1]["content"])
"""


def commands(model: SoftCoTForCausalLM, folder: Path, max_new_tokens: int) -> dict[str, list[str]]:
    """For each runtime that is known to run this family, its commands. GGUF is made once, for the last two."""
    place, gguf, recipe = (shlex.quote(str(path)) for path in (folder, folder / GGUF_NAME, folder / "Modelfile"))
    found = {"vLLM": [f"vllm serve {place}"]}
    if model.frozen["backbone"].config.get_text_config().model_type not in FAMILIES:
        return found
    name = re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower()).strip("-") or "my-model"
    server = f"llama-server --model {gguf} --n-predict {max_new_tokens}"
    if variables := model.config.chat_template_kwargs:  # or llama.cpp would set `enable_thinking` itself
        server += f" --chat-template-kwargs {shlex.quote(json.dumps(variables))}"
    return found | {
        "GGUF, by llama.cpp's converter": [f"python convert_hf_to_gguf.py {place} --outtype q8_0 --outfile {gguf}"],
        "llama.cpp": [server],
        "Ollama": [f"ollama create {name} -f {recipe}", f"ollama run {name}"],
    }


def notes(model: SoftCoTForCausalLM) -> list[str]:
    """What someone who deploys or shares the export must know."""
    config = model.config
    found = [
        "Every request is taken as the tuned task. For the original model, send "
        '"chat_template_kwargs": {"tuned": false} to vLLM or llama.cpp.'
        if config.num_thoughts
        else "The adapters are merged into the weights, so every request is taken as the tuned task."
    ]
    found.append("Unless it was trained on whole chats, ask one question in each chat: earlier turns cost accuracy.")
    if config.examples:
        found.append(
            f"The model holds training rows as worked examples ({len(config.examples)}). "
            "Anyone who has this folder can read them, and replies may repeat them."
        )
    return found


def card(model: SoftCoTForCausalLM, name: str, base_card: str | None, facts: dict[str, Any]) -> str:
    """The card of the export `name`. `base_card` is the backbone's own, and `facts` are the export's."""
    config = model.config
    base = None if os.path.isabs(config.backbone_name_or_path or os.sep) else config.backbone_name_or_path
    published: dict[str, Any] = {}
    with suppress(ValueError):  # a card that cannot be read names no licence
        published = read_card(Path(base_card).parent).data.to_dict() if base_card else {}
    terms = {key: published[key] for key in ("license", "license_name", "license_link") if key in published}
    data = ModelCardData(
        base_model=base, library_name="transformers", pipeline_tag="text-generation", tags=list(TAGS), **terms
    )
    origin = f"{base} at {config.backbone_revision[:8]}" if base and config.backbone_revision else base
    licence = terms.get("license_name") or terms.get("license") or "see the base model's own page or files"
    change = f"{facts['new_tokens']} new tokens, which its chat template writes"
    verdict = (config.training or {}).get("validation") or ["This model has not been compared with its base model."]
    scripts = (f"# {runtime}\n" + "\n".join(lines) for runtime, lines in facts["commands"].items())
    sections = [
        f"# {markdown_text(name)}",
        f"This is {markdown_text(origin or 'a local model')} with {change if config.num_thoughts else 'merged LoRA'}. "
        "It was tuned with softcot_hf, and runs without it.",
        f"The base model's licence applies: {markdown_text(licence)}.",
        "\n".join(f"- {markdown_text(note)}" for note in facts["notes"]),
        "## Verdict",
        "\n".join(f"- {markdown_text(line)}" for line in verdict),
        "## Use",
        f"```python\n{_SNIPPET.format(name=name)}```",
        "```bash\n" + "\n\n".join(scripts) + "\n```",
        "It decodes greedily by default. Requests to Ollama's `/v1` routes must set `temperature` to 0 for that.",
    ]
    return str(ModelCard(f"---\n{data.to_yaml()}\n---\n\n" + "\n\n".join(sections) + "\n"))
