"""Released module paths whose content has moved. Each still imports, and finds its names in their present places."""

import sys
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGE = __name__.rpartition(".")[0]
_PLACES = {
    "backward": "attention",
    "baselines": "evaluation.baselines",
    "checkpoint": "",
    "checkpoint.frozen": "saving.frozen",
    "checkpoint.pretrained": "pretrained_softcot",
    "checkpoint.weights": "saving.weights",
    "decoding": "",
    "decoding.cache": "engine.cache",
    "decoding.continuous": "upstream",
    "decoding.kernels": "engine.kernels",
    "decoding.packed": "attention.packed attention.architectures",
    "decoding.request": "engine",
    "decoding.sampling": "engine.sampling",
    "decoding.stock": "engine.generation upstream",
    "decoding.vllm": "engine.vllm",
    "model_card": "saving.card",
    "projector": "methods.projector",
    "rivals": "modeling_softcot",
    "rivals.coconut": "modeling_softcot",
    "rivals.lora": "modeling_softcot",
    "rivals.prompt_tuning": "modeling_softcot",
    "thought_sets": "methods.softcot_plus",
    "training.grpo": "training.recipes.grpo",
    "training.resuming": "training.folder",
}
_RENAMED = {
    "baselines": {"Method": "Contender", "SoftCoT": "Trained"},
}
MOVED = {f"{_PACKAGE}.{old}": [f"{_PACKAGE}.{new}" for new in places.split()] for old, places in _PLACES.items()}


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_find, module.__name__)


def install() -> None:
    sys.meta_path.insert(0, _Finder())


def _find(old: str, name: str) -> Any:
    name = _RENAMED.get(old.removeprefix(f"{_PACKAGE}."), {}).get(name, name)
    for module in map(import_module, () if name.startswith("__") else MOVED[old]):
        if hasattr(module, name):
            return getattr(module, name)
    raise AttributeError(f"module {old!r} has no attribute {name!r}")
