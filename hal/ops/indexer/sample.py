"""Sample calls of the indexer."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hal.core.batch import Batch
from hal.ops.indexer.cache import IndexerCache, rows_per_block
from hal.ops.indexer.spec import IndexerSpec
from hal.ops.portable_math import tokens_seen
from hal.ops.sample import BatchSample, Cost, Run, Shape, Step, Tensors
from hal.ops.sample_sequences import Sequences

# Far less than a trial's sequences hold, or every candidate would be chosen.
_TRIAL_TOP_K, _TRIAL_GROUP_SIZE = 6, 4
_STEPS = {"decode 1 x 32768": Step(1, 1, 32767), "decode 16 x 8192": Step(1, 16, 8191)}
_STEPS["prefill 128 after 8192"] = Step(128, 1, 8192)
_TINY_STEPS = {"decode 2 x 40": Step(1, 2, 39), "prefill 24": Step(24)}


class IndexerSample(BatchSample[IndexerSpec]):
    """A call stores its new keys first. With a pool ratio, only the tokens that end a group have one."""

    pool_name = "cache"
    stored = ("k",)

    @property
    def block_size(self) -> int:
        return self.spec.block_size or 1

    def inputs(self, tokens: int, source: str = "") -> Tensors:
        spec = self.spec
        inputs = {"q": self.rows(tokens, spec.num_heads, spec.head_dim, spread=spec.head_dim**-0.5)}
        inputs["k"] = self.rows(tokens, spec.head_dim)
        if not spec.per_head and self.random.in_turn((True, True, False), usual=True):
            inputs["weights"] = self.random.normal(tokens, spec.num_heads, spread=spec.num_heads**-0.5)
        return inputs

    def pools(self, sequences: Sequences, at_least: int = 0) -> Tensors:
        """Every unused row holds NaN."""
        spec, blocks = self.spec, sequences.deal_blocks(self.random.rng, at_least)
        shape = (blocks, rows_per_block(self.block_size, spec.pool_ratio), spec.head_dim)
        pool = torch.full(shape, math.nan, dtype=self.dtype, device=self.random.device)
        for sequence, (queries, keys) in enumerate(zip(sequences.query_lens, sequences.kv_lens, strict=True)):
            places = self.places(sequences, sequence, 0, keys - queries)
            pool[places] = self.rows(len(places[0]), spec.head_dim)
        self._latest = sequences, pool  # for `trial`, which has to score what was chosen
        return {"k": pool}

    def written(self, name: str, sequences: Sequences) -> tuple[Tensor, ...]:
        return sequences.written_blocks(self.spec.pool_ratio)

    def new_pool(self, op: Any, entries: int) -> IndexerCache:
        return op.new_cache(entries)

    def wrap(self, op: Any, tensors: Tensors) -> IndexerCache:
        return op.wrap_cache(**tensors)

    def bind(self, op: Any, inputs: Tensors, *state: Any) -> partial[Any]:
        cache, batch = state
        if "k" in inputs:
            cache.write(inputs["k"], self._key_slots(batch))
        return partial(op, inputs["q"], inputs.get("weights"), cache, batch)

    def result_names(self, inputs: Tensors) -> tuple[str, ...]:
        return ("indices",)

    def queries(self, inputs: Tensors, sequences: Sequences, pool: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """For each sequence with queries: its rows, how many tokens each sees, and its keys, the new ones included."""
        start, ratio = 0, self.spec.pool_ratio
        for sequence, (queries, keys) in enumerate(zip(sequences.query_lens, sequences.kv_lens, strict=True)):
            rows, seen = slice(start, start + queries), torch.arange(keys - queries + 1, keys + 1)
            start += queries
            if queries and "k" in inputs:
                earlier = pool[self.places(sequences, sequence, 0, keys - queries)]
                yield rows, seen, torch.cat([earlier, inputs["k"][rows][seen % ratio == 0]])
            elif queries:
                yield rows, seen, pool[self.places(sequences, sequence, 0, keys)]

    def scores(self, q: Tensor, weights: Tensor | None, keys: Tensor, seen: Tensor) -> Tensor:
        """Of one sequence's candidates, as float64 [queries, 1 or heads, candidates]; -inf for those not seen."""
        dots = q.double() @ keys.double().T
        return self.by_candidate(dots if self.spec.per_head else self.sum_heads(dots.relu_(), weights), seen)

    @staticmethod
    def sum_heads(terms: Tensor, weights: Tensor | None) -> Tensor:
        """[queries, heads, keys] to [queries, 1, keys]."""
        return terms.sum(1, keepdim=True) if weights is None else weights.double()[:, None] @ terms

    def by_candidate(self, scores: Tensor, seen: Tensor) -> Tensor:
        """From the keys' scores to the candidates'. They end with at least one that no query sees."""
        spec, keys = self.spec, scores.shape[-1]
        scores = scores.masked_fill(torch.arange(keys) >= (seen // spec.pool_ratio)[:, None, None], -math.inf)
        groups = -(-keys // spec.group_size) + 1
        padding = scores.new_full((*scores.shape[:2], groups * spec.group_size - keys), -math.inf)
        return torch.cat([scores, padding], -1).unflatten(-1, (groups, -1)).amax(-1)

    def trial_spec(self, is_claimed: Callable[[IndexerSpec], bool]) -> IndexerSpec:
        spec = self.spec
        for changes in (
            {"top_k": min(spec.top_k, spec.local_groups + _TRIAL_TOP_K)},
            {"group_size": min(spec.group_size, _TRIAL_GROUP_SIZE)},
        ):
            spec = narrow if is_claimed(narrow := spec.replace(**changes)) else spec
        return spec

    def trial(self, op: Any, tokens: int, run: Run) -> Tensors:
        """Near-ties may fall either way, so a choice is known by its scores."""
        spec, inputs = self.spec, self.inputs(tokens)
        results = run(inputs)
        indices = results.pop("indices").view(tokens, -1, spec.num_indices)
        chosen = torch.zeros(indices.shape, dtype=torch.float64)
        for rows, seen, keys in self.queries(inputs, *self._latest):
            weights = inputs["weights"][rows] if "weights" in inputs else None
            scores = self.scores(inputs["q"][rows], weights, keys, seen).nan_to_num(neginf=0.0)
            candidates = indices[rows].long() // (spec.tokens_per_candidate if spec.expands else 1)
            found = scores.gather(-1, candidates.clamp(0, scores.shape[-1] - 1))
            chosen[rows] = torch.where(candidates < 0, 0, found)
        return results | {
            "the chosen keys' scores": chosen.sort().values,
            "the count of indices": (indices >= 0).sum(-1),
        }

    @staticmethod
    def layer(shape: Shape, dtype: torch.dtype, quant: Any) -> IndexerSpec:
        """DeepSeek-V3.2's, for any model."""
        heads, size, top_k = (4, 32, 8) if shape.name == "tiny" else (64, 128, 2048)
        return IndexerSpec(num_heads=heads, head_dim=size, top_k=top_k, dtype=dtype)

    def steps(self, shape: Shape, token_counts: Sequence[int]) -> dict[str, Step]:
        return _TINY_STEPS if shape.name == "tiny" else _STEPS

    def cost(self, weights: Tensors, arguments: tuple[Any, ...]) -> Cost:
        spec, (q, _, _, batch) = self.spec, arguments
        sequences, queries, keys = batch.num_sequences, batch.max_query_len, batch.max_kv_len
        pairs = sequences * queries * (2 * keys - queries + 1) // 2 // spec.pool_ratio
        moved = sequences * keys * spec.cache_bytes_per_token + q.nbytes + 4 * math.prod(spec._result_shape(len(q)))
        return Cost(moved, 2 * pairs * spec.num_heads * spec.head_dim)

    def comparable(self, result: Any) -> Tensor:
        """In order, so that a near-tie moves each index no further than to its neighbour."""
        return result.sort().values.flatten(1).float()

    def _key_slots(self, batch: Batch) -> Tensor:
        if self.spec.pool_ratio == 1 or not batch.num_sequences:
            return batch.slots
        return torch.where(tokens_seen(batch)[1] % self.spec.pool_ratio == 0, batch.slots, -1)

    def places(self, sequences: Sequences, sequence: int, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """The blocks and rows of the keys whose last token is from `start` up to `stop`."""
        assert sequences.tables is not None
        ratio = self.spec.pool_ratio
        tokens = torch.arange(start // ratio, stop // ratio) * ratio + ratio - 1
        table = torch.tensor(sequences.tables[sequence], dtype=torch.int64)
        return table[tokens // self.block_size], tokens % self.block_size // ratio
