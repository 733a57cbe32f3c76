"""A config in one spelling, with the family's defaults filled in and every field that we use checked."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from hal import InvalidInput
from hal.core.files import brief
from hal.models._families import FAMILIES
from hal.models._family import Family

Size = Annotated[int, Field(ge=1, lt=2**31)]
Number = Annotated[int, Field(ge=0, lt=2**31)]
Factor = Annotated[float, Field(gt=0)]
_MAX_LAYERS = 2048


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False, protected_namespaces=())


class RopeParameters(Fields):
    rope_type: str | None = None
    type: str | None = None
    rope_theta: Factor | None = None
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] | None = None
    factor: Annotated[float, Field(gt=0, lt=2**31)] | None = None
    original_max_position_embeddings: Size | None = None
    attention_factor: Factor | None = None
    mscale: Annotated[float, Field(ge=0)] | None = None
    mscale_all_dim: Annotated[float, Field(ge=0)] | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    truncate: bool = True
    low_freq_factor: Factor = 1.0
    high_freq_factor: Factor = 4.0
    llama_4_scaling_beta: Annotated[float, Field(ge=0)] | None = None
    mrope_section: Annotated[tuple[Number, Number, Number], Field(strict=False)] | None = None
    mrope_interleaved: bool | None = None


class Config(Fields):
    """A field that a family does not read keeps the value here, which turns its feature off."""

    model_type: str
    has_vision_tower: bool
    gaps: list[str]
    """What the config asks for that the family's specs do not follow."""
    notes: list[str]
    dtype: str | None
    quantization_config: dict[str, Any] | None
    auto_map: dict[str, Any] | None
    num_nextn_predict_layers: Number | None

    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Annotated[int, Field(ge=1, le=_MAX_LAYERS)]
    rms_norm_eps: Annotated[float, Field(ge=0)]
    hidden_act: str
    tie_word_embeddings: bool
    embedding_multiplier: Factor = 1.0
    mup_enabled: bool = False
    residual_multiplier: Factor = 1.0
    logits_scaling: Factor = 1.0
    final_logit_softcapping: Factor | None = None
    logit_scale: Factor = 1.0
    lm_head_bias: bool = False
    norm_kind: Literal["rms", "layer", "biased_layer"] = "rms"

    attn_res_block_size: Size | None = None
    hc_mult: Annotated[int, Field(ge=1, le=256)] = 1
    hc_sinkhorn_iters: Annotated[int, Field(ge=1, le=1024)] = 20
    hc_eps: Annotated[float, Field(ge=0)] = 1e-6
    hc_magnitude: Factor = 2.0
    hc_lowrank: Size = 1

    num_attention_heads: Size
    num_key_value_heads: Size | None
    head_dim: Size | None
    attention_bias: bool = False
    mla_use_output_gate: bool = True
    attention_multiplier: Factor | None = None
    num_attention_heads_per_layer: list[Size] | None = None
    gating: bool | str = True
    global_head_dim: Size | None = None
    num_global_key_value_heads: Size | None = None
    attention_k_eq_v: bool = False
    """These three are for layers of full attention alone."""
    value_head_dim: Size | None = None
    attention_value_scale: Factor | None = None
    attention_chunk_size: Size | None = None
    attn_temperature_tuning: bool | int = False
    floor_scale: Size = 1
    attn_scale: Annotated[float, Field(ge=0)] = 0.0
    use_qk_norm: bool = True
    clip_qkv: float | None = None
    layer_types: list[str] | None = None
    use_sliding_window: bool = True
    sliding_window: Number | None = None
    max_window_layers: Number = 0

    max_position_embeddings: Size
    original_max_position_embeddings: Size | None
    position_embedding_type: str | None = "rope"
    rope_theta: Factor
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] | None = None
    rotary_dim: Size | None = None
    rope_parameters: RopeParameters = RopeParameters()
    rope_by_type: dict[str, RopeParameters] = {}
    no_rope_layers: list[int] | None = None
    """1 for a layer that rotates."""
    no_rope_layer_interval: Size | None = None
    layer_rope_theta: Annotated[list[Annotated[float, Field(ge=0)] | None], Field(max_length=_MAX_LAYERS)] | None = None

    compress_rates: dict[str, Annotated[int, Field(ge=2, lt=2**31)]] = {}
    o_groups: Annotated[int, Field(ge=1, le=1024)] = 1
    o_lora_rank: Size = 1
    q_lora_rank: Size | None = None
    kv_lora_rank: Size = 1
    qk_nope_head_dim: Size = 1
    qk_rope_head_dim: Number = 0
    v_head_dim: Size | None = None
    rope_interleave: bool | None = True

    index_n_heads: Size = 1
    index_head_dim: Size = 1
    index_topk: Size = 1
    """In tokens, or in what attention reads if that is pooled rows, or in blocks."""
    index_pool_ratio: Size = 1
    index_block_size: Size = 1
    index_local_blocks: Number = 0
    indexer_types: list[str] | None = None
    index_topk_pattern: str | list[str] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2

    full_attention_interval: Size | str = 1
    linear_conv_kernel_dim: Size = 1
    linear_key_head_dim: Size = 1
    linear_value_head_dim: Size = 1
    linear_num_key_heads: Size = 1
    linear_num_value_heads: Size = 1
    output_gate_type: Literal["silu", "sigmoid"] | None = None
    linear_lower_bound: Annotated[float, Field(lt=0)] | None = None
    full_rank_decay: bool = False
    use_full_rank_gate: bool = False
    conv_act: str | None = None
    """After a mixer's convolution. None is `hidden_act`."""
    mamba_n_heads: Size = 1
    mamba_d_head: Size | Literal["auto"] = 1
    mamba_expand: Size = 1
    mamba_n_groups: Size = 1
    mamba_d_state: Size = 1
    mamba_conv_bias: bool = True
    mamba_ssm_dtype: Literal["float32", "bfloat16", "float16"] | None = None

    ple_layer_ids: Annotated[list[Size], Field(max_length=_MAX_LAYERS)] | None = None
    """The layers that add n-gram embeddings, counted from 1."""
    ple_embed_dim: Size | None = None
    ple_conv_kernel_size: Size = 1
    ngram_size: Size = 1
    heads_per_ngram: Size = 1
    ngram_vocab_size_base: Size = 1
    eos_token_id: Number | list[Number] | None = None

    intermediate_size: Size | None = None
    mlp_bias: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: Annotated[list[int], Field(max_length=_MAX_LAYERS)] | None = None
    moe_layers: Annotated[list[int], Field(max_length=_MAX_LAYERS)] | None = None
    first_k_dense_replace: Number | None = None
    moe_layer_end_index: int = -1
    mlp_layer_types: list[str] | None = None
    num_hash_layers: Number = 0

    num_experts: Number = 0
    num_experts_per_tok: Number | None = None
    moe_intermediate_size: Size = 1
    activation_situ_beta: Factor | None = None
    activation_situ_linear_beta: Factor | None = None
    moe_latent_size: Size | None = None
    latent_moe_use_norm: bool = False
    shared_expert_intermediate_size: Number = 0
    n_shared_experts: Number | None = None
    shared_expert_combination_strategy: Literal["sum", "average"] = "sum"
    router_jitter_noise: Annotated[float, Field(ge=0)] = 0.0
    norm_topk_prob: bool | None = False
    routed_scaling_factor: float = 1.0
    scoring_func: str = "softmax"
    topk_method: str | None = None
    n_group: Size | None = None
    topk_group: Size | None = None
    swiglu_limit: Factor | None = None
    swiglu_alpha: Factor = 1.702

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    def rotates(self, layer: int) -> bool:
        if not self.no_rope_layers:
            return not self.no_rope_layer_interval or (layer + 1) % self.no_rope_layer_interval != 0
        if len(self.no_rope_layers) < self.num_hidden_layers:
            raise InvalidInput(
                f"the config's no_rope_layers has {len(self.no_rope_layers)} entries; expected one for each layer"
            )
        return bool(self.no_rope_layers[layer])

    def interval(self) -> int:
        """Every so many layers, one has full attention."""
        if isinstance(self.full_attention_interval, str):
            pattern = brief(self.full_attention_interval)
            raise InvalidInput(f"the config's pattern of layers is {pattern}; expected a number, or layer_types")
        return self.full_attention_interval
