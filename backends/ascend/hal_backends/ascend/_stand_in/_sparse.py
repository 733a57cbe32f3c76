"""The lightning indexer, and attention over the keys that it picks. Their lengths are device tensors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hal_backends._stand_in_kit.checks import HALF, check, garbage, in_range, one_of, require
from hal_backends._stand_in_kit.maths import attend, band, differences, read_pages, spans

from ._attention import LATENT, LATENT_HEADS, ROTARY
from ._sdk import EXCEPT_310P, OPS, Ascend
from ._wheels import since

_INDEX_SIZE = 128
_LONG_COUNTS = range(3072, 8193, 1024)
_HALF_SCALES = (torch.float16, torch.float16)


class _Sequences:
    """Where each sequence's queries and keys lie, in any of the layouts."""

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        layouts: tuple[str, str],
        query_lengths: Tensor | None,
        key_lengths: Tensor | None,
        block_table: Tensor | None,
    ) -> None:
        query_layout, self.key_layout = layouts
        one_of("the query's layout", query_layout, ("BSND", "TND"))
        one_of("the key's layout", self.key_layout, ("PA_BSND", query_layout))
        for name, tensor, layout in (("query", query, query_layout), ("key", key, self.key_layout)):
            one_of(f"the rank of {name}, in {layout},", tensor.dim(), (3 if layout == "TND" else 4,))
        require(key.shape[-2] == 1, "key must have one head")
        self.query_rows = self._rows("the query lengths", query, query_layout, query_lengths)
        count = len(query if query_lengths is None else query_lengths)
        if self.key_layout == "PA_BSND":
            self.table = check("block_table", block_table, torch.int32, (count, None))
            self.key_lengths = check("the key lengths", key_lengths, torch.int32, (count,)).tolist()
            require(key.shape[1] % 16 == 0 and key.shape[1] <= 1024, "the block size must be a multiple of 16 to 1024")
        else:
            require(block_table is None, "block_table needs the layout PA_BSND")
            require(len(key if key_lengths is None else key_lengths) == count, "the key needs one length a sequence")
            self.key_rows = self._rows("the key lengths", key, self.key_layout, key_lengths)

    @staticmethod
    def _rows(name: str, x: Tensor, layout: str, lengths: Tensor | None) -> dict[int, Any]:
        if layout == "TND":
            return dict(spans(name, differences(check(name, lengths, torch.int32, (None,)).tolist()), len(x)))
        sizes = [x.shape[1]] * len(x)
        if lengths is not None:
            sizes = in_range(name, check(name, lengths, torch.int32, (len(x),)), x.shape[1] + 1).tolist()
        return {sequence: (sequence, slice(size)) for sequence, size in enumerate(sizes) if size}

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return iter(self.query_rows.items())

    def read(self, keys: Tensor, sequence: int) -> Tensor:
        if self.key_layout == "PA_BSND":
            return read_pages(keys, self.table[sequence], self.key_lengths[sequence])
        return keys[self.key_rows.get(sequence, slice(0) if self.key_layout == "TND" else (sequence, slice(0)))]


def _check_keys(name: str, keys: Tensor | None, like: Tensor, size: int, *, strided_blocks: bool) -> Tensor:
    keys = check(name, keys, like.dtype, (*like.shape[:-1], size))
    require((keys[:1] if strided_blocks else keys).is_contiguous(), f"{name} must be contiguous")
    return keys


def _hidden(queries: int, keys: int, sparse_mode: int) -> Tensor:
    one_of("sparse_mode", sparse_mode, (0, 3))
    return band(queries, keys, None, 0 if sparse_mode else None)


def _select(
    sdk: Ascend,
    op: str,
    sequences: _Sequences,
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    key_scales: Tensor | None,
    count: int,
    sparse_mode: int,
) -> Tensor:
    """Each query's best positions in its own sequence, best first, and then -1."""
    heads = query.shape[-2]
    require(query.shape[-1] == _INDEX_SIZE, f"the head size must be {_INDEX_SIZE}")
    require(heads <= 64, "at most 64 heads")
    if sdk.chip == "950":
        one_of("the head count", heads, (8, 16, 24, 32, 64))
    indices = garbage((*query.shape[:-2], 1, count), torch.int32)
    for sequence, rows in sequences:
        q, keys, head_weights = query[rows].float(), sequences.read(key, sequence)[:, 0].float(), weights[rows].float()
        scores = torch.zeros(len(q), len(keys))
        for head in range(heads):
            scores += (q[:, head] @ keys.T).relu_() * head_weights[:, head, None]
        if key_scales is not None:
            scores *= sequences.read(key_scales, sequence).float().T
        hidden = _hidden(len(q), len(keys), sparse_mode)
        best = scores.masked_fill(hidden, -torch.inf).sort(descending=True, stable=True).indices[:, :count]
        best = (best - int(sdk.misindexed(op))).clamp(min=0).masked_fill(hidden.gather(1, best), -1)
        indices[rows] = torch.nn.functional.pad(best.int(), (0, count - best.shape[1]), value=-1)[:, None]
    return indices


