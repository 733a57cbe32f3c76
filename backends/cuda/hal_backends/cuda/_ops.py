"""hal's kernel classes over the host wrappers. Triton is imported when the first is built, not before."""

from __future__ import annotations

from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import hal
from hal import vendor

from ._cache import Cache
from ._tiles import cdiv

if TYPE_CHECKING:
    from collections.abc import Callable

    from ._gpu import Gpu
    from ._kernels import experts

Routing = tuple[Tensor, Tensor]
Calls = list[tuple[int, bool, int]]
LONG_CALLS = [(1, True, 600), (3, True, 4200), (200, False, 600)]  # a few splits, many, and the largest tile


class _OnGpu(vendor.Kernel[Any]):
    @cached_property
    def gpu(self) -> Gpu:
        return self.plugin.gpu(self.backend.capabilities.target)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.gpu  # noqa: B018 (a broken tuning file is reported by `build`, not by the first call)

    def dense_weight(self, name: str) -> Tensor:
        """A matrix whose rows are dense. It replaces the original, so that a copy does not double the memory."""
        from ._kernels.common import dense_last

        self.tensors[name] = dense_last(self.tensors[name])
        return self.tensors[name]

    def matrices(self, name: str, bias: str, quant: hal.QuantSpec | None) -> vendor.Matrix:
        """As a stack, of one if need be."""
        self.dense_weight(name)
        for part in self.tensors.keys() & {f"{name}_scale", f"{name}_zero"}:
            self.tensors[part] = self.tensors[part].contiguous()
        matrix = vendor.Matrix.find(self.tensors, name, quant, bias=bias)
        return matrix if len(matrix.shape) == 3 else matrix.expert(None)

    def router(self, spec: hal.RouterSpec) -> Callable[[Tensor, Tensor | None], Routing]:
        from ._kernels.router import route

        return partial(
            route,
            self.gpu,
            top_k=spec.top_k,
            scoring=spec.scoring,
            renormalize=spec.renormalize,
            scale=spec.scale,
            groups=spec.num_groups,
            top_groups=spec.top_groups,
            bias=self.tensors.get("selection_bias"),
            table=self.tensors.get("token_table"),
        )

    def experts(
        self, spec: hal.ExpertsSpec, shared: hal.SharedExpertSpec | None = None
    ) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        from ._kernels.experts import Experts, Shared, run_experts
        from ._kernels.gemm import Activation

        kind = spec.activation.kind
        activation = Activation(
            kind, spec.gated, spec.activation.limit, spec.activation.alpha if kind == "gpt_oss" else None
        )
        if kind == "situ":
            activation = activation._replace(limit=spec.activation.up_cap, alpha=spec.activation.gate_cap)
        up, down = self.matrices("w13", "b13", spec.quant), self.matrices("w2", "b2", spec.quant)
        routed = Experts(up, down, activation, spec.num_experts, self.tensors.get("expert_map"), spec.weight_input)
        side: experts.Shared | None = None
        if shared:
            up, down = self.matrices("shared_w13", "", shared.quant), self.matrices("shared_w2", "", shared.quant)
            side = Shared(up, down, activation, self.tensors.get("shared_gate"))
        return partial(run_experts, self.gpu, experts=routed, shared=side)


class Router(_OnGpu, vendor.RouterKernel):
    def prepare(self) -> None:
        self._route = self.router(self.spec)

    def __call__(self, logits: Tensor, token_ids: Tensor | None) -> Routing:
        return self._route(logits, token_ids)


