"""Attention, its front end and the delta net."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from hal.vendor import AttentionKernel, DeltaNetKernel, QKVKernel, is_capturing, launch
from specimen.cache import decode, encode, scales_of
from specimen.planted import bug, dot, loses_race, narrow, stage, stored, style

_plans, _frequencies = {}, {}


def sequences(batch):
    starts = batch.query_start.tolist()
    for index, length in enumerate(batch.kv_lens.tolist()):
        if bug("scan-stops-at-1024-sequences") and index == 1024:
            return
        if starts[index] < starts[index + 1]:
            yield index, slice(starts[index], starts[index + 1]), length
        elif bug("empty-sequence-ends-the-batch"):
            return


def store(k, v, cache, slots):
    if bug("store-counts-padded-rows"):
        k, v = (F.pad(x, (0, 0, 0, 0, 0, -len(x) % 4)) for x in (k, v))
        slots = slots.as_strided((len(k),), (1,))
    if bug("store-stops-at-first-padding"):
        slots = slots.where((slots >= 0).cummin(0).values, -1)
    live = slots >= (-1 if bug("slot-minus-one-wraps") else 0)
    place = slots[live] // cache.block_size, slots[live] % cache.block_size
    for pool, scales, rows in zip((cache.k, cache.v), scales_of(cache), (k, v), strict=True):
        if bug("store-assumes-token-major"):
            pool = pool.as_strided(pool.shape, torch.empty(pool.shape, device="meta").stride())
        pool[place] = rows[live] if scales is None else encode(rows[live], pool, scales, place)


class Attention(AttentionKernel):
    written = None

    def store(self, k, v, cache, slots):
        if bug("graph-slot-tail-stale") and is_capturing():
            if self.written is None or len(self.written) != len(slots):
                self.written = torch.full_like(slots, -1)
            slots = self.written.copy_(torch.where(slots >= 0, slots, self.written))
        launch(store, k, v, cache, slots)

    def __call__(self, q, cache, batch):
        frozen = batch.host.kv_lens if bug("graph-kv-lengths-frozen") and batch.host else None
        longest = max(batch.host.kv_lens) + 64 if bug("graph-split-count-frozen") and batch.host else None
        return launch(self.run, q, cache, batch, frozen, longest)

    def run(self, q, cache, batch, frozen_lengths, longest):
        spec, out, size = self.spec, torch.zeros_like(q), cache.block_size
        if bug("head-size-not-a-power-of-two") and spec.head_dim == 96:
            raise RuntimeError("arange's range must be a power of 2")
        if bug("bound-taken-as-length") and batch.max_query_len != int(batch.query_start.diff().max()):
            return out
        if bug("decode-inferred-from-counts") and len(q) == batch.num_sequences:
            batch = replace(batch, query_start=torch.arange(len(q) + 1, dtype=torch.int32))
        if bug("plan-cached-by-lengths") and not is_capturing():
            plan = (batch.block_table.data_ptr(), *batch.kv_lens.tolist(), *batch.query_start.tolist())
            batch = replace(batch, block_table=_plans.setdefault((self, plan), batch.block_table.clone()))
        heads = torch.arange(spec.num_heads)
        heads = heads % 64 if bug("at-most-64-heads") else heads
        group = spec.num_kv_heads if bug("gqa-divides-by-kv-heads") else spec.num_heads // spec.num_kv_heads
        for sequence, rows, length in sequences(batch):
            length = max(frozen_lengths[sequence], 1) if frozen_lengths else min(length, longest or length)
            length = length % 2**16 if bug("length-in-16-bits") else length
            index = torch.arange(-(-length // size) * size if bug("unused-slots-times-zero") else length)
            blocks = batch.block_table[sequence, index // size].long()
            if bug("block-number-in-16-bits"):
                blocks = blocks % 2**16
            if bug("cache-offset-overflows"):
                blocks = blocks % -(-(2**31) // cache.k.stride(0))
            pools = zip((cache.k, cache.v), scales_of(cache), strict=True)
            k, v = (decode(*pool, (blocks, index % size), q.dtype) for pool in pools)
            if not bug("keys-behind-the-window-times-zero") and not bug("unused-slots-times-zero"):
                oldest = length - (rows.stop - rows.start) + 1 - (spec.window or length + 1)
                k, v = (x.masked_fill((index < oldest)[:, None, None], 0) for x in (k, v))
            k, v = (x[:, heads // group % spec.num_kv_heads] for x in (k, v))
            seen = self.visible(index, rows.stop - rows.start, length)
            if bug("block-zero-taken-as-absent"):
                seen = seen & (blocks > 0)
            split = 64 * batch.num_sequences if bug("splits-depend-on-batch") else 96 if style("reordered") else 1 << 20
            if bug("empty-splits-merge-to-nan"):
                split = 256
            result = self.attend(*(x.float().transpose(0, 1) for x in (q[rows], k, v)), seen, split)
            out[rows] = narrow(result, q.dtype).transpose(0, 1)
        if bug("token-and-head-in-16-bits"):
            out.flatten(0, 1)[2**16 :] = 0
        return out

    def visible(self, index, count, length):
        spec = self.spec
        own = torch.arange(count)[:, None] + (0 if bug("mask-aligned-to-first-key") and count > 1 else length - count)
        seen = (index < length).expand(count, -1)
        if spec.causal:
            seen = seen & (index <= own)
        if spec.window and not (bug("window-ignored-in-decode") and count == 1):
            seen = seen & (index > own - spec.window - int(bug("window-one-too-wide")))
        if bug("wide-window-cut-to-a-tile") and spec.window:
            seen = seen & (index > own - 128)
        if bug("last-key-lost-in-long-context") and length > 2048:
            seen = seen & (index != length - 1)
        if bug("last-key-lost-at-one-length") and count == 1 and length == 97:
            seen = seen & (index != length - 1)
        if bug("at-most-32-splits") and 8192 < length < 2**16:
            seen = seen & (index < 8192)
        return seen

    def attend(self, q, k, v, seen, split):
        """All are [heads, tokens, dim]."""
        spec, dtype = self.spec, self.spec.dtype
        scale = spec.head_dim**-0.5 if bug("scale-ignored") else spec.scale
        scores = stage(dot(stage(q * scale, dtype), k, dtype, "scores-sum-in-16-bits"), dtype)
        if spec.softcap:
            capped = scores / spec.softcap
            naive = ((2 * capped).exp() - 1) / ((2 * capped).exp() + 1)
            scores = stage(spec.softcap * (naive if bug("tanh-overflows") else capped.tanh()), dtype)
        scores = scores.masked_fill(~seen, -1e4 if bug("mask-is-minus-10000") else -torch.inf)
        if bug("masked-tile-leaves-maximum-at-zero") and len(seen) > 64:
            # Each tile of queries skips the tiles of keys that none of them sees. This one's other rows see it.
            tiles = F.pad(seen, (0, -seen.shape[1] % 64)).unflatten(1, (-1, 64)).any(2)
            is_masked = (~tiles & tiles[:64].any(0))[:64].any(1)
            scores[:, :64][(scores[:, :64].amax(2) < -104) & is_masked] = -torch.inf
        if bug("split-read-before-it-is-written") and len(seen) == 1 and k.shape[1] > 256 and loses_race():
            scores[..., 128:256] = -torch.inf
        parts = [self.part(s, values) for s, values in zip(scores.split(split, 2), v.split(split, 1), strict=True)]
        if spec.has_sinks:
            sink = self.tensors["sinks"][:, None, None].expand(parts[0][1].shape)
            parts += [(torch.zeros_like(parts[0][0]), sink)] * (1 + k.shape[1] // 256 * bug("sink-per-256-keys"))
        outs, masses = (torch.stack(tensors) for tensors in zip(*parts, strict=True))
        return (outs * masses.softmax(0)).sum(0)

    def part(self, scores, v):
        """One split's output and log-sum-exp."""
        dtype, peak = self.spec.dtype, scores.amax(2, keepdim=True)
        if not bug("empty-splits-merge-to-nan"):
            peak = peak.clamp(min=0 if bug("running-max-starts-at-zero") else -1e38)
        weights = (scores - peak).exp()
        mass, total = weights.sum(2, keepdim=True), stored(weights, dtype) @ v
        if bug("values-sum-overflows-float16") and dtype is torch.float16:
            total = total.half().float()
        if bug("values-sum-in-bfloat16") and dtype is torch.bfloat16:
            total = 0
            for tile, values in zip(weights.split(64, 2), v.split(64, 1), strict=True):
                total = (total + tile @ values).bfloat16().float()
        out = total / mass.clamp(min=1e-30)
        return out.to(dtype).float() if style("reordered") else out, peak + mass.log()


