"""The MoE block and the dense block, and the layouts in which checkpoints store their matrices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import hal
from hal.models._family import Network
from hal.models._runner.loader import Loader, Rows, Specs
from hal.models._runner.routing import by_biased_logits, by_sparse_mixer
from hal.models._stored_quant.matrix import StoredMatrix


class SparseBlock:
    def __init__(self, load: Loader, layer: str, specs: Specs, whole: Specs) -> None:
        spec, stored, names = whole["moe"], load.checkpoint, load.family.names
        count, hidden = spec.experts.num_experts, spec.experts.hidden_size
        own = load.channels(spec.experts.intermediate_size, specs["moe"].experts.quant)

        def unquantised(module: str, rows: int) -> Tensor:
            return load.copy(stored.matrix(module, rows, load.config.hidden_size).floats())

        router, experts = stored.choose(layer, names.router), _stored_network(load, layer, names.experts)
        tensors, shared = {"router_weight": unquantised(router, count)}, None
        if spec.has_logit_bias:
            tensors["logit_bias"] = load.vector(f"{router}.bias", count)
        self.logits: Any = None
        self.choose = None
        if "router_logits" in specs:
            self.logits = load.backend.build(specs["router_logits"], weight=tensors["router_weight"].float())
        if "experts_input" in specs:  # the op does not see what the router reads
            del tensors["router_weight"]
        elif load.family.own_routing:
            self.choose = _own_rule(load, layer, spec.router)
        if spec.router.has_selection_bias:
            bias = stored.choose(layer, names.selection_bias)
            shape = (1, count) if stored.peek(bias).dim() == 2 else (count,)  # ERNIE's is one row
            tensors["selection_bias"] = load.vector(bias, *shape).flatten()
        if spec.router.hashed:
            table = stored.choose(layer, names.token_table)
            tensors["token_table"] = load.copy(stored.read(table, (load.config.vocab_size, spec.router.top_k)))
        if spec.experts.has_bias:
            tensors |= _expert_biases(load, experts, spec.experts, own)
        if spec.shared:
            modules, size = _stored_network(load, layer, names.shared), spec.shared.intermediate_size
            shared = _network(load, modules, hidden, size, load.channels(size, specs["moe"].shared.quant))
            if spec.shared.has_gate:
                tensors["shared_gate"] = unquantised(f"{layer}.mlp.shared_expert_gate", 1)[0]
        self.moe = load.moe(f"{layer}.moe", specs["moe"], _routed(load, experts, spec.experts, own), shared, **tensors)
        self.exchange = load.ranks.exchange
        is_apart = load.family.limits_only_routed and "mlp" in specs
        self.shared = DenseBlock(load, layer, specs, whole, names.shared) if is_apart else None
        self.averages = shared is not None and load.config.shared_expert_combination_strategy == "average"

    def __call__(self, x: Tensor, token_ids: Tensor | None = None) -> Tensor:
        routing = self.choose(self.logits(x.float())) if self.choose else None
        out = self.moe(x, token_ids=token_ids, routing=routing, exchange=self.exchange)
        if self.shared:
            out = out + self.shared(x)
        return out / 2 if self.averages else out


class DenseBlock:
    def __init__(self, load: Loader, layer: str, specs: Specs, whole: Specs, names: Sequence[Network] = ()) -> None:
        hidden, size = whole["mlp"].hidden_size, whole["mlp"].intermediate_size
        modules = _stored_network(load, layer, names or load.family.names.dense)
        own = load.channels(size, specs["mlp"].quant)
        w13, w2 = _network(load, modules, hidden, size, own)
        biases = _dense_biases(load, modules, hidden, size, own) if whole["mlp"].has_bias else {}
        self.mlp = load.mlp(f"{layer}.mlp", specs["mlp"], w13, w2, **biases)
        self.ranks = load.ranks

    def __call__(self, x: Tensor) -> Tensor:
        return self.ranks.sum(self.mlp(x))


def _own_rule(load: Loader, layer: str, router: hal.RouterSpec) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    if load.family.own_routing == "sparse_mixer":
        return partial(by_sparse_mixer, margin=2 * load.config.router_jitter_noise)
    bias = load.vector(load.checkpoint.choose(layer, load.family.names.selection_bias), router.num_experts)
    return partial(by_biased_logits, bias=bias.float(), top_k=router.top_k, renormalize=router.renormalize)


def _stored_network(load: Loader, layer: str, spellings: Sequence[Network]) -> Network:
    """The full names of the first spelling that the checkpoint has, or else of the published one."""
    networks = [tuple(f"{layer}.{module}" for module in network) for network in spellings]
    return next((network for network in networks if load.checkpoint.holds(network[0].format(0))), networks[0])


def _network(load: Loader, modules: Sequence[str], hidden: int, size: int, own: range) -> tuple[Rows, Rows]:
    """`own` is this rank's share of the `size` channels."""
    matrix = load.checkpoint.matrix
    *inputs, down = modules
    if len(inputs) == 1 and load.family.gated_experts:
        joined = matrix(inputs[0], 2 * size, hidden)
        w13 = [joined.rows(own), joined.rows(own, size)]
    else:
        w13 = [matrix(module, size, hidden).rows(own) for module in inputs]
    return w13, [matrix(down, hidden, size).columns(own)]


