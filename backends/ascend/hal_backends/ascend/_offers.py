"""What each chip's kernels take, best first."""

from hal.vendor import ANY, Limit, Offer, TorchLinear, one_of
from hal_backends._adapter_kit import limits as shared
from hal_backends._adapter_kit.limits import ACTIVATIONS, EITHER, FLOAT, HALF
from hal_backends.ascend import _attention, _deltanet, _experts, _layers, _router

GAPS_310P = {
    "router": "the gating ops are not available on 310P",
    "attention": "310P's attention ops need caches in the tiled NZ format, and prefill's arguments are undocumented",
    "deltanet": "the delta rule ops take only bfloat16, which 310P lacks",
}

_WIDTH = Limit(maximum=65535)
_GROUPED_MATMUL = {
    "num_local_experts": Limit(maximum=1024),
    "hidden_size": _WIDTH,
    "intermediate_size": Limit(maximum=32767),
    "has_expert_map": EITHER,
}
_FLOAT_EXPERTS = _GROUPED_MATMUL | ACTIVATIONS | {"has_bias": EITHER}
_W8A8 = {"dtype": HALF, "quant": one_of("w8a8"), "smooth": EITHER}


def for_training_series(chip: str) -> list[Offer]:
    """A2 and A3."""
    return [*_routers(), *_experts_of(chip), *_dense(FLOAT), _int8_linear(), *_attention_ops(), *_delta_rules()]


def for_310p() -> list[Offer]:
    dtypes = one_of("float16", "float32")
    experts = _FLOAT_EXPERTS | {
        "dtype": one_of("float16"),
        "hidden_size": Limit(multiple_of=16, maximum=65535),
        "intermediate_size": Limit(multiple_of=16, maximum=32767),
        "quant": one_of(None, note="the arguments of 310P's int8 grouped matmul are undocumented"),
    }
    return [_experts.ArgsortExperts.declare("argsort", experts, graph="any"), *_dense(dtypes), _rotary_mul(dtypes)]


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
    int8 = _GROUPED_MATMUL | _W8A8 | {"intermediate_size": Limit(multiple_of=64, maximum=10496)}
    offers = [
        _experts.RoutingV2Experts.declare("routing_v2", _FLOAT_EXPERTS | {"dtype": FLOAT}, graph="any"),
        _experts.Int8Experts.declare("routing_v2_w8a8", int8, graph="any"),
    ]
    if chip == "a2":
        v1 = _FLOAT_EXPERTS | {
            "dtype": FLOAT,
            # Together these keep the pairs below 2^24.
            "max_tokens": Limit(minimum=1, maximum=1 << 18, note="active_num is fixed at max_tokens"),
            "top_k": Limit(maximum=32),
        }
        offers.append(_experts.RoutingV1Experts.declare("routing_v1", v1, graph="any"))
    return offers


def _dense(dtypes: Limit) -> list[Offer]:
    return [
        _layers.AddRmsNorm.declare("add_rms_norm", {"dtype": dtypes}, graph="any"),
        _layers.RmsNorm.declare("rms_norm", shared.NORM_OPTIONS | {"dtype": dtypes}, graph="any"),
        TorchLinear.declare("torch_matmul", {"dtype": dtypes, "has_bias": EITHER}, graph="any"),
    ]


def _int8_linear() -> Offer:
    limits = _W8A8 | {"has_bias": EITHER, "in_features": _WIDTH, "out_features": _WIDTH}
    return _layers.Int8Linear.declare("matmul_w8a8", limits, graph="any")


def _rotary_mul(dtypes: Limit) -> Offer:
    limits = {"dtype": dtypes, "projected": one_of(True), "cache_layout": one_of("strided")}
    limits |= shared.QK_NORMS | shared.ANY_ROPE | {"rotary_dim": Limit(maximum=894)}
    return _attention.RotaryMulQKV.declare("rotary_mul", limits, graph="any")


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
        _rotary_mul(FLOAT),
        _attention.FusedAttention.declare(
            "fused_infer_attention", attention, graph="decode", host_lengths=True, finite_slots="sequence"
        ),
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
