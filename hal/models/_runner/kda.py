"""Kimi delta attention as a layer's mixer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import hal
from hal.models._runner.loader import Loader, Specs, widened
from hal.models._runner.recurrent import RecurrentMixer
from hal.models._stored_quant.matrix import StoredMatrix


class KimiDeltaAttention(RecurrentMixer):
    def __init__(self, load: Loader, layer: str, specs: Specs, whole: Specs) -> None:
        spec, name, stored = whole["deltanet"], f"{layer}.self_attn", load.checkpoint
        count, size, hidden = spec.num_key_heads, spec.key_dim, whole["output"].out_features
        heads, width = load.ranks.shard.heads(count), count * size
        own = widened(heads, size)
        # transformers keeps the decay's tensors in a module of their own.
        decay = name if f"{name}.dt_bias" in stored else f"{name}.forget_gate"

        def in_float(module: str, rows: int, columns: int, kept: range) -> StoredMatrix:
            return StoredMatrix.of_floats(stored.matrix(module, rows, columns).rows(kept).floats())

        inputs = [f"{name}.{of}_proj" for of in "qkv"]
        gates, seconds = [in_float(f"{name}.b_proj", count, hidden, heads)], []
        for role, stem in (("kda_decay", f"{decay}.f"), ("kda_output_gate", f"{name}.g")):
            if role in specs:
                gates.append(in_float(f"{stem}_a_proj", size, hidden, range(size)))
                seconds.append(load.projection(stem, specs[role], [in_float(f"{stem}_b_proj", width, size, own)]))
            else:
                inputs.append(f"{stem}_proj")
                seconds.append(None)
        self.decay, self.output_gate = seconds
        rows = [stored.matrix(module, width, hidden).rows(own) for module in inputs]
        self.input = load.projection(f"{name}.input", specs["kda_input"], rows)
        self.gates = load.projection(f"{name}.gates", specs["kda_gates"], gates)
        self.input_widths = [3 * len(own)] + [len(own)] * (len(inputs) - 3)
        self.gate_widths = [block.shape[0] for block in gates]

        if stored.holds(f"{name}.conv1d"):
            convolutions = load.vector(f"{name}.conv1d.weight", 3 * width, 1, spec.conv_size).chunk(3)
        else:
            convolutions = tuple(load.vector(f"{name}.{of}_conv1d.weight", width, 1, spec.conv_size) for of in "qkv")
        shape = (1, 1, count, 1) if stored.peek(f"{decay}.A_log").dim() == 4 else (count,)
        self.op = load.backend.build(
            specs["deltanet"],
            conv_weight=torch.cat([weight[own.start : own.stop, 0] for weight in convolutions]),
            a_log=load.vector(f"{decay}.A_log", *shape).flatten()[heads.start : heads.stop],
            dt_bias=load.vector(f"{decay}.dt_bias", width)[own.start : own.stop],
        )
        self.norm = load.norm(f"{name}.o_norm", specs["delta_norm"])
        self.output = load.output(f"{name}.o_proj", specs["output"], whole["output"], own)

    def __call__(self, x: Tensor, state: Any, batch: hal.Batch, **marks: Tensor) -> Tensor:
        qkv, *whole = self.input(x).split(self.input_widths, 1)
        b, *low = self.gates(x).split(self.gate_widths, 1)
        a, gate = (whole.pop(0) if second is None else second(low.pop(0)) for second in (self.decay, self.output_gate))
        mixed = self.op(qkv, a, b, state, batch, **marks)
        return self.output(self.norm(mixed, gate=gate.unflatten(1, mixed.shape[1:])).flatten(1))
