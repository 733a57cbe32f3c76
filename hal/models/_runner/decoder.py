"""The decoder of every family. What tells the families apart is in their specs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

import hal
from hal.models._memory import tensor_bytes
from hal.models._runner.attention import Attention
from hal.models._runner.deltanet import DeltaNet
from hal.models._runner.feed_forward import DenseBlock, SparseBlock
from hal.models._runner.handover import Handover
from hal.models._runner.kda import KimiDeltaAttention
from hal.models._runner.latent_attention import LatentAttention
from hal.models._runner.latent_experts import LatentExpertsBlock
from hal.models._runner.loader import Loader, Specs
from hal.models._runner.mamba import Mamba
from hal.models._runner.ngrams import NGrams
from hal.models._runner.pooled import PooledAttention
from hal.models._runner.ranks import Ranks
from hal.models._runner.residual import Connection, Residual, add_and_norm, load_streams
from hal.models._runner.short_conv import ShortConv
from hal.models._runner.side_by_side import SideBySideBlock
from hal.models._specs import ModelSpecs

# By the role that marks it in a layer's specs. Each takes this rank's specs, and the whole model's for the shapes.
# The first role that a layer has counts.
Block = Callable[[Loader, str, Specs, Specs], Any]
_MIXERS: dict[str, Block] = {
    "attention": Attention,
    "window_qkv": PooledAttention,
    "latent_attention": LatentAttention,
    "kda_input": KimiDeltaAttention,
    "deltanet": DeltaNet,
    "mamba2": Mamba,
    "conv_input": ShortConv,
}
_FEED_FORWARDS: dict[str, Block] = {"experts_input": LatentExpertsBlock, "moe": SparseBlock, "mlp": DenseBlock}


class Layer:
    def __init__(self, load: Loader, name: str, specs: Specs, whole: Specs) -> None:
        def norm(role: str) -> hal.Norm | None:
            if role not in specs:
                return None
            published = load.family.names.norms[role]
            spellings = published, load.family.names.other_norms.get(published, published)
            return load.residual_norm(load.checkpoint.choose(name, spellings), specs[role])

        def block(kinds: dict[str, Block]) -> Any:
            """None where the layer has only its other branch."""
            return next((kinds[role](load, name, specs, whole) for role in kinds if role in specs), None)

        self.ngrams = NGrams(load, name, specs) if "ngram_input" in specs else None
        self.mixer_streams: Any = load_streams(load, f"{name}.", specs, "mixer_streams")
        self.input_norm = norm("input_norm")
        self.mixer = block(_MIXERS)
        self.mixer_output_norm = norm("mixer_output_norm")
        self.feed_forward_streams = load_streams(load, f"{name}.", specs, "feed_forward_streams")
        self.post_norm = norm("post_norm")
        self.is_hashed = "moe" in specs and specs["moe"].router.hashed
        self.feed_forward = block({"moe": SideBySideBlock} if "moe_norm" in specs else _FEED_FORWARDS)
        self.feed_forward_output_norm = norm("feed_forward_output_norm")
        self.ranks, self.is_parallel = load.ranks, load.family.parallel_branches
        scale = load.family.names.layer_scale
        self.scale = float(load.checkpoint.floats(f"{name}.{scale}", 1)) if scale else 1.0

    def new_cache(self, num_blocks: int, num_slots: int) -> Any:
        cache = None if self.mixer is None else self.mixer.new_cache(num_blocks, num_slots)
        return cache if self.ngrams is None else (cache, self.ngrams.new_cache(num_slots))

    def commit(self, cache: Any, batch: hal.Batch, accepted: Tensor) -> None:
        if hasattr(self.mixer, "commit"):
            self.mixer.commit(cache if self.ngrams is None else cache[0], batch, accepted)

    def __call__(
        self, x: Tensor, residual: Residual, cache: Any, batch: hal.Batch, handover: Handover
    ) -> tuple[Tensor, Residual]:
        """Each branch's output is added to the residual by the norm that follows it."""
        if self.mixer is None:
            x, residual = add_and_norm(self.post_norm, x, residual)
            return self.feed_forward(x), residual
        if self.ngrams is None:
            x, residual = add_and_norm(self.input_norm, x, residual, self.mixer_streams)
        else:
            streams, (cache, ngram_state) = self.mixer_streams, cache
            x, residual = streams.read(self.ngrams(streams.updated(x, residual), ngram_state, batch, handover))
        is_sparse = getattr(self.mixer, "indexer", None) is not None
        marks = handover.marks if hasattr(self.mixer, "commit") else {}
        mixed = self.mixer(x, cache, batch, handover) if is_sparse else self.mixer(x, cache, batch, **marks)
        mixed = self.ranks.sum(mixed)
        if self.feed_forward is None:
            return mixed, residual
        if self.is_parallel:
            return mixed + self.feed_forward(x), residual
        x = mixed if self.mixer_output_norm is None else self.mixer_output_norm(mixed)
        x, residual = add_and_norm(self.post_norm, x, residual, self.feed_forward_streams)
        if isinstance(self.feed_forward, SideBySideBlock):
            assert isinstance(residual, Tensor)
            x = self.feed_forward.both(x, residual)
        else:
            x = self.feed_forward(x, handover.token_ids) if self.is_hashed else self.feed_forward(x)
        if self.feed_forward_output_norm is not None:
            x = self.feed_forward_output_norm(x)
        if self.scale != 1:
            assert isinstance(residual, Tensor)
            return (x + residual) * self.scale, None
        return x, residual


