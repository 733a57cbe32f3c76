"""The linear and the norm, which also carry the faults that any op can have."""

import ctypes
import os
import sys
import time

import torch
import torch.nn.functional as F

from hal.vendor import Extent, LinearKernel, NormKernel, is_capturing, launch
from specimen.planted import bug, narrow, project, settings, stage, style, wrapped

SWITCH, WIDEST = 37, 40_000
_by_shape = {}


def beyond(tensor, offset):
    """The address of the element that lies `offset` from a tensor's first."""
    return tensor.data_ptr() + offset * tensor.element_size()


class Linear(LinearKernel):
    def prepare(self):
        self.seen, self.results, self.workspace = None, {}, torch.empty(0)
        if bug("build-scales-bias-in-place") and "bias" in self.tensors:
            self.tensors["bias"] = self.tensors["bias"].mul_(2) / 2
        if bug("weight-assumed-contiguous"):
            weight = self.tensors["weight"]
            self.tensors = self.tensors | {"packed": weight.as_strided(weight.shape, (weight.shape[1], 1))}
        if bug("claimed-option-raises") and self.spec.quant and self.spec.has_bias:
            raise NotImplementedError("a bias with int8 is not written yet")

    def weights(self):
        return {"weight": self.tensors["weight"].flip(0)} if bug("weights-come-back-packed") else self.tensors

    def __call__(self, x):
        if bug("result-aliases-scratch"):
            return self.results.setdefault(len(x), x.new_empty(len(x), self.spec.out_features)).copy_(self.run(x))
        if bug("result-cached-by-address") and not is_capturing():
            if self.seen is None or self.seen[0] != (x.data_ptr(), x.shape):
                self.seen = ((x.data_ptr(), x.shape), self.run(x))
            return self.seen[1].clone()
        if bug("graph-workspace-regrown"):
            if len(self.workspace) < len(x):
                self.workspace = torch.empty(len(x))
            launch(ctypes.memset, self.workspace.data_ptr(), 0, 4)
        if bug("graph-host-sync") and x.abs().max() == 0:
            pass
        if bug("graph-input-copied-outside") and is_capturing():
            x = self.results.setdefault(len(x), x.clone())
        if bug("graph-launch-hidden-from-capture"):
            out = x.new_empty(len(x), self.spec.out_features)
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                return out.copy_(self.run(x))
        return launch(self.run, x, 2 * len(x) if bug("graph-scalar-tied-to-tokens") else Extent(len(x)))

    def run(self, x, bound=None):
        spec, tensors = self.spec, self.tensors
        if bug("input-assumed-aligned") and x.data_ptr() % 16 and x.is_contiguous():
            raise RuntimeError("misaligned address")
        if bug("unit-stride-assumed") and x.stride(1) == 2:
            x = x.as_strided(x.shape, (x.stride(0), 1))
        if bug("zero-stride-taken-as-width") and x.stride(0) == 0:
            x = x.as_strided(x.shape, (x.shape[1], 1))
        if bug("input-offset-overflows"):
            x = wrapped(x)
        if bug("staging-buffer-shared-by-threads"):
            staged = self.results.setdefault(x.shape, torch.empty_like(x)).copy_(x)
            time.sleep(0.002)
            x = staged.clone()
        if bug("tf32") and x.dtype is torch.float32:
            x = x.half().float().where(x.abs().clamp(1e-4, 6e4) == x.abs(), x)
        if bug("bfloat16-through-float16") and x.dtype is torch.bfloat16:
            x = x.half()
        name = "packed" if "packed" in tensors and spec.quant is None else "weight"
        out = stage(project(x.float(), tensors, name, spec.quant, spec.dtype, fault="sum-in-16-bits"), spec.dtype)
        if spec.has_bias and not (bug("bias-lost-past-switch") and len(x) > SWITCH):
            out = out + stage(tensors["bias"], spec.dtype)
        if bug("wrong-at-switch") and len(x) == SWITCH:
            out[-1] = 0
        if bug("wrong-at-largest-size") and spec.out_features == WIDEST:
            out[:, -1] = 0
        if bug("wrong-at-one-tile-count") and len(x) % 64 == 0:
            out[-1] = out[0]
        if bug("bias-of-first-column-tile") and spec.has_bias and len(x) > 512:
            out[:, 256:] -= tensors["bias"][256:]
        if bug("result-in-float32"):
            return out
        return narrow(out, spec.dtype)


