"""What each chip's kernels take, best first."""

from typing import Any

from hal.vendor import ANY, Limit, Offer, TorchLinear, one_of
from hal_backends._adapter_kit import limits as shared
from hal_backends._adapter_kit.limits import ACTIVATIONS, EITHER, FLOAT, HALF
from hal_backends.ascend import _attention, _deltanet, _experts, _latent, _layers, _quantised_experts, _router, _sparse

_WIDTH = Limit(maximum=65535)
_GROUPED_MATMUL = {
    "num_local_experts": Limit(maximum=1024),
    "hidden_size": _WIDTH,
    "intermediate_size": Limit(maximum=32767),
    "has_expert_map": EITHER,
}
_FLOAT_EXPERTS = _GROUPED_MATMUL | ACTIVATIONS | {"has_bias": EITHER}
_W8A8 = {"dtype": HALF, "quant": one_of("w8a8"), "smooth": EITHER}
_TORCH_ANGLES = {"projected": one_of(True), "cache_layout": one_of("strided")} | shared.QK_NORMS | shared.ANY_ROPE
_SPLIT_CACHE = {"dtype": HALF, "cache_layout": one_of("split"), "latent_dim": one_of(512), "rotary_dim": one_of(64)}
_PAGES = Limit(multiple_of=16, maximum=1024)


def for_chip(chip: str) -> list[Offer]:
    if chip == "310p":
        return _for_310p()
    offers = [*_routers(), *_experts_of(chip), *_dense(FLOAT, _layers.RmsNorm, ANY)]
    if chip != "950":  # nothing shows that it casts int8 back from the tiled format, as `weights` needs
        offers.append(_int8_linear())
    return [*offers, *_attention_ops(), *_latent_ops(), *_sparse_ops(chip), *_delta_rules()]


def _for_310p() -> list[Offer]:
    dtypes, row = one_of("float16", "float32"), Limit(minimum=16, note="the norm takes 32 bytes or more")
    experts = _FLOAT_EXPERTS | _multiples(16) | {"dtype": one_of("float16")}
    int8 = experts | _multiples(32) | {"quant": one_of("w8a8"), "has_bias": one_of(False)}
    rotary = _TORCH_ANGLES | {"dtype": dtypes, "head_dim": row, "rope": one_of(None, "half")}
    return [
        _experts.ArgsortExperts.declare("argsort", experts, graph="any"),
        _quantised_experts.ArgsortInt8Experts.declare("argsort_w8a8", int8, graph="any"),
        *_dense(dtypes, _layers.NarrowRmsNorm, row),
        _attention.ApplyRotaryQKV.declare("apply_rotary", rotary | {"rotary_dim": one_of(64, 128)}, graph="any"),
    ]


def _multiples(step: int) -> dict[str, Limit]:
    return {
        "hidden_size": Limit(multiple_of=step, maximum=65535),
        "intermediate_size": Limit(multiple_of=step, maximum=32767),
    }


def _routers() -> list[Offer]:
    common = {"renormalize": EITHER, "scale": ANY, "top_k": Limit(maximum=1024)}
    general = common | {
        "scoring": one_of("softmax", "sigmoid", note="torch_npu documents no other score"),
        "hashed": one_of(False, note="hashed routing is two gathers, which need no kernel"),
        "grouped": EITHER,
        "has_selection_bias": EITHER,
        # Together these keep the experts within 2048 once each group is rounded up to 32.
        "num_experts": Limit(maximum=1024),
        "num_groups": Limit(maximum=32),
        "experts_per_group": Limit(minimum=3),
    }
    return [
        _router.SoftmaxGating.declare("gating_softmax", common, graph="any"),
        _router.Gating.declare("gating_top_k", general, graph="any"),
    ]


def _experts_of(chip: str) -> list[Offer]:
    offers = [_experts.RoutingV2Experts.declare("routing_v2", _FLOAT_EXPERTS | {"dtype": FLOAT}, graph="any")]
    if chip == "950":
        offers += _small_float_experts()
    else:
        int8 = _GROUPED_MATMUL | _multiples(32) | _W8A8 | {"intermediate_size": Limit(multiple_of=64, maximum=10496)}
        offers.append(_quantised_experts.Int8Experts.declare("routing_v2_w8a8", int8, graph="any"))
    int4 = _FLOAT_EXPERTS | _multiples(128)
    int4 |= {
        "dtype": HALF,
        "quant": one_of("int4"),
        "group_size": one_of(32, 64, 128),
        "zero_point": EITHER if chip == "950" else one_of(False, note="only 950 takes one for each group"),
        "activations": one_of(None, note="the op's int8 rows have one scale each, and not one for each run of 32"),
    }
    offers.append(_quantised_experts.Int4Experts.declare("routing_v2_int4", int4, graph="any"))
    if chip == "a2":
        v1 = _FLOAT_EXPERTS | {
            "dtype": FLOAT,
            # Together these keep the pairs below 2^24.
            "max_tokens": Limit(minimum=1, maximum=1 << 18, note="active_num is fixed at max_tokens"),
            "top_k": Limit(maximum=32),
        }
        offers.append(_experts.RoutingV1Experts.declare("routing_v1", v1, graph="any"))
    return offers


