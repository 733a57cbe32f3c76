"""Pooling, pooled attention and hyper-connections, each fault in a line or two."""

import math

import torch

from hal.vendor import HyperConnectionKernel, PooledAttentionKernel, PoolingKernel, launch
from specimen.planted import bug, dot, loses_race, narrow, stage


class Pooling(PoolingKernel):
    def __call__(self, values, gates, state, batch, save_lens=None, save_slots=None):
        return launch(self._run, values, gates, state.tail, batch, save_lens, save_slots)

    def _run(self, values, gates, tails, batch, save_lens, save_slots):
        spec, ring, starts = self.spec, tails.shape[1], batch.query_start.tolist()
        tokens = values if gates is None else torch.cat([values, gates], 1)
        out, slots = values.new_zeros(len(values), spec.head_dim), torch.full_like(batch.slots, -1)
        if bug("pool-padding-slots-unwritten"):
            slots[starts[-1] :] = 0
        for i, (kv_len, slot) in enumerate(zip(batch.kv_lens.tolist(), batch.state_slots.tolist(), strict=True)):
            new = tokens[starts[i] : starts[i + 1]]
            if not len(new) or (slot < 0 and not bug("pool-slot-minus-one-wraps")):
                continue
            past, places = kv_len - len(new), torch.arange(kv_len) % ring
            if bug("pool-ring-ignores-drafts"):
                places = torch.arange(kv_len) % spec.span
            if bug("pool-tail-written-before-read"):
                tails[slot, places[past:][-ring:]] = new[-ring:]
            every = torch.cat([tails[slot, places[:past]], new])
            for length in range(past + 1, kv_len + 1):
                row = starts[i] + length - past - 1
                if (length - past if bug("pool-groups-from-chunk-start") else length) % spec.pool_ratio == 0:
                    out[row] = narrow(self._row(every[:length].float(), int(batch.positions[row])), out.dtype)
                    slots[row] = batch.slots[row]
            if save_lens is not None and (saved := int(save_lens[i])):
                first = max(saved - ring, past if bug("pool-saves-only-new-tokens") else 0)
                tails[int(save_slots[i]), places[first:saved]] = every[first:saved]
            tails[slot, places[past:][-ring:]] = new[-ring:]
        return out, slots

    def _row(self, tokens, position):
        spec, ratio, size = self.spec, self.spec.pool_ratio, self.spec.head_dim
        if bug("pool-first-group-overlaps-zeros"):
            tokens = torch.cat([tokens.new_zeros(ratio, tokens.shape[1]), tokens])
        values, gates = tokens[-spec.span :, : spec.width], tokens[-spec.span :, spec.width :]
        logits = gates + self.tensors["bias"].repeat(2, 1)[-len(gates) :] if spec.gated else torch.zeros_like(values)
        if spec.overlap:
            halves = [slice(0, size), slice(size, None)][:: -1 if bug("pool-halves-swapped") else 1]
            values, logits = (torch.cat([x[:-ratio, halves[0]], x[-ratio:, halves[1]]]) for x in (values, logits))
        weights = logits.exp() / logits.exp().sum(0) if bug("pool-softmax-without-max") else logits.softmax(0)
        terms = stage(weights, spec.dtype) * values
        row = stage(terms.sum(0), spec.dtype)
        if bug("pool-adds-in-16-bits"):
            row = sum(terms.to(spec.dtype)).float()
        if spec.normed:
            row = stage(row * (row.square().mean() + spec.eps).rsqrt() * self.tensors["norm"], spec.dtype)
        if spec.rope:
            angles = spec.rope.frequencies(size) * (position if bug("pool-rotates-to-last") else position - ratio + 1)
            pairs, start = torch.arange(len(angles)), size - 2 * len(angles) if spec.rotates_last else 0
            one, other = (pairs, pairs + len(pairs)) if spec.rope.pairing == "half" else (2 * pairs, 2 * pairs + 1)
            turned = torch.complex(row[start + one], row[start + other]) * (1j * angles).exp() * spec.rope.amplitude
            row[start + one], row[start + other] = turned.real, turned.imag
        return row


