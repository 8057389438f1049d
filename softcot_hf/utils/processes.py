"""Sharing work among a launcher's processes."""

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
    """Return the items that this process works on."""
    state = process_state()
    return items[state.process_index :: state.num_processes]


def wait_for_everyone() -> None:
    if process_state().num_processes > 1:
        distributed.barrier(_patient_group())


@cache
def _patient_group() -> Any:
    """Return a process group with a long timeout. The default group has the timeout of whoever made it."""
    return distributed.new_group(backend="gloo", timeout=LONG_WAIT)
