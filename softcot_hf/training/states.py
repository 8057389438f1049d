"""The assistant's states for a run's questions: computed once, shared out among the processes, and kept on disk."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tqdm.auto import tqdm

from ..configuration_softcot import SoftCoTConfig
from ..evaluation.run import process_state
from ..modeling_softcot import STATE_CACHE_BYTES, SoftCoTForCausalLM
from .resuming import begun_in

_CHUNK = 16  # questions in a file, and so the most that a kill loses


def worth_reading(model: SoftCoTForCausalLM, questions: Sequence[str]) -> list[str]:
    """Those that fit in the model's cache. None, where the states change in training or there is no assistant."""
    if model.assistant is None or model.config.num_sets > 1:
        return []
    size = model.config.num_thoughts * (model.config.assistant_hidden_size or 0) * model.assistant.dtype.itemsize
    return list(dict.fromkeys(questions))[: STATE_CACHE_BYTES // size]


def read_ahead(
    model: SoftCoTForCausalLM, questions: Sequence[str], folder: Path, progress: bool, one_done: Callable[[int], None]
) -> None:
    config, state, chunks = model.config, process_state(), {}
    for first in range(0, len(questions), _CHUNK):
        chunk = questions[first : first + _CHUNK]
        read = [model.reader.assistant_ids(question, config.num_thoughts) for question in chunk]
        chunks[begun_in(partial(_path, folder, config, read), model.assistant.dtype)] = chunk

    own = {path: chunks[path] for path in list(chunks)[state.process_index :: state.num_processes] if not path.exists()}
    with tqdm(
        desc="Assistant", total=sum(map(len, own.values())), unit="question", disable=not progress or not own
    ) as bar:
        left = sum(map(len, own.values()))
        for path, chunk in own.items():
            states = []
            for question in chunk:
                states.append(model._assistant_states(question, config.num_thoughts).cpu())
                bar.update()
                one_done(left := left - 1)
            folder.mkdir(parents=True, exist_ok=True)
            save_file({"states": torch.stack(states)}, unfinished := path.with_suffix(".partial"))
            unfinished.replace(path)
    state.wait_for_everyone()
    for path, chunk in chunks.items():
        for question, stored in zip(chunk, load_file(path)["states"], strict=True):
            model.remember_states(question, stored.to(model.assistant.dtype))


def _path(folder: Path, config: SoftCoTConfig, ids: list[list[int]], dtype: torch.dtype) -> Path:
    key = config.assistant_name_or_path, config.assistant_revision, dtype, config.num_thoughts, ids
    return folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.safetensors"
