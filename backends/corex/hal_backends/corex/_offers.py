"""What the kernels take, best first."""

import hal
from hal.vendor import ANY, Limit, Offer, all_options, one_of
from hal_backends._adapter_kit import limits as shared
from hal_backends._adapter_kit import mla
from hal_backends._adapter_kit.limits import ACTIVATIONS, EITHER, FLOAT, HALF
from hal_backends.corex import _attention, _deltanet, _experts, _int4, _latent, _layers, _moe

CHIPS = ("ivcore11", "ivcore30")
GAPS = {
    "latent_qkv": "ixformer's latent RoPE copies the key to every head, which only an expanded prompt needs",
    "indexer": "the cache layout of ixformer's indexer ops is not public",
    "mlp": "no fused MLP of ixformer is known, so the experts kernel runs it",
    "merge": "no attention kernel here returns a log-sum-exp, so ixformer's merge is not mapped",
    "pooled_attention": "ixformer's sparse attention is not known to return the log-sum-exp that joins the two parts",
} | {op: f"no {op} op of ixformer is mapped" for op in ("mamba2", "pooling", "hyper_connection")}


def for_chip(chip: str) -> list[Offer]:
    overlap = all_options(hal.MoESpec) | {"has_shared": one_of(True), "expert_parallel": one_of(False)}
    delta = {"dtype": HALF, "state_dtype": one_of("float32", "bfloat16")}
    blocks = {"block_size": Limit(multiple_of=16)}
    return [
        *_routers(),
        *_experts_of(chip),
        _moe.OverlappedMoE.declare("shared_on_side_stream", overlap, graph="any"),
        _layers.Linear.declare("linear", {"dtype": HALF, "has_bias": EITHER}, graph="any"),
        _layers.RmsNorm.declare("rms_norm", shared.NORM_OPTIONS | {"dtype": FLOAT}, graph="any"),
        *_attention_ops(),
        _latent.PagedLatent.declare("paged_mla", mla.DENSE_LIMITS | blocks, graph="any", switches=[mla.SWITCH]),
        _latent.SparseLatent.declare("sparse_mla", mla.SPARSE_LIMITS | blocks, graph="any"),
        _deltanet.DeltaRule.declare("chunk_and_recurrent", delta, graph="decode"),
    ]


def _routers() -> list[Offer]:
    common = {"renormalize": EITHER, "scale": ANY}
    grouped = common | {
        "scoring": one_of("softmax", "sigmoid"),
        "grouped": EITHER,
        "has_selection_bias": EITHER,
    }
    return [
        _moe.TopkSoftmax.declare("topk_softmax", common, graph="any"),
        _moe.GroupedTopk.declare("grouped_topk", grouped, graph="any"),
    ]


def _experts_of(chip: str) -> list[Offer]:
    half = ACTIVATIONS | {"dtype": HALF, "has_bias": EITHER, "has_expert_map": EITHER}
    int8 = {"dtype": HALF, "quant": one_of("w8a8"), "smooth": EITHER, "has_expert_map": EITHER} | _multiples(64)
    int4 = half | _multiples(128) | {"quant": one_of("int4"), "group_size": one_of(32, 64, 128), "zero_point": EITHER}
    int4["activations"] = one_of(None, note="the int8 matmul for int4 has one scale for a whole row of inputs")
    offers = [
        _experts.CapturableHalfExperts.declare("gemm_and_gemv", half, graph="any"),
        _experts.HalfExperts.declare("gemm", half),
        _experts.AlignedBlockExperts.declare("aligned_blocks", half),
        _experts.CapturableInt8Experts.declare("gemm_and_gemv_w8a8", int8, graph="any"),
        _experts.Int8Experts.declare("gemm_w8a8", int8),
        _int4.CapturableInt4Experts.declare("gemm_and_gemv_w4a16", int4, graph="any"),
        _int4.Int4Experts.declare("gemm_w4a16", int4),
    ]
    if chip == "ivcore30":
        layout = {"dtype": one_of("bfloat16"), "has_expert_map": EITHER} | _multiples(32)
        offers.insert(0, _experts.GroupLayoutExperts.declare("group_layout", layout, graph="any"))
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
        _attention.SinkAttention.declare(
            "varlen_and_kvcache", attention | {"has_sinks": one_of(True)}, graph="decode", finite_slots="sequence"
        ),
        _attention.VarlenAttention.declare(
            "varlen", attention | {"head_dim": one_of(512)}, graph="decode", finite_slots="sequence"
        ),
    ]
