"""One contender of latent_peers.py, in its own process and environment. Only torch is common to them all.

Each takes the published queries to the heads' results, so the up-projections are timed too. Sizes are DeepSeek-V3's.
"""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from itertools import cycle
from time import perf_counter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from attention_contenders import Call, Layer, scattered_blocks, values
from torch import Tensor
from workers import serve

HEADS, LATENT, ROTARY, HEAD, VALUE = 128, 512, 64, 128, 128
INDEX_HEADS, INDEX_SIZE, TOP_K = 64, 128, 2048
SCALE = (HEAD + ROTARY) ** -0.5
COPIES = 3  # decode takes turns over this many caches and weights, as over a model's layers
SAMPLED_HEADS, SAMPLED_TOKENS = slice(None, None, 25), slice(None, None, 13)


class Problem(NamedTuple):
    sequences: int
    queries: int
    keys: int

    @property
    def bytes(self) -> int:
        """Of the cache and the up-projections."""
        return 2 * (self.sequences * self.keys * (LATENT + ROTARY) + HEADS * (HEAD + VALUE) * LATENT)

    @property
    def flops(self) -> int:
        """Of the form that needs fewer."""
        pairs, up = self.queries * (2 * self.keys - self.queries + 1) // 2, (HEAD + VALUE) * LATENT
        absorbed = pairs * (2 * LATENT + ROTARY) + self.queries * up
        expanded = pairs * (HEAD + ROTARY + VALUE) + self.keys * up
        return 2 * self.sequences * HEADS * min(absorbed, expanded)


