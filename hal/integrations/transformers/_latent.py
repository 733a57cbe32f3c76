"""Latent attention, as in DeepSeek-V3.

transformers caches the latents and expands all of them at every step. Here `expand_kv` only promises keys and values,
and attention runs on the latents. Anything else that reads a promised tensor gets the real one.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_map_only

import hal
from hal.integrations.transformers._attention import NAME, Attention, Form
from hal.integrations.transformers._declining import Declined, check_plain
from hal.integrations.transformers._probing import noise, probing, require_close, scramble, twin
from hal.integrations.transformers._replacement import is_watched

_NEED_NO_VALUES = {*(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")), Tensor.size}


class _LatentForm(NamedTuple):
    num_heads: int
    dtype: torch.dtype
    scale: float | None
    window: int | None = None
    top_k: int | None = None


class _Rows:
    """The two parts of the cached rows, each [rows, 1, keys, size]."""

    def __init__(self, module: Any, latent: Tensor, rotary: Tensor) -> None:
        self.module, self.parts = module, (latent, rotary)
        self.is_expanded = False

    @cached_property
    def expanded(self) -> tuple[Tensor, Tensor]:
        self.is_expanded = True
        return type(self.module).expand_kv(self.module, *self.parts)


class _Promised(Tensor):
    """The keys or the values, with no memory of their own."""

    rows: _Rows
    part: int

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEED_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(_Promised, _real, (args, kwargs or {}))
        return func(*args, **kwargs)


def _real(x: Tensor) -> Tensor:
    return x.rows.expanded[x.part] if isinstance(x, _Promised) else x


class LatentAttention(Attention):
    """Where the keys have been expanded after all, it is plain attention."""

    op = "latent_attention"

    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        sizes = ("num_heads", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        return all(hasattr(module, name) for name in ("expand_kv", "kv_b_proj", *sizes)) and _is_plain_linear(module)

    def identify(self, module: Any) -> None:
        self.tied = True  # each of its ops reads `kv_b_proj`, and so may the module's own code
        heads, size = module.num_heads, module.qk_nope_head_dim
        with probing("latent attention"):
            stock = twin(module)
            stock.kv_b_proj = scramble(heads * (size + module.v_head_dim), 0)
            latent, rotary = noise(2, 1, 3, module.kv_lora_rank), noise(2, 1, 3, module.qk_rope_head_dim, seed=1)
            both = stock.kv_b_proj(latent[:, 0]).unflatten(2, (heads, -1)).transpose(1, 2)
            ours = torch.cat([both[..., :size], rotary.expand(-1, heads, -1, -1)], -1), both[..., size:]
            for our_part, their_part in zip(ours, stock.expand_kv(latent, rotary), strict=True):
                require_close(our_part, their_part, "latent attention's keys and values")
        super().identify(module)

    def likely_form(self, module: Any) -> _LatentForm:
        return _LatentForm(module.num_heads, module.kv_b_proj.weight.dtype, getattr(module, "scaling", None))

    def weights(self, module: Any) -> dict[str, Tensor]:
        return super().weights(module) | ({"kv_up": module.kv_b_proj.weight} if _is_plain_linear(module) else {})

    def describe(self, module: Any, variant: Any) -> Any:
        if isinstance(variant, Form):
            return super().describe(module, variant)
        heads, size = variant.num_heads, module.qk_nope_head_dim + module.qk_rope_head_dim
        self.check_formula(module, Form(heads, heads, size, module.v_head_dim, variant.dtype, variant.scale, None))
        return hal.LatentAttentionSpec(
            **variant._asdict(),
            latent_dim=module.kv_lora_rank,
            rotary_dim=module.qk_rope_head_dim,
            head_dim=module.qk_nope_head_dim,
            value_dim=module.v_head_dim,
            has_sinks="sinks" in self.weights(module),
        )

    def absorbed(self, module: Any) -> tuple[str, ...]:
        return ("kv_b_proj",)

    def install(self, module: Any) -> None:
        super().install(module)
        module.expand_kv = self.expand_kv

    def uninstall(self, module: Any) -> None:
        vars(module).pop("expand_kv", None)
        super().uninstall(module)

    def expand_kv(self, latent: Tensor, rotary: Tensor) -> tuple[Tensor, ...]:
        module = self._module()
        needs_keys = is_dynamo_compiling() or torch.is_grad_enabled() or module.config._attn_implementation != NAME
        if needs_keys or not _is_plain_linear(module):
            return type(module).expand_kv(module, latent, rotary)
        rows, promised = _Rows(module, latent, rotary), []
        for part, size in enumerate((module.qk_nope_head_dim + module.qk_rope_head_dim, module.v_head_dim)):
            shape = (latent.shape[0], module.num_heads, latent.shape[2], size)
            tensor = latent.new_empty(()).expand(shape).as_subclass(_Promised)
            tensor.rows, tensor.part = rows, part
            promised.append(tensor)
        return tuple(promised)

    def run(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **kwargs: Any) -> Tensor:
        try:
            return self._run_on_latents(module, q, k, v, mask, kwargs)
        except Declined as reason:
            self.reasons[f"transformers expanded the keys, as {reason}"] = None
        return super().run(module, q, _real(k), _real(v), mask, **kwargs)

    def _run_on_latents(self, module: Any, q: Tensor, k: Any, v: Any, mask: Any, kwargs: dict[str, Any]) -> Tensor:
        if not (type(k) is type(v) is _Promised and k.rows is v.rows and k.part < v.part) or k.rows.is_expanded:
            raise Declined("autograd, a compiler, a hook or an adapter needs them")
        parts = k.rows.parts
        check_plain(q, *parts)
        step = self.read_mask(module, q, parts[0], parts[1], mask, kwargs)
        if kwargs.get("softcap") or not step.layout.causal:
            raise Declined("the attention is capped or not causal")
        form = _LatentForm(q.shape[1], q.dtype, kwargs.get("scaling"), step.layout.window, step.top_k)
        return self.call(self.built(module, form), step, q, parts[0], parts[1], kwargs)


def _is_plain_linear(module: Any) -> bool:
    up = module.kv_b_proj
    return type(up) is nn.Linear and up.bias is None and "forward" not in vars(up) and not is_watched(up)
