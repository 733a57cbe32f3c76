"""What the ops on a latent cache share."""

from typing import Any

import torch

import hal
from hal_conformance._checks.registry import Check, check, each
from hal_conformance._jobs import Call, Tensors
from hal_conformance._picker import Picker
from hal_conformance._suite import named
from hal_conformance._worker.memory import Guarded
from hal_conformance.ops._cache import CacheSuite, unstored_rows

LATENT_CACHED: list[Check] = []
SIZES = "num_heads latent_dim rotary_dim head_dim value_dim block_size"
_GAP = 8  # elements between the parts of a strided cache

check(LATENT_CACHED, each("cache_layout"))(unstored_rows)


class LatentCacheSuite(CacheSuite):
    chain = "long chain"
    models = named(
        "num_heads latent_dim rotary_dim head_dim value_dim query_rank hidden_size",
        {
            "deepseek-v3": (128, 512, 64, 128, 128, 1536, 7168),
            "glm-4.7-flash": (20, 512, 64, 192, 256, 768, 2048),
            "mistral-4": (32, 256, 64, 64, 128, 1024, 4096),
        },
    )
    pool_axes = dict.fromkeys(("latent", "rotary"), "block, row, dim") | dict.fromkeys(
        ("latent_scale", "rotary_scale"), "block, row"
    )

    def shaping_traits(self, spec: Any) -> set[str]:
        return super().shaping_traits(spec) | {"bare", "has_rotary"}

    def room_for(self, trait: str, value: Any) -> dict[str, Any]:
        if trait in ("head_dim", "value_dim"):
            return {"bare": False}
        return {"has_rotary": bool(value)} if trait == "rotary_dim" else {}

    def entry_elements(self, spec: Any) -> int:
        traits = spec.traits()
        return traits["block_size"] * (traits["latent_dim"] + traits["rotary_dim"])

    def lay_out_pool(self, call: Call, device: Any) -> tuple[Tensors, list[Guarded]] | None:
        """Both parts in one buffer, and so are their scales. A strided cache has the rotary part first, and gaps."""
        layout = call.build.spec.traits()["cache_layout"]
        if layout == "split":
            return None
        gap, order = (0, 1) if layout == "joined" else (_GAP, -1)
        pools, guards = {}, []
        for suffix, title in (("", "the cache"), ("_scale", "the cache's scales")):
            names = [part + suffix for part in ("latent", "rotary")[::order] if part + suffix in call.pools]
            if not names:
                continue
            blocks, rows = call.first_block + len(call.pools[names[0]]), call.pools[names[0]].shape[1]
            widths = [call.pools[name][0, 0].numel() + gap for name in names]
            strides = ((rows + bool(gap)) * sum(widths), sum(widths), 1)
            guards.append(Guarded(title, call.pools[names[0]].dtype, torch.device(device), blocks * strides[0]))
            for index, name in enumerate(names):
                shape = (blocks, *call.pools[name].shape[1:])
                pools[name] = guards[-1].view(shape, strides[: len(shape)], sum(widths[:index]))
        return pools, guards


def pick_latent_attention(pick: Picker, **options: Any) -> hal.LatentAttentionSpec:
    if not pick.option("bare"):
        value_dim = pick.size("value_dim", 24) if "value_dim" in pick.space.spec_type.sizes else 8
        options |= {"head_dim": pick.size("head_dim", 16), "value_dim": value_dim}
    return hal.LatentAttentionSpec(
        num_heads=pick.size("num_heads", 3),
        latent_dim=pick.size("latent_dim", 32),
        rotary_dim=pick.size("rotary_dim", 16, lambda size: size % 2 == 0) if pick.option("has_rotary") else 0,
        block_size=pick.size("block_size", pick.space.target.block_size),
        **pick.options("dtype", "cache_layout", "cache_dtype"),
        **options,
    )
