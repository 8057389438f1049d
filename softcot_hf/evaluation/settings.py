"""The options of decoding and of an evaluation, and the settings that a result folder records."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ..checkpoints.model_folder import weights_fingerprint
from ..data.rows import Row
from ..data.source import rows_fingerprint
from ..data.splits import sample_rows
from ..engine import DEFAULT_MAX_NEW_TOKENS
from ..engine.solver import Solver
from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.template import writes_date
from ..utils.flags import json_object, option, require_positive
from .baselines import ALL_METHODS, AssistCoT, EvaluatedMethod, FewShot

_BACKBONE_FIELDS = ("backbone_name_or_path", "backbone_revision", "instruction", "layout")
_ASSISTANT_FIELDS = ("assistant_name_or_path", "assistant_revision", "assistant_instruction", "placeholder")


@dataclass
class DecodingOptions:
    """The arguments of `solve` that the commands offer."""

    num_chains: int = option(1, "Chains for each question. Their answers vote.")
    num_thoughts: int | None = option(None, "The number of thoughts. Default: the model's.")
    max_new_tokens: int = option(DEFAULT_MAX_NEW_TOKENS, "The most tokens in a chain.")
    do_sample: bool | None = option(
        None, "Sample. Default: one chain is greedy, and several are sampled.", nargs="?", const=True
    )
    temperature: float | None = option(
        None, "Sampling temperature. Default: that of training by grpo, or the generation config's."
    )
    top_p: float | None = option(None, "Nucleus sampling. 1 turns it off. Default: the generation config's.")
    top_k: int | None = option(None, "Top-k sampling. 0 turns it off. Default: the generation config's.")
    repetition_penalty: float | None = option(None, "1 turns it off. Default: the generation config's.")
    batch_size: int | None = option(
        None, "Chains written at once, halved if memory runs out. Default: 64, or what a GPU's free memory holds."
    )
    engine: str = option("transformers", "What writes the chains: transformers, or vllm with --base-url.")
    base_url: str | None = option(None, "A vLLM server that was started with --enable-prompt-embeds.")
    _: KW_ONLY
    penalize_prompt: bool = option(True, "Whether the repetition penalty also falls on the prompt's tokens.")
    constrain_labels: bool = option(False, "Allow no reply but one of the labels.")
    response_format: dict[str, Any] | None = option(
        None, """Allow no reply but JSON, as in OpenAI's API, such as '{"type": "json_object"}'.""", type=json_object
    )
    min_confidence: float | None = option(None, "Draw chains, up to --num-chains, only until the answer is this sure.")
    use_verifier: bool = option(True, "Whether the model's verifier, if it has one, weights the vote.")

    def __post_init__(self) -> None:
        require_positive(self, "num_chains", "max_new_tokens", "batch_size")

    def for_solver(self) -> dict[str, Any]:
        """The options that have a value and that `Solver` takes."""
        names = DecodingOptions.__dataclass_fields__.keys() - {"num_thoughts", "constrain_labels"}
        return {name: value for name in names if (value := getattr(self, name)) is not None}


