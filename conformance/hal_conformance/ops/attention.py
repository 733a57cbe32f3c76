"""Paged attention."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import hal
from hal_conformance._checks.registry import (
    Calls,
    Check,
    Variants,
    check,
    each,
    if_thorough,
    in_16_bits,
    unless_light,
    varied,
)
from hal_conformance._checks.sizes import THIN
from hal_conformance._draw import Draw
from hal_conformance._jobs import Call, Tensors
from hal_conformance._picker import Picker
from hal_conformance._scope import Scope
from hal_conformance._suite import Extremes, table
from hal_conformance.ops._cache import CACHED, HEADS, SMALL, CacheSuite, pick_attention
from hal_conformance.ops._cache_codes import clear_ties, in_float_cache
from hal_conformance.ops._later_options import each_use
from hal_conformance.ops._log_sum_exp import LogSumExpComparer
from hal_conformance.ops._scores import EXTREME_SCORES, extreme_sinks, poison_unseen, score_bends, set_last

_OWN: list[Check] = []
NEEDLE_SCORE = 8.0


class AttentionSuite(LogSumExpComparer, CacheSuite):
    checks = (CACHED, _OWN)
    awkward = table(
        HEADS,
        *[(2, 3, 32, 16), (1, 2, 40, 8), (3, 1, 96, 32), (1, 8, 128, 16), (2, 2, 64, 128), (2, 5, 80, 5)],
        *[(1, 17, 16, 64), (4, 4, 256, 16), (2, 1, 7, 1), (8, 2, 72, 48), (1, 33, 24, 256), (1, 2, 264, 16)],
    )
    lopsided = table(HEADS, (8, 16, 64, 16), (40, 1, 16, 16), (1, 128, 16, 16), (1, 2, 576, 16), (1, 2, 16, 1056))
    numbers = {
        "window": (None, 200, 1, 7, 32),
        "softcap": (None, 1.5),
        "value_dim": (None, 24, 128),
        "chunk": (None, 12, 64),
        "top_k": (None, 6, 64),
        "index_span": (1, 3, 16),
    }
    apart = (*CacheSuite.apart, "value_dim", "chunk", "frees_blocks", "returns_lse", "top_k", "index_span")
    later = {
        "local": {"causal": True, "chunk": 44, "frees_blocks": True, "returns_lse": True, "value_dim": 20},
        "spans": {"has_sinks": False, "top_k": 5, "index_span": 3, "returns_lse": True, "value_dim": 56},
        "chunk": {"causal": True, "window": None, "chunk": 12},
        "freed": {"causal": True, "window": 7, "frees_blocks": True},
        "chosen": {"causal": True, "window": None, "top_k": 37},
        "blocks": {"causal": True, "window": None, "top_k": 2, "index_span": 32},
        "narrow-values": {"value_dim": 8},
        "wide-values": {"value_dim": 136},
        "lse": {"has_sinks": False, "returns_lse": True},
        "lse-with-sinks": {"has_sinks": True, "returns_lse": True},
    }
    constants = {"softmax_scale": (0.09, 0.6)}
    copied = ("k", "v")

    def make_spec(self, pick: Picker) -> hal.AttentionSpec:
        options = pick.options("causal", "softcap", "has_sinks")
        options |= pick.options("returns_lse", "top_k")
        if options["causal"]:
            options |= pick.options("window", "chunk")
        if options.get("window") or options.get("chunk"):
            options |= pick.options("frees_blocks")
        if options["top_k"]:
            options |= pick.options("index_span")
        return pick_attention(pick, scale=pick.free("softmax_scale", None, 0.09, 0.6), **options)

    def room_for(self, trait: str, value: Any) -> dict[str, Any]:
        local = {"causal": True, "window": 7}
        return {"frees_blocks": local, "index_span": {"top_k": 6}}.get(trait) or super().room_for(trait, value)

    def shaping_traits(self, spec: Any) -> set[str]:
        return super().shaping_traits(spec) | {"top_k", "frees_blocks"}

    def inputs(self, draw: Draw, tokens: int, source: str) -> Tensors:
        inputs = super().inputs(draw, tokens, source)
        if draw.spec.cache_dtype:
            clear_ties(draw.spec, inputs)
        return inputs

    def extremes(self, draw: Draw) -> Extremes:
        spec, sample = draw.spec, draw.sample

        def set_keys(call: Call, cached: float, new: float) -> None:
            values = sample.decoded(call.pools)
            set_last(values["k"], cached)
            set_last(call.inputs["k"], new)
            call.pools = sample.encoded(values)
            if spec.cache_dtype:
                clear_ties(spec, call.inputs)

        def large_values(call: Call) -> None:
            for tensor in (call.pools["v"], call.inputs["v"]):
                tensor.abs_().mul_(4000 if draw.dtype is torch.float16 else 1e12)

        extreme_sinks(draw)
        scores = {"scores": score_bends(draw, spec.scale or spec.head_dim**-0.5, set_keys)}
        return scores if spec.cache_dtype else scores | {"values": {"large and positive": large_values}}

    def poison(self, draw: Draw, call: Call) -> None:
        poison_unseen(call, draw.spec, call.inputs.get("indices"))


SUITE = AttentionSuite()


def _keys(call: Call, cached: Tensor, sequence: int) -> Tensor:
    """A sequence's keys, old and new, as [length, kv heads, dim]."""
    batch = call.sequences
    assert batch and batch.tables
    first, count = sum(batch.query_lens[:sequence]), batch.query_lens[sequence]
    old = cached[batch.tables[sequence]].flatten(0, 1)[: batch.kv_lens[sequence] - count]
    return torch.cat([old, call.inputs["k"][first : first + count]]).float().nan_to_num(0)  # some may be freed


