"""SoftCoT for Hugging Face transformers. Importing this package registers it with the Auto classes."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .answers import extract_answer, is_correct
from .configuration_softcot import SoftCoTConfig
from .modeling_softcot import SoftCoTForCausalLM
from .processing.examples import tokenize_example
from .solving import Chain, Solution
from .tasks import load_task

__version__ = "0.1.0"

AutoConfig.register(SoftCoTConfig.model_type, SoftCoTConfig, exist_ok=True)
AutoModel.register(SoftCoTConfig, SoftCoTForCausalLM, exist_ok=True)
AutoModelForCausalLM.register(SoftCoTConfig, SoftCoTForCausalLM, exist_ok=True)
# The Trainer shifts the labels for label smoothing, and pipelines accept a model, only if its class is named here.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[SoftCoTConfig.model_type] = SoftCoTForCausalLM.__name__
