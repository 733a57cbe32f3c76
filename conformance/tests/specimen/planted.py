"""The switches, and the arithmetic that the specimen's kernels share."""

import random

import torch

settings = {}
_dice = random.Random(0)


def bug(name):
    return settings.get("fault") == name


def loses_race():
    """Once in 400 launches, and never in a process's first 100, where the other checks would meet it by luck."""
    settings["launches"] = settings.get("launches", 0) + 1
    return settings["launches"] > 100 and _dice.random() < 1 / 400


def style(*names):
    return settings.get("style") in names


def narrow(x, dtype):
    if style("truncating") and dtype is torch.bfloat16:
        return (x.float().contiguous().view(torch.int32) & -65536).view(torch.float32).to(dtype)
    return x.to(dtype)


def stage(x, dtype):
    """The end of a stage, where a kernel may round to the op's dtype."""
    return x.to(dtype).float() if style("staged") else x


def stored(x, dtype):
    """A matmul's result, which even a kernel that keeps other stages in float32 may write out and read back."""
    return narrow(x, dtype).float() if style("staged", "truncating") else x


def dot(x, matrix, dtype, fault=None):
    """x @ matrix.T. `fault` names the one that keeps the running sum in the op's dtype between tiles."""
    x, matrix = x.float(), matrix.float()
    if not (style("reordered") or (fault and bug(fault))):
        return x @ matrix.mT
    total = 0
    for first in reversed(range(0, x.shape[-1], 64)):
        total = total + x[..., first : first + 64] @ matrix[..., first : first + 64].mT
        total = total if style("reordered") else total.to(dtype).float()
    return total


def project(x, tensors, name, quant, dtype, expert=..., fault=None):
    if quant and quant.scheme not in ("w8a8", "w8a16"):
        from specimen import formats  # which imports this module

        return formats.project(x, tensors, name, quant, dtype, expert)
    matrix = tensors[name][expert]
    if bug("weights-through-float16") and quant is None and dtype is torch.bfloat16:
        matrix = matrix.half()
    if quant is None:
        return dot(x, matrix, dtype, fault)
    scale = tensors[f"{name}_scale"][0 if bug("int8-scale-of-first-expert") and expert is not ... else expert]
    if bug("int8-minus-128-lost"):
        matrix = matrix.masked_fill(matrix == -128, 0)
    if quant.scheme == "w8a16":
        return dot(x, stage(matrix * scale[:, None], dtype), dtype)
    smooth = tensors.get("smooth" if name == "weight" else f"{name}_smooth")
    if bug("int8-needs-both-smoothing-vectors") and "w13_smooth" not in tensors:
        smooth = None
    if smooth is not None:
        x = x / smooth[expert] if bug("int8-smoothing-divides") else stage(x * stage(smooth[expert], dtype), dtype)
    step = (x.abs().amax() if bug("int8-one-scale-for-all-tokens") else x.abs().amax(-1, keepdim=True)) / 127
    steps = x / step if bug("int8-zero-row") else x / step.clamp(min=1e-30)
    if style("reordered"):  # near a tie, either way
        steps = (steps + 0.2 * torch.randn(steps.shape).sign()).clamp(-127, 127)
    steps = steps.trunc() if bug("int8-truncates") else steps.round()
    if bug("int8-sums-saturate") and x.shape[-1] % 4 == 0:
        fours = (steps[:, None] * matrix).unflatten(-1, (-1, 4)).sum(-1).clamp(-(2**15), 2**15 - 1)
        return fours.sum(-1) * step * scale
    return dot(steps, matrix, dtype) * step * scale


def wrapped(tensor):
    """Row offsets in 32 bits: a row past them is read from somewhere else."""
    far = torch.arange(len(tensor)) * tensor.stride(0) >= 2**31
    return torch.where(far.view(-1, *[1] * (tensor.dim() - 1)), tensor[0], tensor)
