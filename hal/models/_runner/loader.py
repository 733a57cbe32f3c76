"""Building ops from a checkpoint: copying this rank's slices, and quantising them where the spec says so."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

import hal
from hal.formats.format import FLOAT
from hal.formats.matrix import Matrix
from hal.formats.registry import FORMATS
from hal.models._family import Family
from hal.models._runner.checkpoint import Checkpoint, as_floats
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
    """Quantise float weights. Otherwise a module that a quantised checkpoint left in float stays so."""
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
        quant, as_stored = self._quant(spec.quant, [rows])
        tensors = self._stack([rows], quant if as_stored else None).expert(0).named("weight")
        tensors |= {key: value for key, value in vectors.items() if value is not None}
        spec = spec.replace(quant=quant)
        if quant and not as_stored:
            tensors = hal.quantize(spec, tensors, calibration=self.inputs.pop(name, None))
        return self._built(name, spec, tensors)

    def output(self, module: str, spec: hal.LinearSpec, whole: hal.LinearSpec, own: range) -> Any:
        """A mixer's last projection, of which this rank holds the columns `own`."""
        weight = self.checkpoint.matrix(module, whole.out_features, whole.in_features).columns(own.start, own.stop)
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
        quant, as_stored = self._quant(spec.quant, [*w13, *w2])
        spec, stored = spec.replace(quant=quant), quant if as_stored else None
        tensors = self._stack(w13, stored).named("w13") | self._stack(w2, stored).named("w2") | others
        if quant and not as_stored:
            tensors = hal.quantize(spec, tensors, calibration=calibration, routing=routing)
        return spec, tensors

    def _quant(self, wanted: hal.QuantSpec | None, matrices: Sequence[Rows]) -> tuple[hal.QuantSpec | None, bool]:
        """The format in which an op runs, and whether all its matrices are stored in it."""
        if wanted is None or self.calibrating:
            return None, False
        # Formats that differ only in their activations, as w8a8 and w8a16 do, store the same tensors.
        grids = FORMATS[wanted.scheme].grids.items() if wanted.scheme in FORMATS else {}.items()
        as_stored = all(block.format.grids.items() <= grids for blocks in matrices for block in blocks)
        return wanted if as_stored or self.quantize else None, as_stored

    def _stack(self, matrices: Sequence[Rows], stored: hal.QuantSpec | None) -> Matrix:
        """[matrices, out, in] on the device: in the format in which they are `stored`, or else as floats."""
        first, device = matrices[0][0], self.backend.device
        bounds = list(accumulate((block.shape[0] for block in matrices[0]), initial=0))
        shape = (len(matrices), bounds[-1], first.shape[1])
        weight_format, float_dtype = (first.format, torch.float32) if stored else (FLOAT, self.dtype)
        parts = {
            role: torch.empty(grid.shape(shape), dtype=grid.dtype or float_dtype, device=device)
            for role, grid in weight_format.grids.items()
        }
        stack = Matrix(weight_format, parts)
        for index, blocks in enumerate(matrices):
            for block, (start, stop) in zip(blocks, pairwise(bounds), strict=True):
                for role, target in stack.expert(index).rows(start, stop).parts.items():
                    target.copy_(block.parts[role] if stored else as_floats(block))
        return stack

    def _built(self, name: str, spec: hal.Spec[Any], arguments: dict[str, Any]) -> Any:
        op = self.backend.build(spec, **arguments)

        def keep_input(x: Tensor, *others: Any, **options: Any) -> Any:
            self.inputs[name] = x
            return op(x, *others, **options)

        return keep_input if self.calibrating else op


def widened(heads: range, size: int) -> range:
    """The channels of some heads."""
    return range(heads.start * size, heads.stop * size)


def rows_of(matrix: Matrix, own: range, start: int = 0) -> Matrix:
    """The rows `own` of those that begin at `start`."""
    return matrix.rows(start + own.start, start + own.stop)
