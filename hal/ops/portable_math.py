"""Arithmetic that the portable kernels share.

They keep to torch ops that every vendor's stack has: no scatter_add, index_add, glu, pad, embedding or convolution,
and no matmul with a 1-D operand.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from hal.core.batch import Batch
from hal.core.graph.state import is_capturing
from hal.core.spec import Spec

Method = TypeVar("Method", bound=Callable[..., Any])

# Temporaries are cut into pieces of about this many elements.
CHUNK_ELEMENTS = 1 << 24


def without_autocast(method: Method) -> Method:
    """A caller's autocast would narrow the float32 matmuls of a kernel's method."""

    @functools.wraps(method)
    def guarded(self: Any, *args: Any, **keywords: Any) -> Any:
        kind = self.device.type
        if not (torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)):
            return method(self, *args, **keywords)
        with torch.autocast(kind, enabled=False):
            return method(self, *args, **keywords)

    return cast(Method, guarded)


def may_sync(spec: Spec[Any]) -> bool:
    return not spec.capture and not is_capturing()


def stays_wide(dtype: torch.dtype, *parts: Any) -> bool:
    """Whether a composed kernel is to hand float32 to its parts' kernels, so that float16 overflows in no stage.

    Only those of the portable tier take it. They answer in the dtype that they are given.
    """
    return dtype is torch.float16 and not any(part.support.native for part in parts if part is not None)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def locate_rows(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's sequence, its index among that sequence's new tokens, and whether it is a real row."""
    rows = torch.arange(batch.num_tokens, device=batch.device)
    if batch.decode_only:
        sequence = rows
    else:
        sequence = (rows[:, None] >= batch.query_start[1:]).sum(1).clamp(max=batch.num_sequences - 1)
    return sequence, rows - batch.query_start[sequence], rows < batch.query_start[-1]


def tokens_seen(batch: Batch) -> tuple[Tensor, Tensor]:
    """Each row's sequence, and how many of its tokens the row sees, its own included: 0 for a padding row."""
    sequence, offset, real = locate_rows(batch)
    earlier = batch.kv_lens - batch.query_start.diff()
    return sequence, torch.where(real, earlier[sequence] + offset + 1, 0)


def host_lengths(batch: Batch) -> list[tuple[int, int, int]]:
    """(first row, query length, KV length) of each sequence. It syncs if the batch has no host copy."""
    query_lens = batch.host.query_lens if batch.host else batch.query_start.diff().tolist()
    kv_lens = batch.host.kv_lens if batch.host else batch.kv_lens.tolist()
    start, spans = 0, []
    for query_len, kv_len in zip(query_lens, kv_lens, strict=True):
        spans.append((start, query_len, kv_len))
        start += query_len
    return spans