def _choose(draw: Draw, indices: Tensor, aimed: Tensor, length: int) -> None:
    """Fill one query's indices from all over its sequence, with most of the keys that it is aimed at among them."""
    spec, count = draw.spec, -(-length // draw.spec.index_span)
    for head, chosen in enumerate(indices.view(-1, spec.top_k)):
        wanted = (aimed.view(indices.numel() // spec.top_k, -1)[head] // spec.index_span).tolist()
        others = draw.rng.sample(range(count), min(count, spec.top_k))
        kept = list(dict.fromkeys([index for index in wanted if draw.rng.random() < 0.8] + others))[: spec.top_k]
        draw.rng.shuffle(kept)
        chosen.copy_(torch.tensor(kept + [-1] * (spec.top_k - len(kept))))


def aim(draw: Draw, call: Call) -> Call:
    """Point each query at one key on an edge of its mask or of a block, so that this key alone decides its result."""
    spec, batch, row = draw.spec, call.sequences, 0
    assert batch
    scale, heads = spec.scale or spec.head_dim**-0.5, torch.arange(spec.num_heads)
    cached = draw.sample.decoded(call.pools)["k"]
    for sequence, (queries, length) in enumerate(zip(batch.query_lens, batch.kv_lens, strict=True)):
        keys = _keys(call, cached, sequence)
        for own in range(length - queries, length):
            oldest, edge = (
                spec._first_key(own) if spec.chunk else own + 1 - (spec.window or own + 1),
                own // spec.block_size * spec.block_size,
            )
            targets = [own, oldest, own + 1, oldest - 1, edge, edge - 1, length - 1, draw.rng.randrange(length)]
            aimed = torch.tensor(targets).clamp(0, length - 1)[(heads + row * spec.num_heads + row // 2) % len(targets)]
            key = keys[aimed, heads // (spec.num_heads // spec.num_kv_heads)]
            call.inputs["q"][row] = key * NEEDLE_SCORE / scale / key.square().sum(1, keepdim=True).clamp(min=1)
            if spec.top_k:
                _choose(draw, call.inputs["indices"][row], aimed, length)
            row += 1
    return call


@check(_OWN, each("causal", "window", **SMALL))
def mask_edges(draw: Draw) -> Calls:
    """Each query singles out a key just inside or outside its mask, or on a block's edge."""
    size, window = min(draw.spec.block_size, draw.effort.keys // 2), draw.spec.window or draw.spec.chunk or 5
    lengths = [size, size + 1, 2 * size - 1, 1, window, window + 1, window + size + 1, 2 * size]
    lengths = [min(length, draw.effort.keys) for length in lengths]
    yield aim(draw, draw.fitted([1] * len(lengths), lengths, "aimed queries"))
    prompt = draw.fit(140) - 7
    yield aim(draw, draw.fitted([2, max(prompt, 1), 1, 4], [5, max(prompt, 1), 40, size + 35], "aimed queries"))
    yield aim(draw, draw.fitted([3, 3], [size + 3, 38], "aimed queries"))


@check(_OWN, each("dtype", "window", "has_sinks", **SMALL))
def long_context(draw: Draw) -> Calls:
    """Long and short sequences together, so that some splits of the keys are empty or wholly masked."""
    longest = draw.effort.keys - draw.case.index * 7
    lengths = [longest, 1, longest // 4 + 1, 2 ** (longest.bit_length() - 1)]
    yield aim(draw, draw.fitted([1] * 4, lengths, "aimed queries"))
    yield draw.batch([1], [longest // 2])
    yield draw.fitted([draw.fit(20) - 2, 1], [longest // 2, 3])


@check(_OWN, if_thorough(each(num_kv_heads=1, heads_per_kv_head=2, head_dim=16)))
def very_long_context(draw: Draw) -> Calls:
    """More keys than 16 bits can count."""
    yield aim(draw, draw.fitted([1, 1], [66_000, 2], "aimed queries"))


@check(_OWN, in_float_cache(each("dtype", "softcap", "has_sinks", **SMALL)))
def extreme_scores(draw: Draw) -> Calls:
    """Scores and sinks far above and below what an exponential can hold."""
    spec = draw.spec
    extreme_sinks(draw)
    root = math.sqrt(EXTREME_SCORES[draw.dtype] / (spec.scale or spec.head_dim**-0.5))
    root = min(root, 240.0) if draw.dtype is torch.float16 else root
    for queries, keys in (([1, 1, 1], [70, 3, 33]), ([6, 3], [6, 40])):
        call = draw.fitted(queries, keys, "all scores of a row equal, and huge or hugely negative")
        # One non-zero dimension makes the scores equal however a kernel sums and rounds them.
        for tensor in (call.pools["k"], call.inputs["k"], call.inputs["q"]):
            tensor.mul_(0)[..., 0] += root
        call.inputs["q"][::2] *= -1
        yield replace(call, cancels=True)


@check(_OWN, in_float_cache(in_16_bits(each("dtype", needs={"window": None}, **SMALL))))
def value_accumulation(draw: Draw) -> Calls:
    """Thousands of equal weights on large, equal values: a 16-bit sum stalls or overflows."""
    level = 30000 if draw.dtype is torch.float16 else 1e20
    columns = (level * (1 - draw.uniform(draw.spec.value_size) / 2)).to(draw.dtype)
    for queries in ([1], [3]):
        call = draw.fitted(queries, [draw.effort.keys], "q = 0 and constant values")
        call.inputs["q"].zero_()
        for tensor in (call.pools["v"], call.inputs["v"]):
            tensor.mul_(0).add_(columns)
        yield call


@check(
    _OWN,
    in_float_cache(in_16_bits(each("dtype", num_kv_heads=1, heads_per_kv_head=2, head_dim=128, softmax_scale=0.125))),
)
def score_accumulation(draw: Draw) -> Calls:
    """The first and last terms of each score are huge and cancel."""
    huge = 32 if draw.dtype is torch.float16 else 64
    for call in draw.calls(6, "terms that cancel around small ones", cancels=True):
        call.inputs["q"][..., 0] = call.inputs["q"][..., -1] = huge
        for tensor in (call.pools["k"], call.inputs["k"]):
            tensor[..., 0], tensor[..., -1] = tensor[..., 0] * 0 + huge, tensor[..., -1] * 0 - huge
        yield call


@check(_OWN, unless_light(each(**SMALL)))
def shared_blocks(draw: Draw) -> Calls:
    """Sequences that share the blocks of a common prefix."""
    size = draw.spec.block_size
    for queries in ([1, 1, 1], [2, 1, 3]):
        call = draw.fitted(queries, [2 * size + 3, size + 4, 2 * size + 5], "a shared first block")
        assert call.sequences and call.sequences.tables
        for blocks in call.sequences.tables:
            blocks[0] = call.sequences.tables[0][0]
        yield call


@check(_OWN, if_thorough(each("window", **THIN)))
def every_length(draw: Draw) -> Calls:
    """Decoding at every length, so that the last key and a window's first meet each place in a block or tile."""
    lengths = [length + max((draw.spec.window or 0) - 2, 0) for length in range(1, 132)]
    yield aim(draw, draw.fitted([1] * len(lengths), lengths, "aimed queries"))


def _far_reaching(scope: Scope) -> Variants:
    yield from varied(**THIN, window=None, softmax_scale=0.6)(scope)
    for window in (128, 1024, 4096):
        if (spec := scope.solve({**THIN, "has_sinks": True}, {"window": window})) is not None:
            yield f"window={window}", spec, {}


@check(_OWN, if_thorough(_far_reaching))
def split_keys(draw: Draw) -> Calls:
    """Each option value, and real models' windows, at lengths on and beside the usual splits of the keys."""
    window = draw.spec.window
    lengths = [window, window + 1, 2 * window + 77] if window else [512, 513, 1024, 1535, 2049, 8200]
    decoding = lengths[: draw.max_tokens]
    yield draw.batch([1] * len(decoding), decoding)
    yield aim(draw, draw.fitted([1, 1], lengths[-2:], "aimed queries"))
    yield aim(draw, draw.fitted([4, 40], [lengths[-2] + 1, lengths[-1]], "aimed queries"))


@check(_OWN, each_use)
def later_options(draw: Draw) -> Calls:
    """Each later option, on random queries and on queries aimed at the edges of its masks."""
    yield from draw.calls(9)
    reach = min(draw.spec.chunk or draw.spec.window or 20, draw.effort.keys // 3)
    yield aim(draw, draw.fitted([1] * 5, [reach, reach + 1, 2 * reach, 3 * reach + 35, 1], "aimed queries"))
    prompt = draw.fit(50) - 4
    yield aim(draw, draw.fitted([3, max(prompt, 1), 1], [reach + 2, max(prompt, 1) + 37, 70], "aimed queries"))
    if draw.spec.top_k:
        call = draw.call(6, "no index in every other row")
        call.inputs["indices"][::2] = -1
        yield call


def _wide_heads(scope: Scope) -> Variants:
    spec = scope.solve({"num_kv_heads": 1, "heads_per_kv_head": 4}, {"head_dim": 512})
    if spec is not None and not scope.is_light:
        yield "", spec, {}


@check(_OWN, _wide_heads)
def wide_heads(draw: Draw) -> Calls:
    """Heads of 512, as in Gemma 4's full layers."""
    yield from draw.calls(9)


@check(_OWN, each(**SMALL))
def given_out(draw: Draw) -> Calls:
    """With `out=`, the result is in that tensor."""
    yield from draw.calls(7, "out=", keywords={"gives_out": True})
