"""The trained methods, by name, in the order of tables and help."""

from .coconut import Coconut
from .interface import Method
from .lora import LoRA
from .prompt_tuning import PromptTuning
from .softcot import SoftCoT
from .softcot_plus import SoftCoTPlusPlus

METHODS: dict[str, type[Method]] = {
    "softcot": SoftCoT,
    "softcot++": SoftCoTPlusPlus,
    "coconut": Coconut,
    "lora": LoRA,
    "prompt-tuning": PromptTuning,
}


def method_class(name: str) -> type[Method]:
    if name not in METHODS:
        raise ValueError(f"This softcot_hf does not know the method {name!r}. It has: {', '.join(METHODS)}.")
    return METHODS[name]
