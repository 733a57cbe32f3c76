"""A whole decoder layer of the usual kind: a norm before attention and before the feed-forward, and their residuals.

It has no op of its own. It calls the norms' ops directly, or takes its result from a graph of all the layers.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from hal.integrations.transformers._attention import Attention
from hal.integrations.transformers._attention_block import has_only_plain_arguments
from hal.integrations.transformers._declining import Declined, call_stateless, check_settings
from hal.integrations.transformers._decoding import Graph, LayerOps, decode
from hal.integrations.transformers._moe import MoE
from hal.integrations.transformers._norm import Norm
from hal.integrations.transformers._probing import StandIn, mentions, noise, probing, require_close, scramble, twin
from hal.integrations.transformers._replacement import Replacement, child_of, child_op, is_watched, signature
from hal.integrations.transformers._versions import CACHE
from hal.vendor import is_capturing

_NORMS = ("input_layernorm", "post_attention_layernorm")
_PASSED_ON = frozenset(("attention_mask", "position_embeddings", "position_ids", CACHE, "use_cache"))
_WHAT = "a plain decoder layer"


class DecoderLayer(Replacement):
    op = "layer"

    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        children = module._modules
        if len(children) != 4 or Replacement.of(module) or not {"self_attn", *_NORMS} <= set(children):
            return False
        return all(child is not None for child in children.values())

    def identify(self, module: Any) -> None:
        (self._feed_forward,) = set(module._modules) - {"self_attn", *_NORMS}
        forward = type(module).forward
        if not set(list(signature(forward).parameters)[2:]) <= {*_PASSED_ON, "kwargs"} or "dtype" in mentions(forward):
            raise Declined("it has other inputs, or depends on their dtype")
        if module._parameters or module._buffers or not all(Replacement.of(module._modules[name]) for name in _NORMS):
            raise Declined("it has tensors of its own, or its norms have not moved")
        with probing(_WHAT):
            self._test(module)
        self._index: Any = getattr(module.self_attn, "layer_idx", None)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if self.may_take_whole(module) and len(args) == 1 and kwargs.keys() >= _PASSED_ON:
            x, children = args[0], module._modules
            if self._may_replay(x, kwargs) and (out := decode(self, self._index, x, kwargs)) is not None:
                return out
            try:
                check_settings(module, self.settings)
                variant = (x.dtype, x.shape[-1], 1.0)
                first, second = child_op(module, _NORMS[0], Norm, variant), child_op(module, _NORMS[1], Norm, variant)
                normed = call_stateless(first, x)
            except Declined:
                pass
            else:
                x = torch.add(x, children["self_attn"](hidden_states=normed, **kwargs)[0], alpha=self._scale)
                # An adapter in the attention may have changed the type of x.
                normed = second(x) if type(x) is Tensor and x.dtype is variant[0] else children[_NORMS[1]](x)
                return torch.add(x, children[self._feed_forward](normed), alpha=self._scale)
        return type(module).forward(module, *args, **kwargs)

    def ops(self, x: Tensor) -> LayerOps:
        """All that the layer computes, for a graph."""
        module, variant = self._module(), (x.dtype, x.shape[2], self._scale)
        check_settings(module, self.settings)
        if is_watched(module):  # it may edit a cache or a weight that the replay has already read
            raise Declined("it has a hook")
        self_attn, attention = child_of(module, "self_attn", Attention)
        feed_forward, moe = child_of(module, self._feed_forward, MoE)
        if self_attn.training or feed_forward.training:
            raise Declined("it is in training mode")
        projections, norms, attend, output = attention.decoding_ops(self_attn, x.dtype)
        first, second = child_op(module, _NORMS[0], Norm, variant), child_op(module, _NORMS[1], Norm, variant)
        return LayerOps(first, projections, norms, attend, output, second, moe.whole_op(feed_forward))

    def rope_theta(self) -> float:
        """A guess, which each step checks against the model's cos and sin."""
        rope = getattr(self._module().self_attn.config, "rope_parameters", None) or {}
        if rope.get("rope_type") != "default" or not rope.get("rope_theta", 0) > 1:
            raise Declined("its RoPE is not the plain one")
        return rope["rope_theta"]

    def lend_to(self, graph: Graph) -> None:
        """Have the graph let go of this layer's ops when they are replaced."""
        for replacement in filter(None, map(Replacement.of, self._module().modules())):
            replacement.borrowers.add(graph)

    def _may_replay(self, x: Any, kwargs: dict[str, Any]) -> bool:
        if self.device_type != "cpu" or self._index is None or kwargs["attention_mask"] is not None:
            return False
        is_one_token = type(x) is Tensor and x.ndim == 3 and x.shape[1] == 1
        return is_one_token and has_only_plain_arguments(kwargs) and not is_capturing()

    def _test(self, module: Any) -> None:
        """Run the layer's forward with stand-ins for its children."""
        stock, size = twin(module), 16
        first, second, attention, feed_forward = (scramble(size, 2 * seed) for seed in range(4))
        given = {name: object() for name in (*_PASSED_ON, "any_other")}
        seen: list[Any] = []

        def self_attn(hidden_states: Tensor, **kwargs: Any) -> tuple[Tensor, None]:
            seen.append(kwargs)
            return attention(hidden_states), None

        def record(x: Tensor) -> Tensor:
            seen.append(x)
            return second(x)

        stock._modules = {
            _NORMS[0]: first,
            "self_attn": StandIn(self_attn),
            _NORMS[1]: StandIn(record),
            self._feed_forward: feed_forward,
        }
        x = noise(2, 3, size, seed=8).double()
        theirs, mixed = stock.forward(x, **given), attention(first(x))
        passed_on, halfway = seen
        if passed_on != given:
            raise Declined("it gives its attention other inputs")
        self._scale = round(float((halfway - x).mul(mixed).sum() / mixed.square().sum()), 12)
        x = x + self._scale * mixed
        require_close(x + self._scale * feed_forward(second(x)), theirs, _WHAT)
