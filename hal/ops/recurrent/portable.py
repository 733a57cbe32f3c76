from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hal.core.batch import Batch
from hal.core.pools import put_rows
from hal.ops.portable_math import locate_rows, may_sync
from hal.ops.recurrent.scan import Tokens, in_chunks, in_lockstep
from hal.ops.recurrent.spec import RecurrentKernel, RecurrentSpecT
from hal.ops.recurrent.state import RecurrentState

Marks = Mapping[str, Tensor]


class _Stop(NamedTuple):
    """Where `valid`, a sequence's state after this many of its new tokens goes to this slot."""

    tokens: Tensor
    slots: Tensor
    valid: Tensor


class PortableRecurrent(RecurrentKernel[RecurrentSpecT]):
    def sequence_states(self, state: RecurrentState, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """For each sequence: a slot that is safe to read, whether to write it, and whether to start from it."""
        assert batch.state_slots is not None
        query_lens = batch.query_start.diff()
        active = (batch.state_slots >= 0) & (batch.state_slots < state.num_slots) & (query_lens > 0)
        active = active & (batch.kv_lens > 0)
        return torch.where(active, batch.state_slots, 0).long(), active, active & (batch.kv_lens > query_lens)

    def read_states(self, state: RecurrentState, batch: Batch) -> Tensor:
        """A copy of the recurrent state that each sequence starts from: zeros for a new or an inactive one."""
        slots, _, resumes = self.sequence_states(state, batch)
        return torch.where(resumes[:, None, None, None], state.recurrent[slots], 0)

    def write_states(self, memory: Tensor, state: RecurrentState, batch: Batch) -> None:
        """Store one recurrent state for each sequence, except for the inactive ones."""
        slots, active, _ = self.sequence_states(state, batch)
        put_rows(state.recurrent, (slots,), memory.to(state.recurrent.dtype), active)

    def commit(self, state: RecurrentState, batch: Batch, accepted: Tensor) -> None:
        assert state.draft_inputs is not None and state.draft_updates is not None
        spec, sizes = self.spec, self.spec.state_sizes
        slots, active, _ = self.sequence_states(state, batch)
        accepted, memory = accepted.clamp(0, spec.max_drafts), state.recurrent[slots].float()
        for draft, kept in enumerate(state.draft_updates[slots].unbind(1)):
            k, update, log_decay = kept.split(sizes.update_widths, 1)
            k = self._for_each_head(k.unflatten(1, (sizes.key_heads, -1, 1)))
            decayed = memory * log_decay.unflatten(1, (sizes.heads, -1, 1)).exp()
            updated = decayed + k * update.unflatten(1, (sizes.heads, 1, -1))
            memory = torch.where((draft < accepted)[:, None, None, None], updated, memory)
        put_rows(state.recurrent, (slots,), memory.to(state.recurrent.dtype), active)
        if spec.conv_size > 1:
            inputs = torch.cat([state.conv[slots], state.draft_inputs[slots]], 1)
            latest = accepted[:, None] + torch.arange(spec.conv_size - 1, device=self.device)
            put_rows(
                state.conv, (slots,), inputs[torch.arange(len(slots), device=self.device)[:, None], latest], active
            )

    def _convolve(self, x: Tensor, state: RecurrentState, batch: Batch, marks: Marks) -> Tensor:
        """Float32, after the SiLU. Updates the state's inputs."""
        weight, reach = self.tensors["conv_weight"], self.spec.conv_size - 1
        total, stops = x * weight[:, reach], self._stops(state, batch, marks)
        if reach:
            slots, _, resumes = self.sequence_states(state, batch)
            history = torch.where(resumes[:, None, None], state.conv[slots], 0)
            inputs = torch.cat([x, history.flatten(0, 1)])

            def at(sequence: Tensor, offset: Tensor) -> Tensor:
                """A sequence's input by its offset from the first new token; negative reaches into the history."""
                new, old = batch.query_start[sequence] + offset, len(x) + (sequence + 1) * reach + offset
                return inputs[torch.where(offset >= 0, new, old).clamp(0, len(inputs) - 1)]

            sequence, offset, _ = locate_rows(batch)
            for back in range(1, reach + 1):
                total = total + at(sequence, offset - back) * weight[:, reach - back]
            each = torch.arange(len(slots), device=x.device)[:, None]
            for stop in stops:
                latest = stop.tokens[:, None] + torch.arange(-reach, 0, device=x.device)
                put_rows(state.conv, (stop.slots,), at(each, latest), stop.valid)
        if "drafts" in marks:
            self._keep_drafts(state.draft_inputs, x, batch, stops[0])
        return F.silu(total + self.tensors["conv_bias"] if "conv_bias" in self.tensors else total)

    def _scan(self, tokens: Tokens, state: RecurrentState, batch: Batch, marks: Marks) -> Tensor:
        """The recurrence, where q and k still have one row for each key head. Updates the state's matrices."""
        stops = self._stops(state, batch, marks)
        scan = in_chunks if may_sync(self.spec) and not batch.decode_only else in_lockstep
        spread = tokens._replace(q=self._for_each_head(tokens.q), k=self._for_each_head(tokens.k))
        scanned = scan(self.read_states(state, batch).float(), spread, batch, [stop.tokens for stop in stops])
        for stop, memory in zip(stops, scanned.states, strict=True):
            put_rows(state.recurrent, (stop.slots,), memory.to(state.recurrent.dtype), stop.valid)
        if "drafts" in marks:
            kept = torch.cat([x.flatten(1) for x in (tokens.k, scanned.updates, tokens.log_decay)], 1)
            self._keep_drafts(state.draft_updates, kept, batch, stops[0])
        return scanned.out

    def _stops(self, state: RecurrentState, batch: Batch, marks: Marks) -> list[_Stop]:
        """The end of what is no draft, and then the saving."""
        slots, active, _ = self.sequence_states(state, batch)
        settled = query_lens = batch.query_start.diff()
        if "drafts" in marks:
            settled = (query_lens - marks["drafts"].clamp(0, self.spec.max_drafts)).clamp(min=0)
        stops = [_Stop(settled, slots, active)]
        if "save_lens" in marks:
            tokens, slots = marks["save_lens"] - (batch.kv_lens - query_lens), marks["save_slots"]
            valid = active & (tokens > 0) & (tokens <= settled) & (slots >= 0) & (slots < state.num_slots)
            stops.append(_Stop(torch.where(valid, tokens, 0), torch.where(valid, slots, 0).long(), valid))
        return stops

    def _keep_drafts(self, pool: Tensor | None, rows: Tensor, batch: Batch, settled: _Stop) -> None:
        """Entries past a sequence's drafts get other rows, which no commit reads."""
        assert pool is not None
        first = batch.query_start[:-1] + settled.tokens
        drafts = (first[:, None] + torch.arange(self.spec.max_drafts, device=self.device)).clamp(max=len(rows) - 1)
        put_rows(pool, (settled.slots,), rows[drafts.long()], settled.valid)

    def _for_each_head(self, x: Tensor) -> Tensor:
        """From [n, key heads, ...] to [n, heads, ...]."""
        sizes = self.spec.state_sizes
        return x[:, torch.arange(sizes.heads, device=x.device) // (sizes.heads // sizes.key_heads)]
