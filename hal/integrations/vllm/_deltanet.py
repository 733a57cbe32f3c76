"""The convolution and the recurrence of Qwen3-Next's and Qwen3.5's delta net, over vLLM's states."""

from __future__ import annotations

import functools
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

import hal
from hal.integrations.vllm._serving import Engine


class HalGatedDeltaNet(QwenGatedDeltaNetAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        engine = Engine()
        what = f"delta net of {self.num_v_heads // self.tp_size} heads, {self.head_k_dim} x {self.head_v_dim}"
        self.served = engine.serve(what, self._describe(engine))

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """vLLM calls this on any layer with a cache that has it."""
        taps = getattr(self.conv1d, "_cpu_unpacked_conv_weight", self.conv1d.weight.data).flatten(1)
        if self.served and self.served.load(conv_weight=taps, a_log=self.A_log.data, dt_bias=self.dt_bias.data):
            self._layout = self.served.op.new_state(1)
        else:
            self.served = None

    def forward(self, hidden_states: Tensor) -> Tensor:
        # Despite its name, this one is plain torch around `_forward_core`, which the CPU's own never calls.
        return super().forward(hidden_states) if self.served is None else self.forward_cuda(hidden_states)

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        assert self.served is not None
        if (metadata := get_forward_context().attn_metadata) is None:  # the memory profiling run
            return
        # hal takes a dense pool, and vLLM's states lie a page apart. So each is a pool of one, used in place.
        for rows, slot, batch in _sequences_of(metadata[self.prefix]):
            conv, recurrent = self.kv_cache
            state = hal.RecurrentState(
                _like(self._layout.conv, conv[slot]), _like(self._layout.recurrent, recurrent[slot])
            )
            core_attn_out[rows] = self.served.op(mixed_qkv[rows], a[rows], b[rows], state, batch)

    def _describe(self, engine: Engine) -> hal.DeltaNetSpec | str:
        config = engine.config
        conv_dtype, state_dtype = self.get_state_dtype()
        if reason := engine.weights_move():
            return reason
        if config.speculative_config is not None:
            return "speculative decoding keeps states of its own"
        if config.kv_transfer_config is not None:
            return "its states are sent to other engines, which expect vLLM's layout"
        if self.activation not in ("silu", "swish"):
            return f"its convolution ends in {self.activation}"
        if conv_dtype != config.model_config.dtype:
            return f"its convolution's state holds {conv_dtype}"
        return hal.DeltaNetSpec(
            num_key_heads=self.num_k_heads // self.tp_size,
            num_value_heads=self.num_v_heads // self.tp_size,
            key_dim=self.head_k_dim,
            value_dim=self.head_v_dim,
            conv_size=self.conv_kernel_size,
            dtype=conv_dtype,
            state_dtype=state_dtype,
            max_tokens=engine.max_tokens,
        )


def _like(layout: Tensor, state: Tensor) -> Tensor:
    """vLLM only copies a state whole, so the order inside it is the kernel's to choose."""
    return state.as_strided(layout.shape, layout.stride())


def _sequences_of(metadata: Any) -> list[tuple[slice, int, hal.Batch]]:
    """The rows, the slot and a batch of each sequence. Made by the first layer of a step."""
    if not hasattr(metadata, "hal_sequences"):
        slots = metadata.non_spec_state_indices_tensor.tolist()
        spans = pairwise(metadata.non_spec_query_start_loc.tolist())
        resumes = [True] * len(slots) if metadata.has_initial_state is None else metadata.has_initial_state.tolist()
        metadata.hal_sequences = [
            (slice(start, stop), slot, _batch(stop - start, has_state))
            for (start, stop), slot, has_state in zip(spans, slots, resumes, strict=False)
            if stop > start
        ]
    return metadata.hal_sequences


@functools.lru_cache(64)
def _batch(tokens: int, has_state: bool) -> hal.Batch:
    """Of the earlier tokens, the op asks only whether there are any."""
    return hal.Batch.create([tokens], [tokens + has_state], state_slots=[0])
