"""Attention, through transformers' attention interface.

Only the attention modules are told of the new implementation. The model's config stays as it was, so the model builds
its masks and caches as before, and any call can go back to the function that it would have reached.
"""

from __future__ import annotations

import inspect
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import hal
from hal.integrations.transformers import _paging
from hal.integrations.transformers._appending import appending
from hal.integrations.transformers._attention_block import AttentionBlock
from hal.integrations.transformers._compiling import by_handle
from hal.integrations.transformers._declining import Declined, check_plain
from hal.integrations.transformers._probing import mentions, noise, probing, require_close
from hal.integrations.transformers._replacement import Replacement
from hal.integrations.transformers._versions import CACHE

NAME = "hal"
_REPLACED = ("sdpa", "eager")
_UNDERSTOOD = {"dropout", "scaling", "is_causal", "softcap", "s_aux"}


class Form(NamedTuple):
    """What a call reveals of the spec."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    value_dim: int
    dtype: torch.dtype
    scale: float | None
    softcap: float | None
    causal: bool = True
    window: int | None = None
    top_k: int | None = None


class _ConfigView:
    """The model's config, as one attention module sees it."""

    def __init__(self, config: Any) -> None:
        vars(self)["_config"] = config

    @property
    def _attn_implementation(self) -> str:
        chosen = self._config._attn_implementation
        return NAME if chosen in _REPLACED else chosen

    def __getattr__(self, name: str) -> Any:
        if name == "_config" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._config, name, value)


