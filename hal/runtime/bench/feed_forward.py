"""Suites for the experts, the whole MoE layer, the router, the linear and the norm."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import hal
from hal.runtime.bench.case import SHAPES, Case, Draw, Options, Shape, Suite
from hal.testing import sample_weights

# A CPU works while the caller waits, so only there must the overhead be measured on the very smallest sizes.
_SMALLEST = {"cpu": Shape(16, 16, 2, 1, 1, 1, 16)}


def _build(backend: hal.Backend, spec: hal.Spec[Any]) -> tuple[Any, dict[str, Tensor]]:
    weights = sample_weights(spec, device=backend.device)
    return backend.build(spec, **weights), weights


def _rows(backend: hal.Backend, tokens: int, width: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(tokens, width).to(backend.device, dtype)


def _name(options: Options, tokens: int, quant: str | None = None) -> str:
    return f"{quant or str(options.dtype).removeprefix('torch.')}, T={tokens}"


def _route(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    weights, ids = logits.float().softmax(-1).topk(top_k)
    return weights / weights.sum(-1, keepdim=True), ids


def _matrix(weights: Mapping[str, Tensor], name: str, dtype: torch.dtype, expert: Any = ...) -> Tensor:
    """As a model without int8 kernels gets it: dequantised for each use."""
    matrix, scale = weights[name][expert], weights.get(f"{name}_scale")
    return matrix if scale is None else matrix.to(dtype) * scale[expert, :, None].to(dtype)


def _loop_over_experts(weights: Mapping[str, Tensor], x: Tensor, shares: Tensor, ids: Tensor) -> Tensor:
    out = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        gate, up = F.linear(x[tokens], _matrix(weights, "w13", x.dtype, expert)).chunk(2, -1)
        y = F.linear(F.silu(gate) * up, _matrix(weights, "w2", x.dtype, expert))
        out.index_add_(0, tokens, y * shares[tokens, choices, None].to(x.dtype))
    return out


def _experts_spec(shape: Shape, dtype: torch.dtype, quant: Any = None) -> hal.ExpertsSpec:
    return hal.ExpertsSpec(
        num_experts=shape.experts,
        top_k=shape.top_k,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        dtype=dtype,
        quant=quant,
    )


def _router_spec(shape: Shape) -> hal.RouterSpec:
    return hal.RouterSpec(num_experts=shape.experts, top_k=shape.top_k)


def _moe_spec(shape: Shape, dtype: torch.dtype, quant: str | None = None) -> hal.MoESpec:
    return hal.MoESpec(router=_router_spec(shape), experts=_experts_spec(shape, dtype, quant))


def _operands(quant: str | None) -> torch.dtype | None:
    return torch.int8 if quant == "w8a8" else None


def _cost(weights: Mapping[str, Tensor], quant: str | None, ids: Tensor) -> tuple[int, int, torch.dtype | None]:
    """Each chosen expert is read once."""
    one = [weights["w13"][0], weights["w2"][0]]
    flops = 2 * ids.numel() * sum(matrix.numel() for matrix in one)
    return len(ids.unique()) * sum(matrix.nbytes for matrix in one), flops, _operands(quant)


def _experts(backend: hal.Backend, options: Options, quant: str | None) -> Iterator[Case]:
    shape = options.shape
    op, weights = _build(backend, _experts_spec(shape, options.dtype, quant))

    def draw(tokens: int) -> Draw:
        shares, ids = _route(_rows(backend, tokens, shape.experts, torch.float32), shape.top_k)
        return Draw((_rows(backend, tokens, shape.hidden, options.dtype), shares, ids), *_cost(weights, quant, ids))

    baselines = {"torch loop": partial(_loop_over_experts, weights)}
    for tokens in options.tokens:
        yield Case(op, _name(options, tokens, quant), partial(draw, tokens), baselines)


def _moe(backend: hal.Backend, options: Options, quant: str | None) -> Iterator[Case]:
    shape = options.shape
    op, weights = _build(backend, _moe_spec(shape, options.dtype, quant))
    router_weight = weights["router_weight"].float()

    def draw(tokens: int) -> Draw:
        x = _rows(backend, tokens, shape.hidden, options.dtype)
        return Draw((x,), *_cost(weights, quant, _route(F.linear(x.float(), router_weight), shape.top_k)[1]))

    def loop(x: Tensor) -> Tensor:
        return _loop_over_experts(weights, x, *_route(F.linear(x.float(), router_weight), shape.top_k))

    for tokens in options.tokens:
        yield Case(op, _name(options, tokens, quant), partial(draw, tokens), {"torch loop": loop})


def _linear_spec(shape: Shape, dtype: torch.dtype, quant: Any = None) -> hal.LinearSpec:
    """The fused projection to queries, keys and values."""
    width = (shape.heads + 2 * shape.kv_heads) * shape.head_dim
    return hal.LinearSpec(in_features=shape.hidden, out_features=width, dtype=dtype, quant=quant)


def _linear(backend: hal.Backend, options: Options, quant: str | None) -> Iterator[Case]:
    op, weights = _build(backend, _linear_spec(options.shape, options.dtype, quant))
    weight = weights["weight"]

    def draw(tokens: int) -> Draw:
        x = _rows(backend, tokens, weight.shape[1], options.dtype)
        return Draw((x,), weight.nbytes, 2 * tokens * weight.numel(), _operands(quant))

    baselines = {"torch": lambda x: F.linear(x, _matrix(weights, "weight", x.dtype))}
    for tokens in options.tokens:
        yield Case(op, _name(options, tokens, quant), partial(draw, tokens), baselines)


def _router(backend: hal.Backend, options: Options) -> Iterator[Case]:
    shape = options.shape
    op, _ = _build(backend, _router_spec(shape))

    def draw(tokens: int) -> Draw:
        logits = _rows(backend, tokens, shape.experts, torch.float32)
        return Draw((logits,), logits.nbytes)

    def by_expert(routing: tuple[Tensor, Tensor]) -> Tensor:
        weights, ids = routing
        return weights.new_zeros(len(ids), shape.experts).scatter_(1, ids.long(), weights)

    for tokens in options.tokens:
        baselines = {"torch": partial(_route, top_k=shape.top_k)}
        yield Case(op, f"float32, T={tokens}", partial(draw, tokens), baselines, comparable=by_expert)


def _norm(backend: hal.Backend, options: Options) -> Iterator[Case]:
    size = options.shape.hidden
    op, weights = _build(backend, hal.NormSpec(size=size, dtype=options.dtype))
    weight = weights["weight"].to(options.dtype)

    def draw(tokens: int) -> Draw:
        x = _rows(backend, tokens, size, options.dtype)
        return Draw((x,), 2 * x.nbytes)

    baselines = {"torch": lambda x: F.rms_norm(x, (size,), weight, 1e-6)}
    for tokens in options.tokens:
        yield Case(op, _name(options, tokens), partial(draw, tokens), baselines)


def _each_quant(cases: Callable[[hal.Backend, Options, str | None], Iterator[Case]]) -> Any:
    def each(backend: hal.Backend, options: Options) -> Iterator[Case]:
        for quant in options.quants:
            yield from cases(backend, options, quant)

    return each


def _smallest_call(op: str, backend: hal.Backend, options: Options) -> Callable[[], object]:
    shape, dtype = _SMALLEST.get(backend.device.type, SHAPES["tiny"]), options.dtype
    x, logits = _rows(backend, 1, shape.hidden, dtype), _rows(backend, 1, shape.experts, torch.float32)
    if op == "norm":  # with a residual, its dearest form
        return partial(_build(backend, hal.NormSpec(size=shape.hidden, dtype=dtype))[0], x, residual=x)
    calls: dict[str, tuple[hal.Spec[Any], tuple[Tensor, ...]]] = {
        "experts": (_experts_spec(shape, dtype), (x, *_route(logits, shape.top_k))),
        "moe": (_moe_spec(shape, dtype), (x,)),
        "router": (_router_spec(shape), (logits,)),
        "linear": (_linear_spec(shape, dtype), (x,)),
    }
    spec, arguments = calls[op]
    return partial(_build(backend, spec)[0], *arguments)


EXPERTS = Suite(_each_quant(_experts), partial(_smallest_call, "experts"))
MOE = Suite(_each_quant(_moe), partial(_smallest_call, "moe"))
ROUTER = Suite(_router, partial(_smallest_call, "router"))
LINEAR = Suite(_each_quant(_linear), partial(_smallest_call, "linear"))
NORM = Suite(_norm, partial(_smallest_call, "norm"))
