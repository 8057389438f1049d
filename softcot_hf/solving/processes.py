"""The processes of a launcher such as torchrun, which share out the questions."""

from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from torch import distributed

# One process may finish its share hours before another.
LONG_WAIT = timedelta(days=7)

T = TypeVar("T")


def process_state() -> PartialState:
    return PartialState(cpu=not torch.accelerator.is_available(), timeout=LONG_WAIT)


def own_share(items: Sequence[T]) -> Sequence[T]:
    state = process_state()
    return items[state.process_index :: state.num_processes]


def wait_for_everyone() -> None:
    if process_state().num_processes > 1:
        distributed.barrier(_patient_group())


@cache
def _patient_group() -> Any:
    """A group of our own, because whoever made the default one chose its timeout."""
    return distributed.new_group(backend="gloo", timeout=LONG_WAIT)
