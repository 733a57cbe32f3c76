"""What each stack's kernels take, best first."""

from hal.vendor import ANY, Limit, Offer, TorchLinear, one_of
from hal_backends._adapter_kit import limits as shared
from hal_backends._adapter_kit import mla
from hal_backends._adapter_kit.limits import EITHER, FLOAT, HALF
from hal_backends.biren import _assumptions, _attention, _front_end, _latent, _norm, _routers

_ON_NEITHER = ("latent_qkv", "indexer", "mamba2", "mlp", "merge", "pooling", "pooled_attention", "hyper_connection")
GAPS_BR1XX = {
    "router": "the shapes and index conventions of torch_br's router results are not public",
    "experts": "the names of torch_br's expert ops are not public",
    "attention": "the names of torch_br's paged attention ops are not public",
    "deltanet": "no delta rule op of torch_br is known",
} | {op: f"no {op} op of torch_br is known" for op in ("latent_attention", *_ON_NEITHER)}
GAPS_BR2XX = {op: f"no {op} op of torch_supa is known" for op in ("experts", "norm", "qkv", "deltanet", *_ON_NEITHER)}

_BFLOAT16 = {"dtype": one_of("bfloat16")}


def for_br1xx() -> list[Offer]:
    front_end = _BFLOAT16 | _assumptions.LIMITS
    front_end |= {
        "qk_norm": one_of("per_head"),
        "qk_norm_offset": ANY,
        "rope_scaling": shared.ANY_SCALING,
        "max_position": shared.TABLE_POSITIONS,
        "last_sections_equal": one_of(True, note="M-RoPE takes three sections, and one number for the last two"),
    }
    projecting = front_end | {"has_bias": EITHER, "quant": one_of(None, "w8a16")}
    return [
        _front_end.PrefixAttention.declare("prefix_attn", projecting, graph="any", switches=[_front_end.SWITCH]),
        _front_end.RopeStore.declare("rope_kvstore", front_end | {"projected": one_of(True)}, graph="any"),
        _norm.InferenceNorm.declare("rmsnorm_infer", _BFLOAT16 | shared.NORM_OPTIONS, graph="any"),
        _norm.TrainingNorm.declare("rmsnorm", _BFLOAT16 | shared.NORM_OPTIONS, graph="any"),
        _linear(one_of("bfloat16", "float32")),
    ]


def for_br2xx() -> list[Offer]:
    attention = {
        "dtype": HALF,
        "cache_layout": one_of("token_major", "stacked"),
        "block_size": one_of(128),
        "head_dim": Limit(multiple_of=8, maximum=256),
        "causal": EITHER,
        "window": ANY,
    }
    dense = mla.DENSE_LIMITS | {"block_size": Limit(multiple_of=_latent.PAGE)}
    sparse = mla.SPARSE_LIMITS | {"num_heads": Limit(maximum=128, note="FlashMLA takes 64 or 128")}
    return [
        *_routers_of_br2xx(),
        _attention.PagedAttention.declare("suattention", attention, graph="decode", finite_slots="sequence"),
        _latent.FlashMla.declare("flash_mla", dense, graph="any", switches=[mla.SWITCH]),
        _latent.SparseFlashMla.declare("flash_mla_sparse", sparse, graph="any"),
        _linear(FLOAT),
    ]


def _routers_of_br2xx() -> list[Offer]:
    common = {"renormalize": EITHER, "scale": ANY, "has_selection_bias": EITHER}
    softplus = common | {
        "scoring": one_of("sqrt_softplus"),
        "hashed": EITHER,
        "num_experts": one_of(1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 320, 384, 448, 512, 576),
    }
    grouped = common | {
        "scoring": one_of("softmax", "sigmoid"),
        "grouped": one_of(True),
        "has_selection_bias": one_of(True, note="the op rates a group by its best two scores"),
        "experts_per_group": Limit(minimum=2),
        "num_groups": Limit(maximum=8, note="the op's path for few experts has 8 warps, one for each group"),
        "top_k": Limit(maximum=32),
    }
    return [
        _routers.TopkSoftmax.declare("topk_softmax", common, graph="any"),
        _routers.TopkSigmoid.declare("topk_sigmoid", common | {"scoring": one_of("sigmoid")}, graph="any"),
        _routers.TopkSoftplusSqrt.declare("topk_softplus_sqrt", softplus, graph="any"),
        _routers.GroupedTopk.declare("grouped_topk", grouped, graph="any"),
    ]


def _linear(dtypes: Limit) -> Offer:
    return TorchLinear.declare("torch_matmul", {"dtype": dtypes, "has_bias": EITHER}, graph="any")
