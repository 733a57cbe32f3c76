"""A config in one spelling, with the family's defaults filled in and every field that we use checked."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hal.core.errors import InvalidInput
from hal.models._families import FAMILIES, MULTIMODAL, Family
from hal.models._files import brief, explain

Size = Annotated[int, Field(ge=1, lt=2**31)]
Number = Annotated[int, Field(ge=0, lt=2**31)]
Factor = Annotated[float, Field(gt=0)]
_MAX_LAYERS = 2048
# Fields of every family that change the model in ways that the specs cannot follow.
_ALWAYS_ASSUMED: dict[str, list[Any]] = {
    "per_layer_config": [{}],
    "is_causal": [True],
    "dual_chunk_attention_config": [{}],
}
_HEADS = "(text)?(model|forcausallm|forconditionalgeneration|for(sequence|token)classification|forquestionanswering)"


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
    mrope_section: Annotated[list[Number], Field(min_length=3, max_length=3)] | None = None
    mrope_interleaved: bool = True


class Config(Fields):
    """A field that a family does not read keeps the value here, which turns its feature off."""

    model_type: str
    architectures: list[str] | None
    has_vision_tower: bool
    unknown_settings: list[str]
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
    residual_multiplier: Factor = 1.0
    logits_scaling: Factor = 1.0

    num_attention_heads: Size
    num_key_value_heads: Size | None
    head_dim: Size | None
    attention_bias: bool = False
    attention_multiplier: Factor | None = None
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
    rope_parameters: RopeParameters

    full_attention_interval: Size = 1
    linear_conv_kernel_dim: Size = 1
    linear_key_head_dim: Size = 1
    linear_value_head_dim: Size = 1
    linear_num_key_heads: Size = 1
    linear_num_value_heads: Size = 1
    mamba_ssm_dtype: Literal["float32", "bfloat16", "float16"] | None = None

    intermediate_size: Size | None = None
    mlp_bias: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: Annotated[list[int], Field(max_length=_MAX_LAYERS)] | None = None
    first_k_dense_replace: Number | None = None
    mlp_layer_types: list[str] | None = None
    num_hash_layers: Number = 0

    num_experts: Number = 0
    num_experts_per_tok: Number | None = None
    moe_intermediate_size: Size = 1
    shared_expert_intermediate_size: Number = 0
    n_shared_experts: Number | None = None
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

    @property
    def foreign_architecture(self) -> str | None:
        """Engines choose a model's code by `architectures`, and new models borrow the model_type of old ones."""
        own = re.compile(self.model_type.replace("_", "") + _HEADS, re.IGNORECASE)
        return next((name for name in self.architectures or () if not own.fullmatch(name.replace("_", ""))), None)


def model_type_of(raw: Mapping[str, Any]) -> str:
    model_type = raw.get("model_type")
    if not isinstance(model_type, str) or not model_type:
        found = "missing" if model_type is None else brief(model_type)
        raise InvalidInput(f"the config's model_type is {found}; expected a name, such as 'qwen3_moe'")
    text_of = model_type.removesuffix("_text")
    return text_of if text_of in MULTIMODAL else model_type


def parse_config(raw: Mapping[str, Any]) -> Config:
    model_type = model_type_of(raw)
    family = FAMILIES[model_type]
    multimodal = raw["model_type"] in MULTIMODAL
    text = raw.get("text_config")
    if text is None:
        text = raw
    elif not isinstance(text, dict):
        raise InvalidInput(f"the config's text_config is {brief(text)}; expected an object")
    elif str(text.get("model_type") or model_type).removesuffix("_text") != model_type:
        raise InvalidInput(f"the config's text_config is a {brief(text['model_type'])}; expected a {model_type}")

    fields, spelled = dict(family.defaults), {}
    for name in (*family.defaults, "partial_rotary_factor"):
        given = {key: text[key] for key in family.spellings.get(name, (name,)) if key in text}
        values = list(given.values())
        if any(value != values[0] for value in values):
            found = " and ".join(f"{key} is {brief(value)}" for key, value in given.items())
            raise InvalidInput(f"the config contradicts itself: {found}")
        if given:
            spelled[name], fields[name] = next(iter(given.items()))
    if multimodal:
        fields["tie_word_embeddings"] = raw.get("tie_word_embeddings", text.get("tie_word_embeddings", False))

    def first(*names: str) -> Any:
        return next((level[name] for level in (raw, text) for name in names if level.get(name)), None)

    dtype = first("dtype", "torch_dtype")
    quantization = first("quantization_config", "compression_config", "quantization", "quantize")
    if isinstance(dtype, str) and re.match(r"(torch\.)?(float[48]|u?int[48])", dtype):
        dtype, quantization = None, quantization or dtype

    spelled["rope_parameters"] = "rope_scaling" if text.get("rope_scaling") else "rope_parameters"
    rope = text.get(spelled["rope_parameters"])
    if rope is None or family.mixers in ("latent", "compressed"):
        rope = family.defaults.get("rope_parameters", {})
    fields |= {
        **family.fixed,
        "model_type": model_type,
        "architectures": first("architectures"),
        "has_vision_tower": multimodal,
        "unknown_settings": [
            f"{name} is {brief(text[name])}"
            for name, usual in {**_ALWAYS_ASSUMED, **family.assumes}.items()
            if text.get(name) not in (None, *usual)
        ],
        "dtype": dtype,
        "quantization_config": {"quant_method": quantization} if isinstance(quantization, str) else quantization,
        "auto_map": first("auto_map"),
        "mamba_ssm_dtype": first("mamba_ssm_dtype"),
        "num_nextn_predict_layers": first("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"),
        "original_max_position_embeddings": text.get("original_max_position_embeddings"),
        "rope_parameters": rope,
    }
    try:
        return Config.model_validate(fields)
    except ValidationError as error:
        problems = "; ".join(_respelled(problem, spelled) for problem in explain(error).split("; "))
        raise InvalidInput(f"the config is not a valid {model_type} config: {problems}") from None


def _respelled(problem: str, spelled: Mapping[str, str]) -> str:
    """Name a field as the user's file does."""
    name = problem.split(" ")[0].split(".")[0]
    return spelled.get(name, name) + problem.removeprefix(name)
