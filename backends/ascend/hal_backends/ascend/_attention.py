"""QK-norm, RoPE, the KV store and fused attention."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from hal import Batch, CaptureError, InvalidInput, KVCache
from hal.portable import PortableQKV
from hal.vendor import ActiveSequences, AttentionKernel, decode_table, is_capturing, rope_table
from hal_backends._adapter_kit.padding import with_padding_rows

_ROTARY_MODES = {"half": "half", "adjacent": "interleave"}
_UNMASKED, _CAUSAL_BOTTOM_RIGHT, _BAND = 0, 3, 4
_MASK_SIZE = 2048
_MAX_SEQUENCES, _MAX_DECODE_KEYS = 4096, 262144

_watched: ContextVar[list[Batch] | None] = ContextVar("watched", default=None)


class _NormedQKV(PortableQKV):
    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.plugin.sdk.npu_rms_norm(x.contiguous(), weight, epsilon=eps)[0]


class MropeQKV(_NormedQKV):
    needs = ("npu_rms_norm", "npu_mrope", "npu_scatter_pa_kv_cache")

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


class RotaryMulQKV(_NormedQKV):
    """Computes each token's angles in torch, so it takes any RoPE, and stores through `cache.write`."""

    needs = ("npu_rms_norm", "npu_rotary_mul")

    def rotate(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        assert self.spec.rope
        pairing = self.spec.rope.pairing
        cos, sin = (
            torch.stack([angle, angle], 1 if pairing == "half" else 2).flatten(1)[:, None].to(q.dtype).contiguous()
            for angle in self.cos_sin(positions)
        )
        size = cos.shape[-1]

        def turn(x: Tensor) -> Tensor:
            head = x[..., :size].contiguous()
            turned = self.plugin.sdk.npu_rotary_mul(head, cos, sin, rotary_mode=_ROTARY_MODES[pairing])
            return turned if size == x.shape[-1] else torch.cat([turned, x[..., size:]], -1)

        return turn(q), turn(k)


class FusedAttention(AttentionKernel):
    needs = ("npu_fused_infer_attention_score", "npu_scatter_pa_kv_cache")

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
            self._options |= {"sparse_mode": _CAUSAL_BOTTOM_RIGHT, "atten_mask": _hidden_keys(self.device)}
        if spec.window:
            # Assumes that the band includes both its ends.
            self._options |= {"sparse_mode": _BAND, "pre_tokens": spec.window - 1, "next_tokens": 0}

    def __call__(self, q: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        if batch.num_sequences > _MAX_SEQUENCES:
            raise InvalidInput(f"batch has {batch.num_sequences} sequences; Ascend takes up to {_MAX_SEQUENCES}")
        if (watched := _watched.get()) is not None:
            watched.append(batch)
        elif self.plugin.runtime.is_current_stream_capturing() and not is_capturing():  # an engine's graph
            raise CaptureError(
                "Ascend's attention takes its lengths from the host, and this graph would freeze them; "
                "capture with hal.GraphRunner or backend.capture, or keep attention outside the graph"
            )
        if batch.decode_only:
            return self._attend(q, cache, decode_table(batch), decode_lengths(batch))
        real = ActiveSequences.of(batch)
        if not real.tokens:
            return torch.zeros_like(q)
        lengths = {"actual_seq_lengths": list(accumulate(real.query_lens)), "actual_seq_lengths_kv": real.kv_lens}
        return with_padding_rows(self._attend(q[: real.tokens], cache, batch.block_table[real.select], lengths), len(q))

    def store(self, k: Tensor, v: Tensor, cache: KVCache, slots: Tensor) -> None:
        _scatter(self.plugin.sdk, k, v, cache, slots)

    def _attend(self, q: Tensor, cache: KVCache, table: Tensor, lengths: dict[str, list[int]]) -> Tensor:
        # The op would read a 4-D cache as head-major.
        k, v = cache.k.flatten(2), cache.v.flatten(2)
        return self.plugin.sdk.npu_fused_infer_attention_score(
            q.contiguous(), k, v, block_table=table, **lengths, **self._options
        )[0]


def decode_lengths(batch: Batch) -> dict[str, list[int]]:
    """Attention's host arguments for a decode batch. A padding row is a sequence with one key."""
    assert batch.host
    if (longest := max(batch.host.kv_lens)) > _MAX_DECODE_KEYS:
        raise InvalidInput(f"batch has a sequence of {longest} keys; Ascend decodes up to {_MAX_DECODE_KEYS}")
    return {
        "actual_seq_lengths": list(range(1, batch.num_sequences + 1)),
        "actual_seq_lengths_kv": [max(length, 1) for length in batch.host.kv_lens],
    }


@contextmanager
def watch_attention() -> Iterator[list[Batch]]:
    """Collects the batch of each attention call, whose lengths the caller is then to refresh."""
    batches: list[Batch] = []
    token = _watched.set(batches)
    try:
        yield batches
    finally:
        _watched.reset(token)


def _scatter(sdk: Any, k: Tensor, v: Tensor, cache: KVCache, slots: Tensor) -> None:
    # Assumes that a negative slot is skipped.
    sdk.npu_scatter_pa_kv_cache(k.contiguous(), v.contiguous(), cache.k, cache.v, slots, cache_mode="Norm")


@cache
def _hidden_keys(device: torch.device) -> Tensor:
    """The one mask that serves every length."""
    return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.int8, device="cpu").triu(1).to(device)
