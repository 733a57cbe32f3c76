"""The MoE layer across real processes, against the single-process reference."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

import hal
from hal.vendor import Matrix
from hal_conformance._checks.registry import (
    Calls,
    Check,
    Variants,
    check,
)
from hal_conformance._draw import Draw
from hal_conformance._jobs import Build, Call, Tensors
from hal_conformance._scope import Scope

PARALLEL: list[Check] = []
_RANK_TRAITS = ("tp_size", "ep_size", "expert_parallel", "has_expert_map", "num_local_experts")
_SHARED = {"has_shared": True}
_LAYERS: dict[str, dict[str, Any]] = {
    "shared": {**_SHARED, "has_shared_gate": True, "has_bias": True, "has_logit_bias": True, "dtype": "float32"},
    "int8": {**_SHARED, "quant": "w8a8", "smooth": True, "shared_quant": "w8a16"},
    "graph": {**_SHARED, "capture": True, "max_tokens": 16, "scale": 2.5, "has_bias": True},
    "plain": {},
    # Each rank's share is one block.
    "fp8": {**_SHARED, "quant": "fp8", "shared_quant": "fp8_row", "intermediate_size": 128},
    "4-bit": {
        **_SHARED,
        "quant": "int4",
        "group_size": 32,
        "zero_point": True,
        "intermediate_size": 32,
        "shared_quant": "nvfp4",
        "shared_size": 16,
    },
}


def _spec_of_rank(spec: Any, grid: tuple[int, int], rank: int) -> Any:
    """Expert e lives on shard e % ep, so that the shards are uneven unless ep divides their number."""
    (tp, ep), experts, shared = grid, spec.experts, spec.shared
    local = len(range(rank // tp, experts.num_experts, ep)) if ep > 1 else experts.num_local_experts
    experts = experts.replace(intermediate_size=experts.intermediate_size // tp, num_local_experts=local)
    shared = shared and shared.model_copy(update={"intermediate_size": shared.intermediate_size // tp})
    return spec.replace(experts=experts, shared=shared, tp_size=tp, ep_size=ep)


def shard(build: Build, rank: int) -> Build:
    (tp, ep), spec, weights = build.grid, build.spec, dict(build.weights)
    weights |= _inner_share(weights, "", spec.experts, rank % tp, tp)
    if spec.shared:
        weights |= _inner_share(weights, "shared_", spec.parts()["shared"], rank % tp, tp)
    if ep > 1:
        count = spec.experts.num_experts
        mine = torch.arange(rank // tp, count, ep).flip(0)
        weights |= {name: weights[name][mine] for name in spec.experts.tensors() if name != "expert_map"}
        weights["expert_map"] = torch.full((count,), -1).index_put_((mine,), torch.arange(len(mine)))
    return replace(build, spec=_spec_of_rank(spec, build.grid, rank), weights=weights)


def _inner_share(weights: Tensors, prefix: str, spec: hal.ExpertsSpec, rank: int, ranks: int) -> Tensors:
    """A tensor-parallel rank's hidden units: rows of the gate and of the up, and columns of the down matrix."""
    inner = spec.intermediate_size
    start, stop = rank * inner // ranks, (rank + 1) * inner // ranks
    w13 = Matrix.find(weights, f"{prefix}w13", spec.quant, bias=f"{prefix}b13")
    w13 = Matrix.join([w13.rows(half + start, half + stop) for half in range(0, w13.shape[-2], inner)])
    w2 = Matrix.find(weights, f"{prefix}w2", spec.quant).columns(start, stop)
    return w13.named(f"{prefix}w13", bias=f"{prefix}b13") | w2.named(f"{prefix}w2")


def _layers(scope: Scope) -> Variants:
    ranks = scope.world_size
    limits = {name: limit for name, limit in scope.claims.limits.items() if name not in _RANK_TRAITS}
    whole = Scope(scope.capabilities, scope.claims.model_copy(update={"limits": limits}), scope.effort)
    for tp in (tp for tp in range(ranks, 0, -1) if ranks % tp == 0 and ranks > 1):
        grid = (tp, ranks // tp)
        for name, options in list(_LAYERS.items())[: 2 if scope.is_light else None]:
            shape = {"num_experts": 2 * grid[1] + 1, "top_k": 2, "hidden_size": 32, "intermediate_size": 16}
            needs = {"quant": options["quant"]} if name in ("fp8", "4-bit") else {}
            if (spec := whole.solve({**shape, **options}, needs)) is None or spec.experts.num_experts < grid[1]:
                continue
            if not _has_whole_blocks(spec):
                continue
            spec = spec.replace(
                experts=spec.experts.replace(intermediate_size=spec.experts.intermediate_size * tp),
                shared=spec.shared
                and spec.shared.model_copy(update={"intermediate_size": spec.shared.intermediate_size * tp}),
            )
            shards = [_spec_of_rank(spec, grid, rank) for rank in range(ranks)]
            if all(map(scope.space.contains, shards)):
                yield f"tp={tp},ep={grid[1]},{name}", spec, {"grid": grid, "shard": shards[0]}


def _has_whole_blocks(spec: Any) -> bool:
    downs = [part for name, part in spec.tensors().items() if name in ("w2", "shared_w2")]
    return all(part.matrix_shape[-1] % part.format.block("columns") == 0 for part in downs)


@check(PARALLEL, _layers)
def parallel(draw: Draw) -> Calls:
    """Across ranks, the result is reduced, and each bias and shared expert added, exactly once."""
    draw.build.grid = draw.case.extra["grid"]
    shards = draw.build.grid[1]
    for tokens in (*draw.path_counts(7), 1, 0):
        yield draw.call(tokens)
    call = draw.call(3, "routed weights of zero", source="routing")
    call.inputs["weights"].zero_()
    yield call
    yield _to_one_rank(draw.call(5, "all tokens to one rank", source="routing"), shards)
    uneven = [(3, 1, 4, 2)[index % 4] for index in range(shards)]
    if shards > 1:
        yield _own_tokens(draw, uneven)
        yield _own_tokens(draw, [0, *uneven[1:]])
        yield _to_one_rank(_own_tokens(draw, uneven, source="routing"), shards)
        yield _own_tokens(draw, [0] * shards)
        yield draw.call(2, "replicated again")
    if draw.spec.capture:
        draw.steady = True
        graph: dict[str, Any] = {"mode": "replay", "bucket": hal.Bucket(draw.fit(6), draw.fit(6), 1)}
        for tokens in (draw.fit(6), 2):
            yield draw.call(tokens, **graph)
        for rows in ([*uneven], [0, *uneven[:0:-1]]) if shards > 1 else ():
            yield _own_tokens(draw, rows, **graph)


def _own_tokens(draw: Draw, rows: list[int], **fields: Any) -> Call:
    rows = [min(count, draw.max_tokens // len(rows)) for count in rows]
    label = f"all_to_all with {rows} tokens a rank"
    return draw.call(sum(rows), label, keywords={"exchange": "all_to_all"}, rank_rows=rows, **fields)


def _to_one_rank(call: Call, shards: int) -> Call:
    ids = call.inputs["ids"]
    ids[:] = torch.arange(ids.shape[1]) % 2 * shards
    ids[-1, -1] = -1
    return call
