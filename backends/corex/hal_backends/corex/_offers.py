"""What the kernels take, best first."""

import hal
from hal.vendor import ANY, Limit, Offer, all_options, one_of
from hal_backends._adapter_kit import limits as shared
from hal_backends._adapter_kit.limits import ACTIVATIONS, EITHER, FLOAT, HALF
from hal_backends.corex import _attention, _deltanet, _experts, _layers, _moe

CHIPS = ("ivcore11", "ivcore30")


def for_chip(chip: str) -> list[Offer]:
    overlap = all_options(hal.MoESpec) | {"has_shared": one_of(True), "expert_parallel": one_of(False)}
    delta = {"dtype": HALF, "state_dtype": one_of("bfloat16", note="no other state is known to work")}
    return [
        *_routers(),
        *_experts_of(chip),
        _moe.OverlappedMoE.declare("shared_on_side_stream", overlap, graph="any"),
        _layers.Linear.declare("linear", {"dtype": HALF, "has_bias": EITHER}, graph="any"),
        _layers.RmsNorm.declare("rms_norm", shared.NORM_OPTIONS | {"dtype": FLOAT}, graph="any"),
        *_attention_ops(),
        _deltanet.DeltaRule.declare("chunk_and_recurrent", delta, graph="decode"),
    ]


def _routers() -> list[Offer]:
    common = {"renormalize": EITHER, "scale": ANY}
    grouped = common | {
        "scoring": one_of("softmax", "sigmoid"),
        "grouped": EITHER,
        "has_selection_bias": one_of(False, note="the op would round the bias to 16 bits"),
    }
    return [
        _moe.TopkSoftmax.declare("topk_softmax", common, graph="any"),
        _moe.GroupedTopk.declare("grouped_topk", grouped, graph="any"),
    ]


def _experts_of(chip: str) -> list[Offer]:
    half = ACTIVATIONS | {"dtype": HALF, "has_bias": EITHER, "has_expert_map": EITHER}
    int8 = {"dtype": HALF, "quant": one_of("w8a8"), "smooth": EITHER, "has_expert_map": EITHER} | _multiples(64)
    offers = [
        _experts.CapturableHalfExperts.declare("gemm_and_gemv", half, graph="any"),
        _experts.HalfExperts.declare("gemm", half),
        _experts.CapturableInt8Experts.declare("gemm_and_gemv_w8a8", int8, graph="any"),
        _experts.Int8Experts.declare("gemm_w8a8", int8),
    ]
    if chip == "ivcore30":
        parallel = {"dtype": one_of("bfloat16"), "has_expert_map": one_of(True)} | _multiples(32)
        offers.insert(0, _experts.GroupLayoutExperts.declare("group_layout", parallel, graph="any"))
    return offers


def _multiples(size: int) -> dict[str, Limit]:
    return dict.fromkeys(("hidden_size", "intermediate_size"), Limit(multiple_of=size))


def _attention_ops() -> list[Offer]:
    cache = {
        "dtype": HALF,
        "cache_layout": one_of("head_major"),
        "head_dim": one_of(64, 96, 128, 160, 192, 256),
        "block_size": one_of(16, 32, 64, 128, 256),
    }
    any_rope = cache | shared.QK_NORMS | shared.ANY_ROPE | {"projected": one_of(True)}
    whole_heads = any_rope | {
        "rope": one_of("half", "adjacent"),
        "partial_rotary": one_of(False, note="the op is only known to rotate whole heads"),
        "mrope": one_of(None, note="ixformer has no M-RoPE op"),
        "max_position": shared.TABLE_POSITIONS,
    }
    paired_norm = whole_heads | {"qk_norm": one_of("per_head"), "head_dim": one_of(64, 128, 192, 256)}
    attention = cache | {"causal": EITHER, "window": ANY, "softcap": ANY}
    return [
        _attention.PairedNormQKV.declare("norm_qk_rope_store", paired_norm, graph="any"),
        _attention.RopeQKV.declare("norm_rope_store", whole_heads, graph="any"),
        _attention.TorchRopeQKV.declare("norm_store", any_rope, graph="any"),
        _attention.PagedAttention.declare("varlen_and_paged", attention, graph="decode", finite_slots="sequence"),
    ]
