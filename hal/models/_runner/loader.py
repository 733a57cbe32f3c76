"""Building ops from a checkpoint: copying this rank's slices, and quantising them where the spec says so."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import hal
from hal.models._family import Family
from hal.models._runner.checkpoint import Checkpoint
from hal.models._runner.matrix import Matrix
from hal.models._runner.ranks import Ranks

Rows = Sequence[Matrix]  # blocks of rows that make one matrix
Specs = Mapping[str, Any]  # a layer's, by role


@dataclass
class Loader:
    backend: hal.Backend
    checkpoint: Checkpoint
    family: Family
    ranks: Ranks
    dtype: torch.dtype
    quantize: bool
    """Quantise float weights. Otherwise a module that an int8 checkpoint left in float stays so."""
    calibrating: bool = False
    """Build float ops that keep their input in `inputs`, for the quantised op of the same name to be smoothed with."""
    inputs: dict[str, Tensor] = field(default_factory=dict)

    def copy(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return tensor.to(self.backend.device, dtype, copy=True)

    def vector(self, name: str, *shape: int) -> Tensor:
        return self.copy(self.checkpoint.floats(name, *shape))

    def norm(self, module: str, spec: hal.NormSpec) -> hal.Norm:
        return self.backend.build(spec, weight=self.vector(f"{module}.weight", spec.size))

    def projection(self, name: str, spec: hal.LinearSpec | hal.QKVSpec, rows: Rows, **vectors: Tensor | None) -> Any:
        quant = self._quant(spec.quant, [rows])
        tensors = {key: value[0] for key, value in self._stack("weight", [rows], quant).items()}
        tensors |= {key: value for key, value in vectors.items() if value is not None}
        spec = spec.replace(quant=quant)
        if quant and "weight_scale" not in tensors:
            tensors = hal.quantize(spec, tensors, calibration=self.inputs.pop(name, None))
        return self._built(name, spec, tensors)

    def output(self, module: str, spec: hal.LinearSpec, whole: hal.LinearSpec, own: range) -> Any:
        """A mixer's last projection, of which this rank holds the columns `own`."""
        weight = self.checkpoint.matrix(module, whole.out_features, whole.in_features).columns(own)
        bias = self.vector(f"{module}.bias", whole.out_features) if whole.has_bias else None
        return self.projection(module, spec, [weight], bias=bias if spec.has_bias else None)

    def experts(
        self, name: str, spec: hal.ExpertsSpec, w13: Sequence[Rows], w2: Sequence[Rows], **biases: Tensor
    ) -> Any:
        spec, tensors = self._experts(spec, w13, w2, biases, self.inputs.pop(name, None))
        return self._built(name, spec, tensors)

    def moe(
        self,
        name: str,
        spec: hal.MoESpec,
        routed: tuple[Sequence[Rows], Sequence[Rows]],
        shared: tuple[Rows, Rows] | None,
        **tensors: Tensor,
    ) -> Any:
        x, routing = self.inputs.pop(name, None), None
        others: dict[str, Tensor] = {key: tensors[key] for key in ("b13", "b2") if key in tensors}
        if x is not None:
            router = self.backend.build(spec.router, selection_bias=tensors.get("selection_bias"))
            routing = router(x.float() @ tensors["router_weight"].float().T + tensors.get("logit_bias", 0))
        if spec.ep_size > 1:
            own = self.ranks.shard.experts(spec.experts.num_experts)
            places = [own.index(expert) if expert in own else -1 for expert in range(spec.experts.num_experts)]
            others["expert_map"] = torch.tensor(places, device=self.backend.device)
        experts, matrices = self._experts(spec.experts, *routed, others, x, routing)
        if spec.shared and shared:
            one, found = self._experts(spec.parts()["shared"], [shared[0]], [shared[1]], {}, x)
            matrices |= {f"shared_{key}": value[0] for key, value in found.items()}
            spec = spec.replace(shared=spec.shared.model_copy(update={"quant": one.quant}))
        groups = {"tp_group": self.ranks.tp_group, "ep_group": self.ranks.ep_group}
        return self._built(name, spec.replace(experts=experts), tensors | matrices | groups)

    def _experts(
        self,
        spec: Any,
        w13: Sequence[Rows],
        w2: Sequence[Rows],
        others: dict[str, Tensor],
        calibration: Tensor | None,
        routing: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[hal.ExpertsSpec, dict[str, Tensor]]:
        spec = spec.replace(quant=self._quant(spec.quant, [*w13, *w2]))
        stored = spec.quant if _all_int8([*w13, *w2]) else None
        tensors = self._stack("w13", w13, stored) | self._stack("w2", w2, stored) | others
        if spec.quant and not stored:
            tensors = hal.quantize(spec, tensors, calibration=calibration, routing=routing)
        return spec, tensors

    def _quant(self, wanted: hal.QuantSpec | None, matrices: Sequence[Rows]) -> hal.QuantSpec | None:
        return wanted if not self.calibrating and (self.quantize or _all_int8(matrices)) else None

    def _stack(self, name: str, matrices: Sequence[Rows], quant: hal.QuantSpec | None) -> dict[str, Tensor]:
        """[matrices, out, in] on the device, with its scales if it stays in int8."""
        dtype = torch.int8 if quant and _all_int8(matrices) else self.dtype
        heights, width = [len(block.values) for block in matrices[0]], matrices[0][0].values.shape[1]
        stack = torch.empty(len(matrices), sum(heights), width, dtype=dtype, device=self.backend.device)
        for matrix, blocks in zip(stack, matrices, strict=True):
            for rows, block in zip(matrix.split(heights), blocks, strict=True):
                rows.copy_(block.read(dtype))
        if dtype is not torch.int8:
            return {name: stack}
        scales = [block.scale.float() for blocks in matrices for block in blocks if block.scale is not None]
        return {name: stack, f"{name}_scale": self.copy(torch.cat(scales).view(stack.shape[:2]))}

    def _built(self, name: str, spec: hal.Spec[Any], arguments: dict[str, Any]) -> Any:
        op = self.backend.build(spec, **arguments)

        def keep_input(x: Tensor, *others: Any, **options: Any) -> Any:
            self.inputs[name] = x
            return op(x, *others, **options)

        return keep_input if self.calibrating else op


def widened(heads: range, size: int) -> range:
    """The channels of some heads."""
    return range(heads.start * size, heads.stop * size)


def _all_int8(matrices: Sequence[Rows]) -> bool:
    return all(block.scale is not None for blocks in matrices for block in blocks)