class PooledAttention(PooledAttentionKernel):
    def __call__(self, *arguments):
        return launch(self._run, *arguments)

    def _run(self, q, cache, pooled, batch, pooled_batch, indices):
        spec, ratio, out, starts = self.spec, self.spec.pool_ratio, q.new_zeros(q.shape), batch.query_start.tolist()
        sinks = self.tensors["sinks"] if spec.has_sinks else torch.full([spec.num_heads], -math.inf)
        for i, kv_len in enumerate(batch.kv_lens.tolist()):
            tokens, size = torch.arange(kv_len), spec.block_size
            near = cache.read(batch.block_table[i, tokens // size].long() * size + tokens % size)
            far = pooled.read(pooled_batch.block_table[i, tokens // size].long() * size + tokens % size)
            far = far[ratio - 1 :: ratio]
            for length, row in enumerate(range(starts[i], starts[i + 1]), kv_len - starts[i + 1] + starts[i] + 1):
                seen = far[: (length + bug("pooled-row-seen-early") - bug("pooled-row-seen-late")) // ratio]
                if indices is not None:
                    seen = seen[[j for j in indices[row].tolist() if 0 <= j < len(seen)]]
                out1, lse1 = self._part(q[row], near[:length][-spec.window :], sinks)
                if bug("pooled-rows-behind-the-window-times-zero") and not spec.frees_blocks:
                    out1 += 0 * near[: length - 1].sum(0)
                out2, lse2 = self._part(q[row], seen, sinks if bug("pooled-sink-twice") else sinks - math.inf)
                share = (lse1 - lse2).sigmoid()
                if bug("pooled-merge-without-max"):
                    share = lse1.exp() / (lse1.exp() + lse2.exp())
                out[row] = narrow(share * out1 + (1 - share) * out2, q.dtype)
        return out

    def _part(self, q, rows, sinks):
        scores = q.float() @ rows.float().T * self.spec.scale
        lse = torch.cat([scores, sinks[:, None]], 1).logsumexp(1, keepdim=True)
        return stage(stage((scores - lse).exp(), q.dtype) @ rows.float(), q.dtype), lse


class HyperConnection(HyperConnectionKernel):
    def __call__(self, streams, update, gains):
        return launch(self._run, streams, update, gains)

    def _run(self, streams, update, gains):
        spec, count, x = self.spec, self.spec.num_streams, streams.float()
        if update is not None:
            if spec.mixes:
                mixing = gains[:, count:].reshape(-1, count, count)
                x = stage((mixing if bug("hyper-mixing-transposed") else mixing.mT) @ x, spec.dtype)
            streams = narrow(x + gains[:, :count, None] * update[:, None], spec.dtype).contiguous()
            x = streams.float()
        row = x.flatten(1)
        squares = (row.to(spec.dtype).square().float() if bug("hyper-squares-in-16-bits") else row.square()).mean(
            1, True
        )
        z = dot(stage(row * (squares + spec.norm_eps).rsqrt(), spec.dtype), self.tensors["weight"], spec.dtype)
        parts = zip(
            z.split(spec.widths, 1), self.tensors["scale"], self.tensors["bias"].split(spec.widths), strict=True
        )
        z = [part * scale + bias for part, scale, bias in parts]
        out = narrow(((z[0].sigmoid() + spec.eps)[..., None] * x).sum(1), spec.dtype)
        if bug("hyper-row-and-column-in-22-bits"):
            out[2**22 // row.shape[1] :] = 0
        if bug("hyper-sum-misses-a-barrier") and loses_race():
            out[-1] = x[-1, 0]
        if spec.final:
            return out
        new = [(2 if bug("hyper-post-scale-fixed") else spec.post_scale) * z[1].sigmoid() + spec.post_eps]
        if spec.mixes:
            logits = z[2].reshape(-1, count, count)
            mixing = logits.exp() / logits.exp().sum(2, True) if bug("hyper-softmax-without-max") else logits.softmax(2)
            mixing = mixing + spec.eps
            for step in range(spec.sinkhorn_steps + bug("hyper-one-step-more")):
                mixing = mixing / (mixing.sum(2, True) + spec.eps) if step else mixing
                mixing = mixing / (mixing.sum(1, True) + spec.eps)
            new.append(mixing.flatten(1))
        return (out, torch.cat(new, 1)) if update is None else (out, torch.cat(new, 1), streams)


KERNELS = (Pooling, PooledAttention, HyperConnection)
