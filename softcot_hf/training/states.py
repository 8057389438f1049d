"""The assistant's states for a run's questions: computed once, shared out among the processes, and kept on disk."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from tqdm.auto import tqdm

from ..engine.samples import own_share, wait_for_everyone
from ..modeling_softcot import SoftCoTForCausalLM
from ..projectors import STATE_CACHE_BYTES, SoftCoT
from ..results import write_atomically
from .run_folder import begun_in

_CHUNK = 32  # questions in a file, and so the most that a kill loses


def worth_reading(model: SoftCoTForCausalLM, questions: Sequence[str]) -> list[str]:
    """Those that fit in the method's cache of states. None, if it has no such cache."""
    if not isinstance(model.method, SoftCoT):
        return []
    size = model.config.num_thoughts * (model.config.assistant_hidden_size or 0) * model.assistant.dtype.itemsize
    return list(dict.fromkeys(map(model.reader.as_in_prompt, questions)))[: STATE_CACHE_BYTES // size]


@torch.no_grad()
def read_ahead(
    model: SoftCoTForCausalLM, questions: Sequence[str], folder: Path, progress: bool, one_done: Callable[[int], None]
) -> None:
    """Fill the method's cache, from `folder` where that has the states already."""
    method, count, chunks = model.method, model.config.num_thoughts, {}
    if not isinstance(method, SoftCoT):
        return
    for first in range(0, len(questions), _CHUNK):
        chunk = questions[first : first + _CHUNK]
        read = [model.reader.assistant_ids(question, count) for question in chunk]
        chunks[begun_in(partial(_path, folder, model, read), model.assistant.dtype)] = chunk

    own = [path for path in own_share(list(chunks)) if not path.exists()]
    left = sum(len(chunks[path]) for path in own)
    with tqdm(
        desc="Assistant reading the questions", total=left, unit="question", disable=not (progress and own)
    ) as bar:
        for path in own:
            states = method.states(chunks[path], count).cpu()
            folder.mkdir(parents=True, exist_ok=True)
            write_atomically(path, save({"states": states}))
            bar.update(len(states))
            for _ in states:
                one_done(left := left - 1)
    wait_for_everyone()
    for path, chunk in chunks.items():
        for question, stored in zip(chunk, load_file(path)["states"], strict=True):
            method.remember_states(question, stored.to(model.assistant.dtype))


def _path(folder: Path, model: SoftCoTForCausalLM, ids: list[list[int]], dtype: torch.dtype) -> Path:
    key = model.frozen["assistant"].fingerprint, dtype, model.quantization, model.config.num_thoughts, ids
    return folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.safetensors"
