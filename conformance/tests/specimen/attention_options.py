"""Attention and its front end with their later options, and the merge."""

import math

import torch

import hal
from hal.vendor import MergeKernel, launch
from specimen import attention
from specimen.planted import bug, dot, narrow, stage


class Attention(attention.Attention):
    def __call__(self, q, cache, batch, indices=None):
        return launch(self.run, q, cache, batch, indices)

    def attend_into(self, out, *arguments):
        return self(*arguments) if bug("later-out-left-unwritten") else super().attend_into(out, *arguments)

    def run(self, q, cache, batch, indices):
        spec, size = self.spec, cache.block_size
        out, lse = q.new_zeros(*q.shape[:2], spec.value_size), torch.zeros(q.shape[:2])
        heads = torch.arange(spec.num_heads) // (spec.num_heads // spec.num_kv_heads)
        for sequence, rows, length in attention.sequences(batch):
            index = torch.arange(length)
            seen = self.seen(index, rows.stop - rows.start, None if indices is None else indices[rows])
            read = seen.flatten(0, 1).any(0)
            if bug("later-keys-behind-times-zero"):  # from the start of the first block that is needed
                read = index >= read.int().argmax() // size * size
            if bug("later-unchosen-keys-times-zero") and indices is not None and not spec.frees_blocks:
                read = index >= 0
            place = batch.block_table[sequence, index // size].long().clamp(min=0), index % size
            k, v = (
                pool[place].float().where(read[:, None, None], 0)[:, heads].transpose(0, 1)
                for pool in (cache.k, cache.v)
            )
            if bug("later-values-cut-to-key-size"):
                v[..., spec.head_dim :] = 0
            if bug("later-heads-end-at-256"):
                k[..., 256:] = 0
            result, mass = self.softmax(q[rows].float().transpose(0, 1), k, v, seen[heads])
            out[rows], lse[rows] = narrow(result, q.dtype).transpose(0, 1), mass.T
        if bug("later-lse-in-base-2"):
            lse /= math.log(2)
        if bug("later-lse-head-major"):
            lse = lse.T.reshape(lse.shape).clone()
        if bug("later-empty-lse-is-plus-infinity"):
            lse = lse.nan_to_num(neginf=math.inf)
        return (out, lse) if spec.returns_lse else out

    def seen(self, index, count, indices):
        """[KV heads, queries, keys]"""
        spec, length = self.spec, len(index)
        own, seen = torch.arange(length - count, length)[:, None], self.visible(index, count, length)
        if spec.chunk and bug("later-chunk-slides"):
            seen = seen & (index > own - spec.chunk)
        elif spec.chunk:
            origin = length - count if bug("later-chunks-start-at-the-step") and count > 1 else 0
            seen = seen & ((index - origin) // spec.chunk == (own - origin) // spec.chunk)
        seen = seen.expand(spec.num_kv_heads, -1, -1)
        if indices is None:
            return seen
        if bug("later-indices-of-the-first-head"):
            indices = indices[:, :1]
        if bug("later-filler-names-key-zero"):
            indices = indices.clamp(min=0)
        if bug("later-indices-end-with-a-whole-tile") and spec.top_k > 32:
            indices = indices[..., : spec.top_k // 32 * 32]
        chosen = (indices.transpose(0, 1)[..., None] == index // spec.index_span).any(2)
        return chosen if bug("later-span-not-masked") else seen & chosen

    def softmax(self, q, k, v, seen):
        spec, dtype = self.spec, self.spec.dtype
        scale = (
            spec.scale * (spec.head_dim / spec.value_size) ** 0.5 if bug("later-scale-by-value-size") else spec.scale
        )
        scores = stage(dot(stage(q * scale, dtype), k, dtype), dtype)
        if spec.softcap:
            scores = stage(spec.softcap * (scores / spec.softcap).tanh(), dtype)
        out, lse = self.part(scores.masked_fill(~seen, -torch.inf), v)
        if not spec.has_sinks:
            return out, lse[..., 0]
        whole = torch.logaddexp(lse, self.tensors["sinks"][:, None, None])
        return out * (lse - whole).exp(), (lse if bug("later-lse-without-sink") else whole)[..., 0]


class QKV(attention.QKV):
    def run(self, x, cache, batch):
        spec, size = self.spec, self.spec.attention.head_dim
        q, k, v = x.float().split(spec.widths, 1)
        q, k = q.unflatten(1, (-1, size)), k.unflatten(1, (-1, size))
        v = k if spec.keys_as_values else v.unflatten(1, (-1, spec.attention.value_size))
        q, k = self.rotate(self.norm(q, "q_norm"), batch), self.rotate(self.norm(k, "k_norm"), batch)
        if spec.keys_as_values and bug("later-values-are-rotated-keys"):
            v = k
        if spec.qk_norm and spec.qk_norm.norms_values:
            rows = (
                v.flatten(1) if spec.qk_norm.kind == "across_heads" and bug("later-values-normed-across-heads") else v
            )
            v = (rows * (rows.square().mean(-1, keepdim=True) + spec.qk_norm.eps).rsqrt()).view(v.shape)
        if temperature := spec.temperature:
            offset = 1 - temperature.offset if bug("later-temperature-off-by-one") else temperature.offset
            steps = (batch.positions.view(-1, len(x))[0] + offset) // temperature.period
            q = q * (1 + temperature.strength * steps.log1p())[:, None, None]
        attention.store(narrow(k, x.dtype), narrow(v, x.dtype), cache, batch.slots)
        return narrow(q, x.dtype).clone()

    def rotate(self, x, batch):
        rope = self.spec.rope
        if not (bug("later-proportional-as-partial") and rope and isinstance(rope.scaling, hal.ProportionalScaling)):
            return super().rotate(x, batch)
        turning = 2 * int(rope.frequencies(x.shape[-1]).count_nonzero())
        partial = hal.RopeSpec(theta=rope.theta, rotary_dim=turning, pairing=rope.pairing)
        angles = batch.positions.view(-1, len(x))[0, :, None, None] * partial.frequencies(x.shape[-1])
        one, two, rest = x.split([turning // 2, turning // 2, x.shape[-1] - turning], -1)
        return torch.cat([one * angles.cos() - two * angles.sin(), two * angles.cos() + one * angles.sin(), rest], -1)


class Merge(MergeKernel):
    def __call__(self, *parts):
        return launch(self.run, *parts)

    def run(self, out1, lse1, out2, lse2):
        outs, lses = torch.stack([out1, out2]).float(), torch.stack([lse1, lse2])[..., None]
        peak = 0 if bug("later-merge-without-maximum") else lses.amax(0)
        if not (bug("later-merge-two-empty-parts") or bug("later-merge-without-maximum")):
            peak = peak.clamp(min=-1e38)
        weights = (lses - peak).exp2() if bug("later-merge-in-base-2") else (lses - peak).exp()
        total = weights.sum(0)
        if not bug("later-merge-empty-part-times-zero"):
            outs = outs.where(lses != -torch.inf, 0)
        shares = stage(weights / total.clamp(min=1e-30), out1.dtype)
        return narrow((outs * shares).sum(0), out1.dtype), (peak + total.log())[..., 0].contiguous()
