"""What the sample calls of the delta net and of Mamba-2 share."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hal.core.batch import Batch
from hal.core.spec import Weight
from hal.ops.recurrent.spec import RecurrentSpecT
from hal.ops.recurrent.state import RecurrentState
from hal.ops.sample import Baselines, BatchSample, Cost, Run, Shape, Step, Tensors
from hal.ops.sample_sequences import Sequences

_MOST_DECODED = 16  # sequences; a larger token count is timed as a prompt
_JUDGED = ("conv", "recurrent")  # what is kept of drafts shows in the state that `commit` leaves


class RecurrentSample(BatchSample[RecurrentSpecT]):
    """With `max_drafts` or `saves_state`, a call has one more input, `marks`, and commits after it verifies.

    A sequence's first row of `marks` holds how many of its tokens are drafts, how many of those are accepted, and after
    how many its state is saved, each modulo its range: -1 is the most. They travel as rows so that whatever pads,
    splits or replays a call treats them as it treats any input. A state is saved to the slot after its own.
    """

    pool_name = "state"
    stored = ("marks",)

    def weight(self, name: str, weight: Weight) -> Tensor:
        values = super().weight(name, weight)
        return 2 * values if name == "conv_weight" else values

    def gate(self, tokens: int, width: int, *, every: int = 1) -> Tensor:
        dtype = self.random.in_turn((self.dtype, torch.float32), usual=self.dtype, every=every)
        return self.random.normal(tokens, width, dtype=dtype)

    def marks(self, tokens: int) -> Tensors:
        if not (self.spec.max_drafts or self.spec.saves_state) or self.random.in_turn((0, 0, 0, 0, 1), usual=0):
            return {}
        return {"marks": (self.random.integers(180, tokens, 3) - 60).clamp(min=-1).int()}

    def bind(self, op: Any, inputs: Tensors, *state: Any) -> partial[Any]:
        return partial(op, *(value for name, value in inputs.items() if name != "marks"), *state)

    def call(self, op: Any, inputs: Tensors, *state: Any, **keywords: Any) -> Tensors:
        if "marks" not in inputs:
            return super().call(op, inputs, *state, **keywords)
        marks = self._read_marks(inputs["marks"], state[1])
        accepted = marks.pop("accepted", None)
        results = super().call(op, inputs, *state, **marks, **keywords)
        if accepted is not None:
            op.commit(*state, accepted)
        return results

    def pools(self, sequences: Sequences, at_least: int = 0) -> Tensors:
        """Every slot holds its last owner's state."""
        spec, sizes = self.spec, self.spec.state_sizes
        slots = sequences.deal_state_slots(self.random.rng, at_least)
        if spec.saves_state:
            slots, sequences.state_slots = 2 * slots, [2 * slot for slot in sequences.state_slots or ()]
        shape = (slots, sizes.heads, sizes.key_dim, sizes.value_dim)
        pools = {
            "conv": self.rows(slots, spec.conv_size - 1, sizes.channels),
            "recurrent": self.random.normal(*shape, dtype=spec.state_dtype or torch.float32, spread=0.25),
        }
        if spec.max_drafts:
            pools["draft_inputs"] = self.rows(slots, spec.max_drafts, sizes.channels)
            pools["draft_updates"] = self.random.normal(slots, spec.max_drafts, sum(sizes.update_widths))
        return pools

    def written(self, name: str, sequences: Sequences) -> tuple[Tensor, ...]:
        (slots,) = sequences.written_states()
        return (torch.cat([slots, slots + 1]) if self.spec.saves_state else slots,)

    def decoded(self, pools: Tensors) -> Tensors:
        return {name: pools[name] for name in _JUDGED if name in pools}

    def new_pool(self, op: Any, entries: int) -> RecurrentState:
        return op.new_state(entries)

    def wrap(self, op: Any, tensors: Tensors) -> RecurrentState:
        return RecurrentState(**tensors)

    def trial(self, op: Any, tokens: int, run: Run) -> Tensors:
        inputs = self.inputs(tokens)
        decay_gate = list(inputs.values())[1]
        decay_gate += 1  # so that some log-decays lie below -1, where one SDK's documented range ends
        results = run(inputs)
        results["conv state"], results["recurrent state"] = results.pop("conv"), results.pop("recurrent")
        return results

    def steps(self, shape: Shape, token_counts: Sequence[int]) -> dict[str, Step]:
        decoding = {f"decode {count}": Step(1, count, 1) for count in token_counts if count <= _MOST_DECODED}
        return decoding | {f"prefill {count}": Step(count) for count in token_counts if count > _MOST_DECODED}

    def cost(self, weights: Tensors, arguments: tuple[Any, ...]) -> Cost:
        """Each token adds to the state and reads it with its query. A prompt only writes it."""
        x, *_, state, batch = arguments
        passes = 2 if batch.decode_only else 1
        one = state.recurrent[0]
        return Cost(passes * batch.num_sequences * one.nbytes + x.nbytes, 4 * len(x) * one.numel())

    def baselines(self, op: Any, weights: Tensors, arguments: tuple[Any, ...]) -> Baselines:
        portable: Any = super().baselines(op, weights, arguments)["torch"]
        state = arguments[-2]
        own = portable.new_state(state.num_slots)
        own.conv.copy_(state.conv)
        own.recurrent.copy_(state.recurrent)
        return {"torch": lambda *given: portable(*given[:-2], own, given[-1])}

    def _read_marks(self, rows: Tensor, batch: Batch) -> Tensors:
        """On the device, so that a graph can hold it."""
        assert batch.state_slots is not None
        spec, query_lens, marks = self.spec, batch.query_start.diff(), dict[str, Tensor]()
        chosen = torch.cat([rows, rows.new_zeros(1, 3)])[batch.query_start[:-1].long()]
        drafts = chosen[:, 0] % (query_lens.clamp(max=spec.max_drafts) + 1)
        if spec.max_drafts:
            marks |= {"drafts": drafts, "accepted": chosen[:, 1] % (drafts + 1)}
        if spec.saves_state:
            saved = chosen[:, 2] % (query_lens - drafts + 1)
            marks["save_lens"] = torch.where(saved > 0, batch.kv_lens - query_lens + saved, 0)
            marks["save_slots"] = batch.state_slots + 1
        return marks
