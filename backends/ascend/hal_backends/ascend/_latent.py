"""Dense latent attention and its front end. The ops take a latent of 512 and a rotary part of 64, in a split cache."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hal import Batch, LatentAttentionSpec, LatentCache
from hal.vendor import ActiveSequences, LatentAttentionKernel, LatentQKVKernel, decode_table
from hal_backends._adapter_kit.padding import with_padding_rows
from hal_backends.ascend._attention import causal_options
from hal_backends.ascend._lengths import MAX_SEQUENCES, decode_lengths, note_attention

MAX_ABSORBED_QUERIES = 16  # of one sequence
_MAX_EXPANDED_KEYS = 1 << 19  # keys times heads of one call: 320 MiB


class FusedLatentQKV(LatentQKVKernel):
    """Both ops turn adjacent pairs, and leave them deinterleaved."""

    needs = ("npu_kv_rmsnorm_rope_cache", "npu_interleave_rope")

    def prepare(self) -> None:
        spec = self.spec
        assert spec.rope
        self._amplitude = spec.rope.amplitude
        self._frequencies = spec.rope.frequencies(spec.rotated_dim).repeat(2).to(self.device)
        self._gamma = self.tensors["kv_norm"].to(spec.attention.dtype)

    def __call__(self, x: Tensor, cache: LatentCache, batch: Batch, kv: Tensor | None) -> Tensor:
        assert kv is not None
        spec, sdk = self.spec, self.plugin.sdk
        angles = batch.positions[:, None, None, None] * self._frequencies
        cos, sin = ((part * self._amplitude).to(x.dtype) for part in (angles.cos(), angles.sin()))
        sdk.npu_kv_rmsnorm_rope_cache(
            kv.contiguous()[:, None, None],
            self._gamma,
            cos,
            sin,
            batch.slots,
            cache.rotary[:, :, None],
            cache.latent[:, :, None],
            epsilon=spec.eps,
            cache_mode="PA",
        )
        plain, rotary = x.unflatten(1, (spec.attention.num_heads, -1)).tensor_split([-spec.rotated_dim], 2)
        return torch.cat([plain, sdk.npu_interleave_rope(rotary.contiguous()[:, :, None], cos, sin)[:, :, 0]], 2)


class AbsorbingKernel(LatentAttentionKernel):
    """The torch work around an op that reads only the cache, and takes a power of two of heads."""

    def prepare(self) -> None:
        spec = self.spec
        self.padded_heads = 1 << (spec.num_heads - 1).bit_length()
        if not spec.bare:
            by_head = self.tensors["kv_up"].unflatten(0, (spec.num_heads, -1))
            self.key_up, self.value_up = by_head.tensor_split([spec.query_dim - spec.rotary_dim], 1)

    def __call__(self, q: Tensor, cache: LatentCache, batch: Batch, indices: Tensor | None) -> Tensor:
        with torch.autocast(q.device.type, enabled=False):  # a caller's would change the matmuls' dtype
            return self.attend(q, cache, batch, indices)

    def attend(self, q: Tensor, cache: LatentCache, batch: Batch, indices: Tensor | None) -> Tensor:
        raise NotImplementedError

    def absorb(self, q: Tensor) -> tuple[Tensor, Tensor]:
        """The queries' latent and rotary parts, contiguous and with `padded_heads`."""
        latent, rotary = q.tensor_split([-self.spec.rotary_dim], 2)
        if not self.spec.bare:
            latent = _by_head(latent, self.key_up)
        return self._with_padding_heads(latent), self._with_padding_heads(rotary)

    def values(self, latents: Tensor) -> Tensor:
        """The result, from each head's weighted sum of latents."""
        latents = latents[:, : self.spec.num_heads]
        return (latents if self.spec.bare else _by_head(latents, self.value_up.mT)).contiguous()

    def _with_padding_heads(self, x: Tensor) -> Tensor:
        missing = self.padded_heads - self.spec.num_heads
        return torch.cat([x, x.new_zeros(len(x), missing, x.shape[2])], 1) if missing else x.contiguous()


class Span(NamedTuple):
    """Consecutive queries of one sequence."""

    table: int  # its row of the block table
    first_row: int
    queries: int
    keys: int  # that the last query sees


