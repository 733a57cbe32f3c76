"""The calls that `make gpu-check` checks and times: real models' layers, those with a speed target first."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

import hal
from hal.core.random import Random
from hal.ops.registry import sample_of
from hal.ops.sample import BatchSample, Step
from hal.ops.sample_sequences import Sequences
from hal.runtime.bench.case import Options, layer_specs
from hal.testing import sample_op

BF16 = torch.bfloat16
_FORMATS = ("w8a8", "w8a16", "fp8+fp8", "mxfp8", "mxfp4", "nvfp4", "int4")


class Case(NamedTuple):
    label: str
    spec: hal.Spec[Any]
    steps: tuple[Step, ...]  # several make a mixed batch
    share_wanted: float | None = None  # of the floor's speed, on an H100

    @property
    def name(self) -> str:
        return f"{self.spec.op} {self.label} {' + '.join(map(self._describe, self.steps))}"

    def _describe(self, step: Step) -> str:
        if not isinstance(sample_of(self.spec), BatchSample):
            return f"T={step.tokens}"
        return f"{step.sequences}x{step.tokens} of {step.context + step.tokens}"


def op_of(backend: hal.Backend, case: Case) -> Any:
    """With weights that are the same for every kernel."""
    torch.manual_seed(0)
    return sample_op(backend, case.spec)


def call_of(op: Any, steps: tuple[Step, ...]) -> partial[Any]:
    """The op's call, on inputs that are the same for every kernel."""
    sample = sample_of(op.spec, Random(device=op.device))
    torch.manual_seed(1)
    sample.random.rng.seed(1)
    queries = [step.tokens for step in steps for _ in range(step.sequences)]
    inputs = sample.inputs(sum(queries))
    if not isinstance(sample, BatchSample):
        return sample.bind(op, inputs)
    keys = [step.context + step.tokens for step in steps for _ in range(step.sequences)]
    sequences = Sequences(queries, keys, sample.block_size, positions=sample.positions(sum(queries)))
    return sample.bind(op, sample.fitted(inputs, sequences), *sample.stage(op, sequences, sample.pools(sequences)))


def _decode(sequences: int, keys: int) -> Step:
    return Step(1, sequences, keys - 1)


def _qwen3(op: str, quant: str | None = None) -> Any:
    return layer_specs(op, Options(quants=(quant,)))[0]


def _cases(label: str, spec: Any, *batches: int | Step | tuple[Step, ...], share: float | None = None) -> list[Case]:
    steps = [Step(batch) if isinstance(batch, int) else batch for batch in batches]
    return [Case(label, spec, (each,) if isinstance(each, Step) else each, share) for each in steps]


_MIXED, _DRAFTS = (_decode(31, 8192), Step(512)), Step(4, 16, 4092)


def real_cases() -> list[Case]:
    return [*_with_targets(), *_attention(), *_matmuls(), *_other_ops()]


def _with_targets() -> Iterator[Case]:
    for quant in None, "fp8":
        yield from _cases(quant or "bf16", _qwen3("experts", quant), 8, 16, 64, share=0.8)
    yield from _cases("bf16", _qwen3("experts"), 4096, share=0.6)
    yield from _cases("bf16", _qwen3("attention"), _decode(1, 32768), _decode(64, 2048), _decode(256, 1024), share=0.8)


def _attention() -> Iterator[Case]:
    """Qwen3-30B-A3B's, DeepSeek-V3's whole and as one of 8 ranks, V3.2's and V4's."""
    ordinary, latent = _qwen3("attention"), hal.LatentAttentionSpec(128, 512, 64, BF16, head_dim=128, value_dim=128)
    yield from _cases("bf16", ordinary, _decode(1, 2048), 4096, _MIXED, _DRAFTS)
    yield from _cases("bf16", latent, _decode(1, 32768), _decode(64, 2048), 4096, Step(512, 1, 8192), _MIXED)
    yield from _cases("16 heads", latent.replace(num_heads=16), _decode(64, 8192), _DRAFTS, 4096)
    yield from _cases("top 2048", latent.replace(top_k=2048), _decode(16, 32768), Step(512, 1, 8192))
    yield from _cases("bf16", hal.IndexerSpec(64, 128, 2048, BF16), _decode(16, 32768), Step(512, 1, 8192), _MIXED)
    bare = hal.LatentAttentionSpec(64, 512, 0, BF16, returns_lse=True)
    yield from _cases("window", bare.replace(window=128, has_sinks=True), _decode(64, 2048), 1024)
    yield from _cases("pooled", bare.replace(pool_ratio=4, top_k=512), _decode(16, 32768))
    for cache_dtype in "fp8", "int8":
        yield from _cases(cache_dtype, ordinary.replace(cache_dtype=cache_dtype), _decode(256, 1024), 4096)
        yield from _cases(cache_dtype, latent.replace(cache_dtype=cache_dtype), _decode(64, 2048))
    yield from _cases("bf16", hal.LatentQKVSpec(latent, 7168, rope={"pairing": "adjacent"}, projected=True), 1, 4096)


def _matmuls() -> Iterator[Case]:
    yield from _cases("bf16", _qwen3("experts"), 1, 256, 512)
    yield from _cases("fp8", _qwen3("experts", "fp8"), 1, 4096)
    yield from _cases("bf16", _qwen3("moe"), 1, 4096)
    yield from _cases("shared expert", _qwen3("moe").replace(shared=768), 1, 32, 4096)
    yield from _cases("float32 logits", _qwen3("moe").replace(router_dtype=torch.float32), 32)
    for quant in "w8a8", "fp8":
        yield from _cases(quant, hal.LinearSpec(4096, 2048, BF16, quant=quant), 1, 32, 64, 4096)
    for quant in _FORMATS:
        yield from _cases(quant, _qwen3("experts", quant), 1, 64, 4096)


def _other_ops() -> Iterator[Case]:
    for op in "router", "norm", "qkv", "deltanet", "mamba2", "pooling", "hyper_connection":
        yield from _cases("bf16", _qwen3(op), 1, 4096)
    yield from _cases("kda", _qwen3("deltanet").replace(decay_per_channel=True, decay_bound=-5.0), 1, 4096)
