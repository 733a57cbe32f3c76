"""What a trial runs."""

from typing import Any

from hal.core.kernel import Kernel
from hal.core.limits import Claims
from hal.core.spec import Spec
from hal.ops.registry import sample_of
from hal.runtime.samples.calls import Mode

Call = tuple[int, bool, Mode, int]  # tokens, decode-only, mode, least context

_MOST_ELEMENTS = 1 << 25


def plan(claims: Claims, spec: Spec[Any]) -> tuple[Spec[Any], list[Call]]:
    """A spec cheap enough to try, and calls on both sides of each switch."""
    sample, most = sample_of(spec), spec.max_tokens or 2**31
    # With one token, token-major and choice-major indices coincide, so several are needed too.
    counts = {min(count, most) for count in (1, 7, *claims.switches, *(switch + 1 for switch in claims.switches))}
    calls: list[Call] = [(count, False, "eager", 0) for count in sorted(counts)]
    calls += [(min(5, most), decode, "padded", 0) for decode in (True, False)]
    if claims.graph != "none":
        calls += [(count, True, "replayed", 0) for count in sorted({1, min(13, most)})]
    if claims.graph == "any":
        calls.append((min(sample.graph_tokens, most), False, "replayed", 0))
    spec = sample.trial_spec(lambda other: not claims.objections(other))
    return sample.narrowed(spec, _MOST_ELEMENTS, lambda other: not claims.objections(other)), calls


def large_calls(kernel: type[Kernel[Any]], spec: Spec[Any]) -> list[Call]:
    most = spec.max_tokens or 2**31
    return sorted({(min(tokens, most), decode, "eager", keys) for tokens, decode, keys in kernel.large_calls(spec)})
