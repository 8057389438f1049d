"""Saying in one line why a model did not load."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub import is_offline_mode
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from transformers.utils import SAFE_WEIGHTS_NAME

from ..upstream import cause_of

_PICKLES = (
    ' If it has only pickled weights (pytorch_model.bin), and you trust it, pass {"use_safetensors": False} in '
    "`backbone_kwargs` or `assistant_kwargs`."
)


@contextmanager
def explained(role: str, name: str | None, local_files_only: bool = False) -> Iterator[None]:
    name = name or ""
    if not os.path.isdir(name) and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):  # so it is no Hub id
        raise FileNotFoundError(f"Could not load the {role}: there is no folder {name}.")
    try:
        yield
    except RecursionError:
        raise ValueError(f"Could not load the {role} {name!r}: one of its JSON files is nested too deeply.") from None
    except OSError as error:
        raise OSError(f"Could not load the {role} {name!r}: {_cause(error, name, local_files_only)}") from error


def _cause(error: OSError, name: str, local_files_only: bool) -> str:
    causes, detail = list[Any]([error]), " ".join(str(error).split())
    while (earlier := causes[-1].__cause__ or causes[-1].__context__) and earlier not in causes:
        causes.append(earlier)
    refusal = next((cause for cause in causes if isinstance(cause, HfHubHTTPError)), None)
    status = refusal and refusal.response.status_code
    if SAFE_WEIGHTS_NAME in detail:
        detail += _PICKLES
    if os.path.isdir(name):
        return detail
    if isinstance(refusal, GatedRepoError):
        how = "with the account of your token" if status == 403 else "then run `hf auth login` or pass `token`"
        return f"it is gated. Accept its terms at https://huggingface.co/{name}, {how}."
    if isinstance(refusal, RepositoryNotFoundError):
        return (
            "check the spelling. There is no such folder here, and the Hub did not give such a model. If it is "
            "private, log in with `hf auth login`."
        )
    if isinstance(refusal, RevisionNotFoundError):
        return f"the Hub has no such revision of it. ({detail})"
    if status in (401, 403):
        return (
            f"the Hub refused your token ({status}). If the model is gated, a fine-grained token needs the "
            "permission to read public gated repos, at https://huggingface.co/settings/tokens."
        )
    if is_offline_mode() or local_files_only:
        switch = "local_files_only" if local_files_only else "HF_HUB_OFFLINE"
        return f"it is not in the cache whole, and {switch} forbids a download. Load it once without that."
    if any(isinstance(cause, LocalEntryNotFoundError) for cause in causes):
        return f"it is not in the cache, and the Hub could not be reached ({cause_of(causes[-1])})."
    return detail
