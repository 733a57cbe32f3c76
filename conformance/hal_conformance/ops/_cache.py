"""What the ops on a paged KV cache share."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

import hal
from hal_conformance._checks.registry import Calls, Check, Variants, check, each
from hal_conformance._draw import Draw
from hal_conformance._jobs import Call, Tensors
from hal_conformance._oracle.compare import Expected
from hal_conformance._picker import Picker, first
from hal_conformance._scope import Scope
from hal_conformance._suite import Suite, named
from hal_conformance._worker.memory import Guarded
from hal_conformance.ops._cache_codes import clear_ties, code_steps, in_each_cache, in_other_caches, put_nan
from hal_conformance.ops._later_options import OWN_VALUE_DIM, with_later_options

CACHED: list[Check] = []
HEADS = "num_kv_heads heads_per_kv_head head_dim block_size"
SMALL: dict[str, Any] = {"num_kv_heads": 1, "heads_per_kv_head": 4, "head_dim": 32}
_SCALE_ROUNDING = 2.0**-20  # a scale may be worked out with a reciprocal


class CacheSuite(Suite):
    models = named(
        "num_kv_heads heads_per_kv_head head_dim hidden_size",
        {
            "qwen3-30b": (4, 8, 128, 2048),
            "granite-1b": (8, 2, 64, 1024),
            "gpt-oss": (8, 8, 64, 2880),
            "qwen3-next": (2, 8, 256, 2048),
        },
    )
    pool_axes = dict.fromkeys("kv", "block, offset, head, dim") | dict.fromkeys(
        ("k_scale", "v_scale"), "block, offset, head"
    )
    apart: ClassVar[tuple[str, ...]] = ("cache_dtype",)
    later: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Uses of the options that are kept apart, by name. The first has as many as go together."""

    def more_variants(self, scope: Scope, check: str, specs: Sequence[tuple[Any, dict[str, Any]]]) -> Variants:
        yield from super().more_variants(scope, check, specs)
        yield from in_other_caches(scope, check, specs)
        yield from with_later_options(scope, check, specs, self.later)

    def shaping_traits(self, spec: Any) -> set[str]:
        return super().shaping_traits(spec) | {"cache_dtype", "value_dim"}

    def assumes_sensitivity(self, call: Call) -> bool:
        # Jitter would measure only the jumps from one code to the next.
        return call.cancels or bool(call.build.spec.traits()["cache_dtype"])

    def allowed_in_pool(self, call: Call, name: str, want: Tensor, expected: Expected) -> Tensor:
        spec = call.build.spec
        if not spec.traits()["cache_dtype"]:
            return super().allowed_in_pool(call, name, want, expected)
        if name in self.copied:  # they hold no ties
            return want.abs() * _SCALE_ROUNDING + torch.finfo(torch.float32).tiny
        # However small its error, a computed value may cross over to the next code.
        return self.allowed(call, name, Expected({name: want})) + code_steps(spec, name, want.double())

    def poison(self, draw: Draw, call: Call) -> None:
        """A front end only writes, so it must not blend a new row with what the slot held."""
        for pool in call.pools.values():
            put_nan(pool, ...)

    def room_for(self, trait: str, value: Any) -> dict[str, Any]:
        match trait:
            case "value_dim" | "value_size":
                return {OWN_VALUE_DIM: True, "value_dim": value}
            case "num_heads":
                kv_heads = max(1, value // 8)
                return {"num_kv_heads": kv_heads, "heads_per_kv_head": value // kv_heads}
            case "num_kv_heads":
                return {"heads_per_kv_head": 1}
            case "heads_per_kv_head":
                return {"num_kv_heads": 1}
        return {}

    def entry_elements(self, spec: Any) -> int:
        return math.prod(spec.traits()[name] for name in ("block_size", "num_kv_heads", "head_dim"))

    def lay_out_pool(self, call: Call, device: Any) -> tuple[Tensors, list[Guarded]] | None:
        k, layout = call.pools["k"], call.build.spec.traits()["cache_layout"]
        blocks, size, heads, dim = shape = (call.first_block + len(k), *k.shape[1:])
        v_shape = (*shape[:3], call.pools["v"].shape[3])
        if layout == "strided":
            dim = max(dim, v_shape[3])
            # As engines do: K and V share each block, here in different orders and with room to spare.
            v_offset = size * heads * (dim + 8)
            k_strides, v_strides = (2 * v_offset, heads * (dim + 8), dim + 8, 1), (2 * v_offset, dim, size * dim, 1)
            both = Guarded("the cache", k.dtype, device, blocks * 2 * v_offset)
        elif layout == "stacked":
            v_offset = math.prod(shape)
            k_strides = v_strides = (size * heads * dim, heads * dim, dim, 1)
            both = Guarded("the cache", k.dtype, device, 2 * v_offset)
        else:
            return None
        pools = {"k": both.view(shape, k_strides), "v": both.view(v_shape, v_strides, v_offset)}
        if "k_scale" not in call.pools:
            return pools, [both]
        # K's are token-major with gaps, and V's follow them in each block, head by head.
        count = size * heads
        scales = Guarded("the cache's scales", torch.float32, device, blocks * 3 * count)
        pools["k_scale"] = scales.view(shape[:3], (3 * count, 2 * heads, 2))
        pools["v_scale"] = scales.view(shape[:3], (3 * count, 1, size), 2 * count)
        return pools, [both, scales]


def pick_attention(pick: Picker, head_dim: int | None = None, **options: Any) -> hal.AttentionSpec:
    kv_heads, group = first(
        (kv_heads, group)
        for kv_heads in pick.sizes("num_kv_heads", 2)
        for group in pick.sizes("heads_per_kv_head", 3)
        if pick.space.admits("num_heads", kv_heads * group)
    )
    # The generic checks wish for a small value_dim, and mean the delta net's.
    value_pick = pick if OWN_VALUE_DIM in pick.wishes else Picker(pick.space, {}, pick.rng)
    return hal.AttentionSpec(
        num_heads=kv_heads * group,
        num_kv_heads=kv_heads,
        head_dim=head_dim or pick.size("head_dim", 32),
        block_size=pick.size("block_size", pick.space.target.block_size),
        dtype=pick.option("dtype"),
        cache_layout=pick.option("cache_layout", pick.space.target.cache_layout),
        cache_dtype=pick.option("cache_dtype"),
        value_dim=value_pick.option("value_dim"),
        **options,
    )


@check(CACHED, each("cache_layout", **SMALL))
def unstored_rows(draw: Draw) -> Calls:
    """A slot of -1 between live ones writes nothing."""
    for call in draw.calls(5, "slot -1 in the first and third rows"):
        assert call.sequences
        call.sequences.unstored_rows = [0, 2][: (call.tokens + 1) // 2]
        if draw.sample.stored:
            call.ignored_rows = list(range(call.tokens))  # their keys are missing
        yield call


@check(CACHED, in_each_cache)
def cache_codes(draw: Draw) -> Calls:
    """An 8-bit cache, with ordinary rows, rows beyond the range of fp8, zeros and rows that are subnormal in fp8."""
    yield from draw.calls(9)
    yield draw.call(40)
    call = draw.call(4, "rows times 12, 0 and 2^-12")
    for name in draw.sample.stored or ("x",):
        for row, factor in zip(call.inputs[name], (12, 0, 2**-12), strict=False):
            row.mul_(factor)
    if draw.sample.stored:
        clear_ties(draw.spec, call.inputs)
    yield call
