"""Suites for attention, its front end and the delta net."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import hal
from hal.runtime.bench.case import SHAPES, Case, Draw, Options, Shape, Suite
from hal.testing import sample_weights

# Decode steps as (sequences, keys in each), then the length of a prompt.
_STEPS, _PROMPT = ((1, 128), (1, 2048), (16, 2048)), 1024
_TINY_STEPS, _TINY_PROMPT = ((2, 40),), 24
# Key heads, value heads and the size of each: Qwen3.5-35B-A3B's, whichever model the other ops take their sizes from.
_DELTA_NET, _TINY_DELTA_NET = (16, 32, 128), (1, 2, 64)
_DELTA_NET_SEQUENCES = 16


def _build(backend: hal.Backend, spec: hal.Spec[Any]) -> Any:
    return backend.build(spec, **sample_weights(spec, device=backend.device))


def _random(op: hal.Op[Any, Any], *shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape).to(op.device, dtype)


def _name(options: Options, text: str) -> str:
    return f"{str(options.dtype).removeprefix('torch.')}, {text}"


def _attention_spec(shape: Shape, dtype: torch.dtype) -> hal.AttentionSpec:
    return hal.AttentionSpec(num_heads=shape.heads, num_kv_heads=shape.kv_heads, head_dim=shape.head_dim, dtype=dtype)


def _paged(op: hal.Attention, sequences: int, queries: int, keys: int) -> tuple[hal.KVCache, hal.Batch, Tensor]:
    """An empty cache with its blocks dealt out at random, the batch, and the slots of all its keys."""
    size = op.spec.block_size or 1
    tables = torch.randperm(sequences * -(-keys // size)).view(sequences, -1)
    step, whole = (
        hal.Batch.create([new] * sequences, [keys] * sequences, tables.tolist(), size, op.device)
        for new in (queries, keys)
    )
    return op.new_cache(tables.numel()), step, whole.slots


def attention_case(op: hal.Attention, name: str, sequences: int, queries: int, keys: int) -> Case:
    """A decode step, or with as many queries as keys a prompt. SDPA is given its keys contiguous, for nothing."""
    spec = op.spec
    cache, batch, slots = _paged(op, sequences, queries, keys)
    k, v = _random(op, 2, sequences * keys, spec.num_kv_heads, spec.head_dim, dtype=spec.dtype)
    cache.write(k, v, slots)
    k, v = (x.unflatten(0, (sequences, keys)).transpose(1, 2).contiguous() for x in (k, v))
    q = _random(op, sequences * queries, spec.num_heads, spec.head_dim, dtype=spec.dtype)
    seen = sequences * queries * (2 * keys - queries + 1) // 2
    draw = Draw((q, cache, batch), k.nbytes + v.nbytes + 2 * q.nbytes, 4 * seen * spec.num_heads * spec.head_dim)

    if queries == 1:
        # A KV head's query heads as rows: on a CPU this is many times faster than SDPA's own grouped-query mode.
        folded = q.view(sequences, spec.num_kv_heads, -1, spec.head_dim)
        baselines = {"folded SDPA": lambda *_: F.scaled_dot_product_attention(folded, k, v).reshape(q.shape)}
        return Case(op, name, lambda: draw, baselines)
    by_head = q.unflatten(0, (sequences, queries)).transpose(1, 2)
    k, v = (x.repeat_interleave(spec.num_heads // spec.num_kv_heads, 1) for x in (k, v))

    def causal(*_: Any) -> Tensor:
        return F.scaled_dot_product_attention(by_head, k, v, is_causal=True).transpose(1, 2).flatten(0, 1)

    return Case(op, name, lambda: draw, {"SDPA": causal})


def _attention(backend: hal.Backend, options: Options) -> Iterator[Case]:
    op = _build(backend, _attention_spec(options.shape, options.dtype))
    steps, prompt = (_TINY_STEPS, _TINY_PROMPT) if options.model == "tiny" else (_STEPS, _PROMPT)
    for sequences, keys in steps:
        yield attention_case(op, _name(options, f"decode {sequences} x {keys}"), sequences, 1, keys)
    yield attention_case(op, _name(options, f"prefill {prompt}"), 1, prompt, prompt)


def _qkv_case(backend: hal.Backend, shape: Shape, options: Options, tokens: int) -> Case:
    """Without the projection, which the linear's suite times."""
    attention = _attention_spec(shape, options.dtype)
    norm, rope = hal.QKNormSpec(), hal.RopeSpec(max_position=65536)
    spec = hal.QKVSpec(attention=attention, hidden_size=shape.hidden, projected=True, qk_norm=norm, rope=rope)
    op = _build(backend, spec)
    cache, batch, _ = _paged(backend.build(attention), 1, tokens, tokens)
    x = _random(op, tokens, sum(spec.widths), dtype=options.dtype)
    draw = Draw((x, cache, batch), 2 * x.nbytes)
    portable = _build(backend.with_kernel("portable"), op.spec)
    return Case(op, _name(options, f"T={tokens}"), lambda: draw, {"torch": portable})


