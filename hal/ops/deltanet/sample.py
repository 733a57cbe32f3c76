"""Sample calls of the gated delta net."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hal.core.spec import Weight
from hal.ops.deltanet.spec import DeltaNetSpec, DeltaNetState
from hal.ops.sample import Baselines, BatchSample, Cost, Run, Shape, Step, Tensors
from hal.ops.sample_sequences import Sequences

# Key heads, value heads and the size of each. Any real model gets those of Qwen3.5-35B-A3B.
_SIZES, _REAL_SIZES = {"tiny": (1, 2, 64), "smallest": (1, 1, 16)}, (16, 32, 128)
_MOST_DECODED = 16  # sequences; a larger token count is timed as a prompt


class DeltaNetSample(BatchSample[DeltaNetSpec]):
    pool_name = "state"

    def weight(self, name: str, weight: Weight) -> Tensor:
        values = super().weight(name, weight)
        return 2 * values if name == "conv_weight" else values

    def inputs(self, tokens: int, source: str = "") -> Tensors:
        spec, random = self.spec, self.random
        dtypes = [random.in_turn((self.dtype, torch.float32), usual=self.dtype, every=every) for every in (1, 2)]
        a, b = (random.normal(tokens, spec.num_value_heads, dtype=dtype) for dtype in dtypes)
        return {"qkv": self.rows(tokens, sum(spec.widths)), "a": a - 2, "b": b}

    def pools(self, sequences: Sequences, at_least: int = 0) -> Tensors:
        """Every slot holds its last owner's state."""
        spec, slots = self.spec, sequences.deal_state_slots(self.random.rng, at_least)
        shape = (slots, spec.num_value_heads, spec.key_dim, spec.value_dim)
        return {
            "conv": self.rows(slots, spec.conv_size - 1, sum(spec.widths)),
            "recurrent": self.random.normal(*shape, dtype=spec.state_dtype or torch.float32, spread=0.25),
        }

    def new_pool(self, op: Any, entries: int) -> DeltaNetState:
        return op.new_state(entries)

    def wrap(self, op: Any, tensors: Tensors) -> DeltaNetState:
        return DeltaNetState(**tensors)

    def trial(self, op: Any, tokens: int, run: Run) -> Tensors:
        inputs = self.inputs(tokens)
        inputs["a"] += 1  # so that some log-decays lie below -1, where one SDK's documented range ends
        results = run(inputs)
        results["conv state"], results["recurrent state"] = results.pop("conv"), results.pop("recurrent")
        return results

    @staticmethod
    def layer(shape: Shape, dtype: torch.dtype, quant: Any) -> DeltaNetSpec:
        keys, values, size = _SIZES.get(shape.name, _REAL_SIZES)
        return DeltaNetSpec(num_key_heads=keys, num_value_heads=values, key_dim=size, value_dim=size, dtype=dtype)

    def steps(self, shape: Shape, token_counts: Sequence[int]) -> dict[str, Step]:
        decoding = {f"decode {count}": Step(1, count, 1) for count in token_counts if count <= _MOST_DECODED}
        return decoding | {f"prefill {count}": Step(count) for count in token_counts if count > _MOST_DECODED}

    def cost(self, weights: Tensors, arguments: tuple[Any, ...]) -> Cost:
        """Each token reads the state with its key and with its query, and adds to it. A prompt only writes it."""
        qkv, _, _, state, batch = arguments
        passes = 2 if batch.decode_only else 1
        one = state.recurrent[0]
        return Cost(passes * batch.num_sequences * one.nbytes + qkv.nbytes, 6 * len(qkv) * one.numel())

    def baselines(self, op: Any, weights: Tensors, arguments: tuple[Any, ...]) -> Baselines:
        portable: Any = super().baselines(op, weights, arguments)["torch"]
        state = arguments[3]
        own = portable.new_state(state.num_slots)
        own.conv.copy_(state.conv)
        own.recurrent.copy_(state.recurrent)
        return {"torch": lambda qkv, a, b, _, batch: portable(qkv, a, b, own, batch)}