def _routed(
    load: Loader, modules: Network, whole: hal.ExpertsSpec, own: range
) -> tuple[Sequence[Rows], Sequence[Rows]]:
    count, hidden, size = whole.num_experts, whole.hidden_size, whole.intermediate_size
    experts = load.ranks.shard.experts(count)
    if "{}" in modules[0]:
        for expert in range(count):
            for module in modules if expert not in experts else ():
                load.checkpoint.skip(module.format(expert))
        networks = [_network(load, _of_expert(modules, expert), hidden, size, own) for expert in experts]
        return [w13 for w13, _ in networks], [w2 for _, w2 in networks]
    w13, w2 = _stacks(load, modules, [(count, (1 + whole.gated) * size, hidden), (count, hidden, size)])
    gates_and_ups = [[w13.expert(expert).rows(rows) for rows in _gate_and_up(load, size, own)] for expert in experts]
    return gates_and_ups, [[w2.expert(expert).columns(own)] for expert in experts]


def _of_expert(modules: Network, expert: int) -> Network:
    return tuple(module.format(expert) for module in modules)


def _stacks(load: Loader, modules: Network, shapes: list[tuple[int, int, int]]) -> list[StoredMatrix]:
    """Both stacks as [experts, out, in]."""
    stored, layout = load.checkpoint, load.family.names.stacks
    transposed = layout != "plain"
    if layout == "either":
        # One of the two may be square, so their shapes decide together.
        found = [tuple(stored.peek(stored.weight_name(module)).shape) for module in modules]
        transposed = found == [(count, columns, rows) for count, rows, columns in shapes]
    return [stored.matrix(module, *shape, transposed=transposed) for module, shape in zip(modules, shapes, strict=True)]


def _gate_and_up(load: Loader, size: int, own: range) -> tuple[range, ...]:
    """This rank's gate rows and up rows in a stack."""
    if not load.family.gated_experts:
        return (own,)
    if load.family.names.stacks == "interleaved":
        return range(2 * own.start, 2 * own.stop, 2), range(2 * own.start + 1, 2 * own.stop, 2)
    return own, range(size + own.start, size + own.stop)


def _expert_biases(load: Loader, modules: Network, whole: hal.ExpertsSpec, own: range) -> dict[str, Tensor]:
    count, hidden, size, stored = whole.num_experts, whole.hidden_size, whole.intermediate_size, load.checkpoint
    experts = list(load.ranks.shard.experts(count))
    if "{}" in modules[0]:  # as quantisers that take only Linear modules leave them
        each = [_biases(load, _of_expert(modules, expert), hidden, size, own) for expert in experts]
        return {"b13": torch.stack([b13 for b13, _ in each]), "b2": torch.stack([b2 for _, b2 in each])}
    gate, up = _gate_and_up(load, size, own)
    b13 = stored.floats(f"{modules[0]}_bias", count, 2 * size)[experts][:, [*gate, *up]]
    b2 = stored.floats(f"{modules[1]}_bias", count, hidden)[experts]
    return {"b13": load.copy(b13), "b2": load.copy(b2)}


def _biases(load: Loader, modules: Network, hidden: int, size: int, own: range) -> tuple[Tensor, Tensor]:
    b13 = torch.cat([load.vector(f"{module}.bias", size)[own.start : own.stop] for module in modules[:-1]])
    return b13, load.vector(f"{modules[-1]}.bias", hidden)


def _dense_biases(load: Loader, modules: Network, hidden: int, size: int, own: range) -> dict[str, Tensor]:
    b13, b2 = _biases(load, modules, hidden, size, own)
    # The ranks' outputs are summed, so only the first one adds the bias.
    return {"b13": b13[None], "b2": b2[None] if load.ranks.shard.tp_rank == 0 else torch.zeros_like(b2[None])}