class Norm(NormKernel):
    def __call__(self, x, residual, gate):
        if bug("aborts"):
            os.abort()
        if bug("segfaults"):
            ctypes.memset(0, 0, 1)
        if bug("exits"):
            sys.exit(0)
        if bug("hangs") and self.spec.size == 257:
            time.sleep(600)
        if bug("says"):
            print(settings["text"], flush=True)
            raise RuntimeError(settings["text"])
        out = launch(self.run, x, residual, gate)
        first = out if residual is None else out[0]
        if bug("writes-past-its-output"):
            first = torch.empty_like(first).copy_(first)
            ctypes.memset(beyond(first, first.numel()), 0, 2)
        if bug("writes-before-its-input"):
            ctypes.memset(beyond(x, -1), 0, 2)
        if bug("output-read-before-written"):
            first = torch.empty_like(first).mul_(0).add_(first)
        if bug("residual-updated-in-place") and residual is not None:
            return first, residual.copy_(out[1])
        return first if residual is None else (first, out[1])

    def run(self, x, residual, gate):
        spec, dtype, h = self.spec, x.dtype, x.float()
        if residual is not None:
            scaled = stage(h * spec.input_scale, dtype)
            h = h + spec.input_scale * residual.float() if bug("scales-the-residual") else scaled + residual.float()
            h = stage(h, dtype)
        eps = _by_shape.setdefault((spec.size, dtype), spec.eps) if bug("constant-cached-by-shape") else spec.eps
        squares = h.to(dtype).square().float() if bug("squares-in-16-bits") else h.square()
        mean = torch.stack([row.mean(0, keepdim=True) for row in squares])
        if style("atomic"):  # a sum in another order each time
            mean = mean * (1 + 1e-4 * (dtype is not torch.float32) * torch.randn(mean.shape))
        if bug("sum-of-squares-in-16-bits"):
            mean = 0
            for piece in squares.split(32, 1):
                mean = (mean + piece.sum(1, keepdim=True) / spec.size).to(dtype).float()
        if bug("mean-over-padded-width"):
            mean = mean * spec.size / (-(-spec.size // 8) * 8)
        if bug("reduction-depends-on-batch") and len(x) > 4:
            mean = squares.flip(1).cumsum(1)[:, -1:] / spec.size * (1 + 2e-7)
        if bug("rows-bounded-by-max-tokens"):
            mean[spec.max_tokens or len(x) :] = 1e30
        if bug("rows-on-a-16-bit-grid-axis"):
            mean[65535:] = 1e30
        if bug("nan-row-leaks"):
            mean = mean + 0 * mean.roll(1, 0).clamp(max=1e30)
        root = mean.sqrt() + eps if bug("eps-outside-the-root") else (mean + (1e-6 if bug("eps-fixed") else eps)).sqrt()
        out = stage(stage(h / root, dtype) * stage(stage(self.tensors["weight"], dtype) + spec.offset, dtype), dtype)
        if gate is not None:
            gate = gate.double()
            swish = gate * gate.float().exp() / (1 + gate.float().exp()) if bug("silu-overflows") else F.silu(gate)
            out = out * stage(swish.float(), dtype)
        return narrow(out, dtype) if residual is None else (narrow(out, dtype), narrow(h, dtype))


class SpareNorm(Norm):
    """Selection never takes it, since the kernel before it takes every spec."""

    def __call__(self, x, residual, gate):
        return super().__call__(x.flip(1) if bug("second-kernel-wrong") else x, residual, gate)