class AbsorbedAttention(AbsorbingKernel):
    """A longer run of queries than the op takes becomes several sequences that share their blocks."""

    needs = ("npu_fused_infer_attention_score",)

    @classmethod
    def large_calls(cls, spec: LatentAttentionSpec) -> Sequence[tuple[int, bool, int]]:
        return [(4 * MAX_ABSORBED_QUERIES, False, 300)]  # two long sequences and a short one

    def prepare(self) -> None:
        super().prepare()
        self.options = {"input_layout": "TND", "scale": self.spec.scale, **causal_options(self.device)}

    def attend(self, q: Tensor, cache: LatentCache, batch: Batch, indices: Tensor | None) -> Tensor:
        note_attention(self.plugin, batch)
        if batch.decode_only:
            return self._absorbed(q, cache, decode_table(batch), decode_lengths(batch))
        real = ActiveSequences.of(batch)
        lengths = zip(accumulate(real.query_lens, initial=0), real.query_lens, real.kv_lens, strict=False)
        spans = [Span(table, *each) for table, each in enumerate(lengths)]
        out = q.new_empty(real.tokens, self.spec.num_heads, self.spec.output_dim)
        self.prefill(out, q, cache, batch.block_table[real.select], spans)
        return with_padding_rows(out, len(q))

    def prefill(self, out: Tensor, q: Tensor, cache: LatentCache, tables: Tensor, spans: list[Span]) -> None:
        """Writes the spans' rows of `out`."""
        pieces = [piece for span in spans for piece in _cut(span, MAX_ABSORBED_QUERIES)]
        for start in range(0, len(pieces), MAX_SEQUENCES):
            some = pieces[start : start + MAX_SEQUENCES]
            rows, table = _rows(some, q.device), tables[torch.tensor([span.table for span in some], device=q.device)]
            out[rows] = self._absorbed(q[rows], cache, table, _lengths(some, [span.keys for span in some]))

    def _absorbed(self, q: Tensor, cache: LatentCache, table: Tensor, lengths: dict[str, list[int]]) -> Tensor:
        query, query_rotary = self.absorb(q)
        latent = cache.latent.unsqueeze(1)  # the op reads a 4-D cache as head-major
        latents, _ = self.plugin.sdk.npu_fused_infer_attention_score(
            query,
            latent,
            latent,
            query_rope=query_rotary,
            key_rope=cache.rotary.unsqueeze(1),
            num_heads=self.padded_heads,
            num_key_value_heads=1,
            block_table=table,
            block_size=cache.block_size,
            **lengths,
            **self.options,
        )
        return self.values(latents)


class ExpandedAttention(AbsorbedAttention):
    """Prompts go through the keys and values themselves, which costs less than a third as much for each score.

    A long context is expanded for a few heads at a time.
    """

    def prefill(self, out: Tensor, q: Tensor, cache: LatentCache, tables: Tensor, spans: list[Span]) -> None:
        super().prefill(out, q, cache, tables, [span for span in spans if span.queries <= MAX_ABSORBED_QUERIES])
        if prompts := [span for span in spans if span.queries > MAX_ABSORBED_QUERIES]:
            rows = _rows(prompts, q.device)
            out[rows] = self._expanded(q[rows], cache, tables, prompts)

    def _expanded(self, q: Tensor, cache: LatentCache, tables: Tensor, spans: list[Span]) -> Tensor:
        latent, rotary = (_gather(part, tables, spans) for part in (cache.latent, cache.rotary))
        lengths = _lengths(spans, list(accumulate(span.keys for span in spans)))
        step, results = max(1, _MAX_EXPANDED_KEYS // len(latent)), []
        for first in range(0, self.spec.num_heads, step):
            heads = slice(first, first + step)
            query, query_rotary = q[:, heads].tensor_split([-self.spec.rotary_dim], 2)
            count = query.shape[1]
            key, value = (
                (latent @ up[heads].flatten(0, 1).T).unflatten(1, (count, -1)) for up in (self.key_up, self.value_up)
            )
            result, _ = self.plugin.sdk.npu_fused_infer_attention_score(
                query.contiguous(),
                key,
                value,
                query_rope=query_rotary.contiguous(),
                key_rope=rotary[:, None].expand(-1, count, -1).contiguous(),
                num_heads=count,
                num_key_value_heads=count,
                **lengths,
                **self.options,
            )
            results.append(result)
        return torch.cat(results, 1)


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[T, heads, in] times [heads, in, out]."""
    return torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)


def _cut(span: Span, most: int) -> list[Span]:
    pieces = []
    for done in range(0, span.queries, most):
        queries = min(most, span.queries - done)
        pieces.append(Span(span.table, span.first_row + done, queries, span.keys - span.queries + done + queries))
    return pieces


def _rows(spans: list[Span], device: torch.device) -> Tensor:
    return torch.tensor([span.first_row + row for span in spans for row in range(span.queries)], device=device)


def _lengths(spans: list[Span], keys: list[int]) -> dict[str, Any]:
    """Queries are counted in running totals. So are keys, unless they are paged."""
    return {"actual_seq_lengths": list(accumulate(span.queries for span in spans)), "actual_seq_lengths_kv": keys}


def _gather(part: Tensor, tables: Tensor, spans: list[Span]) -> Tensor:
    """One part of the rows that each span sees, in turn."""
    size = part.shape[1]
    return torch.cat(
        [part[tables[span.table, : -(-span.keys // size)].long()].flatten(0, 1)[: span.keys] for span in spans]
    )
