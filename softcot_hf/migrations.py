"""Folders that earlier releases wrote, brought up to date as they are opened. No other module knows of them."""

import json
from collections.abc import Callable, Mapping, Sized
from pathlib import Path
from typing import Any

from .configuration_softcot import FORMAT_VERSION, SoftCoTConfig
from .data.personal import is_contact, surely_personal

# Version 1 recorded these settings of a training run only if they had another value.
_RUN_SETTINGS: dict[str, Any] = {
    "method": "softcot",
    **dict.fromkeys(("system_prompt", "chat_template_kwargs", "scorer", "quantization")),
    **dict.fromkeys(("validation_data", "train_minutes", "repetition_penalty")),
}


def upgrade_model(config: SoftCoTConfig, weights: Mapping[str, Sized]) -> None:
    """Give a stored model's config today's form."""
    if config.format_version < 2:
        if config.projector_init == "fitted":
            config.projector_slots = len(weights.get("projector.bias", ())) or None
        config.sketch_fields = config.sketch_fields and _fields_of_version_1(config.sketch_fields)
    config.format_version = FORMAT_VERSION


def _fields_of_version_1(fields: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Add what can be told without the rows: the first span of each list's items anchors them, and what is personal."""
    upgraded, anchored = [], set()
    for field in fields:
        path = field["path"]
        items = tuple(path[: path.index(None)]) if path.count(None) == 1 and path[-1] is not None else None
        if is_anchor := field["probe"] == "span" and items is not None and items not in anchored:
            anchored.add(items)
        values = (json.loads(value) for value in field["values"])
        texts = [str(value) for value in values if type(value) in (str, int, float) and value != "..."]
        key = next((key for key in reversed(path) if key is not None), "")  # a label has none
        is_personal = bool(key and surely_personal(key, texts)) or any(is_contact(str(key)) for key in path)
        upgraded.append({"is_anchor": is_anchor, "is_personal": is_personal} | field)
    return upgraded


def upgrade_run_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Give the settings of a stored training run today's form. One that is still missing is not compared."""
    no_own_chains = {"own_chains": 0} if settings.get("recipe") == "equations" else {}
    return _RUN_SETTINGS | no_own_chains | settings


def upgrade_validation_folders(folder: Path, name_for: Callable[[int, bool], str]) -> None:
    """Version 1 named the folders in a run's `_validation` by a hash. Rename the latest, by `name_for` its settings."""
    for best in sorted(folder.glob(f"{'[0-9a-f]' * 12}/best-*.safetensors"), key=lambda path: -path.stat().st_mtime):
        for path in list(best.parent.glob("*/settings.json"))[:1]:
            settings = json.loads(path.read_bytes())["settings"]
            new = folder / name_for(settings["max_new_tokens"], settings.get("constrain_labels", False))
            if not new.exists():
                best.parent.rename(new)
