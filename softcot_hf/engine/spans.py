"""Causal attention within rows of any lengths, whose queries lie end to end and whose keys are ranges of one tensor.

Queries are `[tokens, heads, size]`, and keys and values `[places, kv heads, size]`. A row's queries are its last
tokens. There are three kernels: flash attention on CUDA, padded batches on other accelerators, and one row at a time on
a CPU.
"""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .. import upstream
from ..upstream import cause_of, to_device

_MAX_PADDING_FACTOR = 4  # a padded batch may compute this many times the scores that its rows need
_MOST_GROUPED_QUERIES = 1024  # of a padded row, up to which its mask is repeated for each head of a group
_FLASH_TOLERANCE, _FLASH_TRIAL_SCALE = 0.03, 1.5  # not the default scale, which a kernel that ignored it would take

_cudnn_lock, _cudnn_users = threading.Lock(), list[bool]()  # each user holds whether the first turned cuDNN off


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep attention off cuDNN, which takes about 60 ms to plan for each new length.

    PyTorch has one switch for the whole process. It is put back as it was when the last thread leaves.
    """
    cuda = torch.backends.cuda
    with _cudnn_lock:
        turns_off = _cudnn_users[0] if _cudnn_users else cuda.cudnn_sdp_enabled() and cuda.math_sdp_enabled()
        _cudnn_users.append(turns_off)
        if turns_off:
            cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        with _cudnn_lock:
            if _cudnn_users.pop() and not _cudnn_users:
                cuda.enable_cudnn_sdp(True)


def rows_run_together(device: torch.device) -> bool:
    """Whether all rows attend in a few kernels, which saves launches. A CPU is faster on one row at a time."""
    return device.type != "cpu"


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype in (torch.float16, torch.bfloat16)


def flash_works(q: Tensor, keys: Tensor) -> bool:
    """Whether flash attention takes these tensors. It is tried once for each device, dtype and shape of heads."""
    return has_flash(q.device, q.dtype) and _passes_flash_trial(q.device, q.dtype, q.shape[1], *keys.shape[1:])


def places(starts: Sequence[int], counts: Sequence[int]) -> np.ndarray:
    """The numbers of all these ranges, one range after another."""
    sizes = np.asarray(counts, np.int64)
    return np.repeat(np.asarray(starts, np.int64) - sizes.cumsum() + sizes, sizes) + np.arange(sizes.sum())


@dataclass
class Bounds:
    """Where the rows lie, as flash attention reads it. The tensors are int32, and on the device."""

    queries: Tensor  # [rows + 1], where each row's queries start, and where the last ones end
    keys: Tensor  # [rows + 1]
    used: Tensor | None  # [rows], each row's number of keys, if there are gaps. It allows no backward pass
    most_queries: int
    most_keys: int

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        # A single query sees all its keys. With no mask and no window, the kernel reads them once for a group of heads.
        sides = {"window_size_left": window - 1, "window_size_right": 0} if window and window < self.most_keys else {}
        rows = q, keys, values, self.queries, self.keys, self.most_queries, self.most_keys
        options = {"is_causal": self.most_queries > 1 and not sides, "scale": scale, "seqused_k": self.used, **sides}
        return upstream.flash_attention(*rows, dropout_p=0.0, return_debug_mask=False, **options)[0]


class Spans:
    """The rows of one forward pass, in the order of their keys. Every layer reuses what is worked out here."""

    def __init__(self, query_counts: Sequence[int], key_starts: Sequence[int], key_counts: Sequence[int]) -> None:
        self.query_counts, self.key_starts, self.key_counts = query_counts, key_starts, key_counts
        self.query_starts = [0, *accumulate(query_counts)]
        self._known: dict[Any, Any] = {}

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        """Attend for all rows together, and return `[tokens, heads, size]`."""
        if flash_works(q, keys):
            return self.bounds(q.device, len(keys)).attend(q, keys, values, scale, window)
        return self.attend_padded(q, keys, values, scale, window)

    def bounds(self, device: torch.device, size: int) -> Bounds:
        if device not in self._known:
            parts = self.query_starts, [*self.key_starts, size], self.key_counts
            queries, keys, used = (to_device(torch.tensor(part, dtype=torch.int32), device) for part in parts)
            gaps, most = sum(self.key_counts) < size, (max(self.query_counts), max(self.key_counts))
            self._known[device] = Bounds(queries, keys, used if gaps else None, *most)
        return self._known[device]

    def attend_padded(self, q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        (_, heads, size), kv_heads, outputs = q.shape, keys.shape[1], []
        if (key := (q.device, q.dtype, group := heads // kv_heads, window)) not in self._known:
            self._known[key] = self._padded_batches(*key)
        batches, order = self._known[key]
        for query_places, key_places, mask in batches:
            # The query heads of a group go in as one longer row: with a mask, `enable_gqa` takes CUDA's slowest kernel.
            queries = q.index_select(0, query_places).view(len(mask), -1, kv_heads, group, size).permute(0, 2, 3, 1, 4)
            k, v = (x.index_select(0, key_places).unflatten(0, (len(mask), -1)).transpose(1, 2) for x in (keys, values))
            parts = queries.flatten(2, 3).split(mask.shape[2], 2)
            output = _joined([scaled_dot_product_attention(part, k, v, mask, scale=scale) for part in parts], 2)
            outputs.append(output.unflatten(2, (group, -1)).permute(0, 3, 1, 2, 4).reshape(-1, heads, size))
        return torch.cat(outputs).index_select(0, order)

    def _padded_batches(
        self, device: torch.device, dtype: torch.dtype, group: int, window: int | None
    ) -> tuple[list[tuple[Tensor, Tensor, Tensor]], Tensor]:
        """Each batch's places of queries and keys and its mask, and where each token lies in the batches' outputs."""
        table = np.array([self.query_starts[:-1], self.query_counts, self.key_starts, self.key_counts])
        batches, firsts, end = [], np.empty(table.shape[1], np.int64), 0
        for rows in self._rows_by_size:
            _, most_queries, _, most_keys = table[:, rows].max(1).tolist()
            query_start, queries, key_start, keys = to_device(torch.tensor(table[:, rows, None]), device)
            # Padding repeats a row's last token, so it reads no other row's memory, and no row of the mask is empty.
            query = torch.arange(most_queries, device=device).minimum(queries - 1)
            key = torch.arange(most_keys, device=device).minimum(keys - 1)
            positions = (keys - queries + query).repeat(1, group if most_queries <= _MOST_GROUPED_QUERIES else 1)
            mask = causal_mask(positions[:, None], most_keys, window, dtype)
            batches.append(((query_start + query).flatten(), (key_start + key).flatten(), mask))
            firsts[rows], end = end + most_queries * np.arange(len(rows)), end + most_queries * len(rows)
        return batches, to_device(torch.from_numpy(places(firsts.tolist(), self.query_counts)), device)

    @cached_property
    def _rows_by_size(self) -> list[list[int]]:
        sizes = list(zip(self.query_counts, self.key_counts, strict=True))
        batches: list[list[int]] = []
        most_queries = most_keys = needed = 0
        for row in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
            queries, keys = sizes[row]
            most_keys, needed = max(most_keys, keys), needed + queries * keys
            if not batches or (len(batches[-1]) + 1) * most_queries * most_keys > _MAX_PADDING_FACTOR * needed:
                batches.append([])
                most_queries, most_keys, needed = queries, keys, queries * keys
            batches[-1].append(row)
        return batches

    def attend_row_by_row(
        self, q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None, with_totals: bool = False
    ) -> tuple[Tensor, Tensor]:
        """As `attend_on_cpu`, for all the rows. The totals have their right shape only `with_totals`."""
        (_, heads, size), kv_heads, parts = q.shape, keys.shape[1], list[tuple[Tensor, Tensor]]()
        if (key := ("rows", q.dtype, window)) not in self._known:
            self._known[key] = self._single_and_longer_rows(q.dtype, window)
        singles, longer = self._known[key]
        if singles:  # the query heads of a group go in as one row, so that their keys are read once
            queries = (q[: len(singles)] if longer else q).reshape(-1, kv_heads, heads // kv_heads, size)
            found = [
                upstream.cpu_attention(row, _by_head(keys, *span), _by_head(values, *span), scale=scale)
                for row, span in zip(queries.split(1) if singles[1:] else [queries], singles, strict=True)
            ]
            outputs, totals = zip(*found, strict=True)
            total = torch.cat(totals).reshape(-1, heads) if with_totals else totals[0]
            parts.append((_joined(outputs).reshape(-1, heads, size), total))
        parts += [attend_on_cpu(q[tokens], keys, values, span, mask, scale) for tokens, span, mask in longer]
        outputs, totals = zip(*parts, strict=True)
        return _joined(outputs), _joined(totals) if with_totals else totals[0]

    def _single_and_longer_rows(self, dtype: torch.dtype, window: int | None) -> tuple[list[Any], list[Any]]:
        """The keys of the leading rows that have one query, and the queries, keys and mask of each of the others."""
        singles, longer = list[Any](), list[Any]()
        rows = zip(self.query_starts, self.query_counts, self.key_starts, self.key_counts, strict=False)
        for first, queries, start, keys in rows:
            if queries == 1 and not longer:
                seen = min(keys, window or keys)
                singles.append((start + keys - seen, seen))
            else:
                mask = causal_mask(queries, keys, window, dtype) if window or queries < keys else None
                longer.append((slice(first, first + queries), (start, keys), mask))
        return singles, longer


def attend_on_cpu(
    q: Tensor, keys: Tensor, values: Tensor, span: tuple[int, int], mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Attend to one span of keys, with no backward pass. Also return the log-sum-exp of each query's scores."""
    inputs = q.transpose(0, 1)[None], _by_head(keys, *span), _by_head(values, *span)
    output, total = upstream.cpu_attention(*inputs, is_causal=mask is None, attn_mask=mask, scale=scale)
    return output[0].transpose(0, 1), total[0].T


