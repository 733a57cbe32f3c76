"""Norms and the int8 linear."""

import torch
from torch import Tensor

from hal.vendor import LinearKernel, SdkNorm
from hal_backends._adapter_kit.moe import zero_row_scales
from hal_backends.ascend._matmul import from_nz, grouped_matmul, to_nz, weight_scale


class RmsNorm(SdkNorm):
    needs: tuple[str, ...] = ("npu_rms_norm",)

    def normalize(self, x: Tensor) -> Tensor:
        return self.plugin.sdk.npu_rms_norm(x, self.weight, epsilon=self.spec.eps)[0]


class NarrowRmsNorm(RmsNorm):
    """For the ops that want the weight in the input's dtype: the fused one, and both of 310P's."""

    def prepare(self) -> None:
        super().prepare()
        self.weight = self.weight.to(self.spec.dtype)


class AddRmsNorm(NarrowRmsNorm):
    """It takes no offset, so that 1 + weight is rounded only where the chip leaves no choice."""

    needs = ("npu_rms_norm", "npu_add_rms_norm")

    def __call__(self, x: Tensor, residual: Tensor | None, gate: Tensor | None) -> Tensor | tuple[Tensor, Tensor]:
        if residual is None:
            return self.normalize(x.contiguous())
        out, _, total = self.plugin.sdk.npu_add_rms_norm(
            x.contiguous(), residual.contiguous(), self.weight, epsilon=self.spec.eps
        )
        return out, total


class Int8Linear(LinearKernel):
    """The grouped matmul with one group."""

    needs = ("npu_dynamic_quant", "npu_format_cast", "npu_grouped_matmul")

    def prepare(self) -> None:
        dtype = self.spec.dtype
        self._weight = to_nz(self.plugin, self.tensors.pop("weight").T[None])
        self._scale = weight_scale(self.tensors["weight_scale"][None], dtype)
        self._smooth = self.tensors["smooth"].to(dtype) if "smooth" in self.tensors else None

    def __call__(self, x: Tensor) -> Tensor:
        sdk = self.plugin.sdk
        rows, scales = sdk.npu_dynamic_quant(x.contiguous(), smooth_scales=self._smooth)
        ends = torch.ones_like(scales, dtype=torch.int64).sum(0, keepdim=True)  # T, without a scalar that holds it
        out = grouped_matmul(
            sdk, rows, self._weight, ends, x.dtype, scale=self._scale, per_token_scale=zero_row_scales(scales)
        )
        return (out + self.tensors["bias"]).to(x.dtype) if self.spec.has_bias else out

    def weights(self) -> dict[str, Tensor]:
        return self.tensors | {"weight": from_nz(self.plugin, self._weight)[0].T}
