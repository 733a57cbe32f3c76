"""Sample calls of latent attention."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hal.core.batch import Batch
from hal.core.spec import SpecT, Weight
from hal.ops.attention.cache_codes import decode, encode_fp8, encode_int8
from hal.ops.latent_attention.cache import LatentCache, allocate
from hal.ops.latent_attention.spec import LatentAttentionSpec
from hal.ops.sample import FP8_NAN, Baselines, BatchSample, Cost, Shape, Step, Tensors
from hal.ops.sample_sequences import Sequences

_TRIAL_KEYS = 32  # fewer than a trial's sequences have, or a window or a top-k would hide nothing
# Decode steps as (sequences, keys in each), then the length of a prompt.
_STEPS, _PROMPT = ((1, 2048), (16, 2048)), 1024
_TINY_STEPS, _TINY_PROMPT = ((2, 40),), 24
_STATIC_SCALES = {"latent_scale": 0.037, "rotary_scale": 0.021}
_CODE_STEPS = {None: 0.0, "fp8": 1 / 8, "int8": 1 / 32}  # the largest of a row is about 4 times its RMS


class LatentCacheSample(BatchSample[SpecT]):
    """For an op whose pool is a `LatentCache`."""

    pool_name = "cache"

    @property
    def attention(self) -> LatentAttentionSpec:
        raise NotImplementedError

    @property
    def block_size(self) -> int:
        return self.attention.block_size or 1

    def new_pool(self, op: Any, entries: int) -> LatentCache:
        spec = self.attention
        shape, layout = (entries, spec.rows_per_block), spec.cache_layout or "joined"
        return self.wrap(op, allocate(layout, shape, spec._widths, spec._stored_dtype, op.device))

    def wrap(self, op: Any, tensors: Tensors) -> LatentCache:
        spec = self.attention
        parts: dict[str, Any] = {name: scale.to(op.device) for name, scale in self.static_scales().items()} | tensors
        return LatentCache(**parts, dtype=self.dtype, block_size=self.block_size, pool_ratio=spec.pool_ratio)

    def static_scale(self, name: str) -> Tensor:
        return torch.tensor([_STATIC_SCALES[name]])

    def static_scales(self) -> Tensors:
        """Of an fp8 cache. They are fixed, so that every op's sample agrees."""
        names = [f"{name}_scale" for name in self.attention._widths] if self.attention.cache_dtype == "fp8" else []
        return {name: self.static_scale(name) for name in names}

    def encoded(self, rows: Tensor) -> Tensors:
        """The pool that holds these [blocks, rows, width] values. NaN becomes the NaN code of fp8, or a NaN scale."""
        widths, pools = self.attention._widths, {}
        for name, part in zip(widths, rows.split(list(widths.values()), -1), strict=True):
            if self.attention.cache_dtype == "int8":
                pools[name], pools[f"{name}_scale"] = encode_int8(part)
            elif self.attention.cache_dtype == "fp8":
                codes = encode_fp8(part, self.static_scales()[f"{name}_scale"].to(part.device))
                pools[name] = codes.masked_fill_(part.isnan(), FP8_NAN)
            else:
                pools[name] = part.contiguous()
        return pools

    def decoded(self, pools: Tensors) -> Tensors:
        scales = {name: scale.to(pools["latent"].device) for name, scale in self.static_scales().items()} | pools
        return {name: decode(pools[name], scales.get(f"{name}_scale")) for name in self.attention._widths}

    def written(self, name: str, sequences: Sequences) -> tuple[Tensor, ...]:
        return sequences.written_blocks(self.attention.pool_ratio)

    def pool_step(self) -> float:
        return _CODE_STEPS[self.attention.cache_dtype]


