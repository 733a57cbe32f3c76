"""One contender of attention_peers.py, in its own process and environment. Only torch is common to them all."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from itertools import cycle
from time import perf_counter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from workers import serve

Call = Callable[[], Tensor]
Layer = Callable[[], Call]  # makes a fresh copy of the cache or state, and returns the call to time on it
COLD_BYTES = 96 << 20  # calls take turns over this much cache or state, as over a model's layers


class Problem(NamedTuple):
    heads: int
    kv_heads: int
    size: int
    sequences: int
    queries: int
    keys: int

    @property
    def bytes(self) -> int:
        """Of the cache, in bfloat16."""
        return 4 * self.sequences * self.size * self.keys * self.kv_heads

    @property
    def flops(self) -> int:
        return 2 * self.sequences * self.queries * (2 * self.keys - self.queries + 1) * self.heads * self.size


def values(seed: int, *shape: int) -> Tensor:
    """The same in every process, and quick to make: a pool of odd length, repeated."""
    pool, count = torch.randn(100_003, generator=torch.Generator().manual_seed(seed)), torch.Size(shape).numel()
    return pool.bfloat16().repeat(count // len(pool) + 1)[:count].view(shape)


def attention_inputs(p: Problem) -> tuple[Tensor, Tensor, Tensor]:
    k, v = (values(seed, p.sequences * p.keys, p.kv_heads, p.size) for seed in (1, 2))
    return values(0, p.sequences * p.queries, p.heads, p.size), k, v


def scattered_blocks(p: Problem, block_size: int) -> tuple[Tensor, Tensor]:
    """A block table, and the slot of every key."""
    table = torch.randperm(p.sequences * p.keys // block_size).view(p.sequences, -1)
    return table.int(), (table[..., None] * block_size + torch.arange(block_size)).flatten()


def hal_layer(p: Problem, backend_name: str = "cpu", **cache_options: Any) -> Layer:
    import hal

    backend, lengths = hal.get_backend(backend_name, strict=True), ([p.queries] * p.sequences, [p.keys] * p.sequences)
    sizes = {"num_heads": p.heads, "num_kv_heads": p.kv_heads, "head_dim": p.size}
    op, (q, k, v) = backend.build(hal.AttentionSpec(**sizes, dtype="bfloat16", **cache_options)), attention_inputs(p)
    table, slots = scattered_blocks(p, op.spec.block_size)
    cache, batch = op.new_cache(table.numel()), hal.Batch.create(*lengths, table.tolist(), op.spec.block_size)
    cache.write(k, v, slots)
    return lambda: partial(op, q, op.wrap_cache(cache.k.clone(), cache.v.clone()), batch)


def sdpa_layer(p: Problem, dtype: torch.dtype) -> Layer:
    """On contiguous keys, with no paging to pay for."""
    q, k, v = (x.unflatten(0, (p.sequences, -1)).transpose(1, 2).contiguous().to(dtype) for x in attention_inputs(p))
    if p.queries == 1:
        # A KV head's query heads as rows: many times faster than SDPA's own grouped-query mode.
        folded = q.view(p.sequences, p.kv_heads, -1, p.size)
        return lambda: partial(F.scaled_dot_product_attention, folded, k.clone(), v.clone())

    def causal(k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)

    return lambda: partial(causal, k.clone(), v.clone())


def vllm_layer(p: Problem, block_size: int = 128) -> Layer:
    """The schedule is made once, outside the timing, as a step's layers share it."""
    from vllm import _custom_ops as ops

    isa = "amx" if torch.cpu._is_amx_tile_supported() else "vec"
    (q, k, v), (table, slots) = attention_inputs(p), scattered_blocks(p, block_size)
    cache = q.new_zeros(table.numel(), p.kv_heads, 2 * block_size, p.size)
    ops.cpu_attn_reshape_and_cache(k, v, *cache.chunk(2, 2), slots, isa)
    starts = torch.arange(p.sequences + 1, dtype=torch.int32) * p.queries
    lengths, out = torch.full((p.sequences,), p.keys, dtype=torch.int32), torch.empty_like(q)
    schedule = ops.cpu_attn_get_scheduler_metadata(
        p.sequences, p.heads, p.kv_heads, p.size, lengths, q.dtype, starts, True, -1, isa, True
    )

    def attend(keys: Tensor, values: Tensor) -> Tensor:
        ops.cpu_attention_with_kv_cache(
            q, keys, values, out, starts, lengths, p.size**-0.5, True, None, -1, table, 0.0, schedule, None
        )
        return out

    return lambda: partial(attend, *cache.clone().chunk(2, 2))


class Contender(NamedTuple):
    package: str
    layer: Callable[[Any], Layer]


CONTENDERS = {
    "hal": Contender("hal-ops", hal_layer),
    "hal, head-major 128": Contender("hal-ops", partial(hal_layer, cache_layout="head_major", block_size=128)),
    "hal, token-major 16": Contender("hal-ops", partial(hal_layer, cache_layout="token_major", block_size=16)),
    "SDPA": Contender("torch", partial(sdpa_layer, dtype=torch.bfloat16)),
    "SDPA, float32": Contender("torch", partial(sdpa_layer, dtype=torch.float32)),
    "vllm": Contender("vllm", vllm_layer),
}


def sample(out: Tensor) -> list[float]:
    flat = out.flatten()
    return flat[:: max(1, len(flat) // 2000) | 1].float().tolist()


def start_contender(
    name: str, threads: int, contenders: dict[str, Contender] = CONTENDERS, problem_type: Any = Problem
) -> tuple[str, Callable[..., list[float]]]:
    torch.set_num_threads(threads)
    calls: Iterator[Call] = iter(())

    def answer(problem: list[Any] | None = None, seconds: float = 0) -> list[float]:
        """Take up a problem and return a sample of its output, or time calls on the last one."""
        nonlocal calls
        if problem:
            p = problem_type(*problem)
            layer = contenders[name].layer(p)
            calls = cycle([layer() for _ in range(-(-COLD_BYTES // p.bytes) if p.queries < p.keys else 1)])
            return sample(layer()())
        times, end = [], perf_counter() + seconds
        while (start := perf_counter()) < end or not times:
            next(calls)()
            times.append(perf_counter() - start)
        return times

    package = contenders[name].package
    return __import__("vllm").__version__ if package == "vllm" else version(package), answer


if __name__ == "__main__":
    with torch.inference_mode():
        serve(start_contender)
