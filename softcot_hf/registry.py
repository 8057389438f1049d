"""The trained methods: what fills the slots or tunes the backbone. Each module here that names one adds it."""

from importlib import import_module
from pkgutil import iter_modules

from .methods import REGISTERED, Method, Question, Setting, ThoughtMethod

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")

METHODS = dict(sorted(REGISTERED.items(), key=lambda item: item[1].order))
__all__ = ["METHODS", "Method", "Question", "Setting", "ThoughtMethod", "method_class"]


def method_class(name: str) -> type[Method]:
    if name not in METHODS:
        raise ValueError(f"This softcot_hf does not know the method {name!r}. It has: {', '.join(METHODS)}.")
    return METHODS[name]
