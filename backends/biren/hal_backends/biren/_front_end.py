"""BR1xx's four fused ops for projection, QK-norm, RoPE and the KV store. Their arguments have no known names."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hal import Batch, KVCache
from hal.vendor import QKVKernel
from hal_backends.biren import _assumptions as assumed

# The vendor projects inside the op up to this many tokens, whatever the phase.
SWITCH = 512


class RopeStore(QKVKernel):
    """The two ops that take the projection's result."""

    needs: tuple[str, ...] = ("br_fused_rms_rope_kvstore_infer", "br_fused_rms_mrope_kvstore_infer")

    def prepare(self) -> None:
        spec = self.spec
        assert spec.qk_norm and spec.rope
        norms = [self.tensors[name] + spec.qk_norm.offset for name in ("q_norm", "k_norm")]  # float32, as the ops want
        tables = assumed.tables(spec, self.device)
        self._constants = (spec.widths, spec.attention.head_dim, spec.qk_norm.eps, *norms, *tables)
        self._section = spec.rope.sections[-1:] if spec.rope.sections else ()
        self._two_dies = self.backend.capabilities.target.chip == assumed.TWO_DIES
        self._counts_new_tokens = not self._takes_cached_lengths()

    def __call__(self, x: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        qkv = assumed.by_die(x, 1, self.spec) if self._two_dies else x
        return self._store(qkv, cache, batch, self._counts_new_tokens)

    def _store(self, qkv: Tensor, cache: KVCache, batch: Batch, counts_new_tokens: bool) -> Tensor:
        """`qkv` has its columns in the card's order."""
        sdk, sequences = self.plugin.sdk, assumed.sequences(batch, counts_new_tokens)
        op = sdk.br_fused_rms_mrope_kvstore_infer if self._section else sdk.br_fused_rms_rope_kvstore_infer
        results = op(qkv.contiguous()[None], *self._common(cache, batch), *sequences, *self._section)
        return assumed.queries(results, self.spec)

    def _takes_cached_lengths(self) -> bool:
        """Whether `context_lens` leaves out the new tokens, which no source says, so the op is asked.

        One token follows one that is cached. Under the other reading it lands a slot early, still inside the cache.
        """
        attention = self.spec.attention
        size = attention.block_size or 1
        shape = (2, 2, size, attention.num_kv_heads, attention.head_dim)
        scratch = torch.zeros(shape, dtype=attention.dtype, device=self.device)
        qkv, batch = scratch.new_ones(1, sum(self.spec.widths)), Batch.create([1], [2], [[0, 1]], size, self.device)
        try:
            self._store(qkv, KVCache(scratch[0], scratch[1]), batch, counts_new_tokens=False)
        except RuntimeError:  # it may check the lengths against the slots; any other cause comes back in the trial
            return False
        return bool(scratch.cpu()[1].flatten(0, 1)[1].all())

    def _common(self, cache: KVCache, batch: Batch) -> tuple[Any, ...]:
        return *self._constants, assumed.kv_cache(cache), *assumed.indices(self.spec, batch)


class PrefixAttention(RopeStore):
    needs = (*RopeStore.needs, "br_qwen3_prefix_attn_infer", "br_qwen3_vl_prefix_attn_infer")

    def prepare(self) -> None:
        super().prepare()
        if self._two_dies:
            names = self.tensors.keys() & {"weight", "weight_scale", "bias"}
            self.tensors |= {name: assumed.by_die(self.tensors[name], 0, self.spec) for name in names}
        self.tensors["weight"] = self.tensors["weight"].contiguous()
        self._weight, self._bias, self._scales = assumed.projection(self.tensors)

    def weights(self) -> dict[str, Tensor]:
        weight = self.tensors["weight"]
        return {"weight": assumed.by_part(weight, self.spec) if self._two_dies else weight}

    def __call__(self, x: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        if len(x) > SWITCH:
            return self._store(self._project(x), cache, batch, self._counts_new_tokens)
        sdk = self.plugin.sdk
        op = sdk.br_qwen3_vl_prefix_attn_infer if self._section else sdk.br_qwen3_prefix_attn_infer
        arguments = (x.contiguous()[None], self._weight, *self._common(cache, batch), *self._section)
        return assumed.queries(op(*arguments, bias=self._bias, scales=self._scales), self.spec)

    def _project(self, x: Tensor) -> Tensor:
        out = F.linear(x, self.tensors["weight"].to(x.dtype))  # bfloat16 holds int8 exactly
        if self.spec.quant:
            out = out * self.tensors["weight_scale"]
        if self.spec.has_bias:
            out = out + self.tensors["bias"]
        return out.to(x.dtype)
