"""A backbone's own files, which a standalone export copies and edits.

They are not written anew, because `save_pretrained` renames and drops fields that llama.cpp's converter needs.
"""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AddedToken, AutoTokenizer
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ..checkpoints.fingerprints import has_changed
from ..checkpoints.frozen import HUB_OPTIONS
from ..checkpoints.model_folder import with_variant
from ..engine import DEFAULT_MAX_NEW_TOKENS
from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.texts import SLOT_TOKEN
from ..upstream import optional_file
from .weight_files import SHARD_BYTES, WeightFiles

# Not Mistral's tekken.json, with which its own tokenizer would take over, without the new tokens.
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "tokenizer.model", "vocab.json"),
    "merges.txt",
)
_OTHER_FILES = (
    *("preprocessor_config.json", "processor_config.json", "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE"),
    *("NOTICE.md", "USE_POLICY.md"),
)
_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


class BackboneFiles:
    """Finds the files of a model's backbone, and writes their edited copies to `folder`."""

    def __init__(self, model: SoftCoTForCausalLM, folder: Path, scratch: Path) -> None:
        self.model, self.part, self.folder, self.scratch = model, model.frozen["backbone"], folder, scratch

    def find(self, name: str) -> str | None:
        options = {key: value for key, value in self.part.options.items() if key in (*HUB_OPTIONS, "subfolder")}
        return self.part.name and optional_file(self.part.name, name, revision=self.part.revision, **options)

    def find_optional(self, name: str) -> str | None:
        """A file that loading did not need, so that it may be out of reach."""
        with suppress(OSError):
            return self.find(name)
        return None

    def weights(self) -> WeightFiles:
        """The backbone's weights. One that was handed over loaded, or has been edited, may differ from its files."""
        backbone, variant = self.model.backbone, self.part.location.get("variant")
        if hasattr(backbone, "peft_config"):
            raise ValueError("The backbone has adapters. Call its `merge_and_unload()`, and build the model on that.")
        if self.part.in_memory or has_changed(backbone, self.part.samples):
            if getattr(backbone, "is_quantized", False) or not backbone.can_generate():
                raise ValueError("The backbone in memory is quantized or has no layers. Export the model's folder.")
            backbone.save_pretrained(self.scratch, max_shard_size=SHARD_BYTES)
            return WeightFiles.in_folder(self.scratch)
        names = [with_variant(SAFE_WEIGHTS_NAME, variant)]
        index = SAFE_WEIGHTS_INDEX_NAME.replace(".json", f".{variant}.json") if variant else SAFE_WEIGHTS_INDEX_NAME
        if not self.find_optional(names[0]):
            names = sorted(set(_read(self.find(index)).get("weight_map", {}).values()))
        paths = [path for name in names if (path := self.find(name))]
        if not paths or len(paths) < len(names):
            raise OSError(f"The safetensors files of the backbone {self.part.name!r} are missing.")
        return WeightFiles(paths, self.part.config)

    def write_tokenizer(self, new_tokens: Sequence[AddedToken], chat_template: str) -> int:
        """Write the tokenizer with these tokens, and give the id of the first."""
        if self._has_own_tokenizer():
            self._copy(_TOKENIZER_FILES)
        else:
            self.model.tokenizer.save_pretrained(self.folder)
        settings = _portable(_read(self.folder / "tokenizer_config.json"))
        _write(self.folder / "tokenizer_config.json", settings)
        shutil.copyfile(self.find(CONFIG_NAME) or self.scratch / CONFIG_NAME, self.folder / CONFIG_NAME)
        tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        if not (self.folder / "tokenizer.json").exists():
            tokenizer.backend_tokenizer.save(str(self.folder / "tokenizer.json"))
        first_id = len(tokenizer)  # after a gap, transformers would number the tokens anew

        tokens = tokenizer.added_tokens_decoder | dict(enumerate(new_tokens, first_id))
        added = {i: {field: getattr(token, field) for field in _TOKEN_FIELDS} for i, token in sorted(tokens.items())}
        listed = [{"id": i} | fields for i, fields in added.items()]
        _write(self.folder / "tokenizer.json", _read(self.folder / "tokenizer.json") | {"added_tokens": listed})
        beyond = {fields["content"]: i for i, fields in added.items() if i >= tokenizer.vocab_size}
        _write(self.folder / "added_tokens.json", beyond)
        # The template writes the start token, which may be tuned. transformers ignores this field, and GGUF takes it.
        settings |= {"added_tokens_decoder": added, "add_bos_token": False}
        _write(self.folder / "tokenizer_config.json", settings)
        (self.folder / "chat_template.jinja").write_text(chat_template, encoding="utf-8", newline="")
        return first_id

    def write_configs(self, vocab_size: int | None, new_ids: range) -> dict[str, Any]:
        """Write the config, the generation config and any licence, and give the generation config."""
        config = _portable(_read(self.folder / CONFIG_NAME))
        text = config.get("text_config", config)
        if "rope_parameters" in (changes := (self.model.config.backbone_weights or {}).get("config_changes", {})):
            text.pop("rope_scaling", None)  # its older name, which would win
        text |= _portable(changes)
        if vocab_size:
            text["vocab_size"] = vocab_size
            config["tie_word_embeddings"] = text["tie_word_embeddings"] = False
        _write(self.folder / CONFIG_NAME, config)

        own = self.model.generation_config
        generation = {name: getattr(own, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")} | {
            "do_sample": False,
            "temperature": 0.0,  # the other runtimes ignore `do_sample`
            "repetition_penalty": own.repetition_penalty or 1.0,
            "max_new_tokens": own.max_new_tokens or DEFAULT_MAX_NEW_TOKENS,
            "suppress_tokens": list(new_ids) or None,
        }
        _write(self.folder / GENERATION_CONFIG_NAME, {key: own for key, own in generation.items() if own is not None})
        self._copy(_OTHER_FILES)
        return generation

    def _has_own_tokenizer(self) -> bool:
        """Whether the model's tokenizer is the one in the backbone's files."""
        with suppress(OSError, ValueError):
            vocabulary = self.part.own_tokenizer.get_vocab() | {SLOT_TOKEN: self.model.slot_id}
            return self.part.given_tokenizer is None and vocabulary == self.model.tokenizer.get_vocab()
        return False

    def _copy(self, names: Sequence[str]) -> None:
        for name in names:
            if path := self.find_optional(name):
                shutil.copyfile(path, self.folder / name)


def _portable(settings: dict[str, Any]) -> dict[str, Any]:
    """Without the fields that name code, a place on this machine, or another chat template."""
    dropped = ("auto_map", "name_or_path", "_file", "cache_dir", "chat_template")
    return {
        name: _portable(value) if name.endswith("_config") and isinstance(value, dict) else value
        for name, value in settings.items()
        if not name.endswith(dropped)
    }


def _read(path: str | Path | None) -> dict[str, Any]:
    return json.loads(Path(path).read_bytes()) if path and Path(path).exists() else {}


def _write(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
