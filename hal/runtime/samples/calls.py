"""Seeded calls of any op, with NaN wherever the contract allows it."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hal.core.batch import Batch, Bucket
from hal.core.op import Op
from hal.ops.attention.cache import KVCache, allocate
from hal.ops.attention.spec import Attention, AttentionSpec
from hal.ops.deltanet.spec import DeltaNet
from hal.ops.experts.spec import Experts
from hal.ops.linear.spec import Linear
from hal.ops.moe.spec import MoE
from hal.ops.norm.spec import Norm
from hal.ops.qkv.spec import QKV
from hal.ops.router.spec import Router, RouterSpec
from hal.runtime.graph_runner import GraphRunner
from hal.runtime.samples.weights import VOCABULARY, Random

Mode = Literal["eager", "padded", "replayed"]
_PADDING = 3
# Fills a cache that padding rows must not reach. NaN would hide a stray write, since those rows hold NaN too.
_UNWRITTEN = 1024.0


def run_sample(
    op: Op[Any, Any], tokens: int, *, seed: int = 0, decode: bool = False, mode: Mode = "eager"
) -> dict[str, Tensor]:
    """Call `op` on inputs that its spec and these arguments fix. Returns results and written state, on the CPU.

    Ops that take a batch get up to three sequences, or with `decode` one a token. "padded" adds padding rows, and
    "replayed" goes through a graph. Results are comparable between modes, and between backends whatever block size and
    layout each has chosen.
    """
    sample = _Sample(op, tokens, Random(seed, op.device), decode, mode)
    return {name: value.cpu() for name, value in getattr(sample, op.spec.op)(op).items()}


class _Sample:
    """One method for each op, named after it."""

    def __init__(self, op: Op[Any, Any], tokens: int, random: Random, decode: bool, mode: Mode) -> None:
        self.op, self.tokens, self.random, self.mode = op, tokens, random, mode
        uneven = [count for count in (tokens // 3, tokens // 4, tokens - tokens // 3 - tokens // 4) if count]
        self.query_lens = [1] * tokens if decode else uneven
        self.kv_lens = [count + (133, 0, 5, 31)[i % 4] for i, count in enumerate(self.query_lens)]

    def router(self, op: Router) -> dict[str, Tensor]:
        weights, ids = self._call(op, *self._routing_inputs(op.spec))
        places = (torch.arange(self.tokens)[:, None], ids.cpu().long())
        return {
            "weights by expert": torch.zeros(self.tokens, op.spec.num_experts).index_put_(places, weights.cpu(), True)
        }

    def experts(self, op: Experts) -> dict[str, Tensor]:
        spec = op.spec
        ids = self.random.choices(self.tokens, spec.num_experts, spec.top_k)
        ids[2:3, 0], ids[4:5, -1] = -1, spec.num_experts
        weights = self._rows(spec.top_k).sigmoid()
        return {"out": self._call(op, self._rows(spec.hidden_size, dtype=spec.dtype), weights, ids.to(op.device))}

    def moe(self, op: MoE) -> dict[str, Tensor]:
        logits, token_ids = self._routing_inputs(op.spec.router)
        x = self._rows(op.spec.experts.hidden_size, dtype=op.spec.experts.dtype)
        results = {"out": self._call(lambda x, logits, ids: op(x, token_ids=ids, logits=logits), x, logits, token_ids)}
        if self.tokens and op._has_router_weight:
            out = self._call(lambda x, ids: op(x, token_ids=ids), x, token_ids)
            results["out with its own logits"] = torch.where(_clearly_routed(op, x, token_ids), out, 0)
        return results

    def linear(self, op: Linear) -> dict[str, Tensor]:
        return {"out": self._call(op, self._rows(op.spec.in_features, dtype=op.spec.dtype))}

    def norm(self, op: Norm) -> dict[str, Tensor]:
        def both_forms(x: Tensor, residual: Tensor, gate: Tensor) -> dict[str, Tensor]:
            normed, total = op(x, residual=residual, gate=gate if op.spec.gated else None)
            return {"out": op(x, gate=gate if op.spec.gated else None), "out with residual": normed, "residual": total}

        return self._call(both_forms, *(self._rows(op.spec.size, dtype=op.spec.dtype) for _ in range(3)))

    def attention(self, op: Attention) -> dict[str, Tensor]:
        spec = op.spec
        cache, batch, slots = self._paged(spec, math.nan)
        cache = op.wrap_cache(cache.k, cache.v)
        k, v = (self.random.normal(len(slots), spec.num_kv_heads, spec.head_dim, dtype=spec.dtype) for _ in range(2))
        cache.write(_padded(k, len(k) + 1, 1.0), _padded(v, len(v) + 1, 1.0), _padded(slots, len(slots) + 1, -1))
        spread = 2 / ((spec.scale or 1) * math.sqrt(spec.head_dim))
        q = (self._rows(spec.num_heads, spec.head_dim) * spread).to(spec.dtype)
        out = self._call(lambda q, batch: op(q, cache, batch), q, batch=batch)
        return {"out": out, **_contents(cache, slots, math.nan)}

    def qkv(self, op: QKV) -> dict[str, Tensor]:
        spec, positions = op.spec, None
        if spec.rope:
            shape = (len(spec.rope.sections), self.tokens) if spec.rope.sections else (self.tokens,)
            positions = torch.randint(min(spec.rope.max_position or 200, 200), shape, generator=self.random.generator)
        cache, batch, _ = self._paged(spec.attention, _UNWRITTEN, positions)
        x = self._rows(sum(spec.widths) if spec.projected else spec.hidden_size, dtype=spec.attention.dtype)
        out = self._call(lambda x, batch: op(x, cache, batch), x, batch=batch)
        results = {"q": out[0], "gate": out[1]} if spec.output_gate else {"q": out}
        return results | _contents(cache, batch.slots, _UNWRITTEN)

    def deltanet(self, op: DeltaNet) -> dict[str, Tensor]:
        spec, count = op.spec, len(self.kv_lens)
        state = op.new_state(count + 2)
        state.conv.copy_(self.random.normal(*state.conv.shape))
        state.recurrent.copy_(self.random.normal(*state.recurrent.shape) / 4)
        batch = Batch.create(self.query_lens, self.kv_lens, device=op.device, state_slots=range(count, 0, -1))
        a, b = (self._rows(spec.num_value_heads, dtype=spec.dtype) for _ in range(2))
        qkv = self._rows(sum(spec.widths), dtype=spec.dtype)
        out = self._call(lambda qkv, a, b, batch: op(qkv, a, b, state, batch), qkv, a - 1, b, batch=batch)
        return {"out": out, "conv state": state.conv, "recurrent state": state.recurrent}

    def _call(self, step: Callable[..., Any], *inputs: Tensor, batch: Batch | None = None) -> Any:
        rows = min(self.tokens + _PADDING, self.op._max_tokens)
        bucket = Bucket(rows, rows, 1)
        if batch is not None:
            sequences = bucket.tokens if batch.decode_only else batch.num_sequences + 1
            bucket = Bucket(bucket.tokens, sequences, batch.block_table.shape[1], batch.decode_only)
        if self.mode == "replayed":
            step = GraphRunner(self.op._kernel.backend, step, [bucket])
        elif self.mode == "padded":
            inputs = tuple(_padded(x, bucket.tokens, math.nan if x.is_floating_point() else -1) for x in inputs)
            batch = batch and batch._padded(bucket)
        before = [x[: self.tokens].clone() for x in inputs]
        results = step(*inputs) if batch is None else step(*inputs, batch)
        if not all(torch.equal(x[: self.tokens], kept) for x, kept in zip(inputs, before, strict=True)):
            raise AssertionError("the op changed one of its inputs")
        return results if self.mode != "padded" else tree_map_only(Tensor, lambda x: x[: self.tokens], results)

    def _rows(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.random.normal(self.tokens, *shape, dtype=dtype)

    def _routing_inputs(self, spec: RouterSpec) -> tuple[Tensor, Tensor]:
        # Distinct and exact in bfloat16 for up to 256 experts, so that a kernel which rounds them meets no tie.
        ranks = self.random.choices(self.tokens, spec.num_experts, spec.num_experts)
        logits = (ranks - spec.num_experts // 2) * 4 / 2 ** spec.num_experts.bit_length()
        token_ids = torch.randint(VOCABULARY, (self.tokens,), generator=self.random.generator)
        return logits.to(self.op.device), token_ids.to(self.op.device)

    def _paged(
        self, spec: AttentionSpec, filler: float, positions: Tensor | None = None
    ) -> tuple[KVCache, Batch, Tensor]:
        """A filled cache, the batch, and all its keys' slots. Blocks run backwards, and the end ones are unused."""
        size, device = spec.block_size or 1, self.op.device
        counts = [-(-kv_len // size) for kv_len in self.kv_lens]
        free = list(range(1, sum(counts) + 1))
        tables = [[free.pop() for _ in range(count)] for count in counts]
        shape = (sum(counts) + 2, size, spec.num_kv_heads, spec.head_dim)
        cache = allocate(spec.cache_layout or "token_major", shape, spec.dtype, device)
        cache.k.fill_(filler)
        cache.v.fill_(filler)
        batch = Batch.create(self.query_lens, self.kv_lens, tables, size, device, positions=positions)
        return cache, batch, Batch.create(self.kv_lens, self.kv_lens, tables, size, device).slots


def _clearly_routed(op: MoE, x: Tensor, token_ids: Tensor) -> Tensor:
    """[T, 1]: the rows whose choice of experts survives rounding of the logits."""
    spec, weights = op.spec.router, op.weights()
    router = op._kernel.backend.with_kernel("portable").build(spec, **{name: weights[name] for name in spec.tensors()})
    logits = x.float() @ weights["router_weight"].float().T + weights.get("logit_bias", 0)
    ids = router(logits, token_ids)[1].sort(1).values
    experts, clear = torch.arange(spec.num_experts, device=x.device), torch.ones_like(token_ids, dtype=torch.bool)
    for size in (1, spec.num_experts // spec.num_groups):  # against the chosen experts, then against their groups
        chosen = (ids[:, :, None] // size == experts // size).any(1)
        nudged = logits + torch.where(chosen, -1, 1) * (logits.abs() + 1) / 128
        clear &= (router(nudged, token_ids)[1].sort(1).values == ids).all(1)
    return clear[:, None]


def _padded(x: Tensor, rows: int, value: float) -> Tensor:
    return torch.cat([x, x.new_full((rows - len(x), *x.shape[1:]), value)])


def _contents(cache: KVCache, slots: Tensor, filler: float) -> dict[str, Tensor]:
    k, v = cache.read(slots)
    written = sum(int((~pool.isnan() if math.isnan(filler) else pool != filler).sum()) for pool in (cache.k, cache.v))
    return {"k": k, "v": v, "the count of stray cache writes": torch.tensor(written - k.numel() - v.numel())}
