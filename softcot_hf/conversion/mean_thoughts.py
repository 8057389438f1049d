"""Exporting a projector's mean thoughts as a tuned prompt, which needs no assistant."""

import copy
import os
import warnings
from pathlib import Path

import torch

from ..checkpoints.config import read_config
from ..checkpoints.model_folder import holds_our_model, read_weights, refuse_foreign_files, weights_fingerprint
from ..checkpoints.saving import keep_earlier_model
from ..configuration_softcot import SoftCoTConfig
from ..data.source import Data, DataSource, as_source
from ..evaluation.baselines import Mean
from ..evaluation.settings import EvalOptions
from ..methods import method_of
from ..methods.prompt_tuning import PromptTuning
from ..modeling_softcot import SoftCoTForCausalLM
from ..scoring.row_scorers import RowScorers

_FRAME_SETTINGS = ("tune_frame", "instruction", "system_prompt", "chat_template_kwargs", "prompt_date")
_EXPORTED_FROM = "exported_from"  # the key in `config.training` that shows a model to be an export


def export_mean_thoughts(
    model: SoftCoTForCausalLM,
    data: Data | DataSource,
    output_dir: str | os.PathLike[str],
    *,
    split: str = "test",
    limit: int | None = None,
    sample: int | None = None,
) -> SoftCoTForCausalLM:
    """Store a projector's mean thoughts as a prompt-tuning model, as `softcot export` does.

    The result writes what the `mean` control of `evaluate_model` writes on the same rows, and loads no assistant. Of
    SoftCoT++ it holds the first set of thoughts, which is the one that a single chain reads.

    Args:
        model: A SoftCoT or SoftCoT++ model.
        data: A task's name, a file, a folder, a Hub data set, rows in memory, or a `DataSource`. No answer is needed.
        output_dir: The new model's folder. It may hold no model but an earlier export, which moves to a subfolder.
        split: `test`, `validation` or `train`.
        limit: Take only this many rows, from the start.
        sample: Take only a fixed random sample of this many rows.

    Returns:
        The new model, on `model`'s backbone. Its `config.training["mean_over"]` says which questions were averaged.
    """
    folder, source, options = Path(output_dir).expanduser(), as_source(data), EvalOptions(limit=limit, sample=sample)
    check_export(model.config, folder)
    rows = options.choose(source.rows(split, keep_columns=True))
    control = Mean(model.eval(), rows, RowScorers(), model.config.num_thoughts)
    if not control.thoughts:
        raise ValueError(f"Every question of {source.name} is too long for the model, so there is no mean to take.")
    with torch.no_grad():
        first, *other_sets = control.mean
    if other_sets:
        warnings.warn(
            f"A tuned prompt has one set of thoughts, so this one holds the first of {1 + len(other_sets)}. A single "
            "chain is that of the mean control, and a vote of several is not.",
            stacklevel=2,
        )

    count = f"{len(rows)} rows"
    taken = f"a random sample of {count}" if sample else f"the first {count}" if limit else f"all {count}"
    whole = source.name if source.is_single_split and split != "validation" else f"the {split} split of {source.name}"
    averaged = f"{len(control.averaged)} of the {len(control.thoughts)} different questions that fit, in {taken}"
    exported = _as_tuned_prompt(model, first)
    facts = {name: fact for name, fact in (model.config.training or {}).items() if name in ("data", "recipe", "rows")}
    origin = f"{model.config.method} with weights {model.weights_fingerprint()}"
    exported.config.training = facts | {_EXPORTED_FROM: origin, "mean_over": f"{averaged} of {whole}"}
    if holds_our_model(folder) and weights_fingerprint(read_weights(folder, {})) != exported.weights_fingerprint():
        warnings.warn(f"The earlier export is kept in {keep_earlier_model(folder)}.", stacklevel=2)
    exported.save_pretrained(folder)
    return SoftCoTForCausalLM.from_pretrained(folder, backbone=model.backbone)


def check_export(config: SoftCoTConfig, folder: Path) -> None:
    """Raise if this model has no mean thoughts, or if storing them in `folder` would destroy anything."""
    if not config.assistant_hidden_size:
        raise ValueError(f"This model was trained as {config.method}, which has no assistant to do without.")
    if method_of(config).predicts_replies(config):
        raise ValueError(
            "This model's thoughts hold a prediction of each reply, which their mean would lose, so it cannot do "
            "without its assistant. Serve it as it is."
        )
    refuse_foreign_files(folder)
    if holds_our_model(folder) and _EXPORTED_FROM not in (read_config(folder, {}, {}).training or {}):
        raise FileExistsError(f"{folder} holds a model that is no earlier export. Choose another --output-dir.")


def _as_tuned_prompt(model: SoftCoTForCausalLM, thoughts: torch.Tensor) -> SoftCoTForCausalLM:
    exported = SoftCoTForCausalLM.from_models(
        model.backbone,
        num_thoughts=len(thoughts),
        method=PromptTuning.name,
        **{name: getattr(model.config, name) for name in _FRAME_SETTINGS},
        backbone_kwargs={"tokenizer": model.tokenizer},
    )
    dropped = {"method", *model.method.settings} - {"layout", *PromptTuning.settings}
    kept = (name for name in SoftCoTConfig.__annotations__ if name not in dropped and "assistant_" not in name)
    exported.config.update({name: copy.deepcopy(getattr(model.config, name)) for name in kept})
    exported.start_afresh()  # so that its frame covers any worked examples
    exported.generation_config = copy.deepcopy(model.generation_config)
    exported.training_questions = set(model.training_questions)
    # A power of two, so that dividing and multiplying loses no bit.
    gain = 2.0 ** round(float(exported.state_dict()["prompt.gain"].log2()))
    frame = {name: weight for name, weight in model.state_dict().items() if name.startswith("frame.")}
    exported.load_state_dict({"prompt.gain": torch.tensor(gain), "prompt.weight": thoughts / gain} | frame)
    exported.verifier = model.verifier
    return exported
