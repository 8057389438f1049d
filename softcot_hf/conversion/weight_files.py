"""Copying a backbone's weights a shard at a time, with longer tables or with adapters merged in."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.pytorch_utils import Conv1D
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ..upstream import embedding_scale

SHARD_BYTES = 2**30
_CHUNK_ROWS = 8192
# Checkpoints and transformers' classes differ in which of these they put in a weight's name.
_WRAPPERS = {"base_model", "model", "language_model", "vision_model", "transformer"}


class WeightFiles:
    """The weights in some safetensors files, by name. Each is read only when it is needed."""

    def __init__(self, paths: Sequence[str | Path], config: PreTrainedConfig) -> None:
        self._paths: dict[str, str | Path] = {}
        for path in paths:
            with safe_open(path, "pt") as file:
                self._paths |= dict.fromkeys(file.keys(), path)
        self._readers: dict[str, Callable[[], Tensor]] = {name: partial(self.read, name) for name in self._paths}
        self._sizes = {name: self.read(name).nbytes for name in self._paths}
        self._by_key = {_key(name): name for name in self._paths}
        with torch.device("meta"):
            self._shell = AutoModelForCausalLM.from_config(config)
        modules = {module: name for name, module in self._shell.named_modules()}
        ends = self._shell.get_input_embeddings(), self._shell.get_output_embeddings()
        self._names = [f"{modules[module]}.weight" for module in ends]  # of the table and the head, in the class
        # Tied weights are stored once, under either name.
        table, head = (self._by_key.get(_key(name)) for name in self._names)
        if not (either := table or head):
            raise ValueError(f"The backbone's files have no {self._names[0]}.")
        self.table, self.head = table or either, head or either
        self.bias = self._by_key.get(_key(f"{modules[ends[1]]}.bias"))  # of the head
        self.dtype = self.read(self.table).dtype

    @classmethod
    def in_folder(cls, folder: Path) -> "WeightFiles":
        return cls(sorted(folder.glob("model*.safetensors")), AutoConfig.from_pretrained(folder))

    def read(self, name: str) -> Tensor:
        """A stored weight. It maps the file, so it takes memory only where it is read, and only while it is kept."""
        with safe_open(self._paths[name], "pt") as file:
            return file.get_tensor(name)

    def chunks(self, name: str) -> list[slice]:
        return [slice(start, start + _CHUNK_ROWS) for start in range(0, len(self.read(name)), _CHUNK_ROWS)]

    def add_tokens(self, first_id: int, vectors: Tensor) -> int:
        """Give the tokens from `first_id` on these embeddings, and give the size of the new vocabulary.

        The head is untied, and their rows in it are the mean of the others. So their logit is never the highest.
        """
        for name in (self.table, self.head):
            self._require_unquantized(name, self._shell.get_input_embeddings().weight.shape)
        size = max(len(self.read(self.table)), first_id + len(vectors))
        # Gemma scales inside the look-up. Granite scales after it, and so scales the tuned vectors too.
        scale = getattr(self._shell.get_input_embeddings(), "scalar_embed_scale", 1) * embedding_scale(self._shell)
        rows = vectors.float() / scale
        table, head = (self._by_key.get(_key(name), name) for name in self._names)
        if table.startswith("language_model.") and head not in self._paths:  # as multimodal checkpoints have it
            head = f"language_model.{head}"
        changes: dict[str, tuple[str, Tensor | None]] = {table: (self.table, rows), head: (self.head, None)}
        if self.bias:
            changes[self.bias] = self.bias, None
        for name, (stored, new_rows) in changes.items():
            self._readers[name] = partial(self._longer, stored, size, slice(first_id, first_id + len(rows)), new_rows)
            self._sizes[name] = size * self.read(stored)[0].nbytes
        return size

    def merge_adapter(self, folder: Path) -> None:
        """Merge the peft adapter in `folder` into the weights that it belongs to."""
        adapter = load_file(folder / ADAPTER_SAFE_WEIGHTS_NAME)
        for layer in {name.rpartition(".lora_")[0] for name in adapter}:
            down, up = adapter[f"{layer}.lora_A.weight"], adapter[f"{layer}.lora_B.weight"]
            if not (name := self._by_key.get(_key(f"{layer}.weight"))):
                raise ValueError(f"The backbone's files have no weight for the adapter of {layer} to be merged into.")
            self._require_unquantized(name, (len(up), down.shape[1]))
            self._readers[name] = partial(self._merged, name, folder, down, up)

    def write(self, folder: Path) -> None:
        shards: list[list[str]] = []
        for name, size in self._sizes.items():
            if not shards or size + sum(self._sizes[other] for other in shards[-1]) > SHARD_BYTES:
                shards.append([])
            shards[-1].append(name)
        weight_map: dict[str, str] = {}
        for number, names in enumerate(shards, 1):
            file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else SAFE_WEIGHTS_NAME
            save_file({name: self._readers[name]() for name in names}, folder / file, {"format": "pt"})
            (folder / file).chmod(folder.stat().st_mode & 0o666)  # safetensors lets only the owner read it
            weight_map |= dict.fromkeys(names, file)
        if shards[1:]:
            index = {"metadata": {"total_size": sum(self._sizes.values())}, "weight_map": weight_map}
            (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")

    def _require_unquantized(self, name: str, shape: Sequence[int]) -> None:
        weight = self.read(name)
        if not weight.is_floating_point() or weight.itemsize < 2 or sorted(weight.shape) != sorted(shape):
            raise ValueError(f"The backbone's {name} is stored quantized. Train on a backbone that is not.")

    def _longer(self, name: str, size: int, new: slice, new_rows: Tensor | None) -> Tensor:
        """A table of `size` rows. The `new` ones, and any in a gap before them, are the mean unless they are given."""
        stored = self.read(name)
        table = stored.new_empty(size, *stored.shape[1:])
        old = table[: len(stored)]
        for rows in self.chunks(name):
            old[rows] = self.read(name)[rows]
        tokens = old[: new.start]  # without any padding
        mean = sum(part.float().sum(0) for part in tokens.split(_CHUNK_ROWS)) / len(tokens)
        table[len(stored) :] = mean
        table[new] = mean if new_rows is None else new_rows
        return table

    def _merged(self, name: str, folder: Path, down: Tensor, up: Tensor) -> Tensor:
        """One weight, merged by peft in fp32."""
        try:
            from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
        except ImportError as error:
            raise ImportError("LoRA needs peft: pip install peft") from error
        stored = LoraConfig.from_pretrained(str(folder))
        settings = replace(stored, target_modules=["0"], task_type=None, base_model_name_or_path=None)
        weight, layer = self.read(name), Conv1D(1, 1) if settings.fan_in_fan_out else nn.Linear(1, 1)
        layer.weight = nn.Parameter(weight.to(torch.float32, copy=True))
        layer.in_features, layer.out_features = down.shape[1], len(up)
        wrapped = get_peft_model(nn.Sequential(layer), settings)
        parts = {"base_model.model.0.lora_A.weight": down, "base_model.model.0.lora_B.weight": up}
        set_peft_model_state_dict(wrapped, parts)
        wrapped.merge_and_unload(safe_merge=True)
        return layer.weight.detach().to(weight.dtype)


def _key(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if part not in _WRAPPERS)
