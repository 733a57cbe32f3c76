"""Running one job's calls on the backend, and watching everything that they must leave alone."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import hal
from hal.ops.registry import sample_of
from hal.vendor import Tape
from hal_conformance._jobs import Build, Call, Outcome, view_of
from hal_conformance._pickling import same_bits
from hal_conformance._worker.allocations import Allocations
from hal_conformance._worker.memory import Guarded, NoRoom, place
from hal_conformance._worker.relaunching import Relaunch, relaunch
from hal_conformance._worker.rival import rivalling
from hal_conformance._worker.staging import Pool, stage_batch, stage_pool
from hal_conformance._worker.tracing import describe

_REFUSALS = {"refused build": hal.Unsupported, "refused call": hal.InvalidInput, "refused capture": hal.CaptureError}
_FRAMES_SHOWN = 4


@dataclass
class _Built:
    op: Any
    guards: list[Guarded]
    pool: Pool | None = None  # the one that its graphs hold
    runners: dict[Any, hal.GraphRunner] = field(default_factory=dict)


class Job:
    def __init__(self, backend: hal.Backend, groups: Callable[[tuple[int, int]], dict[str, Any]]) -> None:
        self._backend, self._groups = backend, groups
        self._allocations = Allocations()
        self._built: dict[Build, _Built] = {}
        self._inputs: dict[str, Guarded] = {}
        self._pool: Pool | None = None
        self._batch: tuple[Any, hal.Batch, list[Guarded]] | None = None
        self._returned: list[tuple[str, Tensor, Tensor]] = []
        self._latest: dict[str, Tensor] = {}
        self._relaunches: list[Relaunch] = []
        self.raised = False

    def run(self, calls: list[Call]) -> list[Outcome]:
        """An outcome for each call, up to the first that raises."""
        outcomes = []
        for call in calls:
            outcomes.append(outcome := Outcome())
            refusal = _REFUSALS.get(call.mode)
            try:
                self._call(call, outcome)
                if call is calls[-1] and self._relaunches:
                    relaunch(self._relaunches)
                if refusal:
                    outcome.problems.append(f"it was accepted; expected hal.{refusal.__name__}")
            except NoRoom:
                raise
            except (Exception, SystemExit) as error:
                if not (refusal and isinstance(error, refusal)):
                    text = "".join(traceback.format_exception(error, limit=-_FRAMES_SHOWN, chain=False))
                    outcome.problems.append(f"it raised {type(error).__name__}: {error}\n{text.rstrip()}")
                    self.raised = True
                    break
            self._allocations.poison_freed(keep=any(other.mode == "replay" for other in calls))
        return outcomes

    def _call(self, call: Call, outcome: Outcome) -> None:
        built = self._built.get(call.build) or self._build(call.build, outcome)
        if call.mode == "refused build":
            return
        inputs, pool, (batch, batch_guards) = self._stage_inputs(call), self._stage_pool(call, built), self._stage(call)
        rival = rivalling(call.rival, built.op, self._backend) if call.rival else nullcontext()
        with rival, self._allocations, torch.inference_mode(call.inference_mode):
            results = self._launch(call, built, inputs, pool and pool.holder, batch, outcome)
        self._backend.synchronize()

        read_only = [*self._inputs.values(), *batch_guards, *built.guards]
        writable = pool.guards if pool else []
        for guard in read_only:
            outcome.problems += guard.damage()
        for guard in writable:
            outcome.problems += guard.damage(writable=not call.chained)
        outcome.problems += self._allocations.damage() + self._changed_results()
        for name, result in results.items():
            if result.device != self._backend.device:
                outcome.problems.append(f"{name} is on {result.device}; expected {self._backend.device}")
            shared = [guard.name for guard in (*read_only, *writable) if guard.holds(result)]
            outcome.problems += [f"{name} shares memory with {owner}; expected a tensor of its own" for owner in shared]
            kept = result[len(result) - call.tokens :] if call.copies > 1 else result
            outcome.results[name] = kept.detach().to("cpu", copy=True)
            if call.mode == "eager":
                self._returned.append((f"{name} of an earlier call ({call.label})", kept, outcome.results[name]))
        outcome.pools = {name: tensor.to("cpu", copy=True) for name, tensor in pool.tensors.items()} if pool else {}
        self._latest = results
        if call.launches > 1:
            launch = partial(sample_of(built.op.spec).call, built.op, inputs, *((pool.holder, batch) if pool else ()))
            self._relaunches.append(Relaunch(call, outcome, launch, pool.tensors if pool else {}))

    def _launch(
        self, call: Call, built: _Built, inputs: dict[str, Tensor], holder: Any, batch: Any, outcome: Outcome
    ) -> dict[str, Tensor]:
        def step(*arguments: Any) -> dict[str, Tensor]:
            tensors = dict(zip(inputs, arguments, strict=False))
            state = (holder, arguments[-1]) if batch else ()
            return sample.call(built.op, tensors, *state, **call.keywords)

        sample = sample_of(built.op.spec)
        arguments = [*inputs.values(), batch] if batch else [*inputs.values()]
        if call.mode == "trace":
            for _ in range(2):  # the first is the warm-up
                with Tape() as tape:
                    step(*arguments)
            outcome.trace = [describe(recorded) for recorded in tape.steps]
            return {}
        if call.bucket is None:
            return step(*arguments)
        key = (call.bucket, *call.keywords.items(), *inputs)
        if key not in built.runners:
            built.runners[key] = hal.GraphRunner(self._backend, step, [call.bucket])
            built.runners[key].prepare(*arguments)
        runner = built.runners[key]
        results = runner(*arguments)
        if call.tokens and not runner.captured:
            outcome.problems.append(f"{call.bucket} was not captured, though the kernel claims that it can be")
        return results

    def _build(self, build: Build, outcome: Outcome) -> _Built:
        backend, spec, weights = self._backend, build.spec, build.weights
        if build.kernel:
            backend = backend.with_kernel(build.kernel, op=spec.op)
        if build.enlarged:
            spec = build.enlarged
            guards = {name: _at_the_end(name, value, spec, backend.device) for name, value in weights.items()}
        else:
            guards = {
                name: place(f"weight {name}", value, backend.device, view_of(build, name), turn)
                for turn, (name, value) in enumerate(weights.items())
            }
        groups = self._groups(build.grid)
        with self._allocations:
            op = backend.build(spec, **{name: guard.views[0] for name, guard in guards.items()}, **groups)
        if not build.enlarged:
            returned = op.weights()
            outcome.problems += [
                f"op.weights() does not give {name} back as build got it; override Kernel.weights"
                for name, value in weights.items()
                if name not in returned or not torch.equal(returned[name].cpu().to(value.dtype), value)
            ]
        self._built[build] = _Built(op, list(guards.values()))
        return self._built[build]

    def _stage_inputs(self, call: Call) -> dict[str, Tensor]:
        values = dict(call.inputs)
        if call.chained:
            self._inputs = {}
            return {name: self._latest[name] for name in call.chained}
        for name, offset in call.offsets.items():
            values[name] = values[name] + offset
        if call.copies > 1:
            values = {name: value.expand(call.copies, *value.shape).flatten(0, 1) for name, value in values.items()}
        if call.reuses_memory:
            for name, value in values.items():
                self._inputs[name].overwrite(value)
        else:
            self._inputs = {
                name: place(name, value, self._backend.device, view_of(call, name), turn)
                for turn, (name, value) in enumerate(values.items())
            }
        return {name: guard.views[0] for name, guard in self._inputs.items()}

    def _stage_pool(self, call: Call, built: _Built) -> Pool | None:
        if call.chained:
            assert self._pool
            sample: Any = sample_of(built.op.spec)
            return replace(self._pool, holder=sample.wrap(built.op, self._pool.tensors))
        if not call.pools:
            return None
        pool = self._pool if call.reuses_memory else None
        if call.bucket:
            pool = built.pool
        self._pool = pool = pool or stage_pool(call, built.op)
        if call.bucket:
            built.pool = pool
        pool.fill(call.pools)
        return pool

    def _stage(self, call: Call) -> tuple[hal.Batch | None, list[Guarded]]:
        """Consecutive calls on the same sequences get the same batch, as a model's layers do."""
        if call.sequences is None:
            return None, []
        if self._batch is None or self._batch[0] is not call.sequences:
            needs_host = any(claims.host_lengths for claims in self._backend.capabilities.kernels)
            buffers = self._batch[2] if self._batch and call.reuses_memory else []
            self._batch = (call.sequences, *stage_batch(call, self._backend.device, needs_host, buffers))
        return self._batch[1:]

    def _changed_results(self) -> list[str]:
        changed = [title for title, result, saved in self._returned if not same_bits(result, saved)]
        self._returned = [] if changed else self._returned[-6:]
        return [f"it overwrote {title}; a result must not alias scratch memory" for title in changed[:1]]


def _at_the_end(name: str, value: Tensor, spec: Any, device: torch.device) -> Guarded:
    """A tensor as long as `spec` wants it, of which only the end is written."""
    shape = spec.tensors()[name].shape
    guarded = Guarded(f"weight {name}", value.dtype, device, shape[0] * value[0].numel())
    guarded.view(shape, value.stride())[-len(value) :].copy_(value)
    guarded.remember()
    return guarded