def inputs(p: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, every sequence's rows, and the up-projections."""
    q, rows = values(0, p.sequences * p.queries, HEADS, HEAD + ROTARY), values(1, p.sequences * p.keys, LATENT + ROTARY)
    return q, rows, values(2, HEADS * (HEAD + VALUE), LATENT) * LATENT**-0.5


def indexer_inputs(p: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, the heads' weights, and keys."""
    q, weights = values(3, p.sequences, INDEX_HEADS, INDEX_SIZE), values(4, p.sequences, INDEX_HEADS).float()
    return q, weights, values(5, p.sequences * p.keys, INDEX_SIZE)


def expected(p: Problem, is_sparse: bool) -> Tensor:
    """`sample` of the result, in float64."""
    (q, rows, up), results = inputs(p), []
    key_up, value_up = up.view(HEADS, -1, LATENT)[SAMPLED_HEADS].double().split([HEAD, VALUE], 1)
    for token in range(len(q))[SAMPLED_TOKENS]:
        sequence, index = divmod(token, p.queries)
        seen = sequence * p.keys + torch.arange(p.keys - p.queries + index + 1)
        if is_sparse:
            index_q, weights, keys = (x.double() for x in indexer_inputs(p))
            seen = seen[(weights[token] @ (index_q[token] @ keys[seen].T).relu()).topk(TOP_K).indices]
        own, held = q[token, SAMPLED_HEADS].double(), rows[seen].double()
        absorbed = torch.cat([(own[:, None, :HEAD] @ key_up)[:, 0], own[:, HEAD:]], 1)
        results.append(value_up @ ((absorbed @ held.T * SCALE).softmax(1) @ held[:, :LATENT])[..., None])
    return torch.stack(results).flatten()


def sample(out: Tensor) -> list[float]:
    return out[SAMPLED_TOKENS, SAMPLED_HEADS].flatten().float().tolist()


def hal_layer(p: Problem, is_sparse: bool = False) -> Layer:
    import hal

    backend, (q, rows, up), block_size = hal.get_backend("cpu", strict=True), inputs(p), 32
    table, slots = scattered_blocks(p, block_size)
    batch = hal.Batch.create([p.queries] * p.sequences, [p.keys] * p.sequences, table.tolist(), block_size)
    sizes = {"head_dim": HEAD, "value_dim": VALUE, "block_size": block_size, "top_k": TOP_K if is_sparse else None}

    def fresh() -> Call:
        op = backend.build(hal.LatentAttentionSpec(HEADS, LATENT, ROTARY, "bfloat16", **sizes), kv_up=up.clone())
        cache = op.new_cache(table.numel())
        cache.write(rows, slots)
        if not is_sparse:
            return partial(op, q, cache, batch)
        indexer = backend.build(hal.IndexerSpec(INDEX_HEADS, INDEX_SIZE, TOP_K, "bfloat16", block_size=block_size))
        (index_q, weights, keys), index_cache = indexer_inputs(p), indexer.new_cache(table.numel())
        index_cache.write(keys, slots)
        return lambda: op(q, cache, batch, indices=indexer(index_q, weights, index_cache, batch))

    return fresh


def absorbed_layer(p: Problem, attention: Callable[..., Callable[[Tensor], Tensor]], packs: bool) -> Layer:
    """`attention(p, rows)` gives a peer's own kernel. With `packs`, SGLang's product does the up-projections."""
    q, rows, up = inputs(p)
    if packs:
        import vllm._custom_ops  # noqa: F401 (it registers torch.ops._C)

    def per_head(weight: Tensor) -> Callable[[Tensor], Tensor]:
        weight = weight.clone(memory_format=torch.contiguous_format)
        if not packs:
            return lambda x: (x.transpose(0, 1) @ weight.mT).transpose(0, 1)
        packed = torch.ops._C.convert_weight_packed(weight)

        def multiply(x: Tensor) -> Tensor:
            out = x.new_empty(*x.shape[:2], weight.shape[1])
            torch.ops._C.bmm_cpu(out.transpose(0, 1), x.transpose(0, 1), packed, True, None)
            return out

        return multiply

    def fresh() -> Call:
        key_up, value_up = up.view(HEADS, -1, LATENT).split([HEAD, VALUE], 1)
        absorb, attend, project = per_head(key_up.mT), attention(p, rows), per_head(value_up)
        return lambda: project(attend(torch.cat([absorb(q[..., :HEAD]), q[..., HEAD:]], 2)))

    return fresh


def matmul_attention(p: Problem, rows: Tensor) -> Callable[[Tensor], Tensor]:
    """On contiguous rows, with no paging to pay for."""
    rows = rows.view(p.sequences, p.keys, -1).clone()
    return lambda q: ((q * SCALE) @ rows.mT).softmax(2) @ rows[..., :LATENT]


def sdpa_attention(p: Problem, rows: Tensor) -> Callable[[Tensor], Tensor]:
    """With the heads as queries. SDPA's fast kernel wants values as wide as keys."""
    rows = rows.view(p.sequences, 1, p.keys, -1).clone()
    return lambda q: F.scaled_dot_product_attention(q[:, None], rows, rows, scale=SCALE)[:, 0, :, :LATENT]


def paged(p: Problem, rows: Tensor, block_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Rows by slot, the block table, and every key's slot."""
    table, slots = scattered_blocks(p, block_size)
    return torch.empty_like(rows).index_copy_(0, slots, rows), table, slots


def vllm_attention(p: Problem, rows: Tensor) -> Callable[[Tensor], Tensor]:
    (cache, table, _), lengths = paged(p, rows, 16), torch.full((p.sequences,), p.keys, dtype=torch.int32)

    def attend(q: Tensor) -> Tensor:
        out = q.new_empty(p.sequences, HEADS, LATENT)
        torch.ops._C.mla_decode_kvcache(out, q, cache.unflatten(0, (-1, 16)), SCALE, table, lengths)
        return out

    return attend


def sglang_attention(p: Problem, rows: Tensor) -> Callable[[Tensor], Tensor]:
    """As vLLM's AMX backend calls it, with its number of splits."""
    cache, _, slots = paged(p, rows, 32)
    sequences = (slots.view(p.sequences, -1).int(), torch.arange(p.sequences), torch.full((p.sequences,), p.keys))
    partials = torch.empty(p.sequences, HEADS, min(p.keys // 512, 2 * torch.get_num_threads()), LATENT + 1)
    pools, options = (cache[:, None], cache[:, None, :LATENT]), (SCALE, 0.0, False, 0, None, None)

    def attend(q: Tensor) -> Tensor:
        out = q.new_empty(p.sequences, HEADS, LATENT)
        torch.ops._C.decode_attention_cpu(q, *pools, out, None, None, None, partials, *sequences, *options)
        return out

    return attend


def expanded_layer(p: Problem, times_expansion: bool = True) -> Layer:
    """One sequence. Values are padded to the keys' size, without which SDPA leaves its fast kernel."""
    q, rows, up = inputs(p)
    keys, padded_values = q.new_zeros(2, 1, HEADS, p.keys, HEAD + ROTARY)

    def expand() -> None:
        both = F.linear(rows[:, :LATENT], up).view(p.keys, HEADS, -1).transpose(0, 1)
        keys[..., :HEAD], keys[..., HEAD:] = both[..., :HEAD], rows[:, LATENT:]
        padded_values[..., :VALUE] = both[..., HEAD:]

    def attend() -> Tensor:
        if times_expansion:
            expand()
        out = F.scaled_dot_product_attention(q.transpose(0, 1)[None], keys, padded_values, is_causal=True)
        return out[0, ..., :VALUE].transpose(0, 1)

    expand()
    return lambda: attend


class Contender(NamedTuple):
    package: str
    runs: Callable[[Problem], bool]
    layer: Callable[[Problem], Layer]


def _decoder(package: str, attention: Any) -> Contender:
    return Contender(
        package, lambda p: p.queries == 1, partial(absorbed_layer, attention=attention, packs=package == "vllm")
    )


SPARSE, EXPANDED, SDPA_ALONE = "hal, indexer and sparse", "SDPA, expanded", "SDPA, without the expansion"
CONTENDERS = {
    "hal": Contender("hal-ops", lambda p: True, hal_layer),
    SPARSE: Contender("hal-ops", lambda p: p.keys > TOP_K, partial(hal_layer, is_sparse=True)),
    "matmul, absorbed": _decoder("torch", matmul_attention),
    "SDPA, absorbed": _decoder("torch", sdpa_attention),
    "vllm": _decoder("vllm", vllm_attention),
    "SGLang's kernel": _decoder("vllm", sglang_attention),
    EXPANDED: Contender("torch", lambda p: p.queries > 1, expanded_layer),
    SDPA_ALONE: Contender("torch", lambda p: p.queries > 1, partial(expanded_layer, times_expansion=False)),
}


def start_contender(package: str, threads: int) -> tuple[str, Callable[..., list[float]]]:
    """One process serves all of a package's contenders."""
    torch.set_num_threads(threads)
    calls: dict[str, Iterator[Call]] = {}

    def answer(name: str, problem: list[int] | None = None, seconds: float = 0) -> list[float]:
        """Take up a problem and return a sample of its output, or time calls on the last one."""
        if problem:
            p = Problem(*problem)
            layer = CONTENDERS[name].layer(p)
            calls[name] = cycle([layer() for _ in range(COPIES if p.queries == 1 else 1)])
            return sample(next(calls[name])())
        times, end = [], perf_counter() + seconds
        while (start := perf_counter()) < end or not times:
            next(calls[name])()
            times.append(perf_counter() - start)
        return times

    return __import__("vllm").__version__ if package == "vllm" else version(package), answer


if __name__ == "__main__":
    with torch.inference_mode():
        serve(start_contender)
