import torch
import torch.nn.functional as F
from torch import Tensor

from hal.formats.matrix import Matrix
from hal.ops.experts.spec import ActivationSpec, ExpertsKernel
from hal.ops.portable_math import CHUNK_ELEMENTS, may_sync, without_autocast


class PortableExperts(ExpertsKernel):
    """Sorts the (token, choice) pairs by expert, and runs each expert on its rows."""

    def prepare(self) -> None:
        self._w13 = Matrix.find(self.tensors, "w13", self.spec.quant, bias="b13")
        self._w2 = Matrix.find(self.tensors, "w2", self.spec.quant, bias="b2")
        self._count, rows, columns = self._w13.shape
        self._experts_at_once = max(1, CHUNK_ELEMENTS // (rows * columns))
        width = max(rows, columns)
        self._chunk_tokens = max(1, CHUNK_ELEMENTS // (self.spec.top_k * width))

    @without_autocast
    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        chunks = zip(*(tensor.split(self._chunk_tokens) for tensor in (x, weights, ids)), strict=True)
        outputs = [self._run(*chunk) for chunk in chunks]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _run(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        spec = self.spec
        live = (ids >= 0) & (ids < spec.num_experts)
        local = torch.where(live, ids, 0).long()
        if "expert_map" in self.tensors:
            local = self.tensors["expert_map"][local].long()
            live = live & (local >= 0)
        # Dead pairs sort last. Some devices sort only floats, which hold these ids exactly.
        sorted_ids, order = torch.where(live, local, self._count).flatten().float().sort(stable=True)
        counts = (sorted_ids == torch.arange(self._count, device=x.device)[:, None]).sum(1)
        rows = x[order // spec.top_k]
        if spec.weight_input:
            rows = rows * weights.reshape(-1, 1)[order]

        results = self._by_expert(rows, counts) if may_sync(spec) else self._by_block(rows, counts, sorted_ids.long())
        results = results[order.float().argsort()].unflatten(0, ids.shape)
        if not spec.weight_input:
            results = results * weights[:, :, None]
        return torch.where(live[:, :, None], results, 0).sum(1).to(x.dtype)

    def _by_expert(self, rows: Tensor, counts: Tensor) -> Tensor:
        results, start = torch.empty_like(rows, dtype=torch.float32), 0
        for expert, count in enumerate(counts.tolist()):
            if count:
                results[start : start + count] = self._network(rows[start : start + count], expert)
                start += count
        return results

    def _by_block(self, rows: Tensor, counts: Tensor, sorted_ids: Tensor) -> Tensor:
        """Fixed shapes: each expert's rows fill whole blocks, and each block gathers its expert's weights."""
        pairs, device = len(rows), rows.device
        size = -(-pairs // self._count)
        blocks = min(pairs, (pairs + self._count * (size - 1)) // size)
        block_counts = (counts + size - 1) // size
        block_ends = block_counts.cumsum(0)
        # An expert's sorted row r lies at padded row r + shift.
        shift = (block_ends - block_counts) * size - (counts.cumsum(0) - counts)

        experts = (torch.arange(blocks, device=device)[:, None] >= block_ends).sum(1).clamp(max=self._count - 1)
        padded_rows = torch.arange(blocks * size, device=device).view(blocks, size)
        sources = (padded_rows - shift[experts, None]).clamp(0, pairs - 1)
        pieces = zip(sources.split(self._experts_at_once), experts.split(self._experts_at_once), strict=True)
        padded = torch.cat([self._network(rows[source], expert) for source, expert in pieces]).flatten(0, 1)
        places = torch.arange(pairs, device=device) + shift[sorted_ids.clamp(max=self._count - 1)]
        return padded[places.clamp(max=blocks * size - 1)]

    def _network(self, rows: Tensor, expert: int | Tensor) -> Tensor:
        hidden = activate(self._w13.expert(expert).project(rows), self.spec.activation, self.spec.gated)
        return self._w2.expert(expert).project(hidden)


def activate(h: Tensor, activation: ActivationSpec, gated: bool) -> Tensor:
    """The experts' activation of [..., 2I] rows, gates first, or of [..., I] rows if not gated."""
    gate, up = h.chunk(2, -1) if gated else (h, None)
    if up is not None and activation.limit is not None:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    if up is not None and activation.kind == "gpt_oss":
        return (up + 1) * gate * torch.sigmoid(activation.alpha * gate)
    if up is not None and activation.kind == "situ":
        caps = activation.gate_cap, activation.up_cap
        return caps[0] * torch.tanh(gate / caps[0]) * gate.sigmoid() * (caps[1] * torch.tanh(up / caps[1]))
    if activation.kind == "silu":
        gate = F.silu(gate)
    elif activation.kind == "relu2":
        gate = gate.relu().square()
    else:
        gate = F.gelu(gate, approximate="tanh" if activation.kind == "gelu_tanh" else "none")
    return gate if up is None else gate * up
