"""Pooled attention."""

from typing import Any

from torch import Tensor

import hal
from hal_conformance._checks.registry import Calls, Check, check, each
from hal_conformance._draw import Draw
from hal_conformance._jobs import Call, Tensors
from hal_conformance._oracle.compare import Expected
from hal_conformance._picker import Picker
from hal_conformance._suite import Extremes, Suite, named, table
from hal_conformance._tolerances import tolerance
from hal_conformance.ops._scores import extreme_sinks, poison_unseen, score_bends, set_last

_OWN: list[Check] = []
_SIZES = "num_heads latent_dim window pool_ratio block_size"
_SMALL: dict[str, Any] = {"num_heads": 2, "latent_dim": 16, "window": 5, "pool_ratio": 4, "has_sinks": True}


class PooledAttentionSuite(Suite):
    checks = (_OWN,)
    awkward = table(
        _SIZES,
        *[(3, 24, 5, 2, 16), (2, 40, 17, 3, 8), (17, 64, 1, 4, 5), (8, 128, 32, 16, 64), (1, 7, 128, 9, 1)],
        (4, 512, 8, 4, 16),
    )
    lopsided = table(_SIZES, (128, 16, 8, 4, 16))
    models = named(_SIZES, {"deepseek-v4-by-4": (64, 512, 128, 4, 64), "deepseek-v4-by-128": (64, 512, 128, 128, 256)})
    main_option = "top_k"
    numbers = {"top_k": (None, 6)}
    constants = {"scale": (None, 0.07)}
    pool_axes = {
        f"{part}_{name}": axes
        for part in ("window", "pooled")
        for name, axes in (("latent", "block, row, dim"), ("latent_scale", "block, row"))
    }
    copied = ("window_latent", "pooled_latent")
    exact = ("latent_scale",)

    def make_spec(self, pick: Picker) -> hal.PooledAttentionSpec:
        return hal.PooledAttentionSpec(
            num_heads=pick.size("num_heads", 3),
            latent_dim=pick.size("latent_dim", 24),
            window=pick.size("window", 5),
            pool_ratio=pick.size("pool_ratio", 3, lambda ratio: ratio > 1),
            block_size=pick.size("block_size", 16),
            scale=pick.free("scale", *self.constants["scale"]),
            **pick.options("dtype", "cache_dtype", "has_sinks", "top_k", "frees_blocks"),
        )

    def shaping_traits(self, spec: Any) -> set[str]:
        return super().shaping_traits(spec) | {"cache_dtype", "top_k", "frees_blocks"}

    def entry_elements(self, spec: Any) -> int:
        return 2 * spec.block_size * spec.latent_dim

    def inputs(self, draw: Draw, tokens: int, source: str) -> Tensors:
        """Rows for an 8-bit cache lie on its codes, so that all right kernels store the same."""
        inputs, window = super().inputs(draw, tokens, source), draw.sample.window
        for name in draw.sample.stored if draw.spec.cache_dtype else ():
            codes = window.encoded(inputs[name])
            if draw.spec.cache_dtype == "int8":
                codes["latent_scale"].fill_(2**-5)
            inputs[name] = window.decoded(codes)["latent"].to(draw.dtype)
        return inputs

    def extremes(self, draw: Draw) -> Extremes:
        """The pooled rows score as cached keys do, and the window's as new ones."""
        if draw.spec.cache_dtype:
            return {"q": super().extremes(draw)["q"]}

        def set_keys(call: Call, pooled: float, window: float) -> None:
            for rows, part, value in (("rows", "window", window), ("pooled_rows", "pooled", pooled)):
                set_last(call.inputs[rows], value)
                set_last(call.pools[f"{part}_latent"], value)

        extreme_sinks(draw)
        return {"scores": score_bends(draw, draw.spec.scale or draw.spec.latent_dim**-0.5, set_keys)}

    def poison(self, draw: Draw, call: Call) -> None:
        poison_unseen(call, draw.spec.window_attention, None, "window")
        poison_unseen(call, draw.spec.pooled_attention, call.inputs.get("indices"), "pooled")

    def allowed_in_pool(self, call: Call, name: str, want: Tensor, expected: Expected) -> Tensor:
        allowed = super().allowed_in_pool(call, name, want, expected)
        return allowed + want.abs() * tolerance("float32") if call.build.spec.cache_dtype else allowed


SUITE = PooledAttentionSuite()


@check(_OWN, each("dtype", "top_k", **_SMALL))
def both_edges(draw: Draw) -> Calls:
    """Queries of zero weigh all rows alike, so a row too many or too few shows, at each edge of a window or group."""
    window, ratio = draw.spec.window, draw.spec.pool_ratio
    lengths = sorted({1, ratio - 1, ratio, ratio + 1, 2 * ratio, window, window + 1, window + ratio})
    prompt = draw.fit(2 * ratio + window + 1)
    decoded = lengths[: draw.fit(len(lengths))]
    for call in (draw.batch([prompt], [prompt], "q of zero"), draw.batch([1] * len(decoded), decoded, "q of zero")):
        call.inputs["q"].zero_()
        yield call


@check(_OWN, each("dtype", "top_k", needs={"cache_dtype": None}, **_SMALL))
def unequal_parts(draw: Draw) -> Calls:
    """The window, the pooled rows or the sink outweighs the others by more than an exponential can hold."""
    spec = draw.spec
    level = (100 / (spec.scale or spec.latent_dim**-0.5)) ** 0.5
    if spec.has_sinks:
        draw.weights["sinks"][-1] = 104
    for rows, part in (("rows", "window"), ("pooled_rows", "pooled")):
        for call in draw.calls(5, f"{part} scores of 100, and in the first head of -100"):
            call.inputs[rows][:, 0] = call.pools[f"{part}_latent"][..., 0] = level
            call.inputs["q"][..., 0] = level
            call.inputs["q"][:, 0, 0] = -level
            yield call


@check(_OWN, each("top_k", **_SMALL))
def many_pooled_rows(draw: Draw) -> Calls:
    """A long context beside sequences with no pooled row, and queries that choose none."""
    keys = draw.effort.keys
    for queries, lengths in (([1, 1, 1], [keys, 1, keys // 3]), ([3, 1], [keys - 1, 1])):
        if sum(queries) <= draw.max_tokens:
            call = draw.batch(queries, lengths)
            if draw.spec.top_k:
                call.inputs["indices"][2] = -1
            yield call