@OPS.op(chips=EXCEPT_310P, versions=since("2.9.0"), indexed=True)
def npu_lightning_indexer(
    sdk: Ascend,
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
) -> tuple[Tensor, Tensor]:
    newer = sdk.chip == "950"
    check("query", query, HALF, contiguous=True)
    check("key", key, query.dtype)
    _check_keys("key", key, key, _INDEX_SIZE, strided_blocks=newer and layout_key == "PA_BSND")
    check("weights", weights, query.dtype if newer else (query.dtype, torch.float32), query.shape[:-1], contiguous=True)
    require(1 <= sparse_count <= 2048 or sparse_count in _LONG_COUNTS, "sparse_count: to 2048, or by 1024 to 8192")
    lengths = actual_seq_lengths_query, actual_seq_lengths_key
    sequences = _Sequences(query, key, (layout_query, layout_key), *lengths, block_table)
    indices = _select(sdk, "npu_lightning_indexer", sequences, query, key, weights, None, sparse_count, sparse_mode)
    return indices, torch.empty(0, dtype=query.dtype)


@OPS.op(chips=("a3", "950"), versions=since("2.9.0"), indexed=True)
def npu_quant_lightning_indexer(
    sdk: Ascend,
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_dequant_scale: Tensor,
    key_dequant_scale: Tensor,
    query_quant_mode: int,
    key_quant_mode: int,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
) -> Tensor:
    check("query", query, (torch.int8, torch.float8_e4m3fn) if sdk.chip == "950" else torch.int8, contiguous=True)
    check("key", key, query.dtype)
    _check_keys("key", key, key, _INDEX_SIZE, strided_blocks=layout_key == "PA_BSND")
    one_of("the pair of quant modes", (query_quant_mode, key_quant_mode), ((0, 0),))
    pairs = [_HALF_SCALES] if query.dtype == torch.int8 else [_HALF_SCALES, (torch.bfloat16, torch.float32)]
    one_of("the dtypes of weights and scales", (weights.dtype, query_dequant_scale.dtype), pairs)
    for name, tensor in (("weights", weights), ("query_dequant_scale", query_dequant_scale)):
        check(name, tensor, tensor.dtype, query.shape[:-1], contiguous=True)
    check("key_dequant_scale", key_dequant_scale, query_dequant_scale.dtype, key.shape[:-1])
    require(1 <= sparse_count <= 2048, "sparse_count must lie in [1, 2048]")
    lengths = actual_seq_lengths_query, actual_seq_lengths_key
    sequences = _Sequences(query, key, (layout_query, layout_key), *lengths, block_table)
    scaled, op = weights * query_dequant_scale, "npu_quant_lightning_indexer"
    return _select(sdk, op, sequences, query, key, scaled, key_dequant_scale, sparse_count, sparse_mode)


def _unpicked(indices: Tensor, keys: int, *, causal: bool) -> Tensor:
    """True for each key that a query's row of positions leaves out."""
    valid = in_range("sparse_indices", indices, 2**31 if causal else keys, -1) >= 0
    require((valid[:, 1:] <= valid[:, :-1]).all(), "in sparse_indices, no position may follow a -1")
    columns = indices.long().masked_fill(~valid, keys).clamp(max=keys)
    picks = torch.zeros(len(indices), keys + 1).scatter_add_(1, columns, torch.ones(columns.shape))[:, :keys]
    require((picks <= 1).all(), "a position that is repeated in sparse_indices would count twice")
    return picks == 0


@OPS.op(chips=EXCEPT_310P, versions=since("2.9.0"))
def npu_sparse_flash_attention(
    sdk: Ascend,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    *,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    attention_mode: int = 0,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    one_of("attention_mode", attention_mode, (2,))
    one_of("sparse_block_size", sparse_block_size, (1,))
    lengths = actual_seq_lengths_query, actual_seq_lengths_kv
    sequences = _Sequences(query, key, (layout_query, layout_kv), *lengths, block_table)
    newer, heads = sdk.chip == "950", query.shape[-2]
    check("query", query, HALF, (*query.shape[:-1], LATENT), contiguous=True)
    query_rope = check("query_rope", query_rope, query.dtype, (*query.shape[:-1], ROTARY), contiguous=True)
    require(heads <= 128 if newer else heads in LATENT_HEADS, "at most 128 heads; on A2 and A3, a power of two")
    check("key", key, query.dtype)
    strided_blocks = newer and layout_kv == "PA_BSND"
    _check_keys("key", key, key, LATENT, strided_blocks=strided_blocks)
    key_rope = _check_keys("key_rope", key_rope, key, ROTARY, strided_blocks=strided_blocks)
    require(value.shape == key.shape and value.data_ptr() == key.data_ptr(), "value must be the same memory as key")
    check("sparse_indices", sparse_indices, torch.int32, (*query.shape[:-2], 1, None), contiguous=True)
    require(sparse_indices.shape[-1] > 0, "sparse_indices may not be empty")
    if sinks is not None:
        require(newer, "A2 and A3 take no sinks")
        check("sinks", sinks, torch.float32, (heads,))
    out = garbage(query.shape, query.dtype)
    for sequence, rows in sequences:
        q, latent = torch.cat([query[rows], query_rope[rows]], -1), sequences.read(key, sequence)
        keys = torch.cat([latent, sequences.read(key_rope, sequence)], -1)
        hidden = _hidden(len(q), len(keys), sparse_mode)
        hidden |= _unpicked(sparse_indices[rows][:, 0], len(keys), causal=sparse_mode == 3)
        out[rows] = attend(q, keys, latent, scale_value, hidden, sinks=sinks)[0]
    return out, torch.empty(0), torch.empty(0)
