"""Building ops from a checkpoint: copying this rank's slices, and quantising them where the spec says so."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

import hal
from hal.formats.format import FLOAT
from hal.formats.matrix import Matrix
from hal.models._config import Config
from hal.models._family import Family
from hal.models._layers import column_block
from hal.models._runner.checkpoint import Checkpoint
from hal.models._runner.layer_norm import LayerNorm
from hal.models._runner.offloaded import Offloaded
from hal.models._runner.ranks import Ranks
from hal.models._stored_quant.matrix import StoredMatrix, common_format

Rows = Sequence[StoredMatrix]  # blocks of rows that make one matrix
Specs = Mapping[str, Any]  # a layer's, by role


@dataclass
class Loader:
    backend: hal.Backend
    checkpoint: Checkpoint
    config: Config
    ranks: Ranks
    dtype: torch.dtype
    quantize: bool
    """Quantise float weights. Otherwise a module that a quantised checkpoint left in float stays so."""
    max_drafts: int = 0
    saves_state: bool = False
    """These two are for the states that no op keeps."""
    calibrating: bool = False
    """Build float ops that keep their input in `inputs`, for the quantised op of the same name to be smoothed with."""
    inputs: dict[str, Tensor] = field(default_factory=dict)
    experts_backend: hal.Backend | None = None
    """Where the MoE ops are built, if not on `backend`. Their matrices go there straight from the files."""

    @property
    def family(self) -> Family:
        return self.config.family

    def copy(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return tensor.to(self.backend.device, dtype, copy=True)

    def vector(self, name: str, *shape: int) -> Tensor:
        return self.copy(self.checkpoint.floats(name, *shape))

    def channels(self, size: int, quant: hal.QuantSpec | None) -> range:
        """This rank's share of an intermediate size, as its spec has it."""
        return self.ranks.shard.channels(size, column_block(quant))

    def norm(self, module: str, spec: hal.NormSpec) -> hal.Norm:
        return self.backend.build(spec, weight=self.vector(f"{module}.weight", spec.size))

    def layer_norm(self, module: str, spec: hal.NormSpec, has_bias: bool) -> LayerNorm:
        bias = self.vector(f"{module}.bias", spec.size).to(self.dtype) if has_bias else None
        return LayerNorm(self.norm(module, spec), bias)

    def residual_norm(self, module: str, spec: hal.NormSpec) -> Any:
        """One of the norms between branches, of the model's kind."""
        kind = self.config.norm_kind
        return self.norm(module, spec) if kind == "rms" else self.layer_norm(module, spec, kind == "biased_layer")

    def projection(self, name: str, spec: hal.LinearSpec | hal.QKVSpec, rows: Rows, **vectors: Tensor | None) -> Any:
        return self.projections(name, spec, {"weight": rows}, **vectors)

    def projections(self, name: str, spec: Any, matrices: Mapping[str, Rows], **vectors: Tensor | None) -> Any:
        """An op whose matrices, given by their tensors' names, have one format."""
        quant, as_stored = self._quant(name, spec.quant, list(matrices.values()))
        tensors: dict[str, Tensor] = {}
        for matrix, rows in matrices.items():
            tensors |= self._stack([rows], quant if as_stored else None).expert(0).named(matrix)
        tensors |= {key: value for key, value in vectors.items() if value is not None}
        spec = spec.replace(quant=quant)
        if quant and not as_stored:
            tensors = hal.quantize(spec, tensors, calibration=self.inputs.pop(name, None))
        return self._built(name, spec, tensors)

    def output(self, module: str, spec: hal.LinearSpec, whole: hal.LinearSpec, own: range) -> Any:
        """A mixer's last projection, of which this rank holds the columns `own`."""
        weight = self.checkpoint.matrix(module, whole.out_features, whole.in_features).columns(own)
        bias = self.vector(f"{module}.bias", whole.out_features) if whole.has_bias else None
        return self.projection(module, spec, [weight], bias=bias if spec.has_bias else None)

    def mlp(self, name: str, spec: hal.ExpertsSpec, w13: Rows, w2: Rows, **biases: Tensor) -> Any:
        """`model_specs` describes a dense network as a single expert, and `biases` are stacks of one."""
        spec, stacks = self._experts(name, spec, [w13], [w2], biases, self.inputs.pop(name, None))
        dense = hal.MLPSpec(**{field: getattr(spec, field) for field in hal.MLPSpec.model_fields})
        return self._built(name, dense, {key: stack[0] for key, stack in stacks.items()})

    def moe(
        self,
        name: str,
        spec: hal.MoESpec,
        routed: tuple[Sequence[Rows], Sequence[Rows]],
        shared: tuple[Rows, Rows] | None,
        **tensors: Tensor,
    ) -> Any:
        if (apart := self.experts_backend) is not None:
            there = {key: tensor.to(apart.device) for key, tensor in tensors.items()}
            moe = replace(self, backend=apart, experts_backend=None).moe(name, spec, routed, shared, **there)
            return Offloaded(moe, apart.device)
        x, routing = self.inputs.pop(name, None), None
        if "router_weight" not in tensors:  # smoothing needs each token's experts
            x = None
        others: dict[str, Tensor] = {key: tensors[key] for key in ("b13", "b2") if key in tensors}
        if x is not None and not spec.router.hashed:  # with no routing, every expert is smoothed for every token
            router = self.backend.build(spec.router, selection_bias=tensors.get("selection_bias"))
            routing = router(x.float() @ tensors["router_weight"].float().T + tensors.get("logit_bias", 0))
        if spec.ep_size > 1:
            own = self.ranks.shard.experts(spec.experts.num_experts)
            places = [own.index(expert) if expert in own else -1 for expert in range(spec.experts.num_experts)]
            others["expert_map"] = torch.tensor(places, device=self.backend.device)
        experts, matrices = self._experts(name, spec.experts, *routed, others, x, routing)
        if spec.shared and shared:
            one, found = self._experts(name, spec.parts()["shared"], [shared[0]], [shared[1]], {}, x)
            matrices |= {f"shared_{key}": value[0] for key, value in found.items()}
            spec = spec.replace(shared=spec.shared.model_copy(update={"quant": one.quant}))
        groups = {"tp_group": self.ranks.tp_group, "ep_group": self.ranks.ep_group}
        return self._built(name, spec.replace(experts=experts), tensors | matrices | groups)

    def _experts(
        self,
        name: str,
        spec: Any,
        w13: Sequence[Rows],
        w2: Sequence[Rows],
        others: dict[str, Tensor],
        calibration: Tensor | None,
        routing: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[hal.ExpertsSpec, dict[str, Tensor]]:
        quant, as_stored = self._quant(name, spec.quant, [*w13, *w2])
        spec, stored = spec.replace(quant=quant), quant if as_stored else None
        tensors = self._stack(w13, stored).named("w13") | self._stack(w2, stored).named("w2") | others
        if quant and not as_stored:
            tensors = hal.quantize(spec, tensors, calibration=calibration, routing=routing)
        return spec, tensors

    def _quant(
        self, name: str, wanted: hal.QuantSpec | None, matrices: Sequence[Rows]
    ) -> tuple[hal.QuantSpec | None, bool]:
        """The format in which an op runs, and whether it holds the stored codes. The tensors overrule the config."""
        if self.calibrating:
            return None, False
        if wanted and _fit(matrices, wanted):
            return wanted, True
        if self.quantize:
            return wanted, False
        stored = {block.quant for blocks in matrices for block in blocks}
        if common := common_format(stored):
            for quant in (common, common.finer()):
                if _fit(matrices, quant):
                    return quant, True
        if wanted and any(stored):
            warnings.warn(f"{name} is decoded to float: no one format holds its matrices", stacklevel=1)
        return None, False

    def _stack(self, matrices: Sequence[Rows], stored: hal.QuantSpec | None) -> Matrix:
        """[matrices, out, in] on the device: in the format in which they are `stored`, or else as floats."""
        bounds = list(accumulate((block.shape[0] for block in matrices[0]), initial=0))
        shape = (len(matrices), bounds[-1], matrices[0][0].shape[1])
        weight_format, float_dtype = (stored._format, _scale_dtype(matrices)) if stored else (FLOAT, self.dtype)
        parts = {
            role: torch.empty(grid.shape(shape), dtype=grid.dtype or float_dtype, device=self.backend.device)
            for role, grid in weight_format.grids.items()
            if role != "smooth"
        }
        stack = Matrix(weight_format, parts)
        for index, blocks in enumerate(matrices):
            for block, (start, stop) in zip(blocks, pairwise(bounds), strict=True):
                source = block.read(stored).parts if stored else {"values": block.floats()}
                for role, target in stack.expert(index).rows(start, stop).parts.items():
                    target.copy_(source[role])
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


def _fit(matrices: Sequence[Rows], quant: hal.QuantSpec) -> bool:
    """Whether `quant` holds each matrix exactly, with its blocks joined."""
    rows = quant._format.grids["scale"].rows
    aligned = all(rows and block.shape[0] % rows == 0 for blocks in matrices for block in blocks[:-1])
    return aligned and all(block.fits(quant) for blocks in matrices for block in blocks)


def _scale_dtype(matrices: Sequence[Rows]) -> torch.dtype:
    """That of the file's float scales if they agree, since int4 has too many to widen."""
    dtypes = {block.grids[role].dtype for blocks in matrices for block in blocks for role in block.grids}
    floats = {dtype for dtype in dtypes if dtype.is_floating_point}
    return floats.pop() if floats in ({torch.float16}, {torch.bfloat16}) else torch.float32
