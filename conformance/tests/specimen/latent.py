"""Latent attention, absorbed for short queries and expanded for long ones, and its front end."""

import math

import torch

from hal.formats.codes import E4M3
from hal.vendor import LatentAttentionKernel, LatentQKVKernel, launch
from specimen.attention import sequences
from specimen.planted import bug, dot, narrow, stage, stored

EXPANDS_FROM = 170


def parts_of(cache):
    parts = [(cache.latent, cache.latent_scale), (cache.rotary, cache.rotary_scale)]
    return [(part, scale) for part, scale in parts if part.numel()]


def store(rows, cache, slots):
    live = slots >= (-1 if bug("latent-slot-minus-one-wraps") else 0)
    at = slots[live] // cache.block_size, slots[live] % cache.block_size // cache.pool_ratio
    rows = rows[live].float()
    for (part, scale), x in zip(parts_of(cache), rows.tensor_split([cache.latent.shape[2]], 1), strict=False):
        if cache.cache_dtype == "fp8":
            x = E4M3.encode(x / scale)
        elif cache.cache_dtype == "int8":
            largest = (rows if bug("latent-one-int8-scale-for-both-parts") else x).abs().amax(1)
            scale[at] = (largest / 127).clamp(min=1e-6)
            x = (x / scale[at][:, None]).round()
        part[at] = x.to(part.dtype)


