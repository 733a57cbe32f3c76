"""QK-norm, RoPE, the KV store and fused attention."""

from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from hal import Batch, KVCache
from hal.portable import PortableQKV
from hal.vendor import ActiveSequences, AttentionKernel, decode_table, rope_table
from hal_backends._adapter_kit.padding import with_padding_rows
from hal_backends.ascend._lengths import decode_lengths, note_attention

SCATTER = "npu_scatter_pa_kv_cache"
_ROTARY_MODES = {"half": "half", "adjacent": "interleave"}
_UNMASKED, CAUSAL_BOTTOM_RIGHT, _BAND = 0, 3, 4
_MASK_SIZE = 2048


class _NormedQKV(PortableQKV):
    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.plugin.sdk.npu_rms_norm(x.contiguous(), weight, epsilon=eps)[0]


class MropeQKV(_NormedQKV):
    needs = ("npu_rms_norm", "npu_mrope", SCATTER)

    def prepare(self) -> None:
        super().prepare()
        self._table = rope_table(self.spec, self.spec.attention.dtype, self.device)

    def rotate(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        rope = self.spec.rope
        assert rope
        options: dict[str, Any] = {"rotary_mode": _ROTARY_MODES[rope.pairing]}
        if rope.sections and positions.dim() == 2:
            options["mrope_section"] = list(rope.sections)
            if rope.interleaved_sections:
                options["cache_mode"] = "interleave"
        new_q, new_k = self.plugin.sdk.npu_mrope(
            positions.clamp(0, len(self._table) - 1),  # a padding row's may be anything
            q.flatten(1).contiguous(),
            k.flatten(1).contiguous(),
            self._table,
            self.spec.attention.head_dim,
            **options,
        )
        return new_q.view(q.shape), new_k.view(k.shape)

    def store(self, k: Tensor, v: Tensor, cache: KVCache, slots: Tensor) -> None:
        _scatter(self.plugin.sdk, k, v, cache, slots)


class _TorchAnglesQKV(_NormedQKV):
    """Computes each token's angles in torch, so it takes any RoPE, and stores through `cache.write`."""

    def rotate(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        assert self.spec.rope
        axis = 1 if self.spec.rope.pairing == "half" else 2
        cos, sin = (
            torch.stack([angle, angle], axis).flatten(1)[:, None].to(q.dtype).contiguous()
            for angle in self.cos_sin(positions)
        )
        size = cos.shape[-1]
        new_q, new_k = self.turn(q[..., :size], k[..., :size], cos, sin)
        if size == q.shape[-1]:
            return new_q, new_k
        return torch.cat([new_q, q[..., size:]], -1), torch.cat([new_k, k[..., size:]], -1)

    def turn(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Views of [T, heads, rotary_dim], by [T, 1, rotary_dim]."""
        raise NotImplementedError


class RotaryMulQKV(_TorchAnglesQKV):
    needs = ("npu_rms_norm", "npu_rotary_mul")

    def turn(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        assert self.spec.rope
        mode = _ROTARY_MODES[self.spec.rope.pairing]
        new_q, new_k = (self.plugin.sdk.npu_rotary_mul(x.contiguous(), cos, sin, rotary_mode=mode) for x in (q, k))
        return new_q, new_k


class ApplyRotaryQKV(_TorchAnglesQKV):
    """310P's, whose norm takes its weight only in the input's dtype."""

    needs = ("npu_rms_norm", "npu_apply_rotary_pos_emb")

    def prepare(self) -> None:
        super().prepare()
        if self.spec.qk_norm:
            self.norm_weights = [weight.to(self.spec.attention.dtype) for weight in self.norm_weights]

    def turn(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        q, k = (x.clone(memory_format=torch.contiguous_format)[None] for x in (q, k))  # the op works in place
        q, k = self.plugin.sdk.npu_apply_rotary_pos_emb(q, k, cos[None], sin[None], rotary_mode="half")
        return q[0], k[0]


class FusedAttention(AttentionKernel):
    """Stores with the scatter if the SDK has one that can write this layout, and otherwise in torch."""

    needs = ("npu_fused_infer_attention_score",)

    def prepare(self) -> None:
        spec = self.spec
        self._options: dict[str, Any] = {
            "input_layout": "TND",
            "num_heads": spec.num_heads,
            "num_key_value_heads": spec.num_kv_heads,
            "scale": spec.scale,
            "block_size": spec.block_size,
            "sparse_mode": _UNMASKED,
        }
        if spec.causal:
            self._options |= causal_options(self.device)
        if spec.window:
            # The band includes both its ends.
            self._options |= {"sparse_mode": _BAND, "pre_tokens": spec.window - 1, "next_tokens": 0}

    def __call__(self, q: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        note_attention(self.plugin, batch)
        if batch.decode_only:
            return self._attend(q, cache, decode_table(batch), decode_lengths(batch))
        real = ActiveSequences.of(batch)
        if not real.tokens:
            return torch.zeros_like(q)
        lengths = {"actual_seq_lengths": list(accumulate(real.query_lens)), "actual_seq_lengths_kv": real.kv_lens}
        return with_padding_rows(self._attend(q[: real.tokens], cache, batch.block_table[real.select], lengths), len(q))

    def store(self, k: Tensor, v: Tensor, cache: KVCache, slots: Tensor) -> None:
        if hasattr(self.plugin.sdk, SCATTER):
            _scatter(self.plugin.sdk, k, v, cache, slots)
        else:
            super().store(k, v, cache, slots)

    def _attend(self, q: Tensor, cache: KVCache, table: Tensor, lengths: dict[str, list[int]]) -> Tensor:
        # The op would read a 4-D cache as head-major.
        k, v = cache.k.flatten(2), cache.v.flatten(2)
        return self.plugin.sdk.npu_fused_infer_attention_score(
            q.contiguous(), k, v, block_table=table, **lengths, **self._options
        )[0]


def causal_options(device: torch.device) -> dict[str, Any]:
    return {"sparse_mode": CAUSAL_BOTTOM_RIGHT, "atten_mask": _hidden_keys(device)}


def _scatter(sdk: Any, k: Tensor, v: Tensor, cache: KVCache, slots: Tensor) -> None:
    # The op skips a negative slot.
    sdk.npu_scatter_pa_kv_cache(k.contiguous(), v.contiguous(), cache.k, cache.v, slots, cache_mode="Norm")


@cache
def _hidden_keys(device: torch.device) -> Tensor:
    """The one mask that serves every length."""
    return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.int8, device="cpu").triu(1).to(device)
