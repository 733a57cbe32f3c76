"""From a config's RoPE fields to a `RopeSpec`."""

from __future__ import annotations

import math

from hal import InvalidInput, LinearScaling, Llama3Scaling, ProportionalScaling, RopeSpec, YarnScaling
from hal.core.files import brief
from hal.models._config import Config, RopeParameters
from hal.models._family import SLIDING
from hal.ops.qkv.rope import Scaling

_UNSCALED = ("default", "mrope")
_SCALED = ("linear", "yarn", "llama3", "proportional")


def layer_rope(config: Config, layer: int, layer_type: str, feed_forward: str) -> RopeParameters | None:
    """One layer's parameters, or None if it does not rotate."""
    style, thetas = config.family.rope_layers, config.layer_rope_theta
    if config.position_embedding_type != "rope" or not config.rotates(layer):
        return None
    if style == "sliding" and config.sliding_window is None:
        raise InvalidInput(f"the config's sliding_window is null; in {config.model_type}, only sliding layers rotate")
    if style == "sliding" and layer_type != SLIDING:
        return None
    if style == "sliding_and_dense" and layer_type != SLIDING and feed_forward != "dense":
        return None
    if style == "by_type":
        if layer_type not in config.rope_by_type:
            raise InvalidInput(f"the config's rope_parameters have no entry for its layers of type {brief(layer_type)}")
        return config.rope_by_type[layer_type]
    if thetas is None:
        return config.rope_parameters
    if len(thetas) < config.num_hidden_layers:
        raise InvalidInput(f"the config's layer_rope_theta has {len(thetas)} entries; expected one for each layer")
    return config.rope_parameters.model_copy(update={"rope_theta": thetas[layer]}) if thetas[layer] else None


def rope_gaps(config: Config, given: RopeParameters, head_dim: int) -> list[str]:
    """What of a layer's RoPE no spec can express."""
    family, gaps = config.family, []
    if _kind(given) not in _UNSCALED + (_SCALED if family.scales_rope else ()):
        gaps.append(f"RoPE scaling of type {brief(_kind(given))}")
    rotary_dim = _rotary_dim(config, given, head_dim)
    if rotary_dim != head_dim and "partial_rotary_factor" not in family.defaults:
        gaps.append(f"partial_rotary_factor, which {config.model_type} does not define")
    if rotary_dim % 2 and _kind(given) == "yarn":
        gaps.append(f"YaRN on an odd rotary size, {rotary_dim}")
    if given.mrope_section and not family.mrope_section:
        gaps.append(f"mrope_section, which {config.model_type} does not define")
    if family.mrope_section and given.mrope_interleaved not in (None, family.mrope_interleaved):
        gaps.append(f"mrope_interleaved as {given.mrope_interleaved}, which {config.model_type} does not define")
    return gaps


def longest_context(config: Config) -> int:
    """Users turn YaRN on by adding its fields alone, and leave max_position_embeddings as it was."""
    longest = config.max_position_embeddings
    for given in (config.rope_parameters, *config.rope_by_type.values()):
        original = config.original_max_position_embeddings or given.original_max_position_embeddings
        if _kind(given) == "yarn" and given.factor and original:
            longest = max(longest, int(given.factor * original))
    return min(longest, 2**31 - 1)


def rope_spec(config: Config, given: RopeParameters, head_dim: int, max_position: int) -> RopeSpec:
    family, theta = config.family, given.rope_theta or config.rope_theta
    rotary_dim = _rotary_dim(config, given, head_dim)
    if rotary_dim % 2 and rotary_dim < head_dim:
        # transformers turns one more element, at the frequencies of the odd size. This theta gives the same ones.
        theta *= theta ** (1 / rotary_dim)
        rotary_dim += 1
    sections = family.mrope_section and (given.mrope_section or family.mrope_section)
    if sections and family.mrope_interleaved:
        # The model reads only the last two sections; the first axis gets every pair that they leave.
        pairs = rotary_dim // 2
        height, width = (len(range(axis, min(3 * sections[axis], pairs), 3)) for axis in (1, 2))
        sections = (pairs - height - width, height, width)
    return RopeSpec(
        theta=theta,
        rotary_dim=None if rotary_dim == head_dim else rotary_dim,
        pairing=family.rope_pairing,
        scaling=_scaling(config, given),
        sections=sections,
        interleaved_sections=sections is not None and family.mrope_interleaved,
        max_position=max_position,
    )


def _kind(given: RopeParameters) -> str:
    return given.rope_type or given.type or "default"


def _rotary_dim(config: Config, given: RopeParameters, head_dim: int) -> int:
    if _kind(given) == "proportional":  # its partial_rotary_factor is the share of the pairs that turn
        return head_dim
    share = given.partial_rotary_factor or config.partial_rotary_factor
    return int(head_dim * share) if share else config.rotary_dim or head_dim


def _scaling(config: Config, given: RopeParameters) -> Scaling | None:
    kind = _kind(given)
    if kind not in _SCALED:
        return None
    original = (
        config.original_max_position_embeddings
        or given.original_max_position_embeddings
        or config.max_position_embeddings
    )
    if kind == "yarn":
        factor = given.factor or config.max_position_embeddings / original
        amplitude = given.attention_factor
        if amplitude is None and given.mscale and given.mscale_all_dim:
            growth = 0.1 * math.log(max(factor, 1.0))
            amplitude = (1 + given.mscale * growth) / (1 + given.mscale_all_dim * growth)
        return YarnScaling(
            factor=factor,
            original_max_position=original,
            beta_fast=given.beta_fast or 32.0,
            beta_slow=given.beta_slow or 1.0,
            truncate=given.truncate,
            attention_factor=amplitude,
        )
    if kind == "proportional":
        fraction = given.partial_rotary_factor or config.partial_rotary_factor or 1.0
        return ProportionalScaling(fraction=fraction, factor=given.factor or 1.0)
    if given.factor is None:
        raise InvalidInput(f"the config's RoPE scaling is {kind}, and its factor is missing")
    if kind == "linear":
        return LinearScaling(factor=given.factor)
    low, high = given.low_freq_factor, given.high_freq_factor
    return Llama3Scaling(
        factor=given.factor,
        original_max_position=original,
        low_freq_factor=low,
        high_freq_factor=math.nextafter(low, math.inf) if high == low else high,  # Llama 4 Scout's band has no width
    )
