"""From a model's config to the specs of all its ops."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from pydantic import ValidationError

from hal import InvalidInput, QuantSpec
from hal.core.files import explain
from hal.core.speculation import STATE_OPTIONS, MaxDrafts
from hal.core.types import Count, DType, Model
from hal.models._config import Config
from hal.models._layer_plan import LayerPlan, plan_layers
from hal.models._layers import LayerBuilder, Specs
from hal.models._ngram_layers import ngram_elements
from hal.models._parse import ModelSource, load_config
from hal.models._quant_choice import ACTIVATIONS, QuantChoice
from hal.models._rope import longest_context
from hal.models._shard import Shard
from hal.models._stored_quant import NotCovered, storage_of


@dataclass(frozen=True, kw_only=True)
class ModelSpecs:
    """A text model as specs, for one rank. It is whole only if `not_covered` is empty."""

    family: str
    dtype: torch.dtype
    vocab_size: int
    hidden_size: int
    max_position: int
    tied_embeddings: bool
    embedding_scale: float
    logit_scale: float
    logit_softcap: float | None = None
    """Turns a logit x into cap * tanh(x / cap)."""
    layers: tuple[Mapping[str, Any], ...] = field(repr=False)
    """Each layer's specs by role, in the order they run. docs/models.md lists the roles."""
    final: Mapping[str, Any] = field(repr=False)
    """The specs after the last layer: any "final_streams", "final_norm" and "head"."""
    ngram_elements: int = 0
    """The size of the tables of n-gram embeddings, which are whole on every rank."""
    not_covered: tuple[str, ...]
    """The parts of the text model that no op computes."""
    notes: tuple[str, ...]
    """Assumptions, and the parts outside the text model."""


class Options(Model):
    dtype: DType | None = None
    state_dtype: DType | None = None
    quant: QuantSpec | None = None
    head_quant: QuantSpec | None = None
    quantize_activations: bool = False
    """In the formats that the checkpoint has."""
    cache_dtype: Literal["fp8", "int8"] | None = None
    shard: Shard = Shard()
    block_size: Count | None = None
    max_tokens: Count | None = None
    max_position: Count | None = None
    capture: bool = False
    max_drafts: MaxDrafts = 0
    saves_state: bool = False


def model_specs(
    model: ModelSource,
    *,
    dtype: torch.dtype | str | None = None,
    state_dtype: torch.dtype | str | None = None,
    quant: QuantSpec | str | None = None,
    head_quant: QuantSpec | str | None = None,
    cache_dtype: str | None = None,
    shard: Shard | None = None,
    block_size: int | None = None,
    max_tokens: int | None = None,
    max_position: int | None = None,
    capture: bool = False,
    max_drafts: int = 0,
    saves_state: bool = False,
) -> ModelSpecs:
    """The specs of a Hugging Face name, a folder, a `config.json` or a config's dict. No weights are read.

    `dtype` and the formats default to the checkpoint's. `quant` is for the experts and the projections inside the
    layers, and `head_quant` for the output head; either may be a name, such as "int4+g32". `state_dtype` is the
    recurrent mixers', and `cache_dtype` is "fp8" or "int8". `max_position` lowers the model's context length.
    `max_drafts` and `saves_state` go to every op with a state. An unknown family raises `Unsupported`.
    """
    options = parse_options(
        dtype=dtype,
        state_dtype=state_dtype,
        quant=quant,
        head_quant=head_quant,
        cache_dtype=cache_dtype,
        shard=shard or Shard(),
        block_size=block_size,
        max_tokens=max_tokens,
        max_position=max_position,
        capture=capture,
        max_drafts=max_drafts,
        saves_state=saves_state,
    )
    return derive(load_config(model), options)


def parse_options(**options: Any) -> Options:
    if options.get("quant") == ACTIVATIONS:
        options |= {"quant": None, "quantize_activations": True}
    try:
        return Options(**options)
    except ValidationError as error:
        raise InvalidInput(explain(error)) from None


def derive(config: Config, options: Options) -> ModelSpecs:
    max_position = min(longest_context(config), options.max_position or 2**31)
    common = {"max_tokens": options.max_tokens, "capture": options.capture}
    dtype = options.dtype or _stored_dtype(config)
    storage, gaps = None, list(config.gaps)
    if config.quantization_config:
        try:
            storage = storage_of(config.quantization_config, config.family)
        except NotCovered as gap:
            gaps.append(f"{gap}; the ops are checked as for a dequantised copy")
    elif options.quantize_activations:
        raise InvalidInput(f"quant is {ACTIVATIONS}, and the weights are float; expected a format, as in int4+int8")
    sizes = options.block_size, options.cache_dtype, max_position
    builder = LayerBuilder(config, dtype, options.state_dtype, options.shard, *sizes, common, bool(storage), gaps)
    builder.state_options = {name: value for name in STATE_OPTIONS if (value := getattr(options, name))}

    choice = QuantChoice(storage, config.has_vision_tower, options.quant, options.quantize_activations)
    choice.published = config.family.names.published
    plans = plan_layers(config, choice.of_layer_op)
    head_quant = options.head_quant or (None if config.tie_word_embeddings else choice.stored(["lm_head"]))
    try:
        made: dict[LayerPlan, Specs] = {plan: builder.layer(plan) for plan in dict.fromkeys(plans)}
        head = builder.linear(config.hidden_size, config.vocab_size, head_quant, config.lm_head_bias)
    except ValidationError as error:
        raise InvalidInput(f"the config describes an impossible {error.title}: {explain(error)}") from None
    if options.shard.ep_size > 1 and not config.num_experts:
        raise InvalidInput(f"ep_size is {options.shard.ep_size}; this model has no experts to divide")
    return ModelSpecs(
        family=config.model_type,
        dtype=dtype,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_position=max_position,
        tied_embeddings=config.tie_word_embeddings,
        embedding_scale=config.hidden_size**0.5 if config.mup_enabled else config.embedding_multiplier,
        logit_scale=config.logit_scale / config.logits_scaling,
        logit_softcap=config.final_logit_softcapping,
        layers=tuple(dict(made[plan]) for plan in plans),
        final=builder.final() | {"head": head},
        ngram_elements=ngram_elements(config),
        not_covered=tuple(dict.fromkeys(builder.gaps)),
        notes=(*_notes(config, options), *choice.notes(options.cache_dtype)),
    )


def _stored_dtype(config: Config) -> torch.dtype:
    try:
        return parse_options(dtype=config.dtype).dtype or torch.bfloat16
    except InvalidInput as error:
        raise InvalidInput(f"the config's {str(error)[:200]}; choose one with the dtype option") from None


def _notes(config: Config, options: Options) -> tuple[str, ...]:
    notes = {
        "the vision tower is not covered: the engine runs it and passes embeddings": config.has_vision_tower,
        "the multi-token prediction layers, which only speculative decoding runs, are not covered": bool(
            config.num_nextn_predict_layers
        ),
        "transformers lacks Kimi K3, so its additions to kimi_linear follow vLLM's code": bool(
            config.attn_res_block_size
        ),
        "the config names no dtype, so bfloat16 is assumed until weights are read": not (config.dtype or options.dtype),
        f"the checkpoint's own code was not run: the specs follow {config.model_type} in transformers": bool(
            config.auto_map
        ),
    }
    return (*(note for note, applies in notes.items() if applies), *config.notes)
