"""The options of decoding and of an evaluation, and the identity of a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any

from ..checkpoints.model_folder import weights_fingerprint
from ..data.rows import Row
from ..data.source import rows_fingerprint
from ..data.splits import sample_rows
from ..engine import DEFAULT_MAX_NEW_TOKENS
from ..engine.solver import MAX_CHAINS, Solver
from ..methods import METHODS
from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.template import writes_date
from ..scoring.row_scorers import RowScorers
from ..utils.flags import json_object, option, require_positive
from ..utils.storage import digest
from .baselines import ALL_METHODS, AssistCoT, EvaluatedMethod, FewShot
from .verdict import UNTUNED

_MOST_SEEDS = 1000
_ASSISTANT_FIELDS = ("assistant_name_or_path", "assistant_instruction", "placeholder")


@dataclass(kw_only=True)
class GenerationOptions:
    """The options of every command that has a model write."""

    max_new_tokens: int | None = option(
        None, f"The most tokens in a chain. Default: the model's own limit, or {DEFAULT_MAX_NEW_TOKENS}."
    )
    repetition_penalty: float | None = option(None, "1 turns it off. Default: the generation config's.")
    batch_size: int | None = option(
        None, "Chains written at once, halved if memory runs out. Default: 64, or what a GPU's free memory holds."
    )
    engine: str = option("transformers", "What writes the chains: transformers, or vllm with --base-url.")
    base_url: str | None = option(None, "A vLLM server that was started with --enable-prompt-embeds.")

    def __post_init__(self) -> None:
        require_positive(self, "max_new_tokens", "batch_size")
        if self.repetition_penalty is not None and not 0 < self.repetition_penalty < inf:
            raise ValueError(f"repetition_penalty must be a number above 0, not {self.repetition_penalty}.")


@dataclass(kw_only=True)
class DecodingOptions(GenerationOptions):
    """The arguments of `solve` that the commands offer."""

    num_chains: int = option(1, "Chains for each question. Their answers vote.")
    num_thoughts: int | None = option(None, "The number of thoughts. Default: the model's.")
    do_sample: bool | None = option(
        None, "Sample. Default: one chain is greedy, and several are sampled.", nargs="?", const=True
    )
    temperature: float | None = option(
        None, "Sampling temperature. Default: that of training by grpo, or the generation config's."
    )
    top_p: float | None = option(None, "Nucleus sampling. 1 turns it off. Default: the generation config's.")
    top_k: int | None = option(None, "Top-k sampling. 0 turns it off. Default: the generation config's.")
    penalize_prompt: bool = option(True, "Whether the repetition penalty also falls on the prompt's tokens.")
    constrain_labels: bool = option(False, "Allow no reply but one of the labels.")
    response_format: dict[str, Any] | None = option(
        None, """Allow no reply but JSON, as in OpenAI's API, such as '{"type": "json_object"}'.""", type=json_object
    )
    min_confidence: float | None = option(None, "Draw chains, up to --num-chains, only until the answer is this sure.")
    use_verifier: bool = option(True, "Whether the model's verifier, if it has one, weights the vote.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.num_chains <= MAX_CHAINS:
            raise ValueError(f"num_chains must be at least 1 and at most {MAX_CHAINS:,}, not {self.num_chains:,}.")

    def for_solver(self) -> dict[str, Any]:
        """The options that have a value and that `Solver` takes."""
        names = DecodingOptions.__dataclass_fields__.keys() - {"num_thoughts", "constrain_labels"}
        return {name: value for name in names if (value := getattr(self, name)) is not None}


@dataclass(kw_only=True)
class EvalOptions(DecodingOptions):
    """The options of `evaluate_model`."""

    methods: list[str] | None = option(
        None, f"Any of {', '.join(ALL_METHODS)}. Default: the untrained prompts, the model's method and its controls."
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
    constrain_json: bool = option(False, "Constrain every method to the keys, types and choices of the JSON answers.")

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
        if not 1 <= len(self.seeds) <= _MOST_SEEDS:
            raise ValueError(f"Give at least one seed, and at most {_MOST_SEEDS:,}.")

    def choose(self, rows: Sequence[Row]) -> list[Row]:
        """The rows to answer."""
        return sample_rows(rows[: self.limit], self.sample)


def run_identity(
    model: SoftCoTForCausalLM,
    rows: Sequence[Row],
    scorers: RowScorers,
    options: Mapping[str, Any],
    trained: bool = True,
    uses_assistant: bool = False,
) -> dict[str, Any]:
    """The settings that make a run of training, sampling or evaluation the run that it is.

    Two runs are the same if these agree. A run's length is not among them. The user's scorer counts by its name alone,
    because stored replies are always scored again. `options` are the run's own that decide its results, as JSON values.
    A run that does not use the `trained` method depends on neither that nor, unless `uses_assistant`, the assistant.
    """
    config, assistant = model.config, model.frozen.get("assistant")
    settings = sorted({name for own in METHODS.values() for name, setting in own.settings.items() if setting.help})
    method = _config_fields(model, ("method", *settings))
    reader = _config_fields(model, _ASSISTANT_FIELDS) | {"assistant_fingerprint": assistant and assistant.fingerprint}
    return {
        "data": rows_fingerprint(rows),
        "questions": len(rows),
        **scorers.settings(),
        **_config_fields(model, ("backbone_name_or_path", "instruction", "layout")),
        "backbone_fingerprint": model.frozen["backbone"].fingerprint,
        **_chat_settings(model),
        **({} if trained or UNTUNED in options["methods"] else {"examples": None}),
        "prompt_date": config.prompt_date if writes_date(model.tokenizer) else None,
        **(method if trained else dict.fromkeys(method)),
        **(reader if trained or uses_assistant else dict.fromkeys(reader)),
        **options,
    }


def solver_settings(solver: Solver) -> dict[str, Any]:
    """The options that decide which chains a solver writes. The batch size and the engine change only the rounding."""
    decoding = solver.settings
    return {
        "num_chains": solver.num_chains,
        "max_new_tokens": solver.max_new_tokens,
        **{name: getattr(decoding, name) for name in ("do_sample", "repetition_penalty", "penalize_prompt")},
        **{name: getattr(decoding, name) if decoding.do_sample else None for name in ("temperature", "top_p", "top_k")},
        "constrain_labels": bool(solver.labels),
        "constraint": solver.grammar and solver.grammar.schema,
    }


def result_settings(
    model: SoftCoTForCausalLM, methods: Mapping[str, EvaluatedMethod], solvers: Mapping[str, Solver], **options: Any
) -> dict[str, Any]:
    """The identity of an evaluation. A setting that none of the methods depends on is None."""
    first, verifiers = next(iter(methods.values())), {name: own.verifier for name, own in solvers.items()}
    own_methods = [method for method in methods.values() if method.model is model]
    is_trained = any(method.needs_projector for method in own_methods)
    has_assistant = is_trained or any(method.needs_assistant for method in own_methods)
    has_examples = any(isinstance(method, FewShot) for method in own_methods)
    quantization: Any = model.quantization or getattr(model.backbone.config, "quantization_config", None)
    options |= {
        "methods": list(methods),
        **solver_settings(next(iter(solvers.values()))),
        "backbone_revision": model.config.backbone_revision,
        "assistant_revision": model.config.assistant_revision if has_assistant else None,
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization": quantization.to_dict() if hasattr(quantization, "to_dict") else quantization,
        "json_schema": first.scorers.json_schema,
        "min_confidence": max((own.min_confidence or 0 for own in solvers.values()), default=0) or None,
        "verifiers": {name: weights_fingerprint(vars(own)) for name, own in verifiers.items() if own} or None,
        "projector": model.weights_fingerprint() if is_trained else None,
        "hint_tokens": first.hint_tokens if any(isinstance(own, AssistCoT) for own in own_methods) else None,
        "num_examples": first.num_examples if has_examples else None,
        "worked_examples": rows_fingerprint(first.worked_examples) if has_examples else None,
        "verbatim_examples": True if has_examples else None,
        "rivals": {name: _other_model(own.model) for name, own in methods.items() if own.model is not model},
    }
    return run_identity(model, first.rows, first.scorers, options, is_trained, has_assistant)


def _other_model(model: SoftCoTForCausalLM) -> dict[str, Any]:
    fields = _config_fields(model, ("num_thoughts", "instruction", "assistant_revision", *_ASSISTANT_FIELDS))
    return fields | _chat_settings(model) | {"weights": model.weights_fingerprint()}


def _chat_settings(model: SoftCoTForCausalLM) -> dict[str, Any]:
    """Worked examples count by their hash, which is short."""
    settings = {name: getattr(model.config, name) or None for name in ("system_prompt", "chat_template_kwargs")}
    return settings | {"examples": digest({"turns": model.config.examples}) if model.config.examples else None}


def _config_fields(model: SoftCoTForCausalLM, names: Sequence[str]) -> dict[str, Any]:
    return {name: getattr(model.config, name, None) for name in names}