class LatentAttentionSample(LatentCacheSample[LatentAttentionSpec]):
    """A call stores its new rows first. With a pool ratio, those are the rows of the tokens that end a group."""

    stored = ("rows",)

    @property
    def attention(self) -> LatentAttentionSpec:
        return self.spec

    def weight(self, name: str, weight: Weight) -> Tensor:
        if name == "sinks":
            return self.random.normal(self.spec.num_heads)  # as large as scores
        return super().weight(name, weight) if name == "kv_up" else self.static_scales()[name]

    def inputs(self, tokens: int, source: str = "") -> Tensors:
        spec = self.spec
        spread = 1.5 / (spec.scale * spec.query_dim**0.5) if spec.scale else 1.5
        inputs = {
            "q": self.rows(tokens, spec.num_heads, spec.query_dim, spread=spread),
            "rows": self.rows(tokens, spec.latent_dim + spec.rotary_dim),
        }
        if spec.top_k:
            inputs["indices"] = torch.full((tokens, spec.top_k), -1, dtype=torch.int32, device=self.random.device)
        return inputs

    def fitted(self, inputs: Tensors, sequences: Sequences) -> Tensors:
        if self.spec.top_k:
            indices = sequences.draw_indices(self.random, self.spec.top_k, self.spec.pool_ratio)
            inputs["indices"][: len(indices)] = indices
        return inputs

    def pools(self, sequences: Sequences, at_least: int = 0) -> Tensors:
        """Every unused row holds NaN."""
        spec = self.spec
        shape = (sequences.deal_blocks(self.random.rng, at_least), spec.rows_per_block)
        width = spec.latent_dim + spec.rotary_dim
        pool = torch.full((*shape, width), math.nan, dtype=self.dtype, device=self.random.device)
        cached = sequences.cached_slots(spec.pool_ratio)
        pool[cached // self.block_size, cached % self.block_size // spec.pool_ratio] = self.rows(len(cached), width)
        if spec.frees_blocks:
            sequences.free_behind(spec._first_key, [pool])
        return self.encoded(pool)

    def wrap(self, op: Any, tensors: Tensors) -> LatentCache:
        return op.wrap_cache(**tensors)

    def bind(self, op: Any, inputs: Tensors, *state: Any) -> partial[Any]:
        (cache, batch), ratio = state, self.spec.pool_ratio
        if "rows" in inputs:
            slots = batch.slots if ratio == 1 else torch.where(batch.positions % ratio == ratio - 1, batch.slots, -1)
            cache.write(inputs["rows"], slots)
        return partial(op, inputs["q"], cache, batch, indices=inputs.get("indices"))

    def result_names(self, inputs: Tensors) -> tuple[str, ...]:
        return ("out", "lse") if self.spec.returns_lse else ("out",)

    def trial_spec(self, is_claimed: Callable[[LatentAttentionSpec], bool]) -> LatentAttentionSpec:
        spec = self.spec
        narrow = spec.replace(
            window=spec.window and min(spec.window, _TRIAL_KEYS), top_k=spec.top_k and min(spec.top_k, _TRIAL_KEYS)
        )
        return narrow if is_claimed(narrow) else spec

    @staticmethod
    def layer(shape: Shape, dtype: torch.dtype, quant: Any) -> LatentAttentionSpec:
        """The model's heads, in DeepSeek-V3's proportions."""
        size = shape.head_dim
        return LatentAttentionSpec(
            num_heads=shape.heads, latent_dim=4 * size, rotary_dim=size // 2, dtype=dtype, head_dim=size, value_dim=size
        )

    def steps(self, shape: Shape, token_counts: Sequence[int]) -> dict[str, Step]:
        steps, prompt = (_TINY_STEPS, _TINY_PROMPT) if shape.name == "tiny" else (_STEPS, _PROMPT)
        decoding = {f"decode {sequences} x {keys}": Step(1, sequences, keys - 1) for sequences, keys in steps}
        return decoding | {f"prefill {prompt}": Step(prompt)}

    def cost(self, weights: Tensors, arguments: tuple[Any, ...]) -> Cost:
        """Of dense attention, in the cheaper of its two forms."""
        spec, (q, _, batch) = self.spec, arguments
        sequences, queries, keys = batch.num_sequences, batch.max_query_len, batch.max_kv_len
        pairs = sequences * queries * (2 * keys - queries + 1) // 2 * spec.num_heads
        up = weights.get("kv_up", q[:0])
        absorbed = pairs * (2 * spec.latent_dim + spec.rotary_dim) + len(q) * up.numel()
        expanded = pairs * (spec.query_dim + spec.output_dim) + sequences * keys * up.numel()
        moved = q.nbytes + q.nbytes // spec.query_dim * spec.output_dim + up.nbytes
        return Cost(sequences * keys * spec.cache_bytes_per_token + moved, 2 * min(absorbed, expanded))

    def baselines(self, op: Any, weights: Tensors, arguments: tuple[Any, ...]) -> Baselines:
        """For a dense decode step or whole prompts. SDPA is given the rows contiguous, for nothing."""
        spec, (q, cache, batch) = op.spec, arguments
        rows, up = _by_sequence(cache, batch), weights["kv_up"]
        size, attend = spec.head_dim, partial(F.scaled_dot_product_attention, scale=spec.scale)
        key_up, value_up = up.unflatten(0, (spec.num_heads, -1)).split([size, spec.value_dim], 1)

        # SDPA's fused CPU kernel needs values as wide as keys.
        def absorbed(*_: Any) -> Tensor:
            queries = torch.cat([(q[..., :size].transpose(0, 1) @ key_up).transpose(0, 1), q[..., size:]], -1)
            summed = attend(queries[:, None], rows[:, None], rows[:, None])[:, 0, :, : spec.latent_dim]
            return (summed.transpose(0, 1) @ value_up.mT).transpose(0, 1)

        def expanded(*_: Any) -> Tensor:
            both = F.linear(rows[..., : spec.latent_dim], up).unflatten(-1, (spec.num_heads, -1)).transpose(1, 2)
            rotary = rows[:, None, :, spec.latent_dim :].expand(-1, spec.num_heads, -1, -1)
            k, v = (torch.cat([part, rotary], -1) for part in both.split([size, spec.value_dim], -1))
            out = attend(q.unflatten(0, (len(rows), -1)).transpose(1, 2), k, v, is_causal=True)
            return out[..., : spec.value_dim].transpose(1, 2).flatten(0, 1)

        return {"absorbed SDPA": absorbed} if batch.decode_only else {"expanded SDPA": expanded}


def _by_sequence(cache: LatentCache, batch: Batch) -> Tensor:
    """The rows as [sequences, keys, width], for sequences of one length."""
    index, size = torch.arange(batch.max_kv_len, device=batch.device), cache.block_size
    slots = batch.block_table[:, index // size].long() * size + index % size
    return cache.read(slots.flatten()).unflatten(0, slots.shape)
