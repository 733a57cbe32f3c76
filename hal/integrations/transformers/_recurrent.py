"""What the recurrent mixers share. Their states stay in transformers' cache."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers.cache_utils import Cache, LinearAttentionLayer

import hal
from hal.integrations.transformers._declining import Declined, check_input
from hal.integrations.transformers._probing import noise, probing, require_close, twin
from hal.integrations.transformers._replacement import Replacement
from hal.integrations.transformers._versions import CACHE_NAMES, MIXER_CACHE, is_recording_past, states_of
from hal.vendor import is_capturing


class Mixer(Replacement):
    """A variant is the input's dtype, which the convolution's may differ from."""

    repeatable = False
    rule: ClassVar[str]
    value_major: ClassVar[bool] = False
    """Whether the cache holds a head's state as [value, key]."""

    def identify(self, module: Any) -> None:
        dtype = next(weight.dtype for weight in module.parameters() if weight.dim() == 2)
        op, stock = self.built(module, dtype), twin(module)
        with probing(self.rule):
            x = noise(1, 6, module.hidden_size).to(op.device, dtype)
            ours, theirs = (Cache(layers=[LinearAttentionLayer()] * (module.layer_idx + 1)) for _ in range(2))
            for step in x.split(5, 1):
                require_close(self.run(stock, step, ours), stock.forward(step, theirs), self.rule, dtype)
            # The norm hides a factor in the output, but not in the state.
            our_state, their_state = (cache.layers[-1].recurrent_states[0] for cache in (ours, theirs))
            require_close(our_state.flatten(1), their_state.flatten(1), self.rule, dtype)

    def absorbed(self, module: Any) -> tuple[str, ...]:
        return ("conv1d",)

    def traced_width(self, module: Any, x: Tensor) -> None:
        return None  # a compiler has to see the writes to the cache

    def mix(self, module: Any, op: Any, x: Tensor, cache: Any, mask: Tensor | None) -> Tensor:
        """The module's forward, after it has zeroed the padding."""
        raise NotImplementedError

    def run(self, module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        inputs = dict(zip((MIXER_CACHE, "attention_mask"), args, strict=False)) | kwargs
        cache, attention_mask = inputs.pop(MIXER_CACHE, None), inputs.get("attention_mask")
        if any(inputs.get(name) is not None for name in (*CACHE_NAMES, "cu_seq_lens_q", "seq_idx")):
            raise Declined("it got packed sequences, or its cache under another name")
        if cache is not None and is_recording_past(cache.layers[module.layer_idx]):
            raise Declined("its cache records past states, as assisted generation needs")
        if is_capturing():
            raise Declined("a graph is being captured, which would outlive the call's batch")
        op = self.built(module, hidden_states.dtype)
        check_input(hidden_states, op.spec.dtype, module.hidden_size, op.device)
        if attention_mask is not None:
            hidden_states = (hidden_states * attention_mask[:, :, None]).to(op.spec.dtype)
        return self.mix(module, op, hidden_states, cache, attention_mask)

    def advance(self, module: Any, op: Any, cache: Any, *inputs: Tensor, real: Tensor | None = None) -> Tensor:
        """Run the op on [rows, tokens, width] inputs, the convolution's first. With `real`, on those tokens alone."""
        layer, (rows, tokens, _) = module.layer_idx, inputs[0].shape
        states = states_of(cache, layer)
        if states is None:
            state = op.new_state(rows)
        else:
            conv, recurrent = states
            state = _resume(op, conv, recurrent.mT if self.value_major else recurrent)
        lengths = (tokens,) * rows if real is None else tuple(real.sum(1).tolist())
        batch = _batch(lengths, states is not None, op.device)
        out = op(*(x.flatten(0, 1) if real is None else x[real] for x in inputs), state, batch)
        if cache is not None:
            cache.update_conv_state(inputs[0].mT, layer, conv_kernel_size=op.spec.conv_size)
            cache.update_recurrent_state(state.recurrent.mT if self.value_major else state.recurrent, layer)
        if real is None:
            return out.unflatten(0, (rows, tokens))
        return out.new_zeros(rows, tokens, *out.shape[1:]).index_put_((real,), out)


def _resume(op: Any, conv: Tensor, recurrent: Tensor) -> hal.RecurrentState:
    """The cache's recurrent state is updated where it lies, if that suits the kernel."""
    latest = conv[..., 1:].mT.contiguous()
    if op not in _strides:
        _strides[op] = op.new_state(1).recurrent.stride()
    if recurrent.dtype is torch.float32 and recurrent.stride() == _strides[op]:
        return hal.RecurrentState(latest, recurrent)
    return hal.RecurrentState(latest, op.new_state(len(recurrent)).recurrent.copy_(recurrent))


_strides: WeakKeyDictionary[Any, tuple[int, ...]] = WeakKeyDictionary()


@lru_cache(maxsize=4)
def _batch(lengths: tuple[int, ...], resumes: bool, device: torch.device) -> hal.Batch:
    kv_lens = [length + resumes for length in lengths]
    return hal.Batch.create(lengths, kv_lens, device=device, state_slots=range(len(lengths)))
