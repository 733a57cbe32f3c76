"""Qwen's n-gram embeddings: rows that hashes of the latest tokens look up, gated into each residual stream."""

from __future__ import annotations

from itertools import count, takewhile
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import hal
from hal.models._runner.handover import Handover
from hal.models._runner.history import Convolution, History
from hal.models._runner.loader import Loader, Specs


class NGramState(NamedTuple):
    token_ids: Tensor
    conv: Tensor


class NGrams:
    def __init__(self, load: Loader, layer: str, specs: Specs) -> None:
        config, stored, name = load.config, load.checkpoint, f"{layer}.ple"
        size, hidden, width = specs["ngram_input"].in_features, config.hidden_size, specs["ngram_norm"].size
        rows = [stored.matrix(f"{name}.key_proj", width, size), stored.matrix(f"{name}.value_proj", hidden, size)]
        self.input = load.projection(f"{name}.input", specs["ngram_input"], rows)
        self.key_norm, self.query_norm, self.conv_norm = (
            load.norm(f"{name}.norm_{of}", specs["ngram_norm"]) for of in ("key", "query", "conv")
        )
        weight = load.vector(f"{name}.conv1d.weight", width, 1, config.ple_conv_kernel_size)
        self.conv = Convolution(load, weight, dilation=config.ngram_size)
        self.history = History(load, config.ngram_size - 1, 1, torch.int64)

        heads, name = (config.ngram_size - 1) * config.heads_per_ngram, f"{name}.ple_embedding"
        self.multipliers = load.copy(stored.read(f"{name}.layer_multipliers", [config.ngram_size]), torch.int64)
        self.sizes, self.offsets = (
            load.copy(stored.read(f"{name}.ngram_heads_{of}", [heads]), torch.int64).view(config.ngram_size - 1, -1)
            for of in ("vocab_sizes", "offsets")
        )
        self.table = _table(load, f"{name}.ngram_embedding", size // heads)
        if self.sizes.min() < 1 or self.offsets.min() < 0 or (self.offsets + self.sizes).max() > len(self.table):
            raise hal.InvalidInput(f"{name}'s heads do not lie within its table of {len(self.table)} rows")
        ends = config.eos_token_id
        self.end_of_text = ends[0] if isinstance(ends, list) else ends or 0

    def new_cache(self, num_slots: int) -> NGramState:
        return NGramState(self.history.new_ring(num_slots), self.conv.new_ring(num_slots))

    def __call__(self, streams: Tensor, state: NGramState, batch: hal.Batch, handover: Handover) -> Tensor:
        """[T, streams, hidden] in and out."""
        if handover.token_ids is None:
            raise hal.InvalidInput("this model looks n-grams up by token ids; expected ids, and not embeddings")
        _, count, hidden = streams.shape
        ids = handover.token_ids.long()[:, None]
        embeddings = torch.embedding(self.table, self._rows(ids, state.token_ids, batch)).flatten(1)
        self.history.remember(ids, state.token_ids, batch, handover.marks)
        key, value = self.input(embeddings).split([count * hidden, hidden], 1)
        products = self.key_norm(key).float() * self.query_norm(streams.flatten(1))
        match = products.unflatten(1, (count, hidden)).sum(2, keepdim=True) / hidden**0.5
        gate = (match.abs().clamp(min=1e-6).sqrt() * match.sign()).sigmoid()
        gated = (gate * value[:, None]).to(value.dtype).flatten(1)
        mixed = self.conv(self.conv_norm(gated), state.conv, batch, handover.marks)
        return streams + (gated + F.silu(mixed)).view(streams.shape)

    def _rows(self, ids: Tensor, ring: Tensor, batch: hal.Batch) -> Tensor:
        """[T, heads]: for each length of n-gram, one row of the table for each of its heads."""
        lags, rows = range(1, len(self.multipliers)), []
        hashed, has_ended = ids * self.multipliers[0], torch.zeros_like(ids, dtype=torch.bool)
        for lag, earlier in zip(lags, self.history.earlier(ids, ring, batch, lags, self.end_of_text), strict=True):
            has_ended = has_ended | (earlier == self.end_of_text)  # no n-gram reaches into the text before
            hashed = hashed ^ (torch.where(has_ended, self.end_of_text, earlier) * self.multipliers[lag])
            rows.append(hashed % self.sizes[lag - 1] + self.offsets[lag - 1])
        return torch.cat(rows, 1)


def _table(load: Loader, module: str, width: int) -> Tensor:
    """It is published in shards, and may take a hundred gigabytes: so they are copied one by one."""
    stored = load.checkpoint
    shards = list(takewhile(stored.holds, (f"{module}.shard_{index}" for index in count()))) or [module]
    heights = [len(stored.peek(f"{shard}.weight")) for shard in shards]
    table = torch.empty(sum(heights), width, dtype=load.dtype, device=load.backend.device)
    for shard, rows in zip(shards, table.split(heights), strict=True):
        rows.copy_(stored.matrix(shard, *rows.shape).floats())
        stored.release()
    return table
