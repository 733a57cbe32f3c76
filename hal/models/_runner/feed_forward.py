"""The MoE block and the dense block, and the layouts in which checkpoints store their matrices."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

import hal
from hal.formats.format import FLOAT
from hal.formats.matrix import Matrix
from hal.models._family import Network
from hal.models._runner.checkpoint import as_floats
from hal.models._runner.loader import Loader, Rows, Specs, rows_of


class SparseBlock:
    def __init__(self, load: Loader, layer: str, specs: Specs, whole: Specs) -> None:
        spec, stored, names = whole["moe"], load.checkpoint, load.family.names
        count, hidden = spec.experts.num_experts, spec.experts.hidden_size

        def unquantised(module: str, rows: int) -> Tensor:
            return load.copy(as_floats(stored.matrix(module, rows, hidden)))

        router, experts = stored.choose(layer, names.router), _stored_network(load, layer, names.experts)
        tensors, shared = {"router_weight": unquantised(router, count)}, None
        if spec.has_logit_bias:
            tensors["logit_bias"] = load.vector(f"{router}.bias", count)
        if spec.router.has_selection_bias:
            bias = stored.choose(layer, names.selection_bias)
            shape = (1, count) if stored.peek(bias).dim() == 2 else (count,)  # ERNIE's is one row
            tensors["selection_bias"] = load.vector(bias, *shape).flatten()
        if spec.experts.has_bias:
            tensors |= _expert_biases(load, experts, spec.experts)
        if spec.shared:
            shared = _network(load, _stored_network(load, layer, names.shared), hidden, spec.shared.intermediate_size)
            if spec.shared.has_gate:
                tensors["shared_gate"] = unquantised(f"{layer}.mlp.shared_expert_gate", 1)[0]
        self.moe = load.moe(f"{layer}.moe", specs["moe"], _routed(load, experts, spec.experts), shared, **tensors)
        self.exchange = load.ranks.exchange

    def __call__(self, x: Tensor) -> Tensor:
        return self.moe(x, exchange=self.exchange)


class DenseBlock:
    """One expert that every token chooses."""

    def __init__(self, load: Loader, layer: str, specs: Specs, whole: Specs) -> None:
        hidden, size = whole["mlp"].hidden_size, whole["mlp"].intermediate_size
        modules = _stored_network(load, layer, load.family.names.dense)
        w13, w2 = _network(load, modules, hidden, size)
        biases = _dense_biases(load, modules, hidden, size) if whole["mlp"].has_bias else {}
        self.expert = load.experts(f"{layer}.mlp", specs["mlp"], [w13], [w2], **biases)
        self.ranks = load.ranks

    def __call__(self, x: Tensor) -> Tensor:
        weights, ids = x.new_ones(len(x), 1, dtype=torch.float32), x.new_zeros(len(x), 1, dtype=torch.int32)
        return self.ranks.sum(self.expert(x, weights, ids))


def _stored_network(load: Loader, layer: str, spellings: Sequence[Network]) -> Network:
    """The full names of the first spelling that the checkpoint has, or else of the published one."""
    networks = [tuple(f"{layer}.{module}" for module in network) for network in spellings]
    return next((network for network in networks if load.checkpoint.holds(network[0].format(0))), networks[0])


def _network(load: Loader, modules: Sequence[str], hidden: int, size: int) -> tuple[Rows, Rows]:
    own, matrix = load.ranks.shard.channels(size), load.checkpoint.matrix
    *inputs, down = modules
    if len(inputs) == 1:
        joined = matrix(inputs[0], 2 * size, hidden)
        w13 = [rows_of(joined, own), rows_of(joined, own, size)]
    else:
        w13 = [rows_of(matrix(module, size, hidden), own) for module in inputs]
    return w13, [matrix(down, hidden, size).columns(own.start, own.stop)]


def _routed(load: Loader, modules: Network, whole: hal.ExpertsSpec) -> tuple[Sequence[Rows], Sequence[Rows]]:
    count, hidden, size = whole.num_experts, whole.hidden_size, whole.intermediate_size
    experts, own = load.ranks.shard.experts(count), load.ranks.shard.channels(size)
    if "{}" in modules[0]:
        for expert in range(count):
            for module in modules if expert not in experts else ():
                load.checkpoint.skip(module.format(expert))
        networks = [_network(load, [module.format(expert) for module in modules], hidden, size) for expert in experts]
        return [w13 for w13, _ in networks], [w2 for _, w2 in networks]
    w13, w2 = _stacks(load, modules, [(count, 2 * size, hidden), (count, hidden, size)])
    gates_and_ups = [[_stepped(w13.expert(expert), rows) for rows in _gate_and_up(load, size)] for expert in experts]
    return gates_and_ups, [[w2.expert(expert).columns(own.start, own.stop)] for expert in experts]


def _stacks(load: Loader, modules: Network, shapes: list[tuple[int, int, int]]) -> list[Matrix]:
    """Both stacks as [experts, out, in]."""
    stored, layout = load.checkpoint, load.family.names.stacks
    names = [stored.weight_name(module) for module in modules]
    transposed = [(count, columns, rows) for count, rows, columns in shapes]
    if layout == "either":
        # One of the two may be square, so their shapes decide together.
        layout = "transposed" if [tuple(stored.peek(name).shape) for name in names] == transposed else "plain"
    if layout == "plain":
        return [stored.matrix(module, *shape) for module, shape in zip(modules, shapes, strict=True)]
    return [
        Matrix(FLOAT, {"values": stored.floats(name, *shape).mT}) for name, shape in zip(names, transposed, strict=True)
    ]


def _gate_and_up(load: Loader, size: int) -> tuple[range, range]:
    """This rank's gate rows and up rows in a stack."""
    own = load.ranks.shard.channels(size)
    if load.family.names.stacks == "interleaved":
        return range(2 * own.start, 2 * own.stop, 2), range(2 * own.start + 1, 2 * own.stop, 2)
    return own, range(size + own.start, size + own.stop)


def _stepped(matrix: Matrix, rows: range) -> Matrix:
    """Only formats in which each row has its own scales are ever interleaved."""
    span = matrix.rows(rows.start, rows[-1] + 1)
    return Matrix(span.format, {role: part[:: rows.step] for role, part in span.parts.items()})


def _expert_biases(load: Loader, modules: Network, whole: hal.ExpertsSpec) -> dict[str, Tensor]:
    count, size, stored = whole.num_experts, whole.intermediate_size, load.checkpoint
    experts = list(load.ranks.shard.experts(count))
    gate, up = _gate_and_up(load, size)
    b13 = stored.floats(f"{modules[0]}_bias", count, 2 * size)[experts][:, [*gate, *up]]
    b2 = stored.floats(f"{modules[1]}_bias", count, whole.hidden_size)[experts]
    return {"b13": load.copy(b13), "b2": load.copy(b2)}


def _dense_biases(load: Loader, modules: Network, hidden: int, size: int) -> dict[str, Tensor]:
    own = load.ranks.shard.channels(size)
    b13 = torch.cat([load.vector(f"{module}.bias", size)[own.start : own.stop] for module in modules[:2]])
    b2 = load.vector(f"{modules[2]}.bias", hidden)
    # The ranks' outputs are summed, so only the first one adds the bias.
    return {"b13": b13[None], "b2": b2[None] if load.ranks.shard.tp_rank == 0 else torch.zeros_like(b2[None])}
