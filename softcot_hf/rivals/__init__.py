"""The trained methods that SoftCoT is compared with. Each is a model class with SoftCoT's interface and folder."""

from .coconut import CoconutForCausalLM
from .lora import LoRAForCausalLM
from .prompt_tuning import PromptTuningForCausalLM

__all__ = ["CoconutForCausalLM", "LoRAForCausalLM", "PromptTuningForCausalLM"]
