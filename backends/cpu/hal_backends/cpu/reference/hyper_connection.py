"""Hyper-connections."""

import torch
from torch import Tensor

from hal.vendor import HyperConnectionKernel
from hal_backends.cpu.reference._shared import one_launch


class HyperConnection(HyperConnectionKernel):
    @one_launch
    def __call__(self, streams: Tensor, update: Tensor | None, gains: Tensor | None) -> Tensor | tuple[Tensor, ...]:
        spec, count = self.spec, self.spec.num_streams
        x = list(streams.double().unbind(1))
        if update is not None and gains is not None:
            x = [self._updated(j, x, update.double(), gains.double()) for j in range(count)]
        row = torch.cat(x, 1)
        row = row / (row.square().mean(1, keepdim=True) + spec.norm_eps).sqrt()
        weights, biases = (self.tensors[name].double().split(spec.widths) for name in ("weight", "bias"))
        z = [
            scale * (row @ w.T) + b for scale, w, b in zip(self.tensors["scale"].double(), weights, biases, strict=True)
        ]
        out = torch.stack([(z[0][:, i, None].sigmoid() + spec.eps) * x[i] for i in range(count)]).sum(0).to(spec.dtype)
        if spec.final:
            return out
        new_gains = [spec.post_scale * z[1].sigmoid() + spec.post_eps]
        if spec.mixes:
            matrix = z[2].view(-1, count, count)
            matrix = (matrix - matrix.logsumexp(2, keepdim=True)).exp() + spec.eps
            for step in range(spec.sinkhorn_steps):
                if step:
                    matrix = matrix / (matrix.sum(2)[:, :, None] + spec.eps)
                matrix = matrix / (matrix.sum(1)[:, None, :] + spec.eps)
            new_gains += matrix.unbind(1)
        results = (out, torch.cat(new_gains, 1).float())
        return results if update is None else (*results, torch.stack(x, 1).to(spec.dtype))

    def _updated(self, j: int, x: list[Tensor], update: Tensor, gains: Tensor) -> Tensor:
        count = len(x)
        kept = sum(gains[:, count + i * count + j, None] * x[i] for i in range(count)) if self.spec.mixes else x[j]
        return gains[:, j, None] * update + kept
