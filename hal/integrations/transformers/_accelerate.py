"""Walks a model and gives each module to the replacement that recognises it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from torch import nn

import hal
from hal.integrations.transformers._attention import Attention
from hal.integrations.transformers._building import Site
from hal.integrations.transformers._declining import Declined
from hal.integrations.transformers._deltanet import DeltaNet
from hal.integrations.transformers._dense import Linear, Norm
from hal.integrations.transformers._experts import Experts
from hal.integrations.transformers._replacement import Replacement
from hal.integrations.transformers._report import Entry, Report

_KINDS: tuple[type[Replacement], ...] = (Experts, DeltaNet, Attention, Linear, Norm)


def accelerate(model: nn.Module, backend: hal.Backend | str | None = None, *, skip: Collection[str] = ()) -> Report:
    """Move the model's experts, linears, norms, attention and delta nets onto `backend`, in place.

    `backend` defaults to the best one for the model's device. `skip` names ops to leave alone, such as "attention".
    Only this model's modules change, and never a class or the config. What cannot be reproduced stays as it was, and
    the report names it. Calling again starts afresh.
    """
    _check_model(model)
    skipped = {skip} if isinstance(skip, str) else set(skip)
    if unknown := skipped.difference(known := [kind.op for kind in _KINDS]):
        raise hal.InvalidInput(
            f"skip holds {', '.join(sorted(map(repr, unknown)))}; expected any of {', '.join(known)}"
        )
    site = Site(_choose_backend(model, backend))
    restore(model)
    owners = Counter(parameter.data_ptr() for _, parameter in model.named_parameters(remove_duplicate=False))

    found: dict[str, Replacement | Entry] = {}
    try:
        for name, module in model.named_modules():
            kind = next((kind for kind in _KINDS if kind.recognises(module)), None)
            if kind is None:
                if module._parameters or "Norm" in type(module).__name__:
                    reason = "it is none of the modules that accelerate moves"
                    found[name] = Entry(name, type(module).__name__, None, None, (reason,))
                continue
            try:
                if kind.op in skipped:
                    raise Declined("skip names it")
                tied = any(owners[parameter.data_ptr()] > 1 for parameter in module.parameters(recurse=False))
                replacement = kind(module, site, tied=tied)
                replacement.install(module)
                found[name] = replacement
            except Declined as reason:
                found[name] = Entry(name, type(module).__name__, kind.op, None, (str(reason),))
    except BaseException:
        restore(model)
        raise
    return Report(site.backend, found)


def restore(model: nn.Module) -> None:
    """Undo `accelerate`, in place. A model that was not accelerated is left as it is."""
    _check_model(model)
    for module in model.modules():
        if replacement := Replacement.of(module):
            replacement.uninstall(module)


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        hint = "; pass the pipeline's .model" if isinstance(getattr(model, "model", None), nn.Module) else ""
        raise hal.InvalidInput(f"model is {type(model).__name__}; expected a torch.nn.Module{hint}")


def _choose_backend(model: nn.Module, backend: object) -> hal.Backend:
    if not isinstance(backend, hal.Backend | str | None):
        raise hal.InvalidInput(f"backend is {type(backend).__name__}; expected a hal.Backend, its name, or None")
    devices = Counter(parameter.device for parameter in model.parameters() if not parameter.is_meta)
    if not devices:
        raise hal.InvalidInput("model has no loaded weights; expected it on a real device")
    if not isinstance(backend, hal.Backend):
        backend = hal.get_backend(backend, device=devices.most_common(1)[0][0])
    if backend.device not in devices:
        where = ", ".join(map(str, devices))
        raise hal.InvalidInput(f"model is on {where}; expected {backend.device}, where backend {backend.name} runs")
    return backend