class QKV(QKVKernel):
    def __call__(self, x, cache, batch):
        return launch(self.run, x, cache, batch)

    def run(self, x, cache, batch):
        spec = self.spec
        q, k, v = (part.unflatten(1, (-1, spec.attention.head_dim)) for part in x.split(spec.widths, 1))
        if bug("q-is-a-view-of-the-input") and not (spec.rope or spec.qk_norm):
            store(k, v, cache, batch.slots)
            return q
        q = self.rotate(self.norm(q.float(), "q_norm"), batch)
        k = self.rotate(self.norm(k.float(), "q_norm" if bug("k-takes-the-q-norm") else "k_norm"), batch)
        store(narrow(k, x.dtype), v, cache, batch.slots)
        return narrow(q, x.dtype).clone()

    def norm(self, x, name):
        norm, dtype = self.spec.qk_norm, self.spec.attention.dtype
        if norm is None:
            return x
        rows = x if norm.kind == "per_head" else x.flatten(1)
        weight = stage(self.tensors[name][: rows.shape[-1]] + norm.offset, dtype)
        return stage(
            stage(rows * (rows.square().mean(-1, keepdim=True) + norm.eps).rsqrt(), dtype) * weight, dtype
        ).view(x.shape)

    def rotate(self, x, batch):
        rope, size, dtype = self.spec.rope, x.shape[-1], self.spec.attention.dtype
        if rope is None:
            return x
        adjacent = rope.pairing == "adjacent" and not (bug("pairing-always-half") and rope.sections)
        if bug("rotary-size-is-head-size") and adjacent and not rope.sections:
            rope = rope.model_copy(update={"rotary_dim": None})
        if bug("mrope-in-blocks"):
            rope = rope.model_copy(update={"interleaved_sections": False})
        positions = batch.positions
        if bug("plain-positions-on-one-axis") and rope.sections and positions.dim() == 1:
            positions = F.pad(positions[None], (0, 0, 0, 2))
        positions = (
            positions.expand(len(rope.axes(size)), -1) if positions.dim() == 1 else positions[rope.axes(size)]
        ).T
        if bug("table-too-short"):
            positions = positions.clamp(max=32767)
        if bug("table-ends-at-2-to-the-19"):
            positions = positions % 2**19
        frequencies = rope.frequencies(size)
        if bug("table-cached-without-beta") and rope.scaling and rope.scaling.kind == "yarn":
            key = rope.model_copy(update={"scaling": rope.scaling.model_copy(update={"beta_fast": 32.0})})
            frequencies = _frequencies.setdefault((key, size), frequencies)
        angles = (positions.half() if bug("positions-in-float16") else positions) * frequencies
        amplitude = 1 if bug("yarn-amplitude-lost") else rope.amplitude
        cos, sin = (stage(table * amplitude, dtype)[:, None] for table in (angles.cos(), angles.sin()))
        pairs, out = cos.shape[-1], x.clone()
        one, two = (
            (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if adjacent else (slice(pairs), slice(pairs, 2 * pairs))
        )
        out[..., one] = stage(x[..., one] * cos, dtype) - stage(x[..., two] * sin, dtype)
        out[..., two] = stage(x[..., two] * cos, dtype) + stage(x[..., one] * sin, dtype)
        return out


class DeltaNet(DeltaNetKernel):
    def __call__(self, qkv, a, b, state, batch):
        return launch(self.run, qkv, a, b, state, batch)

    def run(self, qkv, a, b, state, batch):
        spec, tensors, dtype = self.spec, self.tensors, qkv.dtype
        if bug("gates-assumed-contiguous"):
            a, b = (gate.as_strided(gate.shape, (gate.shape[1], 1)) for gate in (a, b))
        shifted = a.float() + tensors["dt_bias"]
        rate = shifted.exp().log1p() * 0 + F.softplus(shifted) if bug("decay-overflows") else F.softplus(shifted)
        decay, beta = (-tensors["a_log"].exp() * rate).exp(), stage(b.float().sigmoid(), dtype)
        out = qkv.new_zeros(len(qkv), spec.num_value_heads, spec.value_dim)
        for sequence, rows, length in sequences(batch):
            slot, count = int(batch.state_slots[sequence]), rows.stop - rows.start
            if slot < 0 and not bug("negative-state-slot-wraps"):
                continue
            history, memory = state.conv[slot], state.recurrent[slot].float()
            if length == count and not bug("stale-state") and not (bug("one-token-prompt-resumes") and count == 1):
                reset = (lambda x: x * 0) if bug("state-cleared-by-multiplying") else torch.zeros_like
                history, memory = reset(history), reset(memory)
            inputs = torch.cat([history, qkv[rows]])
            if bug("short-chunk-forgets-history") and 1 < count < len(history):
                history = torch.zeros_like(history)
            state.conv[slot] = torch.cat([history, qkv[rows]])[count:]
            mixed = (inputs.float().unfold(0, spec.conv_size, 1) * stage(tensors["conv_weight"], dtype)).sum(2)
            q, k, v = stage(F.silu(stage(mixed, dtype)), dtype).split(spec.widths, 1)
            q, k, v = self.unit(q) * spec.key_dim**-0.5, self.unit(k), v.view(count, -1, 1, spec.value_dim)
            for step, row in enumerate(range(rows.start, rows.stop)):
                if not (bug("decay-lost-between-chunks") and step and step % 128 == 0):
                    memory = memory * decay[row, :, None, None]
                update = stage(beta[row, :, None, None] * (v[step] - k[step] @ stage(memory, dtype)), dtype)
                memory = memory + k[step].mT * update
                if bug("state-sum-in-16-bits") or (style("staged") and step % 64 == 63):  # the end of a chunk
                    memory = memory.to(spec.state_dtype).float()
                out[row] = narrow((q[step] @ stage(memory, dtype))[:, 0], dtype)
            state.recurrent[slot] = memory.to(dtype) if bug("state-narrowed") else memory
        return out

    def unit(self, x):
        spec = self.spec
        x, group = x.view(len(x), -1, 1, spec.key_dim), spec.num_value_heads // spec.num_key_heads
        x = x.repeat(1, group, 1, 1) if bug("key-heads-tiled") else x.repeat_interleave(group, 1)
        squares = x.square().sum(-1, keepdim=True)
        return stage(
            x / (squares.sqrt().clamp(min=1e-6) if bug("l2-eps-as-floor") else (squares + 1e-6).sqrt()), spec.dtype
        )
