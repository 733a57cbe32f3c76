"""`hal bench --tune`: hands specs to the backend's own tuner."""

from collections.abc import Sequence
from typing import Any

from hal.core.spec import Spec
from hal.ops.registry import definitions
from hal.runtime.backend import Backend
from hal.runtime.bench.case import Options, layer_specs

_TOKEN_COUNTS = tuple(2**power for power in range(13))


def tune(backend: Backend, options: Options, specs: Sequence[Spec[Any]], token_counts: Sequence[int] | None) -> str:
    """Tune for `specs`, or with none for the benchmark's own layer. Returns what the backend says of it."""
    specs = specs or [spec for op in definitions() for spec in layer_specs(op, options)]
    return backend._plugin.tune(backend, list(dict.fromkeys(specs)), token_counts or _TOKEN_COUNTS)
