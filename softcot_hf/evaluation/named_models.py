"""Evaluating models that are given by name, from the arguments of `softcot eval`. A default may be left out."""

import warnings
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from ..data.source import DataSource, rows_fingerprint
from ..modeling_softcot import SoftCoTForCausalLM
from ..scoring import function_scorer
from ..scoring.row_scorers import as_labels
from ..utils.flags import build
from ..utils.processes import process_state
from ..utils.storage import refuse_other_settings
from .evaluate import evaluate_model
from .model_loading import Loading, prompting
from .results import ResultFolder
from .settings import EvalOptions


def check_evaluation(arguments: Mapping[str, Any]) -> None:
    """Raise for a mistake in the options, the data or the scorer, or if the folder's results had other ones.

    No model is loaded, so a setting that is left to the model is compared only by `evaluate`.
    """
    scorer, source, options = arguments.get("scorer"), build(DataSource, arguments), build(EvalOptions, arguments)
    now = {"scorer": function_scorer(scorer).name if scorer else None}
    rows, folder = (
        source.rows(options.split, bool(scorer), needs_rationale=False),
        ResultFolder(arguments["output_dir"]),
    )
    if stored := folder.stored_settings():
        now["data"] = rows_fingerprint(options.choose(rows if source.kind else as_labels(rows, stored["labels"] or ())))
        given = {name: value for name, value in (asdict(options) | prompting(arguments)).items() if value is not None}
        given.pop("methods", None)  # which the models put in order and add to
        now |= {name: value for name, value in given.items() if stored.get(name) is not None}
        refuse_other_settings(folder.path, {name: stored[name] for name in now}, now, "Choose another --output-dir.")


def load_model(arguments: Mapping[str, Any]) -> SoftCoTForCausalLM:
    """The saved model or, for the baselines alone, an untrained one."""
    process_state()  # under a launcher, this joins the other processes
    loading = build(Loading, arguments)
    settings = {"embeddings_only": arguments.get("engine") == "vllm", **prompting(arguments)}
    if arguments.get("model") is not None:
        return loading.saved(arguments["model"], **settings)
    if "assist-cot" in arguments["methods"]:
        return loading.new(projector_init="plain", **settings)
    return replace(loading, assistant=None).new(method="prompt-tuning", **settings)  # which needs no second model


def evaluate(model: SoftCoTForCausalLM, arguments: Mapping[str, Any], progress: bool = True) -> dict[str, Any]:
    """Call `evaluate_model` on what `load_model` gave, and return the summary."""
    options = asdict(build(EvalOptions, arguments))
    options |= {"scorer": arguments.get("scorer"), "progress": progress}
    others = [build(Loading, arguments).beside(model, name) for name in arguments.get("rivals", ())]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* test questions occur in the training data")  # the verdict says so
        return evaluate_model(model, build(DataSource, arguments), arguments["output_dir"], rivals=others, **options)
