"""The indexer."""

import torch
import torch.nn.functional as F

from hal.vendor import IndexerKernel, launch
from specimen.attention import sequences
from specimen.planted import bug, dot, stage, stored, style

TIE_BUFFER = 16384


def store(k, cache, slots):
    live = slots >= (-1 if bug("index-slot-minus-one-wraps") else 0)
    blocks, offsets = slots[live] // cache.block_size, slots[live] % cache.block_size
    if bug("index-pooled-slot-divided"):  # right only where groups fill a block
        cache.k.flatten(0, 1)[slots[live] // cache.pool_ratio] = k[live]
    else:
        cache.k[blocks, offsets // cache.pool_ratio] = k[live]


class Indexer(IndexerKernel):
    def store(self, k, cache, slots):
        launch(store, k, cache, slots)

    def __call__(self, q, weights, cache, batch):
        frozen = max(batch.host.kv_lens) if bug("index-graph-width-frozen") and batch.host else None
        chosen = launch(self.run, q, weights, cache, batch, frozen)
        chosen = chosen if self.spec.per_head else chosen.squeeze(1)
        if bug("index-unfinished-group-dropped") and self.spec.expands and self.spec.pool_ratio > 1:
            kept = (chosen >= 0).sum(-1, keepdim=True) * self.spec.pool_ratio
            return torch.where(torch.arange(self.spec.num_indices) < kept, self.expanded(chosen, batch), -1)
        return self.expanded(chosen, batch)

    def run(self, q, weights, cache, batch, widest):
        spec, ratio, size = self.spec, self.spec.pool_ratio, cache.block_size
        shape = (len(q), spec.num_heads if spec.per_head else 1, spec.top_k)
        out = torch.full(shape, 0 if bug("index-padding-rows-unwritten") else -1, dtype=torch.int32)
        for sequence, rows, length in sequences(batch):
            count = rows.stop - rows.start
            seen = torch.arange(length - count, length)[:, None, None] + 1
            if bug("index-drafts-see-each-other") and count <= 8:
                seen = torch.full_like(seen, length)
            if bug("index-own-key-unseen"):
                seen = seen - 1
            if widest is not None:
                seen = seen.clamp(max=widest)
            keys = -(-seen // ratio) if bug("index-unfinished-row-seen") else seen // ratio
            width = (length // ratio // spec.group_size + 1) * spec.group_size
            last = (torch.arange(width) * ratio + ratio - 1).clamp(max=batch.block_table.shape[1] * size - 1)
            k = cache.k[batch.block_table[sequence, last // size].long(), last % size // ratio]
            scores = self.score(q[rows], None if weights is None else weights[rows], k)
            out[rows] = self.choose(scores, keys)
        return out

    def score(self, q, weights, k):
        spec = self.spec
        if bug("index-keys-in-fp8"):
            k = k.to(torch.float8_e4m3fn)
        dots = stored(dot(q, k, spec.dtype), spec.dtype)
        if bug("index-scores-in-16-bits"):
            dots = dots.half().float()
        if spec.per_head:
            return dots.relu() if bug("index-relu-on-plain-dots") else dots
        weights = torch.ones(*q.shape[:2], 1) if weights is None else stage(weights, spec.dtype)[..., None]
        if bug("index-weights-inside-relu"):
            return (dots * weights).relu().sum(1, keepdim=True)
        terms = stage((dots if bug("index-relu-missing") else dots.relu()) * weights, spec.dtype)
        return stage(terms[:, : 64 if bug("index-at-most-64-heads") else None].sum(1, keepdim=True), spec.dtype)

    def choose(self, scores, keys):
        spec, size = self.spec, self.spec.group_size
        counts = -(-keys // size)
        hidden = torch.arange(scores.shape[2]) >= (counts * size if bug("index-maximum-over-whole-block") else keys)
        scores = scores if bug("index-nan-leaves-holes") else scores.nan_to_num(-1e30, 1e30, -1e30)
        if bug("index-ties-broken-by-a-nudge"):
            scores = scores - 3e-7 * torch.arange(scores.shape[2])
        if bug("index-negative-scores-reversed"):  # as when a float's bits are ordered as a signed integer
            scores = torch.where(scores < 0, -1e3 - scores, scores)
        scores = scores.masked_fill(hidden, 0 if bug("index-masked-with-zero") else -torch.inf)
        scores = scores.unflatten(2, (-1, size)).amax(3)
        scores = F.pad(scores, (0, max(spec.top_k - scores.shape[2], 0)), value=-torch.inf)
        candidates = torch.arange(scores.shape[2])
        own = keys // size + 1 if bug("index-local-block-from-length") else counts
        scores = scores.masked_fill((candidates < counts) & (candidates >= own - spec.local_groups), torch.inf)
        if bug("index-tie-buffer-overflows"):
            bins = scores.view(torch.int32) >> 21
            in_threshold = bins == bins.gather(2, scores.topk(spec.top_k).indices[..., -1:])
            scores = scores.masked_fill(in_threshold & (in_threshold.cumsum(2) > TIE_BUFFER), -torch.inf)
        if style("reordered"):  # ties go to the later candidate
            best, chosen = scores.flip(2).sort(dim=2, descending=True, stable=True)
            chosen = scores.shape[2] - 1 - chosen
        else:
            best, chosen = scores.sort(dim=2, descending=True, stable=True)
        best, chosen = best[..., : spec.top_k], chosen[..., : spec.top_k]
        if bug("index-ties-at-the-threshold-dropped"):
            best = best.masked_fill((best == best[..., -1:]) & (best == 0), -torch.inf)
        if bug("index-in-16-bits"):
            chosen = chosen % 2**16
        return torch.where(best > -torch.inf, chosen, 0 if bug("index-filler-is-zero") else -1)
