"""What a trial runs."""

import math
from typing import Any

from hal.core.limits import Claims
from hal.core.spec import Spec
from hal.ops.attention.spec import AttentionSpec
from hal.ops.moe.spec import MoESpec
from hal.runtime.samples.calls import Mode

Call = tuple[int, bool, Mode]  # tokens, decode-only, mode

_MOST_ELEMENTS = 1 << 25
_WIDTHS = ("hidden_size", "intermediate_size", "in_features", "out_features")
_ALIGNMENT = 256
_WINDOW = 32  # shorter than the samples' sequences, or it would hide nothing


def plan(claims: Claims, spec: Spec[Any]) -> tuple[Spec[Any], list[Call]]:
    """A spec cheap enough to try, and calls on both sides of each switch."""
    # With one token, token-major and choice-major indices coincide, so several are needed too.
    counts = {1, 7, *claims.switches, *(switch + 1 for switch in claims.switches)}
    counts = {min(count, spec.max_tokens or count) for count in counts}
    few, more = (min(count, spec.max_tokens or count) for count in (5, 13))
    calls: list[Call] = [(count, False, "eager") for count in sorted(counts)]
    calls += [(few, True, "padded"), (few, False, "padded")]
    if claims.graph != "none":
        calls += [(count, True, "replayed") for count in sorted({1, more})]
    if claims.graph == "any":
        # Some SDKs capture experts with an op meant for a few rows, so try a full decode batch.
        calls.append((min(64, spec.max_tokens or 64) if spec.op == "experts" else more, False, "replayed"))
    if isinstance(spec, MoESpec):
        spec = spec.replace(tp_size=1, ep_size=1)
    if isinstance(spec, AttentionSpec) and spec.window:
        narrow = spec.replace(window=min(spec.window, _WINDOW))
        spec = spec if claims.objections(narrow) else narrow
    if sum(math.prod(length or 1 for length in weight.shape) for weight in spec.tensors().values()) > _MOST_ELEMENTS:
        small = type(spec).model_validate(_narrowed(spec.model_dump()))
        spec = spec if claims.objections(small) else small
    return spec, calls


def _narrowed(fields: dict[str, Any]) -> dict[str, Any]:
    """Cut the matrices' widths, keeping their alignment. Expert counts, heads and options stay."""
    narrowed = {name: _narrowed(value) if isinstance(value, dict) else value for name, value in fields.items()}
    return narrowed | {
        name: min(fields[name], _ALIGNMENT + fields[name] % _ALIGNMENT) for name in _WIDTHS if name in fields
    }
