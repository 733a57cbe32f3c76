"""Finding an NVIDIA GPU, and telling it from the devices that answer to `torch.cuda` as well."""

from __future__ import annotations

import re

import torch

from hal import BackendUnavailable

from ._tiles import Chip

_OLDEST_TRITON = (3, 6)
_IMITATORS = {"iluvatar": "corex", "biren": "biren"}


def find_device(device: torch.device | None) -> torch.device:
    # The imitators come first: they pass every later test, and report whatever compute capability suits them.
    if hasattr(torch, "corex") or "corex" in torch.__version__.lower():
        raise BackendUnavailable("this torch is Iluvatar's CoreX build, which imitates CUDA; use the corex backend")
    if hasattr(torch, "supa"):
        raise BackendUnavailable("Biren's SUPA extension is loaded, and imitates CUDA; use the biren backend")
    if torch.version.hip:
        raise BackendUnavailable("this torch is built for AMD's ROCm; the kernels are for NVIDIA GPUs")
    if not torch.version.cuda:
        raise BackendUnavailable(f"torch {torch.__version__} is built without CUDA; install a CUDA build of it")
    if not torch.cuda.is_available():
        raise BackendUnavailable("torch finds no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES")
    index = torch.cuda.current_device() if device is None or device.index is None else device.index
    if index >= (count := torch.cuda.device_count()):
        raise BackendUnavailable(f"device is cuda:{index}; expected cuda:0 to cuda:{count - 1}")
    return torch.device("cuda", index)


def describe_chip(device: torch.device) -> Chip:
    found = torch.cuda.get_device_properties(device)
    for maker, backend in _IMITATORS.items():
        if maker in found.name.lower():
            raise BackendUnavailable(f"{device} is {found.name}, which imitates CUDA; use the {backend} backend")
    if (warp := getattr(found, "warp_size", 32)) != 32:
        raise BackendUnavailable(f"{device} is {found.name} with warps of {warp}, so not NVIDIA's; use its own backend")
    capability = 10 * found.major + found.minor
    if capability < 80:
        raise BackendUnavailable(f"{device} is {found.name}, sm_{capability}; the kernels need sm_80 (Ampere) or later")
    # Older torch does not say. 99 KiB is the least that any supported GPU has.
    shared_memory = getattr(found, "shared_memory_per_block_optin", 99 * 1024)
    return Chip(found.name, capability, found.multi_processor_count, shared_memory)


def triton_version() -> str:
    try:
        import triton
    except ImportError as error:
        raise BackendUnavailable(f"Triton cannot be imported ({error}); run `pip install 'hal-ops[cuda]'`") from error
    if tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) < _OLDEST_TRITON:
        raise BackendUnavailable(f"Triton is {triton.__version__}; install 3.6 or later, which torch 2.10 and up bring")
    return str(triton.__version__)


def start_triton() -> None:
    """Triton builds its launcher at first use. Left to a trial, a missing C compiler would count against a kernel."""
    from triton.runtime import driver

    try:
        driver.active  # noqa: B018
    except Exception as error:
        raise BackendUnavailable(
            f"Triton cannot start ({error}); it needs a C compiler, Python's headers and libcuda.so.1"
        ) from error
