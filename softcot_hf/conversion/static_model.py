"""The static form of a trained model: the same thoughts for every question, and no need for an assistant."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, cached_file

from ..checkpoints.config import check_frozen, read_config, stored_source
from ..checkpoints.frozen import Source, find_frozen
from ..checkpoints.migrations import upgrade_model
from ..checkpoints.model_folder import (
    read_generation_config,
    read_mean,
    read_tokenizer,
    read_weights,
    weights_fingerprint,
)
from ..checkpoints.saving import finish_saving
from ..configuration_softcot import SoftCoTConfig
from ..data.source import DataSource
from ..data.splits import find_leaks
from ..engine.solver import Solver
from ..evaluation.baselines import Mean, Trained
from ..evaluation.results import ResultFolder
from ..evaluation.samples import store_samples
from ..evaluation.scale import Scale
from ..evaluation.settings import EvalOptions
from ..evaluation.summary import summarise
from ..methods import method_of
from ..methods.interface import FrozenModels, Method, Question
from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.layout import PromptLayout
from ..scoring import UserScorer
from ..scoring.row_scorers import RowScorers, as_labels

MAX_LOSS = 0.02  # that the mean thoughts may have, as a share of the scores' range
_MEASURED_ROWS = 200  # by default
# The families whose own output head vLLM and llama.cpp use, even where the publisher's model ties it to the embeddings.
FAMILIES = (
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "gemma3_text", "phi3", "smollm3", "gpt2"),
    *("granite", "granitemoe", "granitemoehybrid", "falcon_h1"),
)
_ALWAYS_TIED = ("gemma", "gemma2", "cohere", "cohere2")


def refuse_dynamic(config: SoftCoTConfig) -> None:
    """Raise if the model's thoughts cannot be the same for every question."""
    method = method_of(config)
    if method.predicts_replies(config):
        cause = "hold a sketch of each reply, which only its assistant can predict"
    elif method.tunes_backbone and config.num_thoughts:
        cause = "are the backbone's own hidden states for each question"
    else:
        return
    raise ValueError(f"This model's thoughts {cause}, so no fixed tokens can stand for them. Use `softcot serve`.")


def refuse_family(config: SoftCoTConfig, backbone: PreTrainedConfig) -> None:
    """Raise if the runtimes would not run this backbone, or would run it wrongly with new tokens."""
    family = backbone.get_text_config().model_type
    if not type(backbone).__module__.startswith("transformers."):
        raise ValueError(f"The architecture {family} needs remote code, and a standalone model has none.")
    is_tied = getattr(backbone, "tie_word_embeddings", False)
    if config.num_thoughts and (family in _ALWAYS_TIED or (is_tied and family not in FAMILIES)):
        raise ValueError(
            f"vLLM and llama.cpp {'do' if family in _ALWAYS_TIED else 'may'} not use a separate output head for "
            f"{family}, so they would write the new tokens into replies. Use `softcot serve`, or train LoRA, which "
            "adds no tokens, or train on another family."
        )


class _FrameAlone(Method):
    """Stands in for a stored method that needs the assistant or the backbone's layers."""

    needs_slots = False

    def save_extra_files(self, folder: Path) -> None:
        for name in (ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME):
            shutil.copyfile(cached_file(self.config.name_or_path, name), folder / name)


def open_without_layers(repo: str, backbone: Source | None, allow_other_weights: bool) -> SoftCoTForCausalLM:
    """A stored model that gives prompts and their embeddings, and cannot answer. It takes little memory."""
    finish_saving(Path(repo))
    config, weights = read_config(repo, {}, {}), read_weights(repo, {})
    upgrade_model(config, weights)
    refuse_dynamic(config)
    (part,) = find_frozen({"backbone": stored_source(config, "backbone", backbone)}, {})
    refuse_family(config, part.config)
    part.options["dtype"] = part.config.dtype  # or a CPU might get a copy of the table in fp32
    embeddings = part.model(embeddings_only=True)
    check_frozen(config, [part], [embeddings], allow_other_weights)

    model, method = SoftCoTForCausalLM(config), method_of(config)
    model.backbone, model.frozen, config.name_or_path = embeddings, {"backbone": part}, repo
    model.layout = PromptLayout(read_tokenizer(repo, {}, "backbone") or part.tokenizer(), config)
    model.generation_config = read_generation_config(repo, {})
    is_whole = not (config.assistant_hidden_size or method.tunes_backbone)
    model.method = (method if is_whole else _FrameAlone)(config, FrozenModels(embeddings, None, model.layout, None))
    model.load_state_dict({name: own for name, own in weights.items() if is_whole or name.startswith("frame.")})
    if (mean := read_mean(repo, {}, None)) and mean[1] == weights_fingerprint(weights):
        model.mean_thoughts = mean[0]
    return model