def _small_float_experts() -> list[Offer]:
    blocks = _GROUPED_MATMUL | ACTIVATIONS | _multiples(128)
    blocks |= {"dtype": HALF, "quant": one_of("fp8"), "activations": one_of("fp8")}
    rows = _FLOAT_EXPERTS | _multiples(32)
    rows |= {
        "dtype": one_of("bfloat16", note="scales take this dtype, and are too small for float16"),
        "quant": one_of("fp8_row", "fp8_tensor"),
    }
    mxfp4 = _FLOAT_EXPERTS | _multiples(64) | {"dtype": HALF, "quant": one_of("mxfp4")}
    return [
        _quantised_experts.BlockFp8Experts.declare("routing_v2_fp8", blocks, graph="any"),
        _quantised_experts.RowFp8Experts.declare("routing_v2_fp8_row", rows, graph="any"),
        _quantised_experts.Mxfp4Experts.declare("routing_v2_mxfp4", mxfp4, graph="any"),
    ]


def _dense(dtypes: Limit, norm: type[_layers.RmsNorm], size: Limit) -> list[Offer]:
    rows = {"dtype": dtypes, "size": size}
    return [
        _layers.AddRmsNorm.declare("add_rms_norm", rows, graph="any"),
        norm.declare("rms_norm", shared.NORM_OPTIONS | rows, graph="any"),
        TorchLinear.declare("torch_matmul", {"dtype": dtypes, "has_bias": EITHER}, graph="any"),
    ]


def _int8_linear() -> Offer:
    limits = _W8A8 | {
        "has_bias": EITHER,
        "in_features": Limit(multiple_of=16, maximum=65535),
        "out_features": Limit(multiple_of=32, maximum=65535),
    }
    return _layers.Int8Linear.declare("matmul_w8a8", limits, graph="any")


def _attention_ops() -> list[Offer]:
    token_major = one_of("token_major", "stacked")
    mrope = shared.QK_NORMS | shared.ANY_ROPE
    mrope |= {
        "dtype": FLOAT,
        "projected": one_of(True),
        "cache_layout": token_major,
        "rope": one_of("half", "adjacent"),
        "head_dim": Limit(multiple_of=32),
        "rotary_dim": Limit(multiple_of=32),
        "max_position": shared.TABLE_POSITIONS,
        "sections": one_of("16/24/24", "24/20/20", "8/12/12"),
    }
    rotary_mul = _TORCH_ANGLES | {"dtype": FLOAT, "rotary_dim": Limit(maximum=894)}
    attention = {
        "dtype": HALF,
        "cache_layout": token_major,
        "num_heads": Limit(maximum=256),
        "heads_per_kv_head": Limit(maximum=64),
        "head_dim": one_of(64, 128, 192, 256, note="the trial finds out which of these the installed CANN has"),
        "block_size": Limit(multiple_of=128, maximum=512),
        "causal": EITHER,
        "window": ANY,
    }
    return [
        _attention.MropeQKV.declare("mrope", mrope, graph="any"),
        _attention.RotaryMulQKV.declare("rotary_mul", rotary_mul, graph="any"),
        _attention.FusedAttention.declare(
            "fused_infer_attention", attention, graph="decode", host_lengths=True, finite_slots="sequence"
        ),
    ]


def _latent_ops() -> list[Offer]:
    front_end = _SPLIT_CACHE | {
        "block_size": Limit(multiple_of=16),
        "projected": one_of(True),
        "bare": EITHER,
        "rope_scaling": shared.ANY_SCALING,
        "deinterleaved": one_of(True, note="the ops reorder as they rotate; None leaves it to the backend"),
    }
    absorbed = _SPLIT_CACHE | {"num_heads": Limit(maximum=128), "block_size": one_of(16, 128), "bare": EITHER}
    expanded = absorbed | {"dtype": one_of("bfloat16"), "bare": one_of(False)}
    expanded |= dict.fromkeys(("head_dim", "value_dim"), one_of(128))
    claims: dict[str, Any] = {"graph": "decode", "host_lengths": True, "switches": [_latent.MAX_ABSORBED_QUERIES]}
    return [
        _latent.FusedLatentQKV.declare("kv_rmsnorm_rope_cache", front_end, graph="any"),
        _latent.ExpandedAttention.declare("fused_infer_expanded", expanded, **claims),
        _latent.AbsorbedAttention.declare("fused_infer_absorbed", absorbed, **claims),
    ]


def _sparse_ops(chip: str) -> list[Offer]:
    attention = _SPLIT_CACHE | {
        "num_heads": Limit(maximum=128),
        "block_size": _PAGES,
        "bare": EITHER,
        "top_k": Limit(minimum=1),
    }
    indexer = {
        "dtype": HALF,
        "num_heads": one_of(8, 16, 24, 32, 64) if chip == "950" else Limit(maximum=64),
        "head_dim": one_of(128),
        "top_k": Limit(maximum=2048),
        "block_size": _PAGES,
    }
    return [
        # The manual does not promise that keys which were not chosen stay unread.
        _sparse.SparseAttention.declare("sparse_flash_attention", attention, graph="any", finite_slots="sequence"),
        _sparse.LightningIndexer.declare("lightning_indexer", indexer, graph="any"),
    ]


def _delta_rules() -> list[Offer]:
    def limits(heads: int, size: int) -> dict[str, Limit]:
        return {
            "dtype": one_of("bfloat16"),
            "state_dtype": one_of("bfloat16", note="the ops take no other state"),
            **dict.fromkeys(("num_key_heads", "num_value_heads"), Limit(maximum=heads)),
            **dict.fromkeys(("key_dim", "value_dim"), Limit(maximum=size)),
        }

    return [
        _deltanet.ChunkedDeltaNet.declare("chunk_and_recurrent", limits(64, 128), graph="decode"),
        _deltanet.RecurrentDeltaNet.declare("recurrent", limits(256, 512), graph="decode"),
    ]