def _by_head(pool: Tensor, start: int, length: int) -> Tensor:
    """`pool[start : start + length].transpose(0, 1)[None]` in one operation, since a step takes thousands."""
    (_, heads, size), (place, head, _) = pool.shape, pool.stride()
    return pool.as_strided((1, heads, length, size), (0, head, place, 1), pool.storage_offset() + start * place)


def _joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat(list(parts), dim) if parts[1:] else parts[0]


def causal_mask(queries: Tensor | int, keys: int, window: int | None, dtype: torch.dtype) -> Tensor:
    """What is added to the scores, `[..., queries, keys]`, of queries at these positions or of so many last tokens."""
    positions = (torch.arange(keys - queries, keys) if isinstance(queries, int) else queries)[..., None]
    columns = torch.arange(keys, device=positions.device)
    hidden = (columns > positions) | (columns <= positions - window) if window else columns > positions
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


@cache
def _passes_flash_trial(device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, size: int) -> bool:
    """Compare it with padded batches, as training, prompts and decoding steps use it."""
    counts, seeded = [9, 4, 6], torch.Generator().manual_seed(0)
    uses = [([5, 4, 1], [0, 9, 13], 19), ([5, 4, 1], [2, 13, 20], 30), ([1, 1, 1], [2, 13, 20], 30)]
    # The caller may be in inference mode, under autocast, or in a checkpoint that counts the saved tensors.
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False), unhooked:
        try:
            for (queries, starts, pool), window in ((use, window) for use in uses for window in (None, 3)):
                spans, has_backward = Spans(queries, starts, counts), pool == sum(counts)
                shapes = (sum(queries), heads, size), (pool, kv_heads, size), (pool, kv_heads, size)
                drawn = (torch.randn(shape, generator=seeded, device="cpu").to(device, dtype) for shape in shapes)
                q, keys, values = inputs = [part.requires_grad_(has_backward) for part in drawn]
                results = []
                for attend in (spans.bounds(device, pool).attend, spans.attend_padded):
                    output = attend(q, keys, values, _FLASH_TRIAL_SCALE * size**-0.5, window)
                    gradients = torch.autograd.grad(output, inputs, q.detach()) if has_backward else ()
                    results.append([part.detach().float() for part in (output, *gradients)])
                if not all((a - b).norm() <= _FLASH_TOLERANCE * b.norm() for a, b in zip(*results, strict=True)):
                    raise ValueError("it gives other results than plain attention")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            reason = f"flash attention fails on {device} ({cause_of(error)})"
            warnings.warn(f"Rows attend in slower, padded batches, because {reason}.", stacklevel=2)
            return False
    return True
