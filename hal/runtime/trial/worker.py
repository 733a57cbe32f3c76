"""A trial's child process. Each request gets the failure, if any, and whether that is inconclusive."""

import resource
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor

from hal.core.spec import Spec
from hal.ops.registry import definitions
from hal.runtime.backend import Backend
from hal.runtime.discovery import get_backend
from hal.runtime.samples.calls import run_sample, sample_weights
from hal.runtime.samples.compare import compare_samples
from hal.runtime.trial.blame import is_the_environments
from hal.runtime.trial.plan import Call


def serve(connection: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while True:
        request = connection.recv()
        try:
            reply = _run(request) if request["task"] == "run" else _compare(request), False
        except Exception as error:
            reply = f"{type(error).__name__}: {error}"[:500], request["task"] == "compare" or is_the_environments(error)
        connection.send(reply)


def _run(request: dict[str, Any]) -> str | None:
    backend = get_backend(**request["backend"]).with_kernel(request["kernel"], op=request["op"])
    torch.save(_results(backend, _spec(request), request["calls"]), request["results"])
    return None


def _compare(request: dict[str, Any]) -> str | None:
    found = torch.load(request["results"], weights_only=True)
    calls: list[Call] = [(tokens, decode, "eager", keys) for tokens, decode, _, keys in request["calls"]]
    expected = _results(get_backend("reference"), _spec(request), calls)
    for (tokens, _, mode, _), got, want in zip(request["calls"], found, expected, strict=True):
        if difference := compare_samples(_spec(request), got, want):
            return f"at {tokens} tokens ({mode}), {difference}"
    return None


def _spec(request: dict[str, Any]) -> Spec[Any]:
    return definitions()[request["op"]].spec_type.model_validate(request["spec"])


def _results(backend: Backend, spec: Spec[Any], calls: list[Call]) -> list[dict[str, Tensor]]:
    op = backend.build(spec, **sample_weights(spec, device=backend.device))
    return [run_sample(op, tokens, decode=decode, mode=mode, context=keys) for tokens, decode, mode, keys in calls]
