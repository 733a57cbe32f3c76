"""Walks a model and gives each module to the replacement that recognises it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from contextlib import suppress

from torch import nn

import hal
from hal.integrations.transformers._attention import Attention
from hal.integrations.transformers._building import Site
from hal.integrations.transformers._declining import Declined
from hal.integrations.transformers._deltanet import DeltaNet, KimiDeltaAttention
from hal.integrations.transformers._experts import Experts
from hal.integrations.transformers._latent import LatentAttention
from hal.integrations.transformers._layer import DecoderLayer
from hal.integrations.transformers._linear import Linear
from hal.integrations.transformers._mamba import Mamba2
from hal.integrations.transformers._moe import MoE
from hal.integrations.transformers._norm import Norm
from hal.integrations.transformers._probing import uses
from hal.integrations.transformers._quantizing import quantize, read_quant
from hal.integrations.transformers._replacement import Replacement
from hal.integrations.transformers._report import Absorbed, Entry, Report

_KINDS: tuple[type[Replacement], ...] = (
    Experts,
    DeltaNet,
    KimiDeltaAttention,
    Mamba2,
    LatentAttention,
    Attention,
    Linear,
    Norm,
)
_Found = dict[str, Replacement | Absorbed | Entry]


def accelerate(
    model: nn.Module,
    backend: hal.Backend | str | None = None,
    *,
    skip: Collection[str] = (),
    quant: hal.QuantSpec | str | None = None,
) -> Report:
    """Move the model's MoE layers, linears, norms, attention and recurrent mixers onto `backend`, in place.

    `backend` defaults to the best one for the model's device. `skip` names ops to leave alone, such as "attention".
    Only this model's modules change, and never a class or the config. What cannot be reproduced stays as it was, and
    the report names it. Calling again starts afresh.

    `quant` quantises the experts and linears, and frees their float weights. That cannot be undone: `state_dict`,
    `save_pretrained` and `restore` then give the rounded weights, as floats.
    """
    _check_model(model)
    skipped = {skip} if isinstance(skip, str) else set(skip)
    if unknown := skipped.difference(known := dict.fromkeys([*(kind.op for kind in _KINDS), MoE.op])):
        raise hal.InvalidInput(
            f"skip holds {', '.join(sorted(map(repr, unknown)))}; expected any of {', '.join(known)}"
        )
    if Attention.op in skipped:
        skipped.add(LatentAttention.op)
    site, quant = Site(_choose_backend(model, backend)), read_quant(quant)
    restore(model)
    try:
        found = _move_modules(model, site, skipped)
        if quant:  # only now, since a module's test may read its children's weights
            quantize(model, quant)
        if MoE.op not in skipped:
            found |= _move_moe_layers(model, site)
        for layer in filter(DecoderLayer.recognises, model.modules()):
            with suppress(Declined):  # it has no op, so no entry either way
                DecoderLayer(layer, site, tied=False).install(layer)
    except BaseException:
        restore(model)
        raise
    return Report(site.backend, {name: found[name] for name, _ in model.named_modules() if name in found})


def _move_modules(model: nn.Module, site: Site, skipped: set[str]) -> _Found:
    owners = Counter(parameter.data_ptr() for _, parameter in model.named_parameters(remove_duplicate=False))
    found: _Found = {}
    for name, module in model.named_modules():
        if name in found:
            continue
        kind = next((kind for kind in _KINDS if kind.recognises(module)), None)
        if kind is None:
            if module._parameters or "Norm" in type(module).__name__:
                reason = "it is none of the modules that accelerate moves"
                found[name] = Entry(name, type(module).__name__, None, None, (reason,))
            continue
        try:
            if kind.op in skipped:
                raise Declined("skip names it")
            parent, _, child = name.rpartition(".")
            parent_class: type = type(model.get_submodule(parent))
            used = uses(parent_class, child)
            if "weight" in used and used <= {"weight", "bias"}:
                raise Declined("its parent reads its weight, and never calls it")
            tied = any(owners[parameter.data_ptr()] > 1 for parameter in module.parameters(recurse=False))
            replacement = kind(module, site, tied=tied)
            replacement.may_be_bypassed = "weight" in used
            found |= _install(name, module, replacement)
        except Declined as reason:
            found[name] = Entry(name, type(module).__name__, kind.op, None, (str(reason),))
    return found


def _move_moe_layers(model: nn.Module, site: Site) -> _Found:
    """A layer that cannot be taken whole needs no entry, as its router and its experts have theirs."""
    found: _Found = {}
    for name, module in model.named_modules():
        if MoE.recognises(module):
            with suppress(Declined):
                found |= _install(name, module, MoE(module, site, tied=True))
    return found


def _install(name: str, module: nn.Module, replacement: Replacement) -> _Found:
    replacement.install(module)
    found: _Found = {name: replacement}
    for child in replacement.absorbed(module):
        found[f"{name}.{child}".lstrip(".")] = Absorbed(type(module._modules[child]).__name__, replacement)
    return found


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