def stored_thoughts(model: SoftCoTForCausalLM) -> tuple[Tensor | None, dict[str, Any] | None]:
    """The thoughts to export, `[slots, hidden]`. If they are a mean, also how the model's own compare with them."""
    config = model.config
    if not config.num_thoughts:
        return None, None
    if not config.assistant_hidden_size:
        return model.method.thoughts([Question("")], config.num_thoughts)[0, 0], None
    thoughts, comparison = model.mean_thoughts, (config.training or {}).get("against_mean")
    if thoughts is None or len(thoughts) != config.num_thoughts or not comparison:
        raise ValueError(
            "The export replaces the assistant by the mean of its thoughts, and this model has no record of how well "
            "they answer. Give --data (`data=`) to measure that, on the rows that the model was not trained on."
        )
    return thoughts, comparison


def measured_thoughts(
    model: SoftCoTForCausalLM, source: DataSource, scorer: UserScorer | None, split: str | None, options: EvalOptions
) -> tuple[Tensor, dict[str, Any]]:
    """As `stored_thoughts`, but from the answers to those rows that the model was not trained on."""
    config, labels = model.eval().config, model.config.labels or []
    if (trained_with := (config.training or {}).get("scorer")) and not scorer:
        raise ValueError(f"This model was trained with the scorer {trained_with}. Give it as --scorer (`scorer=`).")
    rows = source.rows(split or ("test" if source.is_single_split else "validation"), scorer is not None)
    rows = rows if source.kind else as_labels(rows, labels)
    scorers = RowScorers(rows, labels, scorer)
    held = [row for row, is_seen in zip(rows, find_leaks(rows, model.training_questions), strict=True) if not is_seen]
    if not held:
        raise ValueError(f"The model was trained on every question of {source.name}. Give some others too.")
    held = (options if options.limit or options.sample else EvalOptions(sample=_MEASURED_ROWS)).choose(held)

    shared: dict[str, Any] = {"num_thoughts": config.num_thoughts, "kept_thoughts": {}}
    own, mean = Trained(model, held, scorers, **shared), Mean(model, held, scorers, **shared)
    settings = {"method": config.method, "methods": [config.method, "mean"], "seeds": [0], "questions": len(held)}
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        (folder := ResultFolder(scratch)).claim(settings | scorers.settings(), {})
        for name, method in ((config.method, own), ("mean", mean)):
            store_samples(folder, name, method, Solver(model), [0], progress=f"Answering held-out questions ({name})")
        if not (comparison := summarise(folder)["methods"][config.method]["against"].get("mean")):
            raise ValueError(f"No question of {source.name} got a score. They may be too long for the model.")
        return mean.mean[0], comparison


def checked_loss(comparison: dict[str, Any]) -> str:
    """What the mean thoughts lose against the assistant's, as a sentence. Raises if that is too much."""
    scale = Scale(*comparison["score_range"])
    loss = (
        f"On {comparison['questions']} held-out questions, the loss from using the mean thoughts in place of the "
        f"assistant is {scale.gap(comparison['difference'])}{scale.unit} (95% interval "
        f"{scale.gap_interval(comparison)})."
    )
    if round(comparison["difference"] / scale.width, 9) > MAX_LOSS:
        limit = scale.gap(MAX_LOSS * scale.width)
        raise ValueError(f"{loss} The limit is {limit}, so this model needs its assistant. Use `softcot serve`.")
    return loss