class Experts(_OnGpu, vendor.ExpertsKernel):
    @classmethod
    def large_calls(cls, spec: hal.ExpertsSpec) -> Calls:
        """For each height of tile."""
        return [(min(rows * spec.num_experts // spec.top_k, 8192), False, 0) for rows in (16, 64, 256)]

    def prepare(self) -> None:
        self._run = self.experts(self.spec)

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        return self._run(x, weights, ids)


class MoE(_OnGpu, vendor.MoEKernel):
    """Beyond its parts: the shared expert runs on a second stream, and is added by the combine."""

    @classmethod
    def large_calls(cls, spec: hal.MoESpec) -> Calls:
        return Experts.large_calls(spec.experts)

    def prepare(self) -> None:
        from ._kernels.dense import router_logits

        spec, dtype = self.spec, self.spec.experts.dtype
        self._route, self._run = self.router(spec.router), self.experts(spec.experts, spec.shared)
        if "router_weight" in self.tensors:
            weight = self.dense_weight("router_weight")
            tensors = self.tensors | {"router_weight": weight if weight.dtype == dtype else weight.float()}
            matrices = vendor.Matrix.find(tensors, "router_weight", None, bias="logit_bias").expert(None)
            self._logits = partial(
                router_logits, self.gpu, matrices=matrices, may_round=spec.router_dtype in (None, dtype)
            )

    def __call__(self, x: Tensor, token_ids: Tensor | None, logits: Tensor | None, routing: Routing | None) -> Tensor:
        return self._run(x, *(routing or self._route(self._logits(x) if logits is None else logits, token_ids)))


class CublasLinear(_OnGpu, vendor.LinearKernel):
    def prepare(self) -> None:
        from ._kernels.dense import cublas

        bias = self.tensors["bias"].to(self.spec.dtype) if self.spec.has_bias else None
        self._run = partial(cublas, self.gpu, weight=self.tensors["weight"], bias=bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._run(x)


class Linear(_OnGpu, vendor.LinearKernel):
    @classmethod
    def large_calls(cls, spec: hal.LinearSpec) -> Calls:
        """The largest tile is taken once it fills the GPU."""
        return [(32, False, 0), (64, False, 0), (min(cdiv(1 << 22, spec.out_features), 16384), False, 0)]

    def prepare(self) -> None:
        from ._kernels.dense import linear

        matrices = self.matrices("weight", "bias", self.spec.quant)
        self._run = partial(linear, self.gpu, matrices=matrices, dtype=self.spec.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return self._run(x)


class Norm(_OnGpu, vendor.NormKernel):
    def prepare(self) -> None:
        from ._kernels.norm import normalize

        fields = ("eps", "offset", "input_scale", "gate_activation", "gate_first", "num_groups")
        self._run = partial(normalize, self.gpu, **{name: getattr(self.spec, name) for name in fields})

    def __call__(self, x: Tensor, residual: Tensor | None, gate: Tensor | None) -> Tensor | tuple[Tensor, Tensor]:
        normed, total = self._run(x, self.tensors["weight"], residual, gate)
        return normed if total is None else (normed, total)


class Attention(_OnGpu, vendor.AttentionKernel):
    @classmethod
    def large_calls(cls, spec: hal.AttentionSpec) -> Calls:
        return LONG_CALLS

    def prepare(self) -> None:
        from ._kernels.attention import attend
        from ._kernels.qkv import store

        spec, self._store = self.spec, store
        self._run = partial(
            attend,
            self.gpu,
            scale=spec.scale,
            causal=spec.causal,
            window=spec.window,
            chunk=spec.chunk,
            index_span=spec.index_span,
            returns_lse=spec.returns_lse,
            softcap=spec.softcap,
            sinks=self.tensors.get("sinks"),
        )

    def __call__(self, q: Tensor, cache: hal.KVCache, batch: hal.Batch, indices: Tensor | None = None) -> Any:
        return self.attend_into(None, q, cache, batch, indices)

    def attend_into(
        self, out: Tensor | None, q: Tensor, cache: hal.KVCache, batch: hal.Batch, indices: Tensor | None = None
    ) -> Any:
        lengths = _query_start(batch), batch.kv_lens, batch.block_table
        bounds = {"max_query_len": batch.max_query_len, "max_kv_len": batch.max_kv_len}
        return self._run(q, _tensors(cache), *lengths, **bounds, indices=indices, out=out)

    def store(self, k: Tensor, v: Tensor, cache: hal.KVCache, slots: Tensor) -> None:
        self._store(self.gpu, k, v, _tensors(cache), slots)


class Merge(_OnGpu, vendor.MergeKernel):
    def prepare(self) -> None:
        from ._kernels.merge import merge

        self._run = partial(merge, self.gpu)

    def __call__(self, out1: Tensor, lse1: Tensor, out2: Tensor, lse2: Tensor) -> tuple[Tensor, Tensor]:
        return self._run(out1, lse1, out2, lse2)


class QKV(_OnGpu, vendor.QKVKernel):
    def prepare(self) -> None:
        from ._kernels.qkv import HeadNorm, rotate_and_store
        from ._kernels.rotation import Rotation

        rope, qk_norm, head_dim = self.spec.rope, self.spec.qk_norm, self.spec.attention.head_dim
        rotation = norm = None
        if rope:
            axes = torch.tensor(rope.axes(head_dim), dtype=torch.int32, device=self.device)
            rotation = Rotation(
                rope.frequencies(head_dim).to(self.device), axes, rope.amplitude, rope.pairing == "adjacent"
            )
        if qk_norm:
            weights = self.tensors["q_norm"], self.tensors["k_norm"]
            norm = HeadNorm(*weights, qk_norm.eps, qk_norm.offset, qk_norm.kind == "across_heads", qk_norm.norms_values)
        self._run = partial(
            rotate_and_store,
            self.gpu,
            rotation=rotation,
            norm=norm,
            temperature=self.spec.temperature,
            keys_as_values=self.spec.keys_as_values,
        )

    def __call__(self, x: Tensor, cache: hal.KVCache, batch: hal.Batch) -> Tensor:
        return self._run(x, _tensors(cache), batch.slots, batch.positions)


class _Recurrent(_OnGpu):
    def _use(self, **options: Any) -> None:
        from ._kernels import recurrent

        tensors, self._kernels = self.tensors, recurrent
        vectors = tensors.get("conv_bias"), tensors["a_log"], tensors["dt_bias"], tensors.get("skip")
        taps, key_heads = tensors["conv_weight"].T.contiguous(), self.spec.state_sizes.key_heads
        self._weights = recurrent.Weights(taps, *vectors, key_heads, **options)

    def commit(self, state: hal.RecurrentState, batch: hal.Batch, accepted: Tensor) -> None:
        assert batch.state_slots is not None
        sequences = self._kernels.Sequences(batch.query_start, batch.kv_lens, batch.state_slots)
        self._kernels.commit(self.gpu, state, sequences, accepted, self._weights)

    def _advance(
        self, x: Tensor, a: Tensor, b: Tensor | None, state: hal.RecurrentState, batch: hal.Batch, **marks: Tensor
    ) -> Tensor:
        assert batch.state_slots is not None
        sequences = self._kernels.Sequences(_query_start(batch), batch.kv_lens, batch.state_slots, **marks)
        return self._kernels.advance(self.gpu, x, a, b, state, sequences, self._weights)


class DeltaNet(_Recurrent, vendor.DeltaNetKernel):
    state_layout = "value_major"  # decode sums over keys, which then stays within a warp

    def prepare(self) -> None:
        self._use(per_channel=self.spec.decay_per_channel, bound=self.spec.decay_bound)

    def __call__(
        self, qkv: Tensor, a: Tensor, b: Tensor, state: hal.RecurrentState, batch: hal.Batch, **marks: Tensor
    ) -> Tensor:
        return self._advance(qkv, a, b, state, batch, **marks)


class Mamba2(_Recurrent, vendor.Mamba2Kernel):
    state_layout = "value_major"

    def prepare(self) -> None:
        self._use()

    def __call__(self, xbc: Tensor, dt: Tensor, state: hal.RecurrentState, batch: hal.Batch, **marks: Tensor) -> Tensor:
        return self._advance(xbc, dt, None, state, batch, **marks)


def _tensors(cache: hal.KVCache) -> Cache:
    return Cache(cache.k, cache.v, cache.k_scale, cache.v_scale)


def _query_start(batch: hal.Batch) -> Tensor | None:
    return None if batch.decode_only else batch.query_start
