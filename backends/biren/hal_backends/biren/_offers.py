"""What each stack's kernels take, best first."""

from hal.vendor import ANY, Limit, Offer, TorchLinear, one_of
from hal_backends._adapter_kit import limits as shared
from hal_backends._adapter_kit.limits import EITHER, FLOAT, HALF
from hal_backends.biren import _assumptions, _attention, _front_end, _norm

GAPS_BR1XX = {
    "router": "the shapes and index conventions of torch_br's router results are not public",
    "experts": "the names of torch_br's expert ops are not public",
    "attention": "the names of torch_br's paged attention ops are not public",
    "deltanet": "no delta rule op of torch_br is known",
}
GAPS_BR2XX = {op: f"no {op} op of torch_supa is known" for op in ("router", "experts", "norm", "qkv", "deltanet")}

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
    return [
        _attention.PagedAttention.declare("suattention", attention, graph="decode", finite_slots="sequence"),
        _linear(FLOAT),
    ]


def _linear(dtypes: Limit) -> Offer:
    return TorchLinear.declare("torch_matmul", {"dtype": dtypes, "has_bias": EITHER}, graph="any")
