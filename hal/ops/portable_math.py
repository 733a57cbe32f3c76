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
from hal.formats.quant import QuantSpec

Method = TypeVar("Method", bound=Callable[..., Any])

# Temporaries are cut into pieces of about this many elements.
CHUNK_ELEMENTS = 1 << 24


def without_autocast(method: Method) -> Method:
    """A caller's autocast would narrow the float32 matmuls of a kernel's method."""

    @functools.wraps(method)
    def guarded(self: Any, *args: Any) -> Any:
        kind = self.device.type
        if not (torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)):
            return method(self, *args)
        with torch.autocast(kind, enabled=False):
            return method(self, *args)

    return cast(Method, guarded)


def may_sync(spec: Spec[Any]) -> bool:
    return not spec.capture and not is_capturing()


def project(
    x: Tensor, weight: Tensor, quant: QuantSpec | None, scale: Tensor | None, smooth: Tensor | None, bias: Tensor | None
) -> Tensor:
    """[..., rows, in] times [..., out, in], as float32. The vectors have the weight's leading axes."""
    if quant is None:
        out = (x.to(weight.dtype) @ weight.mT).float()
    else:
        x = x.float() if smooth is None else x * smooth.unsqueeze(-2)
        if quant.scheme == "w8a8":
            step = x.abs().amax(-1, keepdim=True) / 127
            out = _times_int8((x / torch.where(step > 0, step, 1)).round(), weight) * step
        else:
            out = _times_int8(x, weight)
        assert scale is not None
        out = out * scale.unsqueeze(-2)
    return out if bias is None else out + bias.unsqueeze(-2)


def _times_int8(x: Tensor, weight: Tensor) -> Tensor:
    rows = max(1, CHUNK_ELEMENTS * weight.shape[-2] // weight.numel())
    return torch.cat([x @ piece.float().mT for piece in weight.split(rows, -2)], -1)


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


def host_lengths(batch: Batch) -> list[tuple[int, int, int]]:
    """(first row, query length, KV length) of each sequence. It syncs if the batch has no host copy."""
    query_lens = batch.host.query_lens if batch.host else batch.query_start.diff().tolist()
    kv_lens = batch.host.kv_lens if batch.host else batch.kv_lens.tolist()
    start, spans = 0, []
    for query_len, kv_len in zip(query_lens, kv_lens, strict=True):
        spans.append((start, query_len, kv_len))
        start += query_len
    return spans
