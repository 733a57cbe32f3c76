"""A whole attention module of the usual kind: projections, norms of each head, RoPE, the cache and the output.

At one token most of such a module's time is Python. This calls its children's ops directly, and turns q and k at once.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from hal.integrations.transformers._appending import AppendingCache
from hal.integrations.transformers._declining import Declined, call_stateless, check_settings
from hal.integrations.transformers._linear import Linear
from hal.integrations.transformers._norm import Norm
from hal.integrations.transformers._probing import StandIn, noise, probing, require_close, scramble, twin
from hal.integrations.transformers._replacement import child_op, signature
from hal.integrations.transformers._versions import CACHE
from hal.vendor import is_capturing

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
_NORMS = ("q_norm", "k_norm")
_INPUTS = ("hidden_states", "position_embeddings", "attention_mask", CACHE)
_UNREAD = ("position_ids", "use_cache")  # the test shows that the module only passes these on
_WHAT = "a plain attention block"


def has_only_plain_arguments(kwargs: dict[str, Any]) -> bool:
    if kwargs.get("is_causal") is not None:  # the one flag that asks for something by being false
        return False
    return all(name in _INPUTS or name in _UNREAD or value is None or value is False for name, value in kwargs.items())


class AttentionBlock:
    def __init__(self, module: Any, config: Any) -> None:
        """Raises `Declined` unless the module is such a block. `config` sends its attention to `module._hal`."""
        self._normed = set(module._modules) == {*_PROJECTIONS, *_NORMS}
        if not self._normed and set(module._modules) != set(_PROJECTIONS):
            raise Declined("it has other children")
        if list(signature(type(module).forward).parameters)[1:] != [*_INPUTS, "kwargs"]:
            raise Declined("it has other inputs")
        with probing(_WHAT):
            self.size = module.head_dim
            self.heads = [module._modules[name].out_features // self.size for name in _PROJECTIONS[:2]]
            self._test(module, config)

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Any] | None:
        """The module's forward, or None if its own has to run. The children then still run on their own ops."""
        inputs = dict(zip(_INPUTS, args, strict=False)) | kwargs
        x, angles, mask, cache = map(inputs.get, _INPUTS)
        if not has_only_plain_arguments(inputs):
            return None
        if type(x) is not Tensor or x.ndim != 3 or not (cache is None or type(cache) is AppendingCache):
            return None
        attention = module._hal
        try:
            projections, norms, output = self.ops(module, x.dtype)
            cos, sin = self._angles(attention.site.scratch, module.layer_idx, angles, x)
            q, k, v = self._front([call_stateless(op, x.flatten(0, 1)) for op in projections], norms, cos, sin, x)
        except Declined:
            return None
        if cache is not None:
            k, v = cache.update(k, v, module.layer_idx)
        out, weights = attention.attend(module, q, k, v, mask, self.options)
        return output(out.reshape(*x.shape[:2], -1)), weights

    def ops(self, module: Any, dtype: torch.dtype) -> tuple[list[Any], list[Any], Any]:
        """Of q, k and v, of any norms, and of the output."""
        check_settings(module, module._hal.settings)
        *projections, output = [child_op(module, name, Linear) for name in _PROJECTIONS]
        norms = [child_op(module, name, Norm, (dtype, self.size, 1.0)) for name in _NORMS if self._normed]
        return projections, norms, output

    def _front(self, projected: list[Tensor], norms: list[Any], cos: Tensor, sin: Tensor, x: Tensor) -> list[Tensor]:
        """q, k and v, each [rows, heads, tokens, size]."""
        shape = (*x.shape[:2], -1, self.size)
        q, k, v = projected
        if norms:
            q, k = (norm(part.view(shape)).flatten(2) for norm, part in zip(norms, (q, k), strict=True))
        both = torch.cat((q, k), -1).view(shape)
        both = (both * cos).addcmul_(both.roll(self.size // 2, -1), sin)
        return [*both.transpose(1, 2).split_with_sizes(self.heads, 1), v.view(shape).transpose(1, 2)]

    def _angles(self, scratch: Any, layer: int, angles: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        """cos, and sin with the sign of each half. The layers of one step share them."""
        last = getattr(scratch, "angles", None)
        if last is None or last.given is not angles or last.layer >= layer:
            if is_capturing() or not isinstance(angles, tuple) or len(angles) != 2:
                raise Declined("it got no cos and sin")
            if any(part.shape[1:] != (x.shape[1], self.size) or part.dtype is not x.dtype for part in angles):
                raise Declined("it rotates a part of each head")
            cos, sin = (part[:, :, None] for part in angles)
            first, second = sin.chunk(2, -1)
            last = scratch.angles = SimpleNamespace(given=angles, cos=cos, sin=torch.cat((-first, second), -1))
        last.layer = layer
        return last.cos, last.sin

    def _test(self, module: Any, config: Any) -> None:
        """Run the module's forward with stand-ins for its children, its cache and its attention."""
        stock, unread = twin(module), object()
        seen: dict[str, Any] = {}
        (heads, kv_heads), size = self.heads, self.size
        for seed, (name, count) in enumerate(zip(_PROJECTIONS, (heads, kv_heads, kv_heads, 1), strict=True)):
            stock._modules[name] = scramble(count * size, 2 * seed)
        norms = [StandIn(lambda x, gain=gain: x.flip(-1) * gain) for gain in (2, 3) if self._normed]
        stock._modules.update(zip(_NORMS, norms, strict=False))
        result, mask = noise(2, 3, heads, size, seed=8), object()

        def update(k: Tensor, v: Tensor, layer: int, **kwargs: Any) -> tuple[Tensor, Tensor]:
            return k + layer + 1, v - layer - 1

        def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: Any) -> tuple[Tensor, None]:
            seen.update(inputs=(q, k, v), mask=mask, options=options)
            return result, None

        vars(stock).update(config=config, _hal=SimpleNamespace(attend=attend))
        x, angles = noise(2, 3, 16), (noise(2, 3, size, seed=9), noise(2, 3, size, seed=10))
        out, _ = stock.forward(x, angles, mask, SimpleNamespace(update=update), **dict.fromkeys(_UNREAD, unread))

        projected = [stock._modules[name](x.flatten(0, 1)) for name in _PROJECTIONS[:3]]
        q, k, v = self._front(projected, norms, *self._angles(SimpleNamespace(), 0, angles, x), x)
        for ours, theirs in zip((q, *update(k, v, module.layer_idx)), seen["inputs"], strict=True):
            require_close(ours, theirs, _WHAT)
        require_close(stock.o_proj(result.flatten(2)), out, _WHAT)
        self.options = {name: value for name, value in seen["options"].items() if value is not unread}
        constant = all(isinstance(value, int | float | None) for value in self.options.values())
        if seen["mask"] is not mask or not constant:
            raise Declined("it gives its attention more than constants")
