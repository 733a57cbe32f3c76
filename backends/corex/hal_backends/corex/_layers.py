"""The norm and the linear."""

from torch import Tensor

from hal.vendor import SdkNorm, TorchLinear


class RmsNorm(SdkNorm):
    """Adds the residual in torch: `residual_rms_norm` may overwrite its arguments, and copying them costs more."""

    needs = ("rms_norm",)

    def prepare(self) -> None:
        super().prepare()
        self.weight = self.weight.to(self.spec.dtype)

    def normalize(self, x: Tensor) -> Tensor:
        # Releases differ in the position of eps.
        return self.plugin.sdk.rms_norm(input=x, weight=self.weight, eps=self.spec.eps)


class Linear(TorchLinear):
    needs = ("linear",)

    def __call__(self, x: Tensor) -> Tensor:
        return self.plugin.sdk.linear(input=x.contiguous(), weight=self.weight, bias=self.bias)
