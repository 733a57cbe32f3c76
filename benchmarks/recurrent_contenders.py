"""One contender of recurrent_peers.py, in its own process and environment. Only torch is common to them all."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from attention_contenders import Call, Contender, Layer, start_contender, values
from torch import Tensor
from workers import serve

DRAFTS = 4


class Problem(NamedTuple):
    """`op` is "deltanet", "kda" or "mamba2", whose groups are its key heads. A step of 1 + DRAFTS tokens verifies."""

    op: str
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    sequences: int
    queries: int
    keys: int

    @property
    def bytes(self) -> int:
        """Of the states, in float32."""
        return 4 * self.sequences * self.heads * self.key_dim * self.value_dim

    @property
    def flops(self) -> int:
        return (4 if self.op == "mamba2" else 6) * self.queries * self.bytes // 4

    @property
    def widths(self) -> list[int]:
        keys, values = self.key_heads * self.key_dim, self.heads * self.value_dim
        return [values, keys, keys] if self.op == "mamba2" else [keys, keys, values]


def inputs(p: Problem) -> dict[str, Tensor]:
    tokens, channels = p.sequences * p.queries, sum(p.widths)
    decays = p.heads * (p.key_dim if p.op == "kda" else 1)
    return {
        "x": values(0, tokens, channels),
        "a": values(1, tokens, decays) - 2,
        "b": values(2, tokens, p.heads),
        "conv": values(3, p.sequences, 3, channels),
        "recurrent": values(4, p.sequences, p.heads, p.key_dim, p.value_dim).float() / 8,
        "conv_weight": values(5, channels, 4) / 2,
        "a_log": values(6, p.heads) / 4,
        "dt_bias": values(7, decays) / 4,
        "conv_bias": values(8, channels) / 4,
        "skip": values(9, p.heads),
    }


def hal_layer(p: Problem, backend_name: str = "cpu") -> Layer:
    import hal

    x, drafts = inputs(p), DRAFTS if p.queries == 1 + DRAFTS else 0
    if p.op == "mamba2":
        spec, gates = hal.Mamba2Spec(p.heads, p.value_dim, p.key_heads, p.key_dim, "bfloat16"), [x["a"]]
    else:
        sizes = (p.key_heads, p.heads, p.key_dim, p.value_dim)
        spec, gates = hal.DeltaNetSpec(*sizes, "bfloat16", decay_per_channel=p.op == "kda"), [x["a"], x["b"]]
    backend = hal.get_backend(backend_name, strict=True)
    op = backend.build(spec.replace(max_drafts=drafts), **{name: x[name] for name in spec.tensors()})
    batch = hal.Batch.create([p.queries] * p.sequences, [p.keys] * p.sequences, state_slots=range(p.sequences))
    counts = torch.full((p.sequences,), drafts, dtype=torch.int32)

    def verify_and_commit(state: hal.RecurrentState) -> Tensor:
        out = op(x["x"], *gates, state, batch, drafts=counts)
        op.commit(state, batch, counts)
        return out

    def layer() -> partial[Tensor]:
        state = op.new_state(p.sequences)
        state.conv.copy_(x["conv"])
        state.recurrent.copy_(x["recurrent"])
        return partial(verify_and_commit, state) if drafts else partial(op, x["x"], *gates, state, batch)

    return layer


def convolved(p: Problem, x: dict[str, Tensor], conv: Tensor) -> tuple[Tensor, ...]:
    """As transformers does it: the three parts, each [sequences, tokens, heads, size]."""
    tokens, bias = x["x"].unflatten(0, (p.sequences, -1)).mT, x["conv_bias"] if p.op == "mamba2" else None
    window = torch.cat([conv if p.queries < p.keys else torch.zeros_like(conv), tokens], 2)
    conv.copy_(window[..., -3:])
    parts = F.silu(F.conv1d(window, x["conv_weight"][:, None], bias, groups=sum(p.widths))).mT.split(p.widths, 2)
    sizes = [p.value_dim, p.key_dim, p.key_dim] if p.op == "mamba2" else [p.key_dim, p.key_dim, p.value_dim]
    return tuple(part.unflatten(2, (-1, size)).contiguous() for part, size in zip(parts, sizes, strict=True))


def transformers_layer(p: Problem, rule_only: bool) -> Layer:
    """The steps of its layer between the projections and the norm, or the last of them alone."""
    from transformers.models.kimi_linear import modeling_kimi_linear as kimi
    from transformers.models.nemotron_h import modeling_nemotron_h as nemotron
    from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen

    x, decode = inputs(p), p.queries == 1
    a, b = (x[name].unflatten(0, (p.sequences, -1)) for name in ("a", "b"))
    rates = -x["a_log"].float().exp()

    def prepare(conv: Tensor) -> tuple[Tensor, ...]:
        if p.op == "mamba2":
            return convolved(p, x, conv)
        log_decay = F.softplus(a.float() + x["dt_bias"]).unflatten(2, (p.heads, -1)) * rates[:, None]
        return *convolved(p, x, conv), log_decay.squeeze(3), b.sigmoid()

    def rule(parts: tuple[Tensor, ...], state: Tensor) -> Tensor:
        if p.op == "mamba2" and decode:
            return nemotron.mamba2_selective_state_update(state, **step_arguments(p, x, parts))
        if p.op == "mamba2":
            options = {"D": x["skip"], "dt_bias": x["dt_bias"], "dt_softplus": True, "return_final_states": True}
            return nemotron.mamba2_chunk_scan(parts[0], a, rates, *parts[1:], 128, **options)[0]
        step, chunks = {
            "kda": (kimi.recurrent_kimi_delta_attention, kimi.chunk_kimi_delta_attention),
            "deltanet": (qwen.torch_recurrent_gated_delta_rule, qwen.torch_chunk_gated_delta_rule),
        }[p.op]
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return (step(*parts, initial_state=state, **options) if decode else chunks(*parts, **options))[0]

    def layer() -> Call:
        conv, state = x["conv"].mT.contiguous(), x["recurrent"]
        state = state.mT.contiguous() if p.op == "mamba2" else state.clone()
        return partial(rule, prepared, state) if rule_only else lambda: rule(prepare(conv), state)

    prepared = prepare(x["conv"].mT.contiguous())
    return layer


def step_arguments(p: Problem, x: dict[str, Tensor], parts: tuple[Tensor, ...]) -> dict[str, object]:
    """Of Mamba-2's one-token update, which takes each head's numbers spread over its channels."""
    return {
        "hidden_states": parts[0][:, 0],
        "dt": x["a"][..., None].expand(-1, -1, p.value_dim),
        "A": -x["a_log"].float().exp()[:, None, None].expand(-1, p.value_dim, p.key_dim),
        "B": parts[1][:, 0],
        "C": parts[2][:, 0],
        "D": x["skip"][:, None].expand(-1, p.value_dim),
        "dt_bias": x["dt_bias"][:, None].expand(-1, p.value_dim),
        "dt_softplus": True,
    }


def vllm_layer(p: Problem) -> Layer:
    """Mamba-2. A prefill times its scan alone."""
    from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d, mamba_ssm

    x = inputs(p)
    parts = convolved(p, x, x["conv"].mT.contiguous())
    out = torch.empty_like(parts[0].flatten(0, 1))
    if p.queries == 1:
        arguments = step_arguments(p, x, parts)
        constants = {name: arguments[name] for name in ("dt", "A", "D", "dt_bias", "dt_softplus")}
        slots = torch.arange(1, p.sequences + 1, dtype=torch.int32)  # it skips slot 0

        def step(conv: Tensor, states: Tensor) -> Tensor:
            mixed = causal_conv1d.causal_conv1d_update_cpu(x["x"], conv, x["conv_weight"], x["conv_bias"], True, slots)
            v, k, q = (part.view(like[:, 0].shape) for part, like in zip(mixed.split(p.widths, 1), parts, strict=True))
            return mamba_ssm.selective_state_update(
                states, v, B=k, C=q, out=out, state_batch_indices=slots, **constants
            )

        pools = [torch.cat([x[name][:1], x[name]]).mT for name in ("conv", "recurrent")]
        return lambda: partial(step, *(pool.contiguous() for pool in pools))

    values, keys, queries = (part.flatten(0, 1) for part in parts)
    rates, starts = -x["a_log"].float().exp(), torch.arange(p.sequences + 1, dtype=torch.int32) * p.queries
    options = {"D": x["skip"], "dt_bias": x["dt_bias"], "dt_softplus": True, "state_dtype": torch.float32}

    def scan() -> Tensor:
        mamba_ssm._mamba_chunk_scan_combined_fwd_cpu(
            values, x["a"], rates, keys, queries, 128, out, cu_seqlens=starts, **options
        )
        return out

    return lambda: scan


CONTENDERS = {
    "hal": Contender("hal-ops", hal_layer),
    "transformers": Contender("transformers", partial(transformers_layer, rule_only=False)),
    "transformers, rule only": Contender("transformers", partial(transformers_layer, rule_only=True)),
    "vllm": Contender("vllm", vllm_layer),
}

if __name__ == "__main__":
    with torch.inference_mode():
        serve(partial(start_contender, contenders=CONTENDERS, problem_type=Problem))
