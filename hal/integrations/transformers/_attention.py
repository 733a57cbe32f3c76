"""Attention, through transformers' attention interface.

Only the attention modules are told of the new implementation. The model's config stays as it was, so the model builds
its masks and caches as before, and any call can go back to the function that it would have reached.
"""

from __future__ import annotations

import dis
import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import hal
from hal.integrations.transformers import _masks
from hal.integrations.transformers._compiling import by_handle
from hal.integrations.transformers._declining import Declined, check_input, check_plain
from hal.integrations.transformers._probing import noise, probing, require_close
from hal.integrations.transformers._replacement import Replacement
from hal.vendor import is_capturing

_NAME = "hal"
_REPLACED = ("sdpa", "eager")
_UNDERSTOOD = {"dropout", "scaling", "is_causal", "softcap", "s_aux"}


class _Form(NamedTuple):
    """What a call reveals of the spec."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype
    scale: float | None
    softcap: float | None
    causal: bool = True
    window: int | None = None


@dataclass
class _Step:
    """A mask as a batch, worked out by the first layer that meets it."""

    mask: Callable[[], Tensor | None]
    sizes: tuple[Any, ...]
    layout: _masks.Layout | str  # a string is the reason why there is none
    pages: dict[int, tuple[hal.Batch, list[Tensor], int]] = field(default_factory=dict)
    readers: set[str] = field(default_factory=set)


class _ConfigView:
    """The model's config, as one attention module sees it."""

    def __init__(self, config: Any) -> None:
        vars(self)["_config"] = config

    @property
    def _attn_implementation(self) -> str:
        chosen = self._config._attn_implementation
        return _NAME if chosen in _REPLACED else chosen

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
        return named or "ALL_ATTENTION_FUNCTIONS" in _mentions(type(module).forward)

    def identify(self, module: Any) -> None:
        forward = type(module).forward
        if "config" not in vars(module) or "ALL_ATTENTION_FUNCTIONS" not in _mentions(forward):
            raise Declined("it does not use transformers' attention interface")
        if _mentions(forward).count("_attn_implementation") != 1:
            raise Declined("its forward depends on the name of the attention implementation")
        config = module.config
        if config._attn_implementation not in _REPLACED:
            raise Declined(f"it uses {config._attn_implementation}; only sdpa and eager are replaced")
        scope = inspect.unwrap(forward).__globals__
        eager = {scope[name] for name in _mentions(forward) if "eager" in name and inspect.isfunction(scope.get(name))}
        if len(eager) != 1:
            raise Declined("its eager function was not found")
        self._stock_functions = {"eager": eager.pop(), "sdpa": ALL_ATTENTION_FUNCTIONS["sdpa"]}
        self._reads = {name: set(_mentions(stock)) - _UNDERSTOOD for name, stock in self._stock_functions.items()}

        # The calls will decide. This is the likely form, so that the report can name a kernel now.
        head_dim = getattr(module, "qk_head_dim", None) or getattr(module, "head_dim", None)
        if getattr(module, "v_head_dim", head_dim) != head_dim:
            raise Declined("its values are not the size of its keys")
        heads = getattr(module, "num_heads", None) or getattr(config, "num_attention_heads", None)
        heads, head_dim = (heads, head_dim) if isinstance(heads, int) and isinstance(head_dim, int) else (1, 64)
        dtypes = [weight.dtype for weight in module.parameters() if weight.dim() > 1 and weight.is_floating_point()]
        kv_heads = max(1, heads // getattr(module, "num_key_value_groups", 1))
        softcap = getattr(module, "attn_logit_softcapping", None) if "softcap" in _mentions(forward) else None
        scale = getattr(module, "scaling", None)
        self.built(module, _Form(heads, kv_heads, head_dim, (dtypes or [torch.float32])[0], scale, softcap))

    def weights(self, module: Any) -> dict[str, Tensor]:
        sinks = module._parameters.get("sinks")
        return {} if sinks is None else {"sinks": sinks}

    def describe(self, module: Any, variant: _Form) -> hal.AttentionSpec:
        spec = hal.AttentionSpec(**variant._asdict(), has_sinks=bool(self.weights(module)))
        self._check_formula(module, spec)
        return spec

    def install(self, module: Any) -> None:
        vars(module).update(_hal=self, config=_ConfigView(module.config))

    def uninstall(self, module: Any) -> None:
        if isinstance(module.config, _ConfigView):
            module.config = module.config._config
        super().uninstall(module)

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, Any]:
        config = module.config._config
        chosen = config._attn_implementation
        stock, reads = self._stock_functions[chosen], self._reads[chosen]
        unknown = [name for name in kwargs if name in reads and _set(kwargs[name])]
        if kwargs.get("output_attentions", config.output_attentions):
            unknown = ["output_attentions"]
        if kwargs.get("dropout"):
            unknown = ["dropout"]
        if unknown:
            if not is_dynamo_compiling():
                self.reasons[f"it got {', '.join(unknown)}"] = None
            return stock(module, q, k, v, mask, **kwargs)
        if not is_dynamo_compiling():
            out = self.guarded(module, self.run, stock, (q, k, v, mask), kwargs)
            return (out, None) if isinstance(out, Tensor) else out
        if torch.is_grad_enabled() or torch.is_autocast_enabled(self.device_type):
            return stock(module, q, k, v, mask, **kwargs)
        scalars = (kwargs.get(name) for name in ("scaling", "softcap", "is_causal"))
        return _opaque_attend(self.handle, q, k, v, mask, kwargs.get("s_aux"), *scalars), None

    def run(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **kwargs: Any) -> Tensor:
        asking, held = q.shape, k.shape
        if len(asking) != 4 or len(held) != 4 or held != v.shape or held[0] != asking[0] or 0 in asking or 0 in held:
            raise Declined("its queries, keys and values differ in size")
        if is_capturing():
            raise Declined("a graph is being captured, and reading the mask would sync")
        rows, heads, queries, head_dim = asking
        causal = kwargs.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        # Eager knows only the mask, and to a lone query causality is nothing.
        causal = bool(causal) and queries > 1 and module.config._config._attn_implementation == "sdpa"
        step = self._step(mask, (rows, queries, held[2], causal, q.device))
        if isinstance(layout := step.layout, str):
            raise Declined(layout)
        scale, softcap = kwargs.get("scaling"), kwargs.get("softcap")
        op = self.built(module, _Form(heads, held[1], head_dim, q.dtype, scale, softcap, layout.causal, layout.window))
        if kwargs.get("s_aux") is not None and not op.spec.has_sinks:
            raise Declined("its sinks are computed at each call")
        check_plain(q, v)
        check_input(k, q.dtype, head_dim, op.device)
        if v.dtype is not q.dtype:
            raise Declined("its values have a dtype of their own")

        block_size = op.spec.block_size
        if block_size not in step.pages:
            step.pages[block_size] = layout.page(block_size, op.device)
        batch, slots, blocks = step.pages[block_size]
        paged = self._scratch_cache(op, blocks)
        for keys, where in zip(layout.keys, slots, strict=True):
            paged.write(_tokens(k, keys.row, keys.columns), _tokens(v, keys.row, keys.columns), where)
        flat = (q if queries == 1 else q.transpose(1, 2)).reshape(-1, heads, head_dim)
        if layout.queries is None:
            out = op(flat, paged, batch)
        else:
            out = flat.new_zeros(flat.shape).index_copy_(0, layout.queries, op(flat[layout.queries], paged, batch))
        return out.reshape(rows, queries, heads, head_dim).contiguous()

    def _step(self, mask: Any, sizes: tuple[Any, ...]) -> _Step:
        """A layer that meets a mask for the second time reads it again: it may have been refilled in place."""
        steps: list[_Step] = vars(self.site.scratch).setdefault("steps", [])
        for step in steps:
            if step.sizes == (*sizes, mask is None) and step.mask() is mask and self.handle not in step.readers:
                break
        else:
            try:
                layout: Any = (
                    _masks.unmasked(*sizes[:3], causal=sizes[3]) if mask is None else _masks.read(mask, *sizes[:3])
                )
            except Declined as reason:
                layout = str(reason)
            step = _Step((lambda: None) if mask is None else weakref.ref(mask), (*sizes, mask is None), layout)
            steps[:] = [step, *[other for other in steps if other.mask() is not mask][:2]]
        step.readers.add(self.handle)
        return step

    def _scratch_cache(self, op: hal.Attention, blocks: int) -> hal.KVCache:
        """transformers keeps its own cache, so each call pages its keys into one that all layers share."""
        spec = op.spec
        form = (op.support.kernel, spec.num_kv_heads, spec.head_dim, spec.dtype, spec.block_size, spec.cache_layout)
        caches = vars(self.site.scratch).setdefault("caches", {})
        if form not in caches or not blocks <= caches[form].num_blocks <= 4 * blocks + 64:
            caches.pop(form, None)
            with torch.inference_mode(False):
                caches[form] = op.new_cache(blocks + blocks // 4 + 4)
        return caches[form]

    def _check_formula(self, module: Any, spec: hal.AttentionSpec) -> None:
        """An eager function may do more than its arguments say."""
        config = getattr(module.config, "_config", module.config)
        sinks, device = self.weights(module).get("sinks"), self.site.backend.device
        scale, group = spec.scale or spec.head_dim**-0.5, spec.num_heads // spec.num_kv_heads
        k, v = (noise(1, spec.num_kv_heads, 5, spec.head_dim, seed=seed).to(device) for seed in (1, 2))
        # Small scores show a sink, and large ones a cap.
        levels = torch.tensor([[0.5], [3.0], [20.0]], dtype=torch.float32, device=device)
        q = noise(1, spec.num_heads, 3, spec.head_dim).to(device) * levels / (scale * spec.head_dim**0.5)
        with probing("attention"):
            scores = q @ k.repeat_interleave(group, 1).mT * scale
            scores = spec.softcap * (scores / spec.softcap).tanh() if spec.softcap else scores
            if sinks is not None:
                scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(1, -1, 3, 1)], -1)
            ours = (scores.softmax(-1)[..., :5] @ v.repeat_interleave(group, 1)).transpose(1, 2)
            options = {"scaling": spec.scale, "softcap": spec.softcap, "s_aux": sinks}
            stock = self._stock_functions[config._attn_implementation]
            theirs = stock(module, q, k, v, q.new_zeros(1, 1, 3, 5), dropout=0.0, **options)[0]
            require_close(ours.flatten(2), theirs.flatten(2), "softmax attention")


