"""Latent attention for SDKs that follow FlashMLA: an absorbed query a row, over a joined cache."""

from contextlib import nullcontext
from itertools import accumulate

import torch
from torch import Tensor

from hal import Batch, LatentCache
from hal.vendor import LatentAttentionKernel, Limit, is_capturing, one_of
from hal_backends._adapter_kit.limits import EITHER, HALF

DENSE_LIMITS = {
    "dtype": HALF,
    "latent_dim": one_of(512, note="the only width known to work"),
    "rotary_dim": one_of(64, note="the only width known to work"),
    "bare": EITHER,
}
SPARSE_LIMITS = DENSE_LIMITS | {"dtype": one_of("bfloat16"), "top_k": Limit(minimum=1), "has_sinks": EITHER}

# In a batch of more than SWITCH tokens, sequences with _PROMPT_TOKENS new ones or more are expanded. The trial splits
# SWITCH + 1 tokens so that it meets both kinds.
SWITCH, _PROMPT_TOKENS = 160, 64
_EXPANDED_ELEMENTS = 1 << 28  # heads are expanded a few at a time, to keep their keys within this
_HEAD_MULTIPLE, _INDEX_MULTIPLE = 64, 128


class _Absorbing(LatentAttentionKernel):
    def prepare(self) -> None:
        if self.spec.head_dim:
            self.tensors["kv_up"] = self.tensors["kv_up"].contiguous()
            self._up = self.tensors["kv_up"].unflatten(0, (self.spec.num_heads, -1))

    def __call__(self, q: Tensor, cache: LatentCache, batch: Batch, indices: Tensor | None) -> Tensor:
        kind = q.device.type  # a caller's autocast would hand the SDK another dtype than the cache's
        with torch.autocast(kind, enabled=False) if torch.amp.is_autocast_available(kind) else nullcontext():
            return self._run(q, cache, batch, indices)

    def _run(self, q: Tensor, cache: LatentCache, batch: Batch, indices: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _absorb(self, q: Tensor) -> Tensor:
        """To contiguous [T, heads, latent_dim + rotary_dim]."""
        if not (size := self.spec.head_dim):
            return q.contiguous()
        return torch.cat([_per_head(q[..., :size], self._up[:, :size]), q[..., size:]], -1).contiguous()

    def _values(self, latents: Tensor) -> Tensor:
        size = self.spec.head_dim
        return (_per_head(latents, self._up[:, size:].mT) if size else latents).contiguous()


class DenseLatentAttention(_Absorbing):
    """Decodes each row as a sequence of its own, which a graph can replay for any batch.

    That reads the cache once for each row, so outside a graph a prompt's keys and values are expanded instead.
    """

    prefill_sizes: tuple[int, ...] = (64, 128, 192, 256)
    """The head sizes that `prefill` takes."""

    def decode(self, q: Tensor, rows: Tensor, tables: Tensor, lengths: Tensor, longest: int) -> Tensor:
        """Absorbed queries and the joined cache, to [T, heads, latent_dim]. Each query has a table and a length."""
        raise NotImplementedError

    def prefill(self, q: Tensor, k: Tensor, v: Tensor, query_start: Tensor, key_start: Tensor) -> Tensor:
        """Causal attention for one sequence. q, k, v and the result have one head size."""
        raise NotImplementedError

    def _run(self, q: Tensor, cache: LatentCache, batch: Batch, indices: Tensor | None) -> Tensor:
        pool, (sequence, seen) = cache.joined, _tokens_seen(batch)
        assert pool is not None
        if not (prompts := self._prompts(batch)):
            return self._by_row(q, pool, batch, sequence, seen)
        out = q.new_empty(len(q), self.spec.num_heads, self.spec.output_dim)
        is_left = torch.ones(len(q), dtype=torch.bool, device="cpu")
        for index, rows, keys in prompts:
            blocks = batch.block_table[index, : -(-keys // cache.block_size)]
            self._expand(q[rows], pool[blocks.long()].flatten(0, 1)[:keys], out[rows])
            is_left[rows] = False
        if len(left := is_left.nonzero()[:, 0].to(q.device)):
            out[left] = self._by_row(q[left], pool, batch, sequence[left], seen[left])
        return out

    def _prompts(self, batch: Batch) -> list[tuple[int, slice, int]]:
        """(index, rows, keys) of each sequence to expand."""
        spec = self.spec
        fits = not spec.bare and spec.output_dim <= spec.query_dim and spec.query_dim in self.prefill_sizes
        if not fits or batch.num_tokens <= SWITCH or batch.max_query_len < _PROMPT_TOKENS or is_capturing():
            return []
        queries = batch.host.query_lens if batch.host else batch.query_start.diff().tolist()
        keys = batch.host.kv_lens if batch.host else batch.kv_lens.tolist()
        spans = enumerate(zip(queries, accumulate(queries), keys, strict=True))
        return [(i, slice(end - new, end), total) for i, (new, end, total) in spans if new >= _PROMPT_TOKENS and total]

    def _by_row(self, q: Tensor, pool: Tensor, batch: Batch, sequence: Tensor, seen: Tensor) -> Tensor:
        tables = torch.where(seen[:, None] > 0, batch.block_table[sequence], 0)  # a padding row reads one key
        lengths, longest = seen.clamp(min=1).int(), max(batch.max_kv_len, 1)
        return self._values(self.decode(self._absorb(q), pool, tables, lengths, longest))

    def _expand(self, q: Tensor, rows: Tensor, out: Tensor) -> None:
        spec = self.spec
        latent, rotary = rows.split([spec.latent_dim, spec.rotary_dim], 1)
        starts = [torch.tensor([0, len(x)], dtype=torch.int32, device=q.device) for x in (q, rows)]
        step = max(1, _EXPANDED_ELEMENTS // (len(rows) * spec.query_dim))
        for first in range(0, spec.num_heads, step):
            heads = slice(first, first + step)
            up = self._up[heads]
            both = (latent @ up.flatten(0, 1).T).unflatten(1, up.shape[:2])
            k = torch.cat([both[..., : spec.head_dim], rotary[:, None].expand(-1, len(up), -1)], -1)
            v = _padded(both[..., spec.head_dim :], 2, spec.query_dim)
            out[:, heads] = self.prefill(q[:, heads].contiguous(), k, v, *starts)[..., : spec.output_dim]


class SparseLatentAttention(_Absorbing):
    def prepare(self) -> None:
        super().prepare()
        self.sinks = _padded(self.tensors["sinks"], 0, _HEAD_MULTIPLE) if self.spec.has_sinks else None

    def attend(self, q: Tensor, rows: Tensor, slots: Tensor) -> Tensor:
        """Absorbed queries to [T, heads, latent_dim]. `rows` is [slots, 1, width]; `slots` is [T, 1, k], or -1."""
        raise NotImplementedError

    def _run(self, q: Tensor, cache: LatentCache, batch: Batch, indices: Tensor | None) -> Tensor:
        assert indices is not None and cache.joined is not None
        size, (sequence, seen) = cache.block_size, _tokens_seen(batch)
        visible = (indices >= 0) & (indices < seen[:, None])
        tokens = torch.where(visible, indices, 0)
        blocks = batch.block_table[sequence[:, None], (tokens // size).long()]
        slots = _padded(torch.where(visible, blocks * size + tokens % size, -1), 1, _INDEX_MULTIPLE, fill=-1)
        queries = _padded(self._absorb(q), 1, _HEAD_MULTIPLE)
        out = self.attend(queries, cache.joined.flatten(0, 1)[:, None], slots[:, None])[:, : self.spec.num_heads]
        return self._values(torch.where(visible.any(1)[:, None, None], out, 0))  # no SDK says what no key gives


def _tokens_seen(batch: Batch) -> tuple[Tensor, Tensor]:
    """Each row's sequence, and how many of its tokens the row sees: 0 for a padding row."""
    rows = torch.arange(batch.num_tokens, dtype=torch.int32, device=batch.device)
    if batch.decode_only:
        return rows.long(), batch.kv_lens
    ends = batch.query_start[1:]
    sequence = torch.searchsorted(ends, rows, right=True).clamp(max=len(ends) - 1)
    later = ends[sequence] - 1 - rows
    return sequence, torch.where(later >= 0, batch.kv_lens[sequence] - later, 0).clamp(min=0)


def _padded(x: Tensor, dim: int, multiple: int, fill: int = 0) -> Tensor:
    """Contiguous, and lengthened along `dim` to a multiple."""
    shape = list(x.shape)
    shape[dim] = -shape[dim] % multiple
    return (torch.cat([x, x.new_full(shape, fill)], dim) if shape[dim] else x).contiguous()


def _per_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[T, heads, in] by [heads, in, out]."""
    return (x.transpose(0, 1) @ matrices).transpose(0, 1)
