"""The C structs that describe a built op to the kernels, field for field as in csrc/."""

from __future__ import annotations

from ctypes import Structure, c_double, c_int64, c_void_p
from typing import Any

# For what tensors hold as bytes. The other dtypes are in DTYPE_CODES.
BYTE_CODES = {"e4m3": 4, "e2m1": 5, "uint4": 6, "e8m0": 7, "uint8": 8}
SCORING_CODES = {"softmax": 0, "sigmoid": 1, "sqrt_softplus": 2}
ACTIVATION_CODES = {"silu": 0, "gelu": 1, "gelu_tanh": 2, "relu2": 3, "gpt_oss": 4, "situ": 5}


def _each(kind: type, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Stack(Structure):
    _fields_ = (*_each(c_void_p, "data"), *_each(c_int64, "dtype row_stride matrix_stride"))


class Matrix(Structure):
    _fields_ = (
        *_each(Stack, "codes scales zeros"),
        *_each(c_void_p, "row_scale bias smooth"),
        *_each(c_int64, "quantize_input rows columns group_rows group_columns"),
    )


class Router(Structure):
    _fields_ = (
        *_each(c_void_p, "selection_bias token_table"),
        *_each(c_int64, "experts top_k scoring renormalize groups top_groups vocabulary"),
        *_each(c_double, "scale"),
    )


class Experts(Structure):
    _fields_ = (
        *_each(Matrix, "w13 w2"),
        *_each(c_void_p, "expert_map"),
        *_each(c_int64, "experts local_experts top_k activation weight_input"),
        *_each(c_double, "limit alpha gate_cap up_cap"),
    )


class Layer(Structure):
    _fields_ = (
        *_each(Experts, "routed shared"),
        *_each(Matrix, "logits shared_gate"),
        *_each(Router, "router"),
        *_each(c_int64, "dtype"),
    )


class Norm(Structure):
    _fields_ = (
        *_each(c_void_p, "weight"),
        *_each(c_int64, "dtype size groups gate_first gate_is_sigmoid"),
        *_each(c_double, "eps offset input_scale"),
    )


class Probe(Structure):
    _fields_ = (*_each(c_int64, "streams dtype"),)


class CacheForm(Structure):
    _fields_ = (*_each(c_int64, "dtype stored block_size kv_heads head_dim value_dim"),)


class Attention(Structure):
    _fields_ = (
        *_each(CacheForm, "cache"),
        *_each(c_void_p, "sinks"),
        *_each(c_int64, "heads causal window chunk top_k index_span"),
        *_each(c_double, "scale softcap"),
    )


class QKV(Structure):
    _fields_ = (
        *_each(Matrix, "projection"),
        *_each(CacheForm, "cache"),
        *_each(c_void_p, "q_norm k_norm frequencies axes"),
        *_each(c_int64, "heads across_heads pairs adjacent"),
        *_each(c_int64, "norms_values keys_as_values temperature_period temperature_offset"),
        *_each(c_double, "eps amplitude temperature_strength"),
    )


class Merge(Structure):
    _fields_ = (*_each(c_int64, "dtype heads size"),)


class Recurrent(Structure):
    _fields_ = (
        *_each(c_void_p, "taps conv_bias rates dt_bias skip"),
        *_each(c_int64, "dtype state_dtype key_heads value_heads key_dim value_dim conv_size max_drafts decays"),
        *_each(c_int64, "query_channel key_channel value_channel"),
        *_each(c_double, "decay_bound"),
    )


class Rope(Structure):
    _fields_ = (*_each(c_void_p, "frequencies axes"), *_each(c_int64, "pairs adjacent"), *_each(c_double, "amplitude"))


class RowForm(Structure):
    _fields_ = (*_each(c_int64, "dtype stored block_size pool_ratio"),)


class RowCache(Structure):
    _fields_ = (*_each(RowForm, "form"), *_each(c_int64, "first_size second_size"))


class Latent(Structure):
    _fields_ = (
        *_each(RowForm, "cache"),
        *_each(Matrix, "up"),
        *_each(c_void_p, "sinks"),
        *_each(c_int64, "heads latent_dim rotary_dim head_dim value_dim window top_k"),
        *_each(c_double, "scale"),
    )


class LatentQKV(Structure):
    _fields_ = (
        *_each(RowCache, "cache"),
        *_each(Rope, "rope"),
        *_each(c_void_p, "kv_norm"),
        *_each(c_int64, "heads query_dim query_norm deinterleaved"),
        *_each(c_double, "eps"),
    )


class Indexer(Structure):
    _fields_ = (
        *_each(RowForm, "cache"),
        *_each(c_int64, "heads head_dim top_k group_size local_groups per_head expands num_indices"),
    )


class Pooling(Structure):
    _fields_ = (
        *_each(Rope, "rope"),
        *_each(c_void_p, "bias norm"),
        *_each(c_int64, "dtype head_dim pool_ratio overlap first_rotated ring"),
        *_each(c_double, "eps"),
    )


class HyperConnection(Structure):
    _fields_ = (
        *_each(Matrix, "weight"),
        *_each(c_void_p, "bias scale"),
        *_each(c_int64, "dtype hidden_size streams mixes sinkhorn_steps"),
        *_each(c_double, "eps norm_eps post_scale post_eps"),
    )