@cache
def _mentions(function: Any) -> tuple[str, ...]:
    """Every name and string in a function's body, with repeats."""
    function = inspect.unwrap(function)
    if not inspect.isfunction(function):
        return ()
    values = [instruction.argval for instruction in dis.get_instructions(function)]
    flat = [item for value in values for item in (value if isinstance(value, tuple) else (value,))]
    return tuple(item for item in flat if isinstance(item, str))


def _tokens(x: Tensor, row: int, columns: slice | Tensor) -> Tensor:
    """[rows, heads, tokens, D] to some tokens of one row, as [tokens, heads, D]."""
    if not isinstance(columns, slice):
        return x[row].transpose(0, 1)[columns]
    (_, heads, _, size), (row_stride, head_stride, token_stride, step) = x.shape, x.stride()
    first = x.storage_offset() + row * row_stride + columns.start * token_stride
    return x.as_strided((columns.stop - columns.start, heads, size), (token_stride, head_stride, step), first)


def _set(value: Any) -> bool:
    return value is not None and value is not False


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **kwargs: Any
) -> tuple[Any, Any]:
    replacement = getattr(module, "_hal", None)
    if not isinstance(replacement, Attention):
        raise hal.InvalidInput(
            f"attn_implementation is {_NAME!r}; expected a model loaded as usual, then accelerate(model)"
        )
    return replacement.attend(module, query, key, value, attention_mask, kwargs)


AttentionInterface.register(_NAME, _attend)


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
