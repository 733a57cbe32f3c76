"""Sample calls of paged attention."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hal.core.batch import Batch
from hal.core.spec import SpecT, Weight
from hal.ops.attention.cache import SCALES, KVCache, allocate
from hal.ops.attention.cache_codes import decode, encode_fp8, encode_int8
from hal.ops.attention.spec import AttentionSpec
from hal.ops.sample import FP8_NAN, Baselines, BatchSample, Cost, Run, Shape, Step, Tensors
from hal.ops.sample_sequences import Sequences

_TRIAL_WINDOW = 32  # shorter than a trial's sequences, or it would hide nothing
# Decode steps as (sequences, keys in each), then the length of a prompt.
_STEPS, _PROMPT = ((1, 128), (1, 2048), (16, 2048)), 1024
_TINY_STEPS, _TINY_PROMPT = ((2, 40),), 24
_STATIC_SCALES = {"k_scale": 0.037, "v_scale": 0.021}
_CODE_STEPS = {None: 0.0, "fp8": 1 / 8, "int8": 1 / 32}  # the largest of a row is about 4 times its RMS


class CacheSample(BatchSample[SpecT]):
    """For an op whose pool is a `KVCache`."""

    pool_name = "cache"

    @property
    def attention(self) -> AttentionSpec:
        raise NotImplementedError

    @property
    def block_size(self) -> int:
        return self.attention.block_size or 1

    def cache_shape(self, blocks: int, name: str = "k") -> tuple[int, int, int, int]:
        attention = self.attention
        size = attention.head_dim if name == "k" else attention.value_size
        return blocks, self.block_size, attention.num_kv_heads, size

    def new_pool(self, op: Any, entries: int) -> KVCache:
        layout, dtype = self.attention.cache_layout or "token_major", self.attention._stored_dtype
        return self.wrap(op, allocate(layout, self.cache_shape(entries), dtype, op.device, self.attention.value_dim))

    def wrap(self, op: Any, tensors: Tensors) -> KVCache:
        static = SCALES if self.attention.cache_dtype == "fp8" else ()
        return KVCache(**tensors, **{name: self.static_scale(name).to(op.device) for name in static}, dtype=self.dtype)

    def static_scale(self, name: str) -> Tensor:
        """Of an fp8 cache. They are fixed, so that every op's sample agrees, and differ from head to head."""
        return _STATIC_SCALES[name] * (1 + torch.arange(self.attention.num_kv_heads, dtype=torch.float32) % 5 * 0.7)

    def encoded(self, values: Tensors) -> Tensors:
        """The pool that holds these keys and values. NaN becomes the NaN code of fp8, or a NaN scale."""
        if self.attention.cache_dtype is None:
            return values
        pools = {}
        for name, rows in values.items():
            if self.attention.cache_dtype == "int8":
                pools[name], pools[f"{name}_scale"] = encode_int8(rows)
            else:
                codes = encode_fp8(rows, self.static_scale(f"{name}_scale").to(rows.device))
                pools[name] = codes.masked_fill_(rows.isnan(), FP8_NAN)
        return pools

    def decoded(self, pools: Tensors) -> Tensors:
        if self.attention.cache_dtype is None:
            return pools
        scales = {name: self.static_scale(name).to(pools["k"].device) for name in SCALES} | pools
        return {name: decode(pools[name], scales[f"{name}_scale"]) for name in ("k", "v")}

    def pool_step(self) -> float:
        return _CODE_STEPS[self.attention.cache_dtype]