def gather(cache, table, length):
    ratio, size = cache.pool_ratio, cache.block_size
    tokens = torch.arange(length // ratio) * ratio + (0 if bug("latent-pooled-row-in-first-block") else ratio - 1)
    at = table[tokens // size].long(), tokens % size // ratio
    if bug("latent-cache-offset-overflows"):
        at = at[0] % -(-(2**31) // cache.latent.stride(0)), at[1]
    rows = []
    for part, scale in parts_of(cache):
        if cache.cache_dtype == "fp8":
            rows.append(E4M3.decode(part[at]) * (cache.latent_scale if bug("latent-fp8-scale-shared") else scale))
        else:
            rows.append(part[at].float() * (1 if scale is None else scale[at][:, None]))
    return torch.cat(rows, 1)


class LatentAttention(LatentAttentionKernel):
    def store(self, rows, cache, slots):
        launch(store, rows, cache, slots)

    def __call__(self, q, cache, batch, indices):
        return launch(self.run, q, cache, batch, indices)

    def run(self, q, cache, batch, indices):
        spec = self.spec
        out, lse = q.new_zeros(*q.shape[:2], spec.output_dim), torch.zeros(q.shape[:2])
        for sequence, own, length in sequences(batch):
            rows = gather(cache, batch.block_table[sequence], length)
            visible = self.visible(own.stop - own.start, length, None if indices is None else indices[own])
            used = visible.any(0) | (bug("latent-unchosen-rows-times-zero") and indices is not None)
            result, lse[own] = self.attend(q[own].float().transpose(0, 1), rows[used], visible[:, used])
            out[own] = narrow(result, q.dtype)
        if bug("latent-lse-in-base-2"):
            lse /= math.log(2)
        return (out, lse) if spec.returns_lse else out

    def visible(self, count, length, indices):
        spec, rows = self.spec, torch.arange(length // self.spec.pool_ratio)
        seen = torch.arange(length - count, length)[:, None] + 1
        if bug("latent-expanded-form-forgets-context") and count >= EXPANDS_FROM:
            return (rows < seen) & (rows >= length - count)
        ends = -(-seen // spec.pool_ratio) if bug("latent-unfinished-row-seen") else seen // spec.pool_ratio
        visible = rows < ends
        if spec.window:
            visible &= rows >= ends - spec.window - int(bug("latent-window-one-too-wide"))
        if indices is None:
            return visible
        if bug("latent-minus-one-is-read"):
            indices = indices.clamp(min=0)
        if bug("latent-indices-in-16-bits"):
            indices = indices.short()
        return visible & (indices[:, :, None] == rows).any(1)

    def attend(self, q, rows, visible):
        """q is [heads, queries, dim]."""
        spec, dtype, scale = self.spec, self.spec.dtype, self.spec.scale
        keys, values = rows, rows[:, : spec.latent_dim]
        is_expanded = len(visible) >= EXPANDS_FROM
        if not spec.bare:
            up = self.tensors["kv_up"].unflatten(0, (spec.num_heads, -1))
            if bug("latent-all-keys-before-all-values"):
                halves = self.tensors["kv_up"].tensor_split([spec.num_heads * spec.head_dim])
                up = torch.cat([half.unflatten(0, (spec.num_heads, -1)) for half in halves], 1)
            key_up, value_up = up.tensor_split([spec.head_dim], 1)
            if is_expanded:
                rotary = rows[:, spec.latent_dim :].expand(spec.num_heads, -1, -1)
                keys = torch.cat([stored(dot(values, key_up, dtype), dtype), rotary], 2)
                values = stored(dot(values, value_up, dtype), dtype)
            else:
                absorbed = stored(dot(q[..., : spec.head_dim], key_up.mT, dtype), dtype)
                q = torch.cat([absorbed, q[..., spec.head_dim :]], 2)
                if bug("latent-absorbed-scale-from-row-width"):
                    scale *= (spec.query_dim / q.shape[2]) ** 0.5
        scores = (dot(q, keys, dtype) * scale).masked_fill(~visible, -torch.inf)
        if bug("latent-masked-tile-leaves-maximum-at-zero") and len(visible) > 64 and not visible[0, -64:].any():
            scores[:, 0][scores[:, 0].amax(1) < -104] = -torch.inf
        lse = total = scores.logsumexp(2)
        if spec.has_sinks:
            total = torch.logaddexp(lse, self.tensors["sinks"][:, None])
            lse = lse if bug("latent-lse-without-sink") else total
        peak = torch.cat([scores, total[..., None]], 2).amax(2, keepdim=True)
        weights = (scores - peak).exp()
        sink = (self.tensors["sinks"][:, None, None] - peak).exp() if spec.has_sinks else 0
        weights = weights / (weights.sum(2, keepdim=True) + sink)
        if not bug("latent-no-key-gives-nan"):
            weights = weights.masked_fill(~visible, 0)
        out = dot(stage(weights, dtype), values.mT, dtype, "latent-sum-in-16-bits") if len(rows) else weights @ values
        if not (spec.bare or is_expanded):
            out = dot(stored(out, dtype), value_up, dtype)
        return out.transpose(0, 1), lse.T


class LatentQKV(LatentQKVKernel):
    def __call__(self, x, cache, batch, kv):
        return launch(self.run, x, cache, batch, kv)

    def run(self, x, cache, batch, kv):
        spec, size = self.spec, self.spec.attention.latent_dim
        q, rows = x.float().unflatten(1, (spec.attention.num_heads, -1)), kv.float()
        eps = 1e-6 if bug("latent-eps-fixed") else spec.eps
        if spec.query_norm:
            q = stage(q * (q.square().mean(2, keepdim=True) + eps).rsqrt(), x.dtype)
        squares = (rows if bug("latent-norm-spans-rotary-part") else rows[:, :size]).square().mean(1, keepdim=True)
        latent = stage(rows[:, :size] * (squares + eps).rsqrt(), x.dtype) * self.tensors["kv_norm"]
        rows = torch.cat([latent, rows[:, size:]], 1)[:, None]
        if spec.rope:
            amplitude = spec.rope.amplitude ** (2 if bug("latent-yarn-mscale-twice") else 1)
            q = self.rotate(q, batch.positions, amplitude, spec.deinterleaved)
            amplitude = 1 if bug("latent-yarn-mscale-only-on-queries") else amplitude
            rows = self.rotate(
                rows, batch.positions, amplitude, spec.deinterleaved and not bug("latent-only-q-reordered")
            )
        store(narrow(rows[:, 0], x.dtype), cache, batch.slots)
        return narrow(q, x.dtype).clone(memory_format=torch.contiguous_format)

    def rotate(self, x, positions, amplitude, deinterleaved):
        spec, size = self.spec, self.spec.rotated_dim
        width = x.shape[2] if bug("latent-frequencies-of-whole-head") else size
        rope = spec.rope.model_copy(update={"rotary_dim": None})
        angles = positions[:, None, None] * rope.frequencies(width)[: size // 2]
        cos, sin = (stage(table * amplitude, spec.attention.dtype) for table in (angles.cos(), angles.sin()))
        shape, axis = ((2, -1), 2) if rope.pairing == "half" or bug("latent-pairs-always-halves") else ((-1, 2), 3)
        start = 0 if bug("latent-rotates-first-elements") else x.shape[2] - size
        before, part, after = x.tensor_split([start, start + size], 2)
        first, second = part.unflatten(2, shape).unbind(axis)
        turned = torch.stack([first * cos - second * sin, second * cos + first * sin], 2 if deinterleaved else axis)
        return torch.cat([before, turned.flatten(2), after], 2)
