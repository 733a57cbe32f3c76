"""Sample calls of pooled attention."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from hal.core.random import Random
from hal.core.spec import Weight
from hal.ops.latent_attention.sample import LatentAttentionSample, LatentCacheSample
from hal.ops.pooled_attention.spec import PooledAttentionSpec
from hal.ops.sample import Baselines, BatchSample, Cost, Run, Shape, Step, Tensors
from hal.ops.sample_sequences import Sequences

_TRIAL_KEYS, _TRIAL_RATIO = 16, 4  # so that a trial's sequences have more rows of each kind than a query sees
_PARTS = ("window", "pooled")


class PooledAttentionSample(BatchSample[PooledAttentionSpec]):
    """Two samples of latent attention on the same blocks. A pool's tensors go by names such as "window_latent"."""

    pool_name = "caches"
    stored = ("rows", "pooled_rows")

    def __init__(self, spec: PooledAttentionSpec, random: Random) -> None:
        super().__init__(spec, random)
        self.window = LatentAttentionSample(spec.window_attention, random)
        self.pooled = LatentAttentionSample(spec.pooled_attention, random)

    @property
    def block_size(self) -> int:
        return self.window.block_size

    def pool_step(self) -> float:
        return self.window.pool_step()

    def weight(self, name: str, weight: Weight) -> Tensor:
        return self.window.weight(name, weight)

    def inputs(self, tokens: int, source: str = "") -> Tensors:
        return self.pooled.inputs(tokens) | {"pooled_rows": self.rows(tokens, self.spec.latent_dim)}

    def fitted(self, inputs: Tensors, sequences: Sequences) -> Tensors:
        return self.pooled.fitted(inputs, sequences)

    def pools(self, sequences: Sequences, at_least: int = 0) -> Tensors:
        before = self.random.rng.getstate()
        window = self.window.pools(sequences, at_least)
        self.random.rng.setstate(before)  # the same blocks again, with those that the window gave up
        return _joined([window, self.pooled.pools(sequences, at_least)])

    def written(self, name: str, sequences: Sequences) -> tuple[Tensor, ...]:
        return (self.window if name.startswith("window") else self.pooled).written(name, sequences)

    def decoded(self, pools: Tensors) -> Tensors:
        return _joined([self.window.decoded(part) for part in _split(pools)])

    def new_pool(self, op: Any, entries: int) -> SimpleNamespace:
        caches = op.new_cache(entries), op.new_pooled_cache(entries)
        return SimpleNamespace(caches=caches, **_contents(caches))

    def contents_of(self, arguments: Mapping[str, Any]) -> Tensors:
        contents = _contents((arguments["cache"], arguments["pooled"]))
        return {name: tensor for name, tensor in contents.items() if tensor is not None}

    def wrap(self, op: Any, tensors: Tensors) -> SimpleNamespace:
        pairs = zip((self.window, self.pooled), _split(tensors), strict=True)
        caches = [LatentCacheSample.wrap(sample, op, part) for sample, part in pairs]
        for cache in caches:
            cache._store = op._kernel.store
        return SimpleNamespace(caches=caches, **tensors)

    def bind(self, op: Any, inputs: Tensors, *state: Any) -> partial[Any]:
        (cache, pooled), batch, ratio = state[0].caches, state[1], self.spec.pool_ratio
        if "rows" in inputs:
            cache.write(inputs["rows"], batch.slots)
            pooled.write(inputs["pooled_rows"], torch.where(batch.positions % ratio == ratio - 1, batch.slots, -1))
        return partial(op, inputs["q"], cache, pooled, batch, indices=inputs.get("indices"))

    def trial_spec(self, is_claimed: Callable[[PooledAttentionSpec], bool]) -> PooledAttentionSpec:
        spec = self.spec
        narrow = spec.replace(
            window=min(spec.window, _TRIAL_KEYS),
            pool_ratio=min(spec.pool_ratio, _TRIAL_RATIO),
            top_k=spec.top_k and min(spec.top_k, _TRIAL_KEYS),
        )
        return narrow if is_claimed(narrow) else spec

    def trial(self, op: Any, tokens: int, run: Run) -> Tensors:
        inputs = self.inputs(tokens)
        inputs["q"] *= 4 / 3  # a sharper softmax, for one wrong row to show within a trial's wide tolerance
        return run(inputs)

    @staticmethod
    def layer(shape: Shape, dtype: torch.dtype, quant: Any) -> PooledAttentionSpec:
        """The model's heads, in the proportions of those layers of DeepSeek-V4 that see every pooled row."""
        size = shape.head_dim
        return PooledAttentionSpec(
            num_heads=shape.heads, latent_dim=4 * size, window=size, pool_ratio=size, dtype=dtype, has_sinks=True
        )

    def steps(self, shape: Shape, token_counts: Sequence[int]) -> dict[str, Step]:
        return self.window.steps(shape, token_counts)

    def cost(self, weights: Tensors, arguments: tuple[Any, ...]) -> Cost:
        spec, (q, *_, batch) = self.spec, arguments
        lengths = range(batch.max_kv_len - batch.max_query_len + 1, batch.max_kv_len + 1)
        seen = sum(min(length, spec.window) + length // spec.pool_ratio for length in lengths)
        rows = min(batch.max_kv_len, spec.window + batch.max_query_len - 1) + batch.max_kv_len // spec.pool_ratio
        moved = batch.num_sequences * rows * spec.window_attention.cache_bytes_per_token
        return Cost(moved + 2 * q.nbytes, 4 * batch.num_sequences * seen * q[0].numel())

    def baselines(self, op: Any, weights: Tensors, arguments: tuple[Any, ...]) -> Baselines:
        """The portable tier of each part."""
        backend, parts = op._kernel.backend.with_kernel("portable"), op.spec.parts()
        window = backend.build(parts["window"], **weights)
        pooled, merge = (backend.build(parts[role]) for role in ("pooled", "merge"))
        return {"torch": lambda q, near, far, batch: merge(*window(q, near, batch), *pooled(q, far, batch))[0]}


def _contents(caches: tuple[Any, Any]) -> Tensors:
    return _joined([{"latent": cache.latent, "latent_scale": cache.latent_scale} for cache in caches])


def _joined(parts: Sequence[dict[str, Any]]) -> Tensors:
    return {f"{part}_{name}": value for part, own in zip(_PARTS, parts, strict=True) for name, value in own.items()}


def _split(pools: Tensors) -> list[Tensors]:
    return [
        {name.removeprefix(f"{part}_"): value for name, value in pools.items() if name.startswith(part)}
        for part in _PARTS
    ]