class AttentionSample(CacheSample[AttentionSpec]):
    """A call stores its new keys and values first."""

    stored = ("k", "v")

    @property
    def attention(self) -> AttentionSpec:
        return self.spec

    def weight(self, name: str, weight: Weight) -> Tensor:
        if name in SCALES:
            return self.static_scale(name)
        return self.random.normal(self.spec.num_heads)  # the sinks, as large as scores

    def inputs(self, tokens: int, source: str = "") -> Tensors:
        spec = self.spec
        spread = 1.5 / (spec.scale * spec.head_dim**0.5) if spec.scale else 1.5
        new = {name: self.rows(tokens, *self.cache_shape(1, name)[2:]) for name in self.stored}
        inputs = {"q": self.rows(tokens, spec.num_heads, spec.head_dim, spread=spread), **new}
        if spec.top_k:
            inputs["indices"] = self.indices(tokens, 2 * spec.top_k + _TRIAL_WINDOW // spec.index_span)
        return inputs

    def indices(self, tokens: int, count: int) -> Tensor:
        """Different indices below `count`, then a few of -1. The masks hide those that a query cannot see."""
        top_k = self.spec.top_k or 0
        heads = self.random.in_turn(((self.spec.num_kv_heads,), ()), usual=())
        chosen = self.random.normal(tokens, *heads, max(count, top_k)).topk(top_k).indices
        used = top_k - self.random.integers(top_k // 4 + 1, tokens, *heads, 1).to(chosen.device)
        return torch.where(torch.arange(top_k, device=chosen.device) < used, chosen, -1).int()

    def pools(self, sequences: Sequences, at_least: int = 0) -> Tensors:
        """Every unused slot holds NaN."""
        blocks = sequences.deal_blocks(self.random.rng, at_least)
        unused = partial(torch.full, fill_value=math.nan, dtype=self.dtype, device=self.random.device)
        pools = {name: unused(self.cache_shape(blocks, name)) for name in self.stored}
        cached = sequences.cached_slots()
        for pool in pools.values():
            pool.flatten(0, 1)[cached] = self.rows(len(cached), *pool.shape[2:])
        if self.spec.frees_blocks:
            sequences.free_behind(self.spec._first_key, pools.values())
        return self.encoded(pools)

    def wrap(self, op: Any, tensors: Tensors) -> KVCache:
        return op.wrap_cache(**tensors)

    def bind(self, op: Any, inputs: Tensors, *state: Any) -> partial[Any]:
        cache, batch = state
        if "k" in inputs:
            cache.write(inputs["k"], inputs["v"], batch.slots)
        chosen = {"indices": inputs["indices"]} if "indices" in inputs else {}
        return partial(op, inputs["q"], cache, batch, **chosen)

    def call(self, op: Any, inputs: Tensors, *state: Any, gives_out: bool = False, **keywords: Any) -> Tensors:
        """With `gives_out`, the result is the tensor that the op was given to fill."""
        if not gives_out:
            return super().call(op, inputs, *state, **keywords)
        q = inputs["q"]
        out = torch.empty(*q.shape[:2], self.spec.value_size, dtype=q.dtype, device=q.device).fill_(math.nan)
        return super().call(op, inputs, *state, out=out) | {"out": out}

    def result_names(self, inputs: Tensors) -> tuple[str, ...]:
        return ("out", "lse") if self.spec.returns_lse else ("out",)

    def trial_spec(self, is_claimed: Callable[[AttentionSpec], bool]) -> AttentionSpec:
        reach = {name: getattr(self.spec, name) for name in ("window", "chunk")}
        narrow = self.spec.replace(**{name: keys and min(keys, _TRIAL_WINDOW) for name, keys in reach.items()})
        return narrow if is_claimed(narrow) else self.spec

    def trial(self, op: Any, tokens: int, run: Run) -> Tensors:
        inputs = self.inputs(tokens)
        inputs["q"] *= 4 / 3  # a sharper softmax, for one wrong key to show within a trial's wide tolerance
        return run(inputs)

    @staticmethod
    def layer(shape: Shape, dtype: torch.dtype, quant: Any) -> AttentionSpec:
        return AttentionSpec(num_heads=shape.heads, num_kv_heads=shape.kv_heads, head_dim=shape.head_dim, dtype=dtype)

    def steps(self, shape: Shape, token_counts: Sequence[int]) -> dict[str, Step]:
        steps, prompt = (_TINY_STEPS, _TINY_PROMPT) if shape.name == "tiny" else (_STEPS, _PROMPT)
        decoding = {f"decode {sequences} x {keys}": Step(1, sequences, keys - 1) for sequences, keys in steps}
        return decoding | {f"prefill {prompt}": Step(prompt)}

    def cost(self, weights: Tensors, arguments: tuple[Any, ...]) -> Cost:
        spec, (q, cache, batch) = self.spec, arguments
        sequences, queries, keys = batch.num_sequences, batch.max_query_len, batch.max_kv_len
        slot_bytes = cache.nbytes // (cache.num_blocks * cache.block_size)
        seen = sequences * queries * (2 * keys - queries + 1) // 2
        width = spec.num_heads * (spec.head_dim + spec.value_size)
        return Cost(sequences * keys * slot_bytes + len(q) * width * q.element_size(), 2 * seen * width)

    def baselines(self, op: Any, weights: Tensors, arguments: tuple[Any, ...]) -> Baselines:
        """For a decode step or whole prompts. SDPA is given its keys contiguous, for nothing."""
        spec, (q, cache, batch) = self.spec, arguments
        k, v = _by_head(cache, batch)
        if batch.decode_only:
            # A KV head's query heads as rows: on a CPU this is many times faster than SDPA's own grouped-query mode.
            folded = q.view(len(q), spec.num_kv_heads, -1, spec.head_dim)
            return {"folded SDPA": lambda *_: F.scaled_dot_product_attention(folded, k, v).reshape(q.shape)}
        by_head = q.unflatten(0, (batch.num_sequences, -1)).transpose(1, 2)
        k, v = (x.repeat_interleave(spec.num_heads // spec.num_kv_heads, 1) for x in (k, v))

        def causal(*_: Any) -> Tensor:
            return F.scaled_dot_product_attention(by_head, k, v, is_causal=True).transpose(1, 2).flatten(0, 1)

        return {"SDPA": causal}


def _by_head(cache: KVCache, batch: Batch) -> list[Tensor]:
    """Keys and values as [sequences, heads, keys, dim], for sequences of one length."""
    index, size = torch.arange(batch.max_kv_len, device=cache.k.device), cache.block_size
    slots = batch.block_table[:, index // size].long() * size + index % size
    return [rows.unflatten(0, slots.shape).transpose(1, 2).contiguous() for rows in cache.read(slots.flatten())]
