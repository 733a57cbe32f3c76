"""Finding backends through stevedore. A broken plugin is reported and never stops the others."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import EntryPoint
from typing import Any

import torch
from stevedore.named import NamedExtensionManager

from hal.core.capabilities import Capabilities
from hal.core.errors import BackendUnavailable, FallbackWarning, HalError, InvalidInput
from hal.core.host_lists import read_device
from hal.runtime.backend import Backend, describe
from hal.runtime.plugin import ANY_DEVICE, INTERFACE_VERSION, Plugin

GROUP = "hal.backends"
# A plugin may call sys.exit when its SDK is missing.
_PLUGIN_FAILURES = (Exception, SystemExit)


@dataclass(frozen=True)
class BackendStatus:
    """One registered backend: its capabilities if it can run here, or else why not."""

    name: str
    entry_point: str
    capabilities: Capabilities | None = None
    problem: str | None = None


class _Broken(BackendUnavailable):
    """The plugin is at fault, rather than its hardware absent."""


def get_backend(
    name: str | None = None,
    *,
    device: torch.device | str | None = None,
    strict: bool = False,
    emulate: bool | Mapping[str, Any] = False,
) -> Backend:
    """The backend called `name` (or `HAL_BACKEND`), or else the best one that works here.

    With `strict`, `build` raises rather than fall back to the portable tier. `emulate` runs a named backend without
    its hardware; a mapping gives that backend's own options.
    """
    name = name or os.environ.get("HAL_BACKEND", "").strip() or None
    wanted = None if device is None else read_device(device)
    options: dict[str, Any] | None = {} if emulate else None
    if isinstance(emulate, Mapping):
        options = dict(emulate)
    if name is not None:
        return _start(name, _load(_find(name)), wanted, strict, options)
    if options is not None:
        raise InvalidInput("emulate needs a backend's name: a stand-in is never chosen automatically")
    return _best(wanted, strict)


def list_backends() -> list[BackendStatus]:
    """Probe every registered backend."""
    owners, displaced = _registered()
    statuses = []
    for name, entry in owners.items():
        try:
            capabilities = _start(name, _load(entry), None, False, None).capabilities
            statuses.append(BackendStatus(name, entry.value, capabilities))
        except BackendUnavailable as error:
            statuses.append(BackendStatus(name, entry.value, problem=str(error)))
    return statuses + [BackendStatus(e.name, e.value, problem=_name_taken(e, owners)) for e in displaced]


def known_capabilities(name: str) -> dict[str, Capabilities]:
    """A backend's capabilities on each chip that it knows, with no card or SDK."""
    plugin = _load(_find(name))
    return {chip: describe(name, plugin, target)[0] for chip, target in plugin.known_targets().items()}


def _best(device: torch.device | None, strict: bool) -> Backend:
    owners, displaced = _registered()
    for entry in displaced:
        warnings.warn(_name_taken(entry, owners), FallbackWarning, stacklevel=3)
    plugins, problems = {}, []
    for name, entry in owners.items():
        try:
            plugin = _load(entry)
        except BackendUnavailable as error:
            problems.append(error)
            continue
        if plugin.priority is not None and _is_candidate(plugin, device):
            plugins[name] = plugin
    for name in sorted(plugins, key=lambda name: -(plugins[name].priority or 0)):
        try:
            backend = _start(name, plugins[name], device, strict, None)
        except BackendUnavailable as error:
            problems.append(error)
            continue
        for problem in problems:
            # The device was asked for, so its user wants to know why its own backend is not running.
            if isinstance(problem, _Broken) or plugins[name].device_type == ANY_DEVICE:
                warnings.warn(f"{problem}; using {name}", FallbackWarning, stacklevel=3)
        return backend
    summary = f"no backend can run on {device or 'this machine'}; `hal info` lists those installed"
    raise BackendUnavailable("\n  ".join([summary, *map(str, problems)]))


def _is_candidate(plugin: Plugin, device: torch.device | None) -> bool:
    if plugin.device_type == ANY_DEVICE:  # never in place of the native cpu backend
        return device is not None and device.type != "cpu"
    return device is None or device.type == plugin.device_type


def _registered() -> tuple[dict[str, EntryPoint], list[EntryPoint]]:
    """Each name's owner, and the entry points that lost their name to it. Imports nothing."""
    entries = NamedExtensionManager(GROUP, names=[]).list_entry_points()

    def precedence(entry: EntryPoint) -> tuple[str, bool, str]:
        # Install order must not decide: the shared `hal_backends` namespace wins, then the alphabet.
        return entry.name, not entry.value.startswith("hal_backends."), entry.value

    owners: dict[str, EntryPoint] = {}
    displaced = []
    for entry in sorted(entries, key=precedence):
        owner = owners.setdefault(entry.name, entry)
        if owner.value != entry.value:
            displaced.append(entry)
    return owners, displaced


def _name_taken(entry: EntryPoint, owners: Mapping[str, EntryPoint]) -> str:
    owner = owners[entry.name].value
    return (
        f"backend {entry.value} is ignored: its name {entry.name!r} is already used by {owner}; rename its entry point"
    )


def _find(name: str) -> EntryPoint:
    owners, _ = _registered()
    if name not in owners:
        raise BackendUnavailable(
            f"no backend is named {name!r}; install its package, or use one of: {', '.join(owners)}"
        )
    return owners[name]


def _load(entry: EntryPoint) -> Plugin:
    subject = f"backend {entry.name!r} ({entry.value})"
    try:
        loaded = entry.load()
        plugin = loaded() if isinstance(loaded, type) and issubclass(loaded, Plugin) else None
    except _PLUGIN_FAILURES as error:
        raise _Broken(f"{subject} failed to import: {error!r}; repair or uninstall its package") from error
    if plugin is None:
        raise _Broken(f"{subject} is not a subclass of hal.vendor.Plugin; correct its entry point")
    if (version := getattr(plugin, "interface", None)) != INTERFACE_VERSION:
        raise _Broken(
            f"{subject} was written for interface version {version}, and this hal has {INTERFACE_VERSION}; "
            "upgrade the older of the two"
        )
    if not isinstance(plugin.priority, int | None):
        raise _Broken(f"{subject} has priority {plugin.priority!r}; expected an integer or None")
    return plugin


def _start(
    name: str, plugin: Plugin, device: torch.device | None, strict: bool, emulation: dict[str, Any] | None
) -> Backend:
    try:
        if emulation is not None:
            target = plugin.emulate(**emulation).model_copy(update={"emulation": emulation})
        elif device is not None and plugin.device_type not in (device.type, ANY_DEVICE):
            raise BackendUnavailable(
                f"it runs on {plugin.device_type}, not on {device}; leave out the name or the device"
            )
        else:
            target = plugin.probe(device)
        return Backend(name, plugin, target, strict=strict)
    except HalError as error:
        raise BackendUnavailable(f"backend {name!r} is unavailable: {error}") from error
    except _PLUGIN_FAILURES as error:
        raise _Broken(
            f"backend {name!r} failed to start: {error!r}; check its SDK, or uninstall its package"
        ) from error