class Attention(Replacement):
    op = "attention"

    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        named = type(module).__name__.endswith("Attention") and hasattr(module, "head_dim")
        return named or "ALL_ATTENTION_FUNCTIONS" in mentions(type(module).forward)

    def identify(self, module: Any) -> None:
        forward = type(module).forward
        if "config" not in vars(module) or "ALL_ATTENTION_FUNCTIONS" not in mentions(forward):
            raise Declined("it does not use transformers' attention interface")
        if mentions(forward).count("_attn_implementation") != 1:
            raise Declined("its forward depends on the name of the attention implementation")
        config = module.config
        if config._attn_implementation not in _REPLACED:
            raise Declined(f"it uses {config._attn_implementation}; only sdpa and eager are replaced")
        scope = inspect.unwrap(forward).__globals__
        eager = {scope[name] for name in mentions(forward) if "eager" in name and inspect.isfunction(scope.get(name))}
        if len(eager) != 1:
            raise Declined("its eager function was not found")
        self._stock_functions = {"eager": eager.pop(), "sdpa": ALL_ATTENTION_FUNCTIONS["sdpa"]}
        self._reads = {name: set(mentions(stock)) - _UNDERSTOOD for name, stock in self._stock_functions.items()}
        self.built(module, self.likely_form(module))
        self._block = None
        with suppress(Declined):
            self._block = AttentionBlock(module, _ConfigView(config))

    def likely_form(self, module: Any) -> Any:
        """The calls will decide. This lets the report name a kernel before them."""
        head_dim = getattr(module, "qk_head_dim", None) or getattr(module, "head_dim", None)
        heads = getattr(module, "num_heads", None) or getattr(module.config, "num_attention_heads", None)
        heads, head_dim = (heads, head_dim) if isinstance(heads, int) and isinstance(head_dim, int) else (1, 64)
        value_dim = getattr(module, "v_head_dim", None) or head_dim
        dtypes = [weight.dtype for weight in module.parameters() if weight.dim() > 1 and weight.is_floating_point()]
        kv_heads = max(1, heads // getattr(module, "num_key_value_groups", 1))
        capped = "softcap" in mentions(type(module).forward)
        softcap = getattr(module, "attn_logit_softcapping", None) if capped else None
        scale = getattr(module, "scaling", None)
        return Form(heads, kv_heads, head_dim, value_dim, (dtypes or [torch.float32])[0], scale, softcap)

    def weights(self, module: Any) -> dict[str, Tensor]:
        sinks = module._parameters.get("sinks")
        return {} if sinks is None else {"sinks": sinks}

    def describe(self, module: Any, variant: Any) -> Any:
        fields = variant._asdict() | ({"value_dim": None} if variant.value_dim == variant.head_dim else {})
        spec = hal.AttentionSpec(**fields, has_sinks="sinks" in self.weights(module))
        self.check_formula(module, variant)
        return spec

    def gates(self, module: Any) -> tuple[nn.Module, ...]:
        return tuple(child for child in module.children() if type(child).__name__.endswith("Indexer"))

    def install(self, module: Any) -> None:
        super().install(module)
        module.config = _ConfigView(module.config)

    def uninstall(self, module: Any) -> None:
        if isinstance(module.config, _ConfigView):
            module.config = module.config._config
        super().uninstall(module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if self._installed and not (is_dynamo_compiling() or torch.is_grad_enabled()):
            if CACHE in kwargs:
                kwargs[CACHE] = appending(kwargs[CACHE])
            if self._block and self.may_take_whole(module) and module.config._attn_implementation == NAME:
                out = self._block.run(module, args, kwargs)
                if out is not None:
                    return out
        return type(module).forward(module, *args, **kwargs)

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, Any]:
        config = module.config._config
        chosen = config._attn_implementation
        stock = self._stock_functions[chosen]
        if unknown := self._unknown(config, chosen, kwargs):
            if not is_dynamo_compiling():
                self.reasons[f"it got {', '.join(unknown)}"] = None
            return stock(module, q, k, v, mask, **kwargs)
        if not is_dynamo_compiling():
            out = self.guarded(module, self.run, stock, (q, k, v, mask), kwargs)
            return (out, None) if isinstance(out, Tensor) else out
        # On a device the compiler makes graphs, in which nothing may read the mask or keep memory between calls.
        if self.device_type != "cpu" or torch.is_grad_enabled() or torch.is_autocast_enabled(self.device_type):
            return stock(module, q, k, v, mask, **kwargs)
        scalars = (kwargs.get(name) for name in ("scaling", "softcap", "is_causal"))
        return _opaque_attend(self.handle, q, k, v, mask, kwargs.get("s_aux"), *scalars), None

    def _unknown(self, config: Any, chosen: str, kwargs: dict[str, Any]) -> list[str]:
        """The arguments that the stock function would act on, and the op cannot."""
        if kwargs.get("dropout"):
            return ["dropout"]
        if kwargs.get("output_attentions", config.output_attentions):
            return ["output_attentions"]
        return [name for name in kwargs if name in self._reads[chosen] and _set(kwargs[name])]

    def decoding_ops(self, module: Any, dtype: torch.dtype) -> tuple[list[Any], list[Any], Any, Any]:
        """For a whole block with no mask: the ops of q, k and v, of any norms, of attention and of the output."""
        block, config = self._block, module.config._config
        chosen = config._attn_implementation
        if block is None or chosen not in _REPLACED or self._unknown(config, chosen, block.options):
            raise Declined("it is no plain attention block")
        projections, norms, output = block.ops(module, dtype)
        (heads, kv_heads), scores = block.heads, (block.options.get("scaling"), block.options.get("softcap"))
        attention = self.built(module, Form(heads, kv_heads, block.size, block.size, dtype, *scores))
        return projections, norms, attention, output

    def run(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **kwargs: Any) -> Tensor:
        check_plain(q, k, v)
        step = self.read_mask(module, q, k, v, mask, kwargs)
        layout, (_, heads, _, head_dim), (_, kv_heads, _, value_dim) = step.layout, q.shape, v.shape
        if k.shape[3] != head_dim:
            raise Declined("its queries and keys differ in size")
        scores = (kwargs.get("scaling"), kwargs.get("softcap"), layout.causal, layout.window, step.top_k)
        op = self.built(module, Form(heads, kv_heads, head_dim, value_dim, q.dtype, *scores))
        return self.call(op, step, q, k, v, kwargs)

    def read_mask(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, kwargs: dict[str, Any]
    ) -> _paging.Step:
        asking, held, values = q.shape, k.shape, v.shape
        if not len(asking) == len(held) == len(values) == 4 or held[:3] != values[:3] or held[0] != asking[0]:
            raise Declined("its queries, keys and values differ in size")
        if 0 in asking or 0 in held or asking[1] % held[1]:
            raise Declined("it has no tokens, or heads that do not share their keys evenly")
        rows, heads, queries, _ = asking
        causal = kwargs.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        # Eager knows only the mask, and to a lone query causality is nothing.
        causal = bool(causal) and queries > 1 and module.config._config._attn_implementation == "sdpa"
        sizes = _paging.Sizes(
            rows, queries, held[2], heads, held[1], causal, kwargs.get("indices") is not None, q.device
        )
        return _paging.step_of(self.site.scratch, self.handle, mask, sizes)

    def call(self, op: Any, step: _paging.Step, q: Tensor, k: Tensor, v: Tensor, kwargs: dict[str, Any]) -> Tensor:
        if kwargs.get("s_aux") is not None and not op.spec.has_sinks:
            raise Declined("its sinks are computed at each call")
        if not (q.dtype is k.dtype is v.dtype and op.device == q.device == k.device == v.device):
            raise Declined("its queries, keys and values differ in dtype or device")
        return _paging.attend(self.site.scratch, op, step, q, k, v)

    def check_formula(self, module: Any, form: Form) -> None:
        """An eager function may do more than its arguments say."""
        config = getattr(module.config, "_config", module.config)
        sinks, device = self.weights(module).get("sinks"), self.site.backend.device
        scale, group = form.scale or form.head_dim**-0.5, form.num_heads // form.num_kv_heads
        k = noise(1, form.num_kv_heads, 5, form.head_dim, seed=1).to(device)
        v = noise(1, form.num_kv_heads, 5, form.value_dim, seed=2).to(device)
        # Small scores show a sink, and large ones a cap.
        levels = torch.tensor([[0.5], [3.0], [20.0]], dtype=torch.float32, device=device)
        q = noise(1, form.num_heads, 3, form.head_dim).to(device) * levels / (scale * form.head_dim**0.5)
        with probing("attention"):
            scores = q @ k.repeat_interleave(group, 1).mT * scale
            scores = form.softcap * (scores / form.softcap).tanh() if form.softcap else scores
            if sinks is not None:
                scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(1, -1, 3, 1)], -1)
            ours = (scores.softmax(-1)[..., :5] @ v.repeat_interleave(group, 1)).transpose(1, 2)
            options = {"scaling": scale, "softcap": form.softcap, "s_aux": sinks}
            stock = self._stock_functions[config._attn_implementation]
            theirs = stock(module, q, k, v, q.new_zeros(1, 1, 3, 5), dropout=0.0, **options)[0]
            require_close(ours.flatten(2), theirs.flatten(2), "softmax attention")


def _set(value: Any) -> bool:
    return value is not None and value is not False


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **kwargs: Any
) -> tuple[Any, Any]:
    replacement: Any = getattr(module, "_hal", None)
    if not hasattr(replacement, "attend"):
        raise hal.InvalidInput(
            f"attn_implementation is {NAME!r}; expected a model loaded as usual, then accelerate(model)"
        )
    return replacement.attend(module, query, key, value, attention_mask, kwargs)


AttentionInterface.register(NAME, _attend)


@torch.library.custom_op("hal_transformers::attend", mutates_args=())
def _opaque_attend(
    handle: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    s_aux: Tensor | None,
    scaling: float | None,
    softcap: float | None,
    is_causal: bool | None,
) -> Tensor:
    replacement = by_handle[handle]
    options = {"s_aux": s_aux, "scaling": scaling, "softcap": softcap, "is_causal": is_causal, "dropout": 0.0}
    with torch.no_grad():
        return replacement.attend(replacement._module(), q, k, v, mask, options)[0].contiguous()


@_opaque_attend.register_fake
def _(handle: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3])
