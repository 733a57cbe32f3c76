"""What differs between transformers 5.19 and 5.27: the cache's name, and how its recurrent states are read."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast

CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_IS_RENAMED = "cache" in BaseModelOutputWithPast.__dataclass_fields__
CACHE = "cache" if _IS_RENAMED else "past_key_values"
"""The argument of a decoder layer and of attention. Before the renaming, "cache" is continuous batching's."""
MIXER_CACHE = "cache" if _IS_RENAMED else "cache_params"


# 5.19's cache has no methods for these, so they read its layers, which are alike in both.
def is_recording_past(layer: Any) -> bool:
    return getattr(layer, "record_past", False)


def states_of(cache: Any, index: int) -> tuple[Tensor, Tensor] | None:
    """A mixer's convolution state and recurrent state. None before its first token."""
    layer = None if cache is None else cache.layers[index]
    if layer is None or not layer.has_previous_state[0]:
        return None
    return layer.conv_states[0], layer.recurrent_states[0]
