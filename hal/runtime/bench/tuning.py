"""`hal bench --tune`: hands a model's specs to the backend's own tuner."""

from collections.abc import Sequence
from typing import Any

import hal
from hal.runtime.bench.attention import _attention_spec
from hal.runtime.bench.case import Options
from hal.runtime.bench.feed_forward import _linear_spec, _moe_spec

_TOKEN_COUNTS = tuple(2**power for power in range(13))


def tune(backend: hal.Backend, options: Options, model: str | None, token_counts: Sequence[int] | None) -> str:
    """Tune for `model`, or else for the benchmark's own layer. Returns what the backend says of it."""
    specs: list[hal.Spec[Any]] = []
    shape, dtype = options.shape, options.dtype
    for quant in options.quants:
        if model is None:
            specs += [_moe_spec(shape, dtype, quant), _linear_spec(shape, dtype, quant), _attention_spec(shape, dtype)]
        else:
            from hal.models import model_specs

            specs += [spec for layer in model_specs(model, dtype=dtype, quant=quant).layers for spec in layer.values()]
    return backend._plugin.tune(backend, list(dict.fromkeys(specs)), token_counts or _TOKEN_COUNTS)
