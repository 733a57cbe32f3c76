"""What each release of the torch-npu wheel has, by its registered schemas and its Python files."""

from __future__ import annotations

# Newest first, each with the CANN release that it is built for.
CANN = {"2.13.0": "9.1.0", "2.10.0.post4": "9.1.0", "2.9.0.post2": "9.0.0", "2.9.0": "8.5.0", "2.8.0": "8.3.RC1"}
VERSIONS = tuple(CANN)

# Types that torch lacks, or lacked, are named by these numbers.
DTYPE_CODES = {
    "int4": 285,
    "hifloat8": 290,
    "float8_e5m2": 291,
    "float8_e4m3fn": 292,
    "float8_e8m0fnu": 293,
    "float4_e2m1fn_x2": 296,
    "float4_e1m2fn_x2": 297,
}

# The keywords that came later than their op, with the first release that has them.
_LATE_KEYWORDS = {
    "npu_dynamic_quant": ("2.9.0.post2", ["quant_mode"]),
    "npu_format_cast": ("2.9.0.post2", ["input_dtype"]),
    "npu_grouped_matmul": ("2.9.0.post2", ["x_dtype", "weight_dtype", "scale_dtype", "per_token_scale_dtype"]),
    "npu_moe_gating_top_k": ("2.13.0", ["input_ids", "tid2eid"]),
    "npu_mrope": ("2.9.0.post2", ["cache_mode"]),
    "npu_rotary_mul": ("2.9.0.post2", ["rotate"]),
    "npu_scatter_pa_kv_cache": ("2.9.0.post2", ["cache_mode"]),
    "npu_sparse_flash_attention": ("2.13.0", ["sinks"]),
}


def since(version: str) -> tuple[str, ...]:
    """That release and the later ones."""
    return VERSIONS[: VERSIONS.index(version) + 1]


def missing_keywords(op: str, version: str) -> list[str]:
    if op == "npu_moe_distribute_dispatch":
        return ["comm_alg"]  # only its second version has it
    first, keywords = _LATE_KEYWORDS.get(op, (version, []))
    return [] if version in since(first) else keywords