@dataclass(eq=False, repr=False, kw_only=True)
class Decoder:
    """A text model on one rank. `load` makes it."""

    backend: hal.Backend
    ranks: Ranks
    specs: ModelSpecs
    embeddings: Tensor
    layers: list[Layer]
    norm: hal.Norm | None
    head: hal.Linear
    streams: Connection | None = None

    @property
    def max_tokens(self) -> int:
        """The most tokens in one step."""
        return self.specs.final["head"].max_tokens

    @cached_property
    def block_size(self) -> int:
        sizes = (getattr(spec, "block_size", None) for layer in self.specs.layers for spec in layer.values())
        return next(filter(None, sizes), None) or self.backend.capabilities.target.block_size

    @property
    def expert_bytes(self) -> int:
        """The size of the routed experts' matrices on this rank, with their scales."""
        blocks = [layer.feed_forward for layer in self.layers if isinstance(layer.feed_forward, SparseBlock)]
        tensors = [pair for block in blocks for pair in block.moe.spec.tensors().items()]
        size = self.specs.dtype.itemsize
        return sum(tensor_bytes(weight, size) for name, weight in tensors if name.startswith(("w13", "w2")))

    def new_cache(self, num_blocks: int, num_slots: int) -> list[Any]:
        """For each layer, `num_blocks` blocks of keys and values, or the states of `num_slots` sequences."""
        return [layer.new_cache(num_blocks, num_slots) for layer in self.layers]

    def embed(self, inputs: Tensor) -> Tensor:
        x = inputs if inputs.is_floating_point() else torch.embedding(self.embeddings, inputs)
        return x if self.specs.embedding_scale == 1 else x * self.specs.embedding_scale

    def __call__(
        self,
        inputs: Tensor,
        cache: list[Any],
        batch: hal.Batch,
        *,
        drafts: Tensor | None = None,
        save_lens: Tensor | None = None,
        save_slots: Tensor | None = None,
    ) -> Tensor:
        """Token ids [T] or embeddings [T, hidden], to the final hidden states [T, hidden].

        The keywords go to every op with a state. They need a model loaded with `max_drafts` or `saves_state`.
        """
        marks = {"drafts": drafts, "save_lens": save_lens, "save_slots": save_slots}
        x, residual = self.embed(inputs), None
        handover = Handover(None if inputs.is_floating_point() else inputs)
        handover.marks = {name: mark for name, mark in marks.items() if mark is not None}
        for layer, own_cache in zip(self.layers, cache, strict=True):
            x, residual = layer(x, residual, own_cache, batch, handover)
        return add_and_norm(self.norm, x, residual, self.streams)[0]

    def commit(self, cache: list[Any], batch: hal.Batch, accepted: Tensor) -> None:
        """Add the first `accepted[i]` drafts of each sequence to its states. Keys need only a shorter kv_len."""
        for layer, own_cache in zip(self.layers, cache, strict=True):
            layer.commit(own_cache, batch, accepted)

    def logits(self, hidden: Tensor) -> Tensor:
        """[T, hidden] to float32 [T, vocabulary]."""
        logits = self.head(hidden).float()
        if cap := self.specs.logit_softcap:
            logits = (logits / cap).tanh_() * cap
        return logits if self.specs.logit_scale == 1 else logits * self.specs.logit_scale

    def whole_sequence(self, length: int) -> hal.Batch:
        """One new sequence, in the cache's first blocks."""
        lengths, blocks = [length], range(-(-length // self.block_size))
        return hal.Batch.create(lengths, lengths, [blocks], self.block_size, self.backend.device, state_slots=[0])
