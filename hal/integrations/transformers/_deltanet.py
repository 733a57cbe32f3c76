"""The gated delta net of Qwen3-Next and Qwen3.5. Its states stay in transformers' cache."""

from __future__ import annotations

from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, LinearAttentionLayer

import hal
from hal.integrations.transformers._declining import Declined, check_input
from hal.integrations.transformers._probing import noise, probing, require_close, twin
from hal.integrations.transformers._replacement import Replacement

_SEPARATE = {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"}
_FUSED = {"in_proj_qkvz", "in_proj_ba"}


class DeltaNet(Replacement):
    op = "deltanet"

    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        return all(hasattr(module, name) for name in ("conv1d", "A_log", "dt_bias", "num_k_heads", "num_v_heads"))

    def identify(self, module: Any) -> None:
        projections = set(module._modules) - {"conv1d", "norm", "out_proj"}
        if projections not in (_SEPARATE, _FUSED) or module.conv1d.bias is not None:
            raise Declined("its projections are neither Qwen3-Next's nor Qwen3.5's")
        self._fused = projections == _FUSED
        op, stock, what = self.built(module), twin(module), "the gated delta rule"
        with probing("a gated delta net"):
            x = noise(1, 6, module.hidden_size).to(op.device, op.spec.dtype)
            ours, theirs = (Cache(layers=[LinearAttentionLayer()] * (module.layer_idx + 1)) for _ in range(2))
            for step in x.split(5, 1):
                require_close(self.run(stock, step, ours), stock.forward(step, theirs), what, x.dtype)
            # The norm hides a factor in the output, but not in the state.
            states = (cache.get_recurrent_state(module.layer_idx).flatten(1) for cache in (ours, theirs))
            require_close(*states, what, x.dtype)  # type: ignore[call-arg]

    def weights(self, module: Any) -> dict[str, Tensor]:
        return {"conv_weight": module.conv1d.weight, "a_log": module.A_log, "dt_bias": module.dt_bias}

    def describe(self, module: Any, variant: None) -> hal.DeltaNetSpec:
        return hal.DeltaNetSpec(
            num_key_heads=module.num_k_heads,
            num_value_heads=module.num_v_heads,
            key_dim=module.head_k_dim,
            value_dim=module.head_v_dim,
            dtype=module.conv1d.weight.dtype,
            conv_size=module.conv1d.weight.shape[-1],
        )

    def traced_width(self, module: Any, x: Tensor) -> None:
        return None  # a compiler has to see the writes to the cache

    def run(
        self, module: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Any = None, **kwargs: Any
    ) -> Tensor:
        layer = module.layer_idx
        if any(kwargs.get(name) is not None for name in ("cache_params", "cu_seq_lens_q", "seq_idx")):
            raise Declined("it got packed sequences, or its cache under an old name")
        if cache is not None and cache.is_recording_past(layer):
            raise Declined("its cache records past states, as assisted generation needs")
        op = self.built(module)
        spec = op.spec
        check_input(hidden_states, spec.dtype, module.hidden_size, op.device)
        rows, tokens, _ = hidden_states.shape
        if attention_mask is not None:
            hidden_states = (hidden_states * attention_mask[:, :, None]).to(spec.dtype)
        qkv, z, b, a = self._project(module, hidden_states)

        recurrent = None if cache is None else cache.get_recurrent_state(layer)
        state = op.new_state(rows) if recurrent is None else self._resume(op, cache.get_conv_state(layer), recurrent)
        batch = _batch(rows, tokens, recurrent is not None, op.device)
        out = op(qkv.flatten(0, 1), a.flatten(0, 1), b.flatten(0, 1), state, batch)
        if cache is not None:
            cache.update_conv_state(qkv.mT, layer, conv_kernel_size=spec.conv_size)
            cache.update_recurrent_state(state.recurrent, layer)
        out = module.norm(out.reshape(-1, spec.value_dim), z.reshape(-1, spec.value_dim))
        return module.out_proj(out.reshape(rows, tokens, -1))

    def _project(self, module: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        if not self._fused:
            return module.in_proj_qkv(x), module.in_proj_z(x), module.in_proj_b(x), module.in_proj_a(x)
        *qkv, z, b, a = module.fix_query_key_value_ordering(module.in_proj_qkvz(x), module.in_proj_ba(x))
        return torch.cat([part.flatten(2) for part in qkv], -1), z, b, a

    def _resume(self, op: hal.DeltaNet, conv: Tensor, recurrent: Tensor) -> hal.DeltaNetState:
        """The cache's recurrent state is updated where it lies, if that suits the kernel."""
        latest = conv[..., 1:].mT.contiguous()
        if recurrent.dtype is torch.float32 and recurrent.stride() == _state_strides(op):
            return hal.DeltaNetState(latest, recurrent)
        return hal.DeltaNetState(latest, op.new_state(len(recurrent)).recurrent.copy_(recurrent))


def _state_strides(op: hal.DeltaNet) -> tuple[int, ...]:
    if op not in _strides:
        _strides[op] = op.new_state(1).recurrent.stride()
    return _strides[op]


_strides: WeakKeyDictionary[hal.DeltaNet, tuple[int, ...]] = WeakKeyDictionary()


@lru_cache(maxsize=4)
def _batch(rows: int, tokens: int, resumes: bool, device: torch.device) -> hal.Batch:
    return hal.Batch.create([tokens] * rows, [tokens + resumes] * rows, device=device, state_slots=range(rows))
