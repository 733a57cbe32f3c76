"""Why an op, or a form of it, has no native kernel. Users see these when they fall back."""

_EVERY_CHIP = {
    "mlp": "it runs on the experts' kernels",
    "pooled_attention": "it runs as two latent attentions and a merge",
    "merge": "npu_attention_update's manual does not cover a part without keys, which may hold NaN",
    "mamba2": "torch_npu has no state-space scan",
    "pooling": "no op of torch_npu is mapped to it",
    "hyper_connection": "the npu_mhc ops are not mapped",
}
_A2_A3 = {"experts": "only 950 multiplies fp8 and fp4"}
_NO_INT8 = "w8a8 needs its tiled weights cast back, which no source shows 950 doing"
_950 = {
    "experts": f"block-scaled fp8 is native as 'fp8+fp8'; MXFP8 and NVFP4 have no product with 16-bit rows; {_NO_INT8}",
    "linear": _NO_INT8,
}
_310P = {
    "router": "the gating ops are not available on 310P",
    "attention": "310P's attention ops need caches in the tiled NZ format, and prefill's arguments are undocumented",
    "deltanet": "the delta rule ops take only bfloat16, which 310P lacks",
    **dict.fromkeys(("latent_attention", "latent_qkv", "indexer"), "its ops are not available on 310P"),
}


def of(chip: str) -> dict[str, str]:
    return _EVERY_CHIP | {"310p": _310P, "950": _950}.get(chip, _A2_A3)
