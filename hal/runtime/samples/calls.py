"""Weights and calls for any op, from the op's own description."""

import math
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from hal.core.batch import Batch, Bucket
from hal.core.op import Op
from hal.core.random import Random
from hal.core.spec import Spec
from hal.ops.registry import sample_of
from hal.ops.sample import BatchSample, Sample, Tensors
from hal.ops.sample_sequences import Sequences
from hal.runtime.graph_runner import GraphRunner

Mode = Literal["eager", "padded", "replayed"]
_PADDING = 3
_CONTEXTS = (133, 0, 5, 31)


def sample_weights(spec: Spec[Any], *, seed: int = 0, device: torch.device | str = "cpu") -> Tensors:
    """Every tensor that `build` takes for `spec`, scaled so that activations stay near 1."""
    return _weights(spec, Random(seed), device)


def sample_op(backend: Any, spec: Spec[Any]) -> Any:
    """The op with random weights, made on its device: a real layer takes long to fill on the host."""
    return backend.build(spec, **_weights(spec, Random(device=backend.device), backend.device))


def sample_call(op: Op[Any, Any], tokens: int, *, sequences: int = 1, context: int = 0) -> partial[Any]:
    """A call as a model makes it, on random inputs, to time: `tokens` for each sequence, after `context` others."""
    sample = sample_of(op.spec, Random(device=op.device))
    inputs = sample.inputs(tokens * sequences)
    if not isinstance(sample, BatchSample):
        return sample.bind(op, inputs)
    step = Sequences([tokens] * sequences, [context + tokens] * sequences, sample.block_size)
    step.positions = sample.positions(tokens * sequences)
    return sample.bind(op, sample.fitted(inputs, step), *sample.stage(op, step, sample.pools(step)))


def run_sample(
    op: Op[Any, Any], tokens: int, *, seed: int = 0, decode: bool = False, mode: Mode = "eager", context: int = 0
) -> Tensors:
    """Call `op` on inputs that its spec and these arguments fix. Returns results and written state, on the CPU.

    Ops that take a batch get up to three sequences, or with `decode` one a token. "padded" adds padding rows, and
    "replayed" goes through a graph. Results are comparable between modes, and between backends whatever block size and
    layout each has chosen. The first sequence has at least `context` earlier tokens.
    """
    sample = sample_of(op.spec, Random(seed))
    if not isinstance(sample, BatchSample):
        return sample.trial(op, tokens, partial(_run, sample, op, mode, tokens))
    uneven = [count for count in (tokens // 3, tokens // 4, tokens - tokens // 3 - tokens // 4) if count]
    queries = [1] * tokens if decode else uneven
    keys = [count + _CONTEXTS[index % len(_CONTEXTS)] for index, count in enumerate(queries)]
    if keys:
        keys[0] = max(keys[0], queries[0] + context)
    # Pools come last, as how many values they draw depends on the block size.
    step = Sequences(queries, keys, sample.block_size, positions=sample.positions(tokens))
    return sample.trial(op, tokens, partial(_run_with_pool, sample, op, mode, step))


def _weights(spec: Spec[Any], random: Random, device: torch.device | str) -> Tensors:
    sample = sample_of(spec, random)
    return {name: sample.weight(name, weight).to(device) for name, weight in spec.tensors().items()}


def _run_with_pool(sample: BatchSample[Any], op: Any, mode: Mode, step: Sequences, inputs: Tensors) -> Tensors:
    inputs = sample.fitted(inputs, step)
    contents = sample.pools(step)
    kernels = op._kernel.backend.capabilities.kernels
    if any(k.finite_slots == "all" for k in kernels if (k.op, k.name) == (op.spec.op, op.support.kernel)):
        contents = sample.without_nan(contents)
    pool, batch = sample.stage(op, step, contents)
    results, strays = _run(sample, op, mode, batch.num_tokens, inputs, pool, batch), 0
    stored = {}
    for name, before in contents.items():
        after, written = getattr(pool, name).cpu(), sample.written(name, step)
        stored[name] = after[written]
        changed = (after != before) & ~(after.isnan() & before.isnan())
        strays += int(changed.sum() - changed[written].sum())
    return results | sample.decoded(stored) | {f"the count of stray {sample.pool_name} writes": torch.tensor(strays)}


def _run(
    sample: Sample[Any], op: Any, mode: Mode, tokens: int, inputs: Tensors, pool: Any = None, batch: Batch | None = None
) -> Tensors:
    def step(*arguments: Any) -> Tensors:
        state = () if batch is None else (pool, arguments[-1])
        return sample.call(op, dict(zip(inputs, arguments, strict=False)), *state)

    bucket = _bucket(min(tokens + _PADDING, op._max_tokens), batch)
    given = inputs
    if mode == "padded":
        stored = sample.stored if isinstance(sample, BatchSample) else ()
        given = {name: _padded(value, bucket.tokens, is_stored=name in stored) for name, value in inputs.items()}
        batch = batch and batch._padded(bucket)
    tensors = [value.to(op.device, copy=True) for value in given.values()]
    call = GraphRunner(op._kernel.backend, step, [bucket]) if mode == "replayed" else step
    results = call(*tensors) if batch is None else call(*tensors, batch)
    if not all(torch.equal(now[:tokens].cpu(), before) for now, before in zip(tensors, inputs.values(), strict=True)):
        raise AssertionError("the op changed one of its inputs")
    return {name: (value[:tokens] if mode == "padded" else value).cpu() for name, value in results.items()}


def _bucket(rows: int, batch: Batch | None) -> Bucket:
    if batch is None:
        return Bucket(rows, rows, 1)
    sequences = rows if batch.decode_only else batch.num_sequences + 1
    return Bucket(rows, sequences, batch.block_table.shape[1], batch.decode_only)


def _padded(x: Tensor, rows: int, *, is_stored: bool) -> Tensor:
    filler = math.nan if x.is_floating_point() and not is_stored else -1
    return torch.cat([x, x.new_full((rows - len(x), *x.shape[1:]), filler)])
