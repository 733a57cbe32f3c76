"""Sample calls of pooling."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hal.core.spec import Weight
from hal.ops.pooling.spec import PoolingSpec, PoolingState
from hal.ops.qkv.rope import RopeSpec
from hal.ops.sample import Baselines, BatchSample, Cost, Shape, Step, Tensors
from hal.ops.sample_sequences import Sequences

_POSITIONS = 400
_TRIAL_RATIO = 2  # so that groups end within a trial's few tokens
_MOST_DECODED = 16  # sequences; a larger token count is timed as a prompt


class PoolingSample(BatchSample[PoolingSpec]):
    """With `saves_state`, a sequence's tail is saved to the slot after its own, at a length that its lengths decide."""

    pool_name = "state"

    @property
    def block_size(self) -> int:
        """The op takes any. Sequences get blocks so that the slots which it returns differ."""
        return 16

    def weight(self, name: str, weight: Weight) -> Tensor:
        values = super().weight(name, weight)
        return values.exp() if name == "norm" else 4 * values

    def inputs(self, tokens: int, source: str = "") -> Tensors:
        return {name: self.rows(tokens, self.spec.width) for name in ("values", "gates")[: 1 + self.spec.gated]}

    def pools(self, sequences: Sequences, at_least: int = 0) -> Tensors:
        """Every slot holds its last owner's tail."""
        sequences.deal_blocks(self.random.rng)
        slots = sequences.deal_state_slots(self.random.rng, at_least)
        if self.spec.saves_state:
            slots, sequences.state_slots = 2 * slots, [2 * slot for slot in sequences.state_slots or ()]
        return {"tail": self.rows(slots, *self.spec.tail_shape)}

    def positions(self, tokens: int) -> Tensor | None:
        """Positions that the lengths do not give away, and that put no group's first token before 0."""
        rope = self.spec.rope
        if rope is None:
            return None
        end = min(rope.max_position or 2**31, self.spec.pool_ratio + _POSITIONS)
        first = min(self.spec.pool_ratio, end) - 1
        return first + self.random.integers(end - first, tokens)

    def written(self, name: str, sequences: Sequences) -> tuple[Tensor, ...]:
        ring, places = self.spec.tail_shape[0], []
        for slot, new, length in zip(sequences.state_slots or (), sequences.query_lens, sequences.kv_lens, strict=True):
            if slot >= 0:
                places += [(slot, token % ring) for token in range(length - min(new, ring), length)]
                saved = _save_lens(new, length) if self.spec.saves_state else 0
                places += [(slot + 1, token % ring) for token in range(max(saved - ring, 0), saved)]
        return torch.tensor(places, dtype=torch.int64).view(-1, 2).unbind(1)

    def new_pool(self, op: Any, entries: int) -> PoolingState:
        return op.new_state(entries)

    def wrap(self, op: Any, tensors: Tensors) -> PoolingState:
        return PoolingState(**tensors)

    def bind(self, op: Any, inputs: Tensors, *state: Any) -> partial[Any]:
        return partial(op, inputs["values"], inputs.get("gates"), *state)

    def call(self, op: Any, inputs: Tensors, *state: Any, **keywords: Any) -> Tensors:
        if self.spec.saves_state:
            batch = state[1]
            save_lens = _save_lens(batch.query_start.diff(), batch.kv_lens)
            keywords |= {"save_lens": save_lens, "save_slots": batch.state_slots + 1}
        return super().call(op, inputs, *state, **keywords)

    def result_names(self, inputs: Tensors) -> tuple[str, ...]:
        return ("rows", "slots")

    def trial_spec(self, is_claimed: Callable[[PoolingSpec], bool]) -> PoolingSpec:
        short = self.spec.replace(pool_ratio=min(self.spec.pool_ratio, _TRIAL_RATIO))
        return short if is_claimed(short) else self.spec

    @staticmethod
    def layer(shape: Shape, dtype: torch.dtype, quant: Any) -> PoolingSpec:
        """Any real model gets DeepSeek-V4's pooling by 4."""
        size = 32 if shape.name in ("tiny", "smallest") else 512
        rope = RopeSpec(rotary_dim=size // 8, pairing="adjacent", max_position=65536)
        return PoolingSpec(
            head_dim=size, pool_ratio=4, dtype=dtype, overlap=True, normed=True, rope=rope, rotates_last=True
        )

    def steps(self, shape: Shape, token_counts: Sequence[int]) -> dict[str, Step]:
        """Every decoded token ends a group."""
        context = self.spec.span - 1
        decoding = {f"decode {count}": Step(1, count, context) for count in token_counts if count <= _MOST_DECODED}
        return decoding | {f"prefill {count}": Step(count) for count in token_counts if count > _MOST_DECODED}

    def cost(self, weights: Tensors, arguments: tuple[Any, ...]) -> Cost:
        """A prompt reads each token once, and a decoded token its group."""
        spec, batch = self.spec, arguments[3]
        elements = spec.tail_shape[1] * (spec.pool_ratio if batch.decode_only else 1) + spec.head_dim
        return Cost(batch.num_tokens * elements * self.dtype.itemsize)

    def baselines(self, op: Any, weights: Tensors, arguments: tuple[Any, ...]) -> Baselines:
        portable: Any = super().baselines(op, weights, arguments)["torch"]
        own = PoolingState(arguments[2].tail.clone())
        return {"torch": lambda values, gates, _, batch: portable(values, gates, own, batch)}

    def comparable(self, result: Any) -> Tensor:
        return result[0]


def _save_lens(query_lens: Any, kv_lens: Any) -> Any:
    """Any length that the step reaches, or 0. For integers and for tensors, so that a graph can hold it."""
    new = (kv_lens * 5 + kv_lens // 3) % (query_lens + 1)
    return (kv_lens - query_lens + new) * (new > 0)
