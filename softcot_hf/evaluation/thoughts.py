"""A model's thoughts over many questions: what they resemble, how they vary, and their mean as a tuned prompt."""

import copy
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn.functional import normalize

from ..checkpoints.config import read_config
from ..checkpoints.model_folder import holds_our_model, refuse_foreign_files
from ..configuration_softcot import SoftCoTConfig
from ..data.source import Data, DataSource, as_source
from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.template import decode
from ..rivals.prompt_tuning import PromptTuning
from ..scoring.marking import Marking
from .baselines import Mean
from .settings import EvalOptions

_CHUNK = 8192  # rows of the embedding table at a time
_FRAME_SETTINGS = ("tune_frame", "instruction", "system_prompt", "chat_template_kwargs", "prompt_date")
_EXPORTED_FROM = "exported_from"  # the key in `config.training` that marks an export


@dataclass(frozen=True)
class Thought:
    """What `inspect_thoughts` finds for one slot."""

    nearest: list[tuple[str, float]]  # tokens and their cosines, the nearest first
    norm: float  # in units of the mean token embedding's norm
    cosine: float  # the mean cosine between different questions' thoughts in this slot
    varying: float  # the share of its squared length, over the questions, that is not their mean


@torch.no_grad()
def inspect_thoughts(
    model: SoftCoTForCausalLM, question: str, others: Sequence[str], num_thoughts: int | None = None, top: int = 5
) -> list[Thought]:
    """Describe a question's thoughts.

    Args:
        model: A model that has thoughts.
        question: The question whose thoughts are described.
        others: Questions to compare with, for the variation.
        num_thoughts: Default: the model's.
        top: How many of the nearest tokens to give.

    Returns:
        One entry for each thought.
    """
    questions = list(dict.fromkeys([question, *others]))
    if len(questions) < 2 or top < 1:
        raise ValueError("Inspecting needs another question to compare with, and a `top` of at least 1.")
    prompts = [model.prompt_for(text, (), num_thoughts) for text in questions]
    found = [prompt.thoughts()[0] for prompt in prompts if prompt.thoughts]
    if not found:
        raise ValueError(f"These prompts of a {model.config.method} model have no thoughts to inspect.")
    thoughts = torch.stack(found).float().cpu()  # [questions, N, hidden]
    units = normalize(thoughts, dim=-1)
    count = len(questions)
    cosines = (units.sum(0).square().sum(-1) - count) / (count * (count - 1))
    varying = thoughts.var(0, correction=0).sum(-1) / thoughts.square().sum(-1).mean(0)

    similarities, norms = [], []
    # Through `embed`, because some backbones scale their table's rows.
    for ids in torch.arange(min(model.slot_id, model.config.vocab_size or 0)).split(_CHUNK):
        table = model.embed(ids[None], None)[0].float().cpu()
        similarities.append(units[0] @ normalize(table, dim=-1).T)
        norms.append(table.norm(dim=-1))
    similarity = torch.cat(similarities, 1)
    values, tokens = similarity.topk(min(top, similarity.shape[1]))
    lengths = thoughts[0].norm(dim=-1) / torch.cat(norms).mean()
    described = []
    for slot, (ids, nearness) in enumerate(zip(tokens.tolist(), values.tolist(), strict=True)):
        nearest = [(decode(model.tokenizer, [i]), cosine) for i, cosine in zip(ids, nearness, strict=True)]
        described.append(Thought(nearest, float(lengths[slot]), float(cosines[slot]), float(varying[slot])))
    return described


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
        output_dir: The new model's folder. It may hold an earlier export, but no other model.
        split: `test`, `validation` or `train`.
        limit: Take only this many rows, from the start.
        sample: Take only a fixed random sample of this many rows.

    Returns:
        The new model, on `model`'s backbone. Its `config.training["mean_over"]` says which questions were averaged.
    """
    folder, source, options = Path(output_dir).expanduser(), as_source(data), EvalOptions(limit=limit, sample=sample)
    check_export(model.config, folder)
    rows = options.choose(source.rows(split, keep_columns=True))
    control = Mean(model.eval(), rows, Marking(), model.config.num_thoughts)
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
    exported.save_pretrained(folder)
    return SoftCoTForCausalLM.from_pretrained(folder, backbone=model.backbone)


def check_export(config: SoftCoTConfig, folder: Path) -> None:
    """Raise if this model has no mean thoughts, or if storing them in `folder` would destroy anything."""
    if not config.assistant_hidden_size:
        raise ValueError(f"This model was trained as {config.method}, which has no assistant to do without.")
    if config.sketch_fields:
        raise ValueError(
            "This model's thoughts hold a sketch of each reply, which their mean would lose, so it cannot do without "
            "its assistant. Serve it as it is, or take `model.method.sketches(questions)` from the probes alone."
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
    exported.generation_config = copy.deepcopy(model.generation_config)
    exported.training_questions = set(model.training_questions)
    # A power of two, so that dividing and multiplying loses no bit.
    gain = 2.0 ** round(float(exported.state_dict()["prompt.gain"].log2()))
    frame = {name: weight for name, weight in model.state_dict().items() if name.startswith("frame.")}
    exported.load_state_dict({"prompt.gain": torch.tensor(gain), "prompt.weight": thoughts / gain} | frame)
    exported.verifier = model.verifier
    return exported
