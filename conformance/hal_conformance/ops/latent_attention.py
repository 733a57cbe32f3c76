"""Latent attention."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import hal
from hal_conformance._checks.registry import Calls, Check, Variants, check, each, if_thorough, in_16_bits, unless_light
from hal_conformance._draw import Draw
from hal_conformance._jobs import Call, Tensors
from hal_conformance._picker import Picker
from hal_conformance._scope import Scope
from hal_conformance._suite import Extremes, table
from hal_conformance.ops._cache_codes import clear_ties, in_each_cache, in_float_cache
from hal_conformance.ops._latent_cache import LATENT_CACHED, SIZES, LatentCacheSuite, pick_latent_attention
from hal_conformance.ops._later_options import each_use
from hal_conformance.ops._log_sum_exp import LogSumExpComparer
from hal_conformance.ops._scores import EXTREME_SCORES, extreme_sinks, poison_unseen, score_bends, set_last
from hal_conformance.ops.attention import NEEDLE_SCORE

_OWN: list[Check] = []
_THIN: dict[str, Any] = {"num_heads": 2, "latent_dim": 16, "rotary_dim": 8, "head_dim": 8, "value_dim": 8}
_V4 = {"bare": True, "has_rotary": False, "returns_lse": True}


class LatentAttentionSuite(LogSumExpComparer, LatentCacheSuite):
    checks = (LATENT_CACHED, _OWN)
    awkward = table(
        SIZES,
        *[(3, 32, 16, 16, 24, 16), (5, 40, 6, 12, 7, 5), (17, 96, 32, 24, 40, 32), (2, 512, 64, 128, 128, 64)],
        *[(1, 72, 8, 33, 16, 1), (20, 64, 16, 48, 64, 48), (33, 136, 24, 8, 8, 128), (4, 7, 2, 5, 9, 8)],
    )
    lopsided = table(SIZES, (128, 32, 8, 8, 8, 16), (2, 1024, 64, 192, 256, 16), (2, 16, 8, 8, 8, 1056))
    main_option = "bare"
    numbers = {"window": (None, 7, 128), "top_k": (None, 7, 64), "pool_ratio": (1, 4, 128)}
    constants = {"softmax_scale": (0.09, 0.6)}
    apart = (*LatentCacheSuite.apart, "window", "frees_blocks", "top_k", "pool_ratio")
    later = {
        "sparse": {"top_k": 7, "bare": False},
        "pooled-sparse": {"pool_ratio": 4, "top_k": 5, **_V4},
        "freed": {"window": 7, "frees_blocks": True, "has_sinks": True, **_V4},
        "window": {"window": 40, "bare": False},
        "many-chosen": {"top_k": 70, "has_sinks": False, "returns_lse": True},
        "pooled": {"pool_ratio": 3, "has_sinks": True, "returns_lse": True},
        "pooled-across-blocks": {"pool_ratio": 37, "has_sinks": False, **_V4},
    }
    copied = ("latent", "rotary")
    exact = ("rows", "latent_scale", "rotary_scale")

    def make_spec(self, pick: Picker) -> hal.LatentAttentionSpec:
        options = pick.options("has_sinks", "returns_lse", "top_k", "pool_ratio")
        if not options["top_k"] and options["pool_ratio"] == 1:
            options |= pick.options("window")
        if options.get("window"):
            options |= pick.options("frees_blocks")
        return pick_latent_attention(pick, scale=pick.free("softmax_scale", None, 0.09, 0.6), **options)

    def room_for(self, trait: str, value: Any) -> dict[str, Any]:
        return {"window": 7} if trait == "frees_blocks" else super().room_for(trait, value)

    def shaping_traits(self, spec: Any) -> set[str]:
        return super().shaping_traits(spec) | {"top_k", "pool_ratio", "frees_blocks"}

    def assumes_sensitivity(self, call: Call) -> bool:
        return call.cancels  # the stored rows are exact, so jitter moves no code

    def inputs(self, draw: Draw, tokens: int, source: str) -> Tensors:
        inputs = super().inputs(draw, tokens, source)
        _clear_ties(draw.spec, inputs["rows"])
        return inputs

    def extremes(self, draw: Draw) -> Extremes:
        spec, sample = draw.spec, draw.sample

        def set_keys(call: Call, cached: float, new: float) -> None:
            rows = torch.cat(list(sample.decoded(call.pools).values()), -1)
            set_last(rows, cached)
            set_last(call.inputs["rows"], new)
            call.pools = sample.encoded(rows)
            _clear_ties(spec, call.inputs["rows"])

        def large_latents(call: Call) -> None:
            """With queries that are as much smaller, or only the rounding of scores would show."""
            factor = 64 if draw.dtype is torch.float16 else 2**30
            for tensor in (call.pools["latent"], call.inputs["rows"][:, : spec.latent_dim]):
                tensor.mul_(factor)
            call.inputs["q"][..., : spec.query_dim - spec.rotary_dim] /= factor

        extreme_sinks(draw)
        extremes: Extremes = {} if spec.cache_dtype else {"latents": {"large": large_latents}}
        if spec.bare or spec.rotary_dim:  # or no dimension of a row reaches the scores alone
            extremes["scores"] = score_bends(draw, spec.scale or spec.query_dim**-0.5, set_keys)
        return extremes or {"q": super().extremes(draw)["q"]}

    def poison(self, draw: Draw, call: Call) -> None:
        poison_unseen(call, draw.spec, call.inputs.get("indices"))


SUITE = LatentAttentionSuite()


def _clear_ties(spec: hal.LatentAttentionSpec, rows: Tensor) -> None:
    if spec.cache_dtype:
        parts = dict(zip(spec._widths, rows.split(list(spec._widths.values()), 1), strict=True))
        clear_ties(spec, parts, parts)


def _rows(draw: Draw, call: Call, sequence: int) -> Tensor:
    """A sequence's rows, old and new."""
    batch, spec, ratio = call.sequences, draw.spec, draw.spec.pool_ratio
    assert batch and batch.tables
    first, count = sum(batch.query_lens[:sequence]), batch.query_lens[sequence]
    earlier, last_tokens = batch.kv_lens[sequence] - count, torch.arange(batch.kv_lens[sequence])[ratio - 1 :: ratio]
    old, new = last_tokens[last_tokens < earlier], last_tokens[last_tokens >= earlier]
    places = (
        torch.tensor(batch.tables[sequence], dtype=torch.int64)[old // spec.block_size],
        old % spec.block_size // ratio,
    )
    cached = torch.cat([part[places].float() for part in draw.sample.decoded(call.pools).values()], 1)
    return torch.cat([cached.nan_to_num(0), call.inputs["rows"][first + new - earlier].float()])  # some may be freed


def aim(draw: Draw, call: Call) -> Call:
    """Point each query at one row on an edge of its mask, of a block or of its indices, so that this row decides."""
    spec, batch, row = draw.spec, call.sequences, 0
    assert batch
    scale, heads = spec.scale or spec.query_dim**-0.5, torch.arange(spec.num_heads)
    for sequence, (queries, length) in enumerate(zip(batch.query_lens, batch.kv_lens, strict=True)):
        rows = _rows(draw, call, sequence)
        for index in range(length - queries, length) if len(rows) else ():
            own, oldest = (index + 1) // spec.pool_ratio - 1, spec._first_key(index)
            edge = index // spec.block_size * spec.block_size // spec.pool_ratio
            targets = [own, oldest, own + 1, oldest - 1, edge, edge - 1, len(rows) - 1, draw.rng.randrange(len(rows))]
            at = row + index - length + queries
            if spec.top_k:
                chosen = call.inputs["indices"][at]
                targets[4:6] = int(chosen[0]), int(chosen[int((chosen >= 0).sum()) - 1])
            keys = rows[torch.tensor(targets).clamp(0, len(rows) - 1)[(heads + at * len(heads) + at // 2) % 8]]
            if not spec.bare:
                key_up = draw.weights["kv_up"].unflatten(0, (len(heads), -1))[:, : spec.head_dim].float()
                keys = torch.cat([(key_up @ keys[:, : spec.latent_dim, None])[..., 0], keys[:, spec.latent_dim :]], 1)
            call.inputs["q"][at] = keys * NEEDLE_SCORE / scale / keys.square().sum(1, keepdim=True).clamp(min=1)
        row += queries
    return call


@check(_OWN, each("bare", "has_rotary"))
def mask_edges(draw: Draw) -> Calls:
    """Each query singles out a row just inside or outside its mask, or on a block's edge."""
    size = min(draw.spec.block_size, draw.effort.keys // 2)
    lengths = [size, size + 1, 2 * size - 1, 1, 2 * size]
    yield aim(draw, draw.fitted([1] * len(lengths), lengths, "aimed queries"))
    prompt = max(draw.fit(80) - 7, 1)
    yield aim(draw, draw.fitted([2, prompt, 1, 4], [5, prompt, 40, size + 35], "aimed queries"))


@check(_OWN, each_use)
def later_options(draw: Draw) -> Calls:
    """Windows, chosen rows and pooled rows, on random and on aimed queries, and queries that have no key."""
    spec = draw.spec
    yield from draw.calls(9)
    reach = min(spec.window or max(spec.pool_ratio, spec.top_k or 0), draw.effort.keys // 4)
    lengths = [reach, reach + 1, 2 * reach - 1, min(3 * reach + spec.block_size + 35, draw.effort.keys), 1]
    yield aim(draw, draw.fitted([1] * len(lengths), lengths, "aimed queries"))
    prompt = max(draw.fit(50) - 4, 1)
    yield aim(draw, draw.fitted([3, prompt, 1], [reach + 2, prompt + 37, 70], "aimed queries"))
    if spec.top_k:
        call = draw.call(6, "no index in every other row")
        call.inputs["indices"][::2] = -1
        yield call


@check(_OWN, unless_light(each("bare", **_THIN)))
def both_forms(draw: Draw) -> Calls:
    """Prompts long enough to pay for expanding the rows, fresh and continued, beside tokens that are not."""
    prompt = max(draw.fit(300) - 3, 1)
    yield draw.fitted([prompt], [prompt], "a fresh prompt")
    yield aim(draw, draw.fitted([1, prompt, 2], [90, prompt + draw.effort.keys // 4, 33], "aimed queries"))


@check(_OWN, each("dtype", "has_sinks", returns_lse=True, **_THIN))
def long_context(draw: Draw) -> Calls:
    """Long and short sequences together, so that some splits of the keys are empty."""
    longest = draw.effort.keys - draw.case.index * 7
    lengths = [longest, 1, longest // 4 + 1, 2 ** (longest.bit_length() - 1)]
    yield aim(draw, draw.fitted([1] * 4, lengths, "aimed queries"))
    yield draw.fitted([max(draw.fit(20) - 2, 1), 1], [longest // 2, 3])


def _dense_and_sparse(scope: Scope) -> Variants:
    sizes = [
        None,
        *([2048] if scope.space.admits("top_k", 2048) else list(filter(None, scope.space.claimed["top_k"]))[:1]),
    ]
    for top_k in sizes:
        if (spec := scope.solve(_THIN, {"top_k": top_k})) is not None:
            yield f"top_k={top_k}", spec, {}


@check(_OWN, if_thorough(_dense_and_sparse))
def very_long_context(draw: Draw) -> Calls:
    """More keys than 16 bits can count, and as many chosen as real models have."""
    call = draw.fitted([1, 2], [66_000, 3000], "aimed queries")
    if draw.spec.top_k:
        call.inputs["indices"][0] = 65_999 - torch.arange(draw.spec.top_k) * (65_999 // draw.spec.top_k)
    yield aim(draw, call)


@check(_OWN, in_float_cache(each("dtype", "has_sinks", needs={"has_rotary": True}, returns_lse=True)))
def extreme_scores(draw: Draw) -> Calls:
    """Scores and sinks far above and below what an exponential can hold."""
    spec = draw.spec
    extreme_sinks(draw)
    root = math.sqrt(EXTREME_SCORES[draw.dtype] / (spec.scale or spec.query_dim**-0.5))
    root = min(root, 240.0) if draw.dtype is torch.float16 else root
    for queries, keys in (([1, 1, 1], [70, 3, 33]), ([6, 3], [6, 40])):
        call = draw.fitted(queries, keys, "all scores of a row equal, and huge or hugely negative")
        # One non-zero dimension makes the scores equal however a kernel sums and rounds them.
        last_part = list(spec._widths)[-1]
        for tensor in (call.pools[last_part], call.inputs["rows"][:, -spec._widths[last_part] :], call.inputs["q"]):
            tensor.mul_(0)[..., -1] += root if spec.rotary_dim or spec.bare else 0
        call.inputs["q"][::2] *= -1
        yield replace(call, cancels=True)


@check(_OWN, in_float_cache(in_16_bits(each("dtype", "bare", **_THIN))))
def value_accumulation(draw: Draw) -> Calls:
    """Thousands of equal weights on large, equal rows: a 16-bit sum stalls or overflows."""
    size, level = draw.spec.latent_dim, 3000 if draw.dtype is torch.float16 else 1e15
    columns = (level * (1 - draw.uniform(size) / 2)).to(draw.dtype)
    for queries in ([1], [3]):
        call = draw.fitted(queries, [draw.effort.keys], "q = 0 and constant latents")
        call.inputs["q"].zero_()
        for tensor in (call.pools["latent"], call.inputs["rows"][:, :size]):
            tensor.mul_(0).add_(columns)
        yield call


@check(_OWN, unless_light(each()))
def shared_blocks(draw: Draw) -> Calls:
    """Sequences that share the blocks of a common prefix."""
    size = draw.spec.block_size
    for queries in ([1, 1, 1], [2, 1, 3]):
        call = draw.fitted(queries, [2 * size + 3, size + 4, 2 * size + 5], "a shared first block")
        assert call.sequences and call.sequences.tables
        for blocks in call.sequences.tables:
            blocks[0] = call.sequences.tables[0][0]
        yield call


@check(_OWN, if_thorough(each(**_THIN)))
def every_length(draw: Draw) -> Calls:
    """Decoding at every length, so that the last key meets each place in a block or tile."""
    yield aim(draw, draw.fitted([1] * 131, list(range(1, 132)), "aimed queries"))


@check(_OWN, in_each_cache)
def cache_codes(draw: Draw) -> Calls:
    """An 8-bit cache, with ordinary rows, parts of very different sizes, zeros, and rows beyond the range of fp8."""
    yield from draw.calls(9)
    call = draw.call(5, "rows times 12, 0 and 2^-12, and one with a small latent")
    for row, factor in zip(call.inputs["rows"], (12, 0, 2**-12), strict=False):
        row.mul_(factor)
    call.inputs["rows"][-1, : draw.spec.latent_dim] /= 32
    _clear_ties(draw.spec, call.inputs["rows"])
    yield call
