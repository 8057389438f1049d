"""The flags that several commands share: loading a model, prompting it, and scoring its replies."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Any, Literal

import torch
from transformers import BitsAndBytesConfig

from ..checkpoints.config import read_config
from ..configuration_softcot import DEFAULT_PROMPT_DATE
from ..modeling_softcot import SoftCoTForCausalLM
from ..utils.flags import json_object, option
from ..utils.processes import process_state
from .parser import Parser

PROMPTING = ("instruction", "system_prompt", "chat_template_kwargs", "prompt_date")
DATA_FLAGS = ("data", "question_column", "answer_column", "question_template", "kind", "scorer")


@dataclass
class Loading:
    """The flags that say which frozen models to load, and how."""

    backbone: str | None = option(
        None, "The model that writes replies: a Hub id or folder. With MODEL, a copy of the one it was trained with."
    )
    assistant: str | None = option(
        None, "The model that reads questions: a Hub id or folder. With MODEL, a copy of the one it was trained with."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option(
        "auto", "The frozen models' dtype. auto is the stored one, or float32 where that is faster."
    )
    device_map: str | None = option(None, "A device, or auto to spread the models. Default: this process's device.")
    quantization: Literal["none", "int8", "4bit", "8bit"] = option(
        "none", "int8 is faster on a CPU. 4bit and 8bit, by bitsandbytes, make the backbone smaller."
    )
    attn_implementation: str | None = option(None, "The attention implementation, as in from_pretrained.")
    allow_other_weights: bool = option(False, "Load MODEL on frozen weights other than those it was trained with.")

    def saved(self, name: str, **options: Any) -> SoftCoTForCausalLM:
        """The model in a folder or on the Hub. `options` are those of `from_pretrained`."""
        options |= self._options() | {"allow_other_weights": self.allow_other_weights}
        return SoftCoTForCausalLM.from_pretrained(name, self.backbone, self.assistant, **options)

    def beside(self, model: SoftCoTForCausalLM, name: str) -> SoftCoTForCausalLM:
        """A saved model that shares `model`'s backbone, and its assistant if that is the same too."""
        config = read_config(name, {}, {})
        parts = {
            role: getattr(model, role)
            for role in model.method.roles
            if getattr(config, f"{role}_name_or_path") in (None, getattr(model.config, f"{role}_name_or_path"))
        }
        if "backbone" not in parts:
            raise ValueError(f"A rival needs the model's own backbone, and {name} has {config.backbone_name_or_path}.")
        options: dict[str, Any] = self._options() | {"allow_other_weights": self.allow_other_weights}
        return SoftCoTForCausalLM.from_pretrained(name, **parts, **options)

    def new(self, **options: Any) -> SoftCoTForCausalLM:
        """An untrained model. `options` are those of `from_models`."""
        assert self.backbone
        return SoftCoTForCausalLM.from_models(self.backbone, self.assistant, **self._options(), **options)

    def _options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"dtype": self.dtype, "attn_implementation": self.attn_implementation}
        if self.device_map or (torch.accelerator.is_available() and self.quantization != "int8"):
            options["device_map"] = self.device_map or {"": process_state().device}
        if self.quantization == "int8":
            options["quantization"] = self.quantization
        elif self.quantization != "none":
            compute = torch.bfloat16 if self.dtype == "auto" else self.dtype
            four = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": compute}
            config = BitsAndBytesConfig(**four if self.quantization == "4bit" else {"load_in_8bit": True})
            options["backbone_kwargs"] = {"quantization_config": config}
        return {name: value for name, value in options.items() if value is not None}


def add_prompting(parser: Parser, saved: bool) -> None:
    """Add the flags that shape the prompt. `saved` says whether the command loads a model that has them already."""
    default = " Default: the model's." * saved
    parser.add_argument("--instruction", help=f"What the backbone reads before the question.{default}")
    parser.add_argument("--system-prompt", help=f"The system message of every chat that has none.{default}")
    parser.add_argument(
        "--chat-template-kwargs",
        type=json_object,
        metavar="JSON",
        help=f"""Variables of the chat template, such as '{{"enable_thinking": false}}'.{default}""",
    )
    parser.add_argument(
        "--prompt-date",
        metavar="YYYY-MM-DD",
        help=f"The date for chat templates that write today's.{default or f' Default: {DEFAULT_PROMPT_DATE}.'}",
    )


def prompting(arguments: Namespace) -> dict[str, Any]:
    """Those of `add_prompting`'s flags that were given."""
    return {name: value for name in PROMPTING if (value := getattr(arguments, name)) is not None}


def add_scorer(parser: Parser) -> None:
    parser.add_argument(
        "--scorer", metavar="FILE.py:NAME", help="Your own function that scores replies. Default: the kind's scorer."
    )