@dataclass
class EvalOptions(DecodingOptions):
    """The options of `evaluate_model`, which describes them."""

    methods: list[str] | None = option(
        None, f"Any of {', '.join(ALL_METHODS)}. Default: zero-shot, the model's own method and its controls."
    )
    seeds: list[int] = field(
        default_factory=lambda: [0], metadata={"help": "Seeds for sampling, worked examples and shuffling."}
    )
    split: str = option("test", "The split to answer: test, validation or train.")
    limit: int | None = option(None, "Answer only this many rows, from the start. Default: all.")
    train_data: str | None = option(None, "Rows for few-shot and the leak check. Default: the task's train split.")
    num_examples: int = option(4, "Worked examples for few-shot.")
    hint_tokens: int | None = option(None, "The most tokens in an assist-cot hint. Default: the number of thoughts.")
    sample: int | None = option(None, "Answer only a fixed random sample of this many rows. Default: all.")
    constrain_json: bool = option(False, "Hold every method to the keys, types and choices of the JSON answers.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "limit", "sample", "num_examples", "hint_tokens", "num_thoughts")
        if isinstance(self.methods, str):
            self.methods = [self.methods]
        for name in self.methods or ():
            if name not in ALL_METHODS:
                raise ValueError(f"Unknown method {name!r}. Choose from {', '.join(ALL_METHODS)}.")
        self.methods = self.methods and [name for name in ALL_METHODS if name in self.methods]
        self.seeds = sorted(set(self.seeds))
        if self.constrain_json and self.response_format:
            raise ValueError("Give constrain_json or response_format, and not both.")
        if not self.seeds:
            raise ValueError("Give at least one seed.")

    def choose(self, rows: Sequence[Row]) -> list[Row]:
        """The rows to answer."""
        return sample_rows(rows[: self.limit], self.sample)


def result_settings(
    task: str,
    split: str,
    seeds: Sequence[int],
    model: SoftCoTForCausalLM,
    num_thoughts: int,
    methods: Mapping[str, EvaluatedMethod],
    solvers: Mapping[str, Solver],
) -> dict[str, Any]:
    """Everything that decides an evaluation's results. A setting that none of the methods depends on is None.

    The batch size and the engine are left out, because they change only the rounding.
    """
    first, solver = next(iter(methods.values())), next(iter(solvers.values()))
    decoding, verifiers = solver.settings, {name: own.verifier for name, own in solvers.items() if own.verifier}
    own_methods = [method for method in methods.values() if method.model is model]
    is_trained = any(method.needs_projector for method in own_methods)
    has_assistant = is_trained or any(method.needs_assistant for method in own_methods)
    has_hints = any(isinstance(method, AssistCoT) for method in own_methods)
    has_examples = any(isinstance(method, FewShot) for method in own_methods)
    quantization: Any = model.quantization or getattr(model.backbone.config, "quantization_config", None)
    assistant = model.frozen.get("assistant")
    return {
        "task": task,
        "split": split,
        "questions": len(first.rows),
        "data": rows_fingerprint(first.rows),
        "methods": list(methods),
        "seeds": list(seeds),
        **first.scorers.settings(),
        **_config_fields(model, _BACKBONE_FIELDS),
        **_chat_settings(model),
        "prompt_date": model.config.prompt_date if writes_date(model.tokenizer) else None,
        "backbone_fingerprint": model.frozen["backbone"].fingerprint,
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization": quantization.to_dict() if hasattr(quantization, "to_dict") else quantization,
        "num_thoughts": num_thoughts,
        "num_chains": solver.num_chains,
        "max_new_tokens": solver.max_new_tokens,
        "do_sample": decoding.do_sample,
        **{name: getattr(decoding, name) if decoding.do_sample else None for name in ("temperature", "top_p", "top_k")},
        "repetition_penalty": decoding.repetition_penalty,
        "penalize_prompt": decoding.penalize_prompt,
        "constrain_labels": bool(solver.labels),
        "json_schema": first.scorers.json_schema,
        "constraint": solver.grammar and solver.grammar.schema,
        "min_confidence": max((own.min_confidence or 0 for own in solvers.values()), default=0) or None,
        "verifiers": {name: weights_fingerprint(vars(own)) for name, own in verifiers.items()} or None,
        "method": model.config.method if is_trained else None,
        "projector": model.weights_fingerprint() if is_trained else None,
        "thought_position": model.config.thought_position if is_trained else None,
        **(_config_fields(model, _ASSISTANT_FIELDS) if has_assistant else dict.fromkeys(_ASSISTANT_FIELDS)),
        "assistant_fingerprint": assistant.fingerprint if assistant and has_assistant else None,
        "hint_tokens": first.hint_tokens if has_hints else None,
        "num_examples": first.num_examples if has_examples else None,
        "worked_examples": rows_fingerprint(first.worked_examples) if has_examples else None,
        "verbatim_examples": True if has_examples else None,
        "rivals": {name: _rival_settings(own.model) for name, own in methods.items() if own.model is not model},
    }


def prompt_settings(model: SoftCoTForCausalLM) -> dict[str, Any]:
    """The chat template's settings that are in use."""
    date = model.config.prompt_date if writes_date(model.tokenizer) else None
    return {name: value for name, value in (_chat_settings(model) | {"prompt_date": date}).items() if value}


def _rival_settings(rival: SoftCoTForCausalLM) -> dict[str, Any]:
    fields = _config_fields(rival, ("num_thoughts", "instruction", *_ASSISTANT_FIELDS))
    return fields | _chat_settings(rival) | {"weights": rival.weights_fingerprint()}


def _chat_settings(model: SoftCoTForCausalLM) -> dict[str, Any]:
    return {name: getattr(model.config, name) or None for name in ("system_prompt", "chat_template_kwargs")}


def _config_fields(model: SoftCoTForCausalLM, names: Sequence[str]) -> dict[str, Any]:
    return {name: getattr(model.config, name) for name in names}
