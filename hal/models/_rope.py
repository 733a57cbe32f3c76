"""From a config's RoPE fields to a `RopeSpec`."""

from __future__ import annotations

import math

from hal.core.errors import InvalidInput
from hal.models._config import Config
from hal.models._files import brief
from hal.ops.qkv.rope import LinearScaling, Llama3Scaling, RopeSpec, YarnScaling

_UNSCALED = ("default", "mrope")
_SCALED = ("linear", "yarn", "llama3")


def rope_gaps(config: Config) -> list[str]:
    """What of the config's RoPE no spec can express."""
    gaps = []
    if _kind(config) not in (*_UNSCALED, *_SCALED):
        gaps.append(f"RoPE scaling of type {brief(_kind(config))}")
    if _rotary_share(config) != 1 and "partial_rotary_factor" not in config.family.defaults:
        gaps.append(f"partial_rotary_factor, which {config.model_type} does not define")
    if config.rope_parameters.mrope_section and not config.family.mrope_section:
        gaps.append(f"mrope_section, which {config.model_type} does not define")
    if config.family.mrope_section and not config.rope_parameters.mrope_interleaved:
        gaps.append(f"mrope_interleaved turned off, which {config.model_type} does not define")
    return gaps


def longest_context(config: Config) -> int:
    """Users turn YaRN on by adding its fields alone, and leave max_position_embeddings as it was."""
    given = config.rope_parameters
    original = config.original_max_position_embeddings or given.original_max_position_embeddings
    stretched = int(given.factor * original) if _kind(config) == "yarn" and given.factor and original else 0
    return min(max(config.max_position_embeddings, stretched), 2**31 - 1)


def rope_spec(config: Config, head_dim: int, max_position: int) -> RopeSpec | None:
    if config.position_embedding_type != "rope":
        return None
    given = config.rope_parameters
    rotary_dim = int(head_dim * _rotary_share(config))
    sections = None
    if default_sections := config.family.mrope_section:
        # The model reads only the last two sections; the first axis gets every pair that they leave.
        pairs, wanted = rotary_dim // 2, given.mrope_section or default_sections
        height, width = (len(range(axis, min(3 * wanted[axis], pairs), 3)) for axis in (1, 2))
        sections = (pairs - height - width, height, width)
    return RopeSpec(
        theta=given.rope_theta or config.rope_theta,
        rotary_dim=None if rotary_dim == head_dim else rotary_dim,
        scaling=_scaling(config),
        sections=sections,
        interleaved_sections=sections is not None,
        max_position=max_position,
    )


def _kind(config: Config) -> str:
    return config.rope_parameters.rope_type or config.rope_parameters.type or "default"


def _rotary_share(config: Config) -> float:
    return config.rope_parameters.partial_rotary_factor or config.partial_rotary_factor or 1.0


def _scaling(config: Config) -> LinearScaling | YarnScaling | Llama3Scaling | None:
    given, kind = config.rope_parameters, _kind(config)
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
    if given.factor is None:
        raise InvalidInput(f"the config's RoPE scaling is {kind}, and its factor is missing")
    if kind == "linear":
        return LinearScaling(factor=given.factor)
    return Llama3Scaling(
        factor=given.factor,
        original_max_position=original,
        low_freq_factor=given.low_freq_factor,
        high_freq_factor=given.high_freq_factor,
    )
