"""The linear and the norm."""

from __future__ import annotations

from torch import Tensor, contiguous_format, empty_like, get_num_threads

from hal.vendor import LinearKernel, NormKernel, launch
from hal_backends.cpu import _plans
from hal_backends.cpu._native import DTYPE_CODES, check, entry, rows_of
from hal_backends.cpu._planned import Planned


class Linear(LinearKernel, Planned):
    def make_plan(self) -> None:
        self._dtype, self._width = DTYPE_CODES[self.spec.dtype], self.spec.out_features
        self._linear = entry("hal_linear", self.matrix("weight", bias="bias", quant=self.spec.quant), 6)

    def __call__(self, x: Tensor) -> Tensor:
        out = x.new_empty((x.shape[0], self._width))
        launch(self._run, x, out)
        return out

    def _run(self, x: Tensor, out: Tensor) -> None:
        self.follow_weights()
        x, x_at, x_stride = rows_of(x)
        check(self._linear(self._dtype, x_at, x_stride, x.shape[0], out.data_ptr(), get_num_threads()))


class Norm(NormKernel, Planned):
    def make_plan(self) -> None:
        spec = self.spec
        form = (DTYPE_CODES[spec.dtype], spec.size, spec.num_groups, spec.gate_first, spec.gate_activation == "sigmoid")
        plan = _plans.Norm(self.address("weight"), *form, spec.eps, spec.offset, spec.input_scale)
        self._norm = entry("hal_norm", plan, 10)

    def __call__(self, x: Tensor, residual: Tensor | None, gate: Tensor | None) -> Tensor | tuple[Tensor, Tensor]:
        out = empty_like(x, memory_format=contiguous_format)
        total = out if residual is None else empty_like(out)
        launch(self._run, x, residual, gate, out, total)
        return out if residual is None else (out, total)

    def _run(self, x: Tensor, residual: Tensor | None, gate: Tensor | None, out: Tensor, total: Tensor) -> None:
        self.follow_weights()
        x, x_at, x_stride = rows_of(x)
        residual_at = residual_stride = gate_at = gate_stride = 0
        if residual is not None:
            residual, residual_at, residual_stride = rows_of(residual)
        if gate is not None:
            gate, gate_at, gate_stride = rows_of(gate)
        inputs = (x_at, x_stride, residual_at, residual_stride, gate_at, gate_stride)
        check(self._norm(x.shape[0], *inputs, out.data_ptr(), total.data_ptr(), get_num_threads()))
