"""`hal verify`: run a prompt, and hold each op call to the reference on that call's own inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field

import hal
from hal import models
from hal_conformance._jobs import Build, Call
from hal_conformance._pickling import dumps
from hal_conformance._processes import Died, Remote
from hal_conformance._recording import OpRaised, Recorder, record_calls


@dataclass
class Failure:
    place: str
    call: Call
    problems: list[str]


@dataclass
class Verification:
    errors: dict[tuple[str, str], list[float]] = field(default_factory=dict)
    """By op and kernel, each call's worst error as a share of its tolerance."""
    uncompared: list[str] = field(default_factory=list)
    """The calls in which no value could be judged, since rounding could route every token differently."""
    failure: Failure | None = None


def verify(
    model: models.Decoder,
    prompt: Sequence[int],
    decode_steps: int,
    progress: Callable[[list[Recorder]], Iterable[Recorder]] = iter,
) -> Verification:
    """Ops are judged in the order in which the model reaches them, up to the first wrong one."""
    recorders, found = record_calls(model), Verification()
    with suppress(OpRaised):
        for event in models.generate(model, [prompt], decode_steps + 1):
            if isinstance(event, models.Refused):
                raise hal.InvalidInput(f"the prompt was refused: {event.reason}")
    # In a process of its own, because some SDKs take over CPU ops.
    with closing(Remote("hal_conformance._oracle.judge:Oracle")) as oracle:
        oracle.receive()
        for recorder in progress(recorders):
            op, records = recorder.op, recorder.records
            build = Build(op.spec, op.support.kernel, {name: value.cpu() for name, value in op.weights().items()})
            calls = [
                Call(build, f"{recorder.place}, call {number}", record.inputs, record.sequences, record.pools)
                for number, record in enumerate(records, 1)
            ]
            try:
                findings = oracle.call("judge_recorded", dumps((calls, [record.outcome for record in records])))
            except (Died, RuntimeError) as error:
                cause = str(error).strip().rpartition("\n")[2]
                raise hal.InvalidInput(f"the reference could not judge {recorder.place}: {cause}") from None
            errors = found.errors.setdefault((op.spec.op, op.support.kernel), [])
            for call, finding in zip(calls, findings, strict=True):
                if finding.error is None and not finding.problems:
                    found.uncompared.append(call.label)
                    continue
                errors.append(finding.error or 0)
                if finding.problems:
                    found.failure = Failure(recorder.place, call, finding.problems)
                    return found
    return found
