import torch
from torch import Tensor

from hal.ops.hyper_connection.spec import HyperConnectionKernel
from hal.ops.portable_math import without_autocast


class PortableHyperConnection(HyperConnectionKernel):
    def prepare(self) -> None:
        scales = self.tensors["scale"]
        self._scale = torch.cat([scales[part].expand(width) for part, width in enumerate(self.spec.widths)])

    @without_autocast
    def __call__(self, streams: Tensor, update: Tensor | None, gains: Tensor | None) -> Tensor | tuple[Tensor, ...]:
        spec = self.spec
        if update is not None and gains is not None:
            streams = self._updated(streams, update, gains)
        wide = streams.float()
        row = wide.flatten(1)
        factor = torch.rsqrt(row.square().mean(1, keepdim=True) + spec.norm_eps) * self._scale
        pre, *rest = (row @ self.tensors["weight"].T * factor + self.tensors["bias"]).split(spec.widths, 1)
        out = ((pre.sigmoid() + spec.eps)[:, None] @ wide)[:, 0].to(spec.dtype)
        if spec.final:
            return out
        new_gains = spec.post_scale * rest[0].sigmoid() + spec.post_eps
        if spec.mixes:
            new_gains = torch.cat([new_gains, self._balanced(rest[1])], 1)
        return (out, new_gains) if update is None else (out, new_gains, streams)

    def _updated(self, streams: Tensor, update: Tensor, gains: Tensor) -> Tensor:
        count, kept = self.spec.num_streams, streams.float()
        if self.spec.mixes:
            kept = gains[:, count:].unflatten(1, (count, count)).mT @ kept
        return (kept + gains[:, :count, None] * update[:, None]).to(streams.dtype).contiguous()

    def _balanced(self, logits: Tensor) -> Tensor:
        """Sinkhorn's iteration, on [T, n * n]."""
        spec = self.spec
        matrix = logits.unflatten(1, (spec.num_streams, -1)).softmax(2) + spec.eps
        for axis in [1, *[2, 1] * (spec.sinkhorn_steps - 1)]:
            matrix = matrix / (matrix.sum(axis, keepdim=True) + spec.eps)
        return matrix.flatten(1)
