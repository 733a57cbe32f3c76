"""Tracers other than `torch.compile`'s. They see neither a native launch nor a read on the host."""

import torch

from hal.core.errors import CaptureError

_KEYS = torch._C._TorchDispatchModeKey


def foreign_tracer() -> str | None:
    """The name of the one that is recording this thread."""
    if torch._C._is_tracing():
        return "torch.jit.trace"
    if torch._C._get_dispatch_mode(_KEYS.PROXY) or torch._ops._get_dispatch_mode_pre_dispatch(_KEYS.PROXY):
        return "make_fx or a torch.export that is not strict"
    return "FakeTensorMode" if torch._C._get_dispatch_mode(_KEYS.FAKE) else None


def refuse_tracers(what: str) -> None:
    if tracer := foreign_tracer():
        raise CaptureError(f"{what} cannot run under {tracer}, which would miss its work; use torch.compile")
