"""What each kernel claims. None has passed conformance on a GPU, so none claims to be proven."""

import hal
from hal.vendor import Limit, Offer, all_options, one_of

from . import _latent_ops, _ops

_IN_REGISTERS = "a row stays in registers"
_EXPERT_COUNT = Limit(maximum=4096, note=_IN_REGISTERS)
# 128 * 127 times this is below 2^31. It also keeps every grid's second axis in range.
_SUMMED_SIZE = Limit(maximum=131072, note="int8 products are summed in int32")
_HEADS = Limit(maximum=16384, note="heads are a grid axis")
_HEAD_SIZE = Limit(maximum=256, note="a tile holds whole heads")
_RECURRENT_HEADS = Limit(maximum=4096, note="offsets within a chunk have 32 bits")
_CONV_SIZE = Limit(maximum=17, note="the convolution's state fits one tile")
_PAGED_HEAD_SIZE = Limit(maximum=512, note="a tile holds whole heads")
_FEW_TOKENS = (1, 4)  # where the low-latency expert path ends, which depends on experts per choice


def _activations(capability: int) -> Limit:
    if capability >= 89:
        return one_of(None, "fp8", note="there is no kernel for int8 in runs")
    return one_of(None, note="fp8 needs sm_89 or later; without it, the weights still run natively")


def offers(capability: int) -> list[Offer]:
    inputs = {"activations": _activations(capability)}
    experts = {"num_experts": _EXPERT_COUNT, "hidden_size": _SUMMED_SIZE, "intermediate_size": _SUMMED_SIZE}
    experts["top_k"] = Limit(maximum=1024, note="a chunk of 16 tokens has to fit the sort")
    paged = {"head_dim": _PAGED_HEAD_SIZE, "value_size": _PAGED_HEAD_SIZE, "num_heads": _HEADS}
    attention = all_options(hal.AttentionSpec, revision=2) | paged
    attention["index_span"] = Limit(maximum=1024, note="the chosen keys are counted in 32 bits")
    moe = all_options(hal.MoESpec, revision=2) | experts | inputs
    moe |= {"shared_size": _SUMMED_SIZE, "shared_activations": inputs["activations"]}
    moe["expert_parallel"] = one_of(False, note="the composed kernel runs the exchange around the Triton experts")
    qkv = all_options(hal.QKVSpec, revision=2) | paged | {"projected": one_of(True), "output_gate": one_of(False)}
    norm = all_options(hal.NormSpec, revision=2) | {"size": Limit(maximum=32768, note=_IN_REGISTERS)}
    delta_net = all_options(hal.DeltaNetSpec, revision=2) | {"key_dim": _HEAD_SIZE, "value_dim": _HEAD_SIZE}
    delta_net |= {"num_value_heads": _RECURRENT_HEADS, "conv_size": _CONV_SIZE}
    mamba = all_options(hal.Mamba2Spec, revision=2) | {"state_size": _HEAD_SIZE, "head_dim": _HEAD_SIZE}
    mamba |= {"num_heads": _RECURRENT_HEADS, "conv_size": _CONV_SIZE}
    cublas = {"dtype": one_of("bfloat16", "float16"), "has_bias": one_of(False, True)}
    router = all_options(hal.RouterSpec) | {"num_experts": _EXPERT_COUNT}
    linear = all_options(hal.LinearSpec, revision=2) | inputs | {"in_features": _SUMMED_SIZE}
    experts = all_options(hal.ExpertsSpec, revision=2) | experts | inputs
    return [
        _ops.Router.declare("triton", router, graph="any", batch_invariant=True),
        _ops.Experts.declare("triton", experts, graph="any", switches=_FEW_TOKENS),
        _ops.MoE.declare("triton", moe, graph="any", switches=_FEW_TOKENS),
        _ops.CublasLinear.declare("cublas", cublas, graph="any"),
        _ops.Linear.declare("triton", linear, graph="any", switches=(16,)),
        _ops.Norm.declare("triton", norm, graph="any", batch_invariant=True),
        _ops.Attention.declare("triton", attention, graph="any"),
        _ops.Merge.declare("triton", all_options(hal.MergeSpec), graph="any", batch_invariant=True),
        _ops.QKV.declare("triton", qkv, graph="any", batch_invariant=True),
        _ops.DeltaNet.declare("triton", delta_net, graph="any"),
        _ops.Mamba2.declare("triton", mamba, graph="any"),
        *_latent_offers(),
    ]


def _latent_offers() -> list[Offer]:
    whole = "a tile holds it whole"
    row = {"latent_dim": Limit(maximum=512, note=whole), "rotary_dim": Limit(maximum=128, note=whole)}
    row |= {"head_dim": _HEAD_SIZE, "num_heads": Limit(maximum=4096, note="offsets within a tile have 32 bits")}
    attention = all_options(hal.LatentAttentionSpec, revision=2) | row | {"value_dim": _HEAD_SIZE}
    qkv = all_options(hal.LatentQKVSpec, revision=2) | row | {"projected": one_of(True), "deinterleaved": one_of(False)}
    indexer = all_options(hal.IndexerSpec, revision=2) | {"head_dim": _HEAD_SIZE}
    indexer |= {"num_heads": Limit(maximum=128, note=whole), "group_size": Limit(maximum=128, note=whole)}
    pooling = all_options(hal.PoolingSpec, revision=2) | {"head_dim": Limit(maximum=2048, note=_IN_REGISTERS)}
    streams = all_options(hal.HyperConnectionSpec, revision=2) | {"num_streams": Limit(maximum=4, note=whole)}
    return [
        _latent_ops.LatentAttention.declare("triton", attention, graph="any"),
        _latent_ops.LatentQKV.declare("triton", qkv, graph="any", batch_invariant=True),
        _latent_ops.Indexer.declare("triton", indexer, graph="any"),
        _latent_ops.Pooling.declare("triton", pooling, graph="any"),
        _latent_ops.HyperConnection.declare("triton", streams | {"hidden_size": _SUMMED_SIZE}, graph="any"),
    ]
