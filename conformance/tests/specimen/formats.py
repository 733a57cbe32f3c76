"""The weight formats of revision 2, read through torch's own dtypes."""

import torch

from specimen.planted import bug, dot, stage, style

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
BLOCKS = {"fp8": 128, "fp8_group": 128, "mxfp8": 32, "mxfp4": 32, "nvfp4": 16}


def project(x, tensors, name, quant, dtype, expert):
    codes = codes_of(tensors, name, quant, expert)
    scale = scale_of(tensors, name, quant, dtype, expert, codes.shape)
    if bug("short-last-block-dropped"):
        codes[:, codes.shape[1] // 32 * 32 :] = 0
    if quant.activations is None:
        return dot(x, stage(codes * scale, dtype), dtype)
    steps, step = quantise(x, quant.activations)
    if bug("4-bit-sums-in-16-bits") and quant.scheme == "int4":
        runs = (slice(start, start + 32) for start in range(0, x.shape[1], 32))
        sums = (((steps[:, run] @ codes[:, run].T).clamp(-(2**15), 2**15 - 1), run.start) for run in runs)
        return sum(total * step[:, start, None] * scale[:, start] for total, start in sums)
    return dot(steps * step, codes * scale, dtype)


def e4m3(codes):
    return codes.view(torch.float8_e4m3fn).float()


def codes_of(tensors, name, quant, expert):
    stored = tensors[name][expert]
    if "fp8" in quant.scheme:
        values = e4m3(stored) / (2 if bug("e4m3-read-as-fnuz") else 1)
        if bug("e4m3-subnormals-flushed"):
            values[values.abs() < 2**-6] = 0
        return values.clamp(-240, 240) if bug("e4m3-top-exponent-lost") else values
    nibbles = torch.stack([stored & 15, stored >> 4][:: -1 if bug("high-nibble-first") else 1], -1)
    if bug("nibbles-half-a-block-apart"):
        codes = torch.cat([block.mT.flatten(1) for block in nibbles.split(16, 1)], 1).long()
    else:
        codes = nibbles.flatten(1).long()
    if quant.scheme != "int4":
        magnitudes = torch.tensor(E2M1)
        if bug("e2m1-subnormal-flushed"):
            magnitudes[1] = 0
        return torch.cat([magnitudes, -magnitudes])[codes]
    if not quant.zero_point or bug("zero-point-ignored"):
        return (codes ^ 8 if bug("int4-as-twos-complement") else codes) - 8.0
    zero = tensors[f"{name}_zero"][expert].long() - int(bug("zero-point-off-by-one"))
    zero = zero & 15 if bug("zero-point-in-4-bits") else zero
    return (codes - zero[:, torch.arange(codes.shape[1]) // quant.group_size]).float()


def scale_of(tensors, name, quant, dtype, expert, shape):
    """One for each weight."""
    scheme, (rows, columns) = quant.scheme, shape
    is_first = bug("tensor-scale-of-first-expert") and scheme == "fp8_tensor" and expert is not ...
    scale = tensors[f"{name}_scale"][0 if is_first else expert]
    if bug("byte-scales-assumed-contiguous") and scale.dtype is torch.uint8:
        scale = scale.as_strided(scale.shape, (scale.shape[1], 1))
    if bug("int4-scale-read-as-op-dtype") and scale.itemsize == dtype.itemsize:
        scale = scale.view(dtype)
    if scheme.startswith("mx"):
        scale = torch.exp2(scale - 127.0).masked_fill((scale == 0) & bug("e8m0-zero-is-nan"), torch.nan)
    if scheme == "nvfp4":
        scale = e4m3(scale).masked_fill((scale < 8) & bug("subnormal-scales-flushed"), 0)
        factor = tensors[f"{name}_global_scale"][expert][:, None]
        if bug("gate-global-used-for-up") and name == "w13":
            factor = factor[: rows // 2].repeat(2, 1)
        scale = scale / factor if bug("global-scale-divides") else scale * factor
    scale = scale.abs() if bug("int4-scale-made-positive") else scale
    scale = scale.half().float() if bug("scales-through-float16") else scale.float()
    if scheme in ("fp8_row", "fp8_tensor"):
        return scale.reshape(-1, 1).expand(shape)

    row, block = torch.arange(rows), quant.group_size or BLOCKS[scheme]
    if bug("group-size-fixed") and scheme == "int4":
        block = 128
    if bug("block-inferred-from-shapes"):
        block = -(-columns // scale.shape[1])
    if scheme == "fp8":
        half = rows // 2
        if bug("up-starts-a-new-block") and name == "w13":
            row = torch.where(row < half, row, row - half + half // 128 * 128)
        row = row // 128
    return scale[row][:, torch.arange(columns) // block]


def quantise(x, kind):
    """The rounded inputs, and the step of each."""
    run = x.shape[1] if bug("activation-scale-for-whole-row") else {"int8": 32, "fp8": 128}[kind]
    largest = torch.cat([part.abs().amax(1, keepdim=True).expand(part.shape) for part in x.split(run, 1)], 1)
    if not bug("zero-run-divides-by-zero"):
        largest = largest.clamp(min=1e-30 if kind == "int8" else 1e-10)
    step = largest / (127 if kind == "int8" else 448)
    steps = x * step.reciprocal() if style("reordered") else x / step
    if bug("activations-left-in-float"):
        return steps, step
    if kind == "fp8":
        return steps.clamp(-448, 448).to(torch.float8_e4m3fn).float(), step
    return steps.trunc() if bug("activations-truncated") else steps.round(), step
