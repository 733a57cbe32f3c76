"""BR1xx's norms: bfloat16 activations as [1, T, H], and float32 weights."""

from torch import Tensor

from hal.vendor import SdkNorm


class InferenceNorm(SdkNorm):
    needs = ("supa_rmsnorm_infer",)

    def normalize(self, x: Tensor) -> Tensor:
        return self.plugin.sdk.supa_rmsnorm_infer(x[None], self.weight, self.spec.eps).reshape(x.shape)


class TrainingNorm(SdkNorm):
    needs = ("supa_rmsnorm",)

    def normalize(self, x: Tensor) -> Tensor:
        return self.plugin.sdk.supa_rmsnorm(x[None], self.weight, self.spec.eps, training=False).reshape(x.shape)