def _qkv(backend: hal.Backend, options: Options) -> Iterator[Case]:
    for tokens in options.tokens:
        yield _qkv_case(backend, options.shape, options, tokens)


def deltanet_spec(key_heads: int, value_heads: int, size: int, dtype: torch.dtype) -> hal.DeltaNetSpec:
    return hal.DeltaNetSpec(
        num_key_heads=key_heads, num_value_heads=value_heads, key_dim=size, value_dim=size, dtype=dtype
    )


def deltanet_draw(op: hal.DeltaNet, sequences: int, queries: int) -> Draw:
    """A decode step that carries on from zeroed states, or whole prompts."""
    spec, tokens = op.spec, sequences * queries
    lengths = [queries] * sequences, [queries + (queries == 1)] * sequences
    batch = hal.Batch.create(*lengths, device=op.device, state_slots=range(sequences))
    qkv = _random(op, tokens, sum(spec.widths), dtype=spec.dtype)
    a, b = _random(op, 2, tokens, spec.num_value_heads, dtype=spec.dtype)
    state = op.new_state(sequences)
    # Each token reads the state with its key and with its query, and adds to it. A step also writes back what it read.
    flops = 6 * queries * state.recurrent.numel()
    return Draw((qkv, a - 2, b, state, batch), (1 + (queries == 1)) * state.recurrent.nbytes + qkv.nbytes, flops)


def _deltanet(backend: hal.Backend, options: Options) -> Iterator[Case]:
    spec = deltanet_spec(*(_TINY_DELTA_NET if options.model == "tiny" else _DELTA_NET), options.dtype)
    op, portable = _build(backend, spec), _build(backend.with_kernel("portable"), spec)
    for tokens in options.tokens:
        is_decode = tokens <= _DELTA_NET_SEQUENCES
        sequences, queries = (tokens, 1) if is_decode else (1, tokens)
        draw, own_state = deltanet_draw(op, sequences, queries), portable.new_state(sequences)

        def baseline(qkv: Tensor, a: Tensor, b: Tensor, _: Any, batch: hal.Batch, state: Any = own_state) -> Tensor:
            return portable(qkv, a, b, state, batch)  # type: ignore[no-any-return]

        name = _name(options, f"decode {sequences}" if is_decode else f"prefill {queries}")
        yield Case(op, name, partial(_same, draw), {"torch": baseline})


def _same(draw: Draw) -> Draw:
    return draw


def _smallest_call(op: str, backend: hal.Backend, options: Options) -> Callable[[], object]:
    on_cpu = backend.device.type == "cpu"
    shape = Shape(16, 16, 2, 1, 1, 1, 16) if on_cpu else SHAPES["tiny"]
    if op == "deltanet":
        rule = _build(backend, deltanet_spec(*((1, 1, 16) if on_cpu else _TINY_DELTA_NET), options.dtype))
        return partial(rule, *deltanet_draw(rule, 1, 1).arguments)
    if op == "qkv":
        case = _qkv_case(backend, shape, options, 1)
    else:
        case = attention_case(_build(backend, _attention_spec(shape, options.dtype)), "", 1, 1, 1)
    return partial(case.op, *case.draw().arguments)  # type: ignore[misc]


ATTENTION = Suite(_attention, partial(_smallest_call, "attention"))
QKV = Suite(_qkv, partial(_smallest_call, "qkv"))
DELTANET = Suite(_deltanet, partial(_smallest_call, "deltanet"))
