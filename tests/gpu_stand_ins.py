"""What only CUDA has, written plainly, so that a CPU can run the code around it."""

from itertools import pairwise

import pytest
import torch

from softcot_hf import upstream
from softcot_hf.engine import graphs, kernels, spans


@torch.library.custom_op("softcot_tests::_flash_attention_forward", mutates_args=())
def _unrecorded(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    query_starts: torch.Tensor,
    key_starts: torch.Tensor,
    used: torch.Tensor,
    numbers: list[int],
    scale: float,
) -> torch.Tensor:
    """One operation to whatever watches or records it, as the real kernel is."""
    return _row_by_row(q, k, v, query_starts, key_starts, *numbers[:2], scale, numbers[2:], used)


def _row_by_row(q, k, v, query_starts, key_starts, most_queries, most_keys, scale, window, used):
    assert query_starts.dtype == key_starts.dtype == torch.int32 and q.dtype == k.dtype == v.dtype
    assert all(part.stride(-1) == 1 for part in (q, k, v)) and query_starts[-1] == len(q)
    assert query_starts.is_contiguous() and key_starts.is_contiguous() and (key_starts.diff() >= 0).all()
    counts, outputs = key_starts.diff() if used is None else used, []
    assert counts.dtype == torch.int32 and counts.max() <= most_keys and query_starts.diff().max() <= most_queries
    for (first, end), start, count in zip(pairwise(query_starts), key_starts[:-1], counts, strict=True):
        keys, values = (x[start : start + count].repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        ahead = torch.arange(count) - torch.arange(count - (end - first), count)[:, None]
        hidden = (ahead < -window[0]) & (window[0] >= 0) | (ahead > window[1]) & (window[1] >= 0)
        scores = torch.einsum("qhd,khd->hqk", q[first:end], keys).mul(scale).masked_fill(hidden, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values))
    return torch.cat(outputs)


def flash_attention(*rows, dropout_p, is_causal, return_debug_mask, scale, seqused_k, **window):
    """As the documentation of `varlen_attn` describes it. `rows` are q, k, v, the starts and the largest lengths."""
    assert not dropout_p and not return_debug_mask
    sides = window.get("window_size_left", -1), window.get("window_size_right", 0 if is_causal else -1)
    if seqused_k is None:
        return [_row_by_row(*rows, scale, sides, None)]
    return [_unrecorded(*rows[:5], seqused_k, [*rows[5:], *sides], scale)]


class Recorder(upstream.TorchDispatchMode):
    """Notes each operation with its very tensors. A replay, like CUDA's, runs none of the Python that called them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.calls.append((operation, args, kwargs or {}, output := operation(*args, **kwargs or {})))
        return output

    def replay(self):
        for operation, args, kwargs, output in self.calls:
            again = operation(*args, **kwargs)
            for old, new in zip(upstream.tree_leaves(output), upstream.tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def record(work, device):
    with Recorder() as recorder:
        output = work()
    return lambda: recorder.replay() or output


class OnAnotherDevice(torch.Tensor):
    """Values that must be copied to the CPU before anything is computed from them."""

    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device="meta")
        tensor.on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        if operation is not torch.ops.aten._to_copy.default or kwargs.get("device") != torch.device("cpu"):
            raise RuntimeError("Expected all tensors to be on the same device")
        return operation(args[0].on_cpu, **kwargs)


def use_kernel(monkeypatch, name):
    monkeypatch.setattr(spans, "rows_run_together", lambda _: name != "row by row")
    if name == "flash":
        monkeypatch.setattr(spans, "has_flash", lambda *_: True)
        monkeypatch.setattr(upstream, "flash_attention", flash_attention)
        monkeypatch.setattr(graphs, "has_graphs", lambda _: True)
        monkeypatch.setattr(graphs, "record", record)
        monkeypatch.setattr(kernels, "best_kernel", lambda: None)  # oneDNN's is for CPUs, and cannot be recorded
    spans._passes_flash_trial.cache_clear()


@pytest.fixture(params=["row by row", "padded", "flash"])
def kernel(request, monkeypatch):
    """As on a CPU, on an accelerator without flash attention, and on CUDA with flash attention and graphs."""
    use_kernel(monkeypatch, request.param)
    return request.param


@pytest.fixture
def as_on_cuda(monkeypatch):
    use_kernel(monkeypatch, "flash")
