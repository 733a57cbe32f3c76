"""Asks torch what a device can do, as no SDK is known for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from hal import BackendUnavailable
from hal.vendor import Offer, Plugin, Replay, Tape, Target

_DTYPES = ("float32", "bfloat16", "float16")
_COLLECTIVES = {"cuda": "nccl", "xpu": "xccl"}
# What torch raises for a device or a dtype that it lacks depends on the device.
_REFUSALS = (RuntimeError, AssertionError, ImportError, TypeError)


class PortablePlugin(Plugin):
    interface = 1
    device_type = "any"
    priority = -100

    def probe(self, device: torch.device | None) -> Target:
        device = device or _accelerator() or torch.device("cpu")
        refusals = {dtype: _refusal(device, dtype) for dtype in _DTYPES}
        if refusals["float32"]:
            raise BackendUnavailable(f"torch cannot compute on {device}: {refusals['float32']}")
        return Target(
            device=str(_indexed(device)),
            chip=_name(device),
            sdk=f"torch {torch.__version__}",
            dtypes=tuple(dtype for dtype in _DTYPES if not refusals[dtype]),
            collective=_COLLECTIVES.get(device.type, "gloo"),
        )

    def kernels(self, target: Target) -> Sequence[Offer]:
        return ()

    def capture(self, target: Target, step: Callable[[], None]) -> Replay:
        """Torch has no graphs for most devices. The tape keeps code that uses them working, though it is no faster."""
        step()
        with Tape() as tape:
            step()
        return lambda batch: tape.replay()


def _accelerator() -> torch.device | None:
    modules = {"cuda": torch.cuda, "xpu": torch.xpu, "mps": torch.backends.mps}
    return next((torch.device(name) for name, module in modules.items() if module.is_available()), None)


def _refusal(device: torch.device, dtype: str) -> str | None:
    try:
        ones = torch.ones(2, 2, dtype=getattr(torch, dtype), device=device)
        (ones @ ones).cpu()
    except _REFUSALS as error:
        return str(error).partition(". ")[0] or repr(error)  # the rest lists every backend that torch has
    return None


def _indexed(device: torch.device) -> torch.device:
    return torch.empty(0, device=device).device


def _name(device: torch.device) -> str:
    ask = getattr(getattr(torch, device.type, None), "get_device_name", None)
    return ask(device) if ask else device.type
