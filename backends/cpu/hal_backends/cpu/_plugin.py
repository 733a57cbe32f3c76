"""What the processor offers, and the kernels that run on it."""

from __future__ import annotations

import platform
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from hal.vendor import Kernel, Offer, Plugin, Replay, Tape, Target, all_options, one_of
from hal_backends.cpu import (
    _attention,
    _dense,
    _hyper_connection,
    _indexer,
    _latent,
    _moe,
    _native,
    _plans,
    _pooling,
    _recurrent,
)
from hal_backends.cpu._pages import use_huge_pages
from hal_backends.cpu._replay import DirectReplay

# These have passed conformance on a real processor. The others' kernels get a trial at build.
_RUN_ON_HARDWARE = {"avx512_bf16", "avx512", "avx2", "plain"}
_KERNELS: tuple[type[Kernel[Any]], ...] = (
    _moe.Router,
    _moe.Experts,
    _moe.MoE,
    _dense.Linear,
    _dense.Norm,
    _attention.Attention,
    _attention.QKV,
    _attention.Merge,
    _recurrent.DeltaNet,
    _recurrent.Mamba2,
    _latent.LatentAttention,
    _latent.LatentQKV,
    _indexer.Indexer,
    _pooling.Pooling,
    _hyper_connection.HyperConnection,
)


class CpuPlugin(Plugin):
    interface = 1
    priority = 0

    def probe(self, device: torch.device | None) -> Target:
        try:
            isa = _native.library().isa
        except _native.LibraryMissing as error:
            ops = [kernel.spec_type.op for kernel in _KERNELS]
            gaps = dict.fromkeys(ops, f"the portable tier is in use, as {error}")
            return Target(device="cpu", chip=_processor(), sdk="no native kernels: portable tier in use", gaps=gaps)
        # With K as [dim, token], both of attention's products read the cache in place, a vector at a time.
        cache: dict[str, Any] = {"cache_layout": "key_transposed", "block_size": 32}
        return Target(device="cpu", chip=_processor(), sdk=f"native {isa} kernels", features=(isa,), **cache)

    def kernels(self, target: Target) -> Sequence[Offer]:
        if not target.features:
            return []
        proven = target.features[0] in _RUN_ON_HARDWARE
        offers = []
        for kernel in _KERNELS:
            limits = all_options(kernel.spec_type, revision=2)
            for trait in limits.keys() & {"activations", "shared_activations"}:
                limits[trait] = one_of(None, "int8", note="processors have no fp8 arithmetic")
            if kernel is _moe.MoE:
                limits["expert_parallel"] = one_of(False, note="the composed kernel does the exchange")
            if kernel is _latent.LatentQKV:
                limits["projected"] = one_of(True, note="the composed kernel does the projections")
            # Latent attention chooses its form by the batch, and cuts its keys by the threads.
            invariant = kernel is not _latent.LatentAttention
            offers.append(kernel.declare("native", limits, graph="any", batch_invariant=invariant, proven=proven))
        return offers

    def capture(self, target: Target, step: Callable[[], None]) -> Replay:
        step()
        with Tape() as tape:
            step()
        return DirectReplay(tape)

    def libraries(self, target: Target) -> Sequence[Path]:
        return [_native.path_of(isa) for isa in target.features]

    def floor_probes(self, target: Target) -> Mapping[str, Sequence[Callable[[Any], object]]]:
        if not target.features:
            return {}
        seen: set[int] = set()

        def reader(streams: int) -> Callable[[torch.Tensor], int]:
            read = _native.entry("hal_read_memory", _plans.Probe(streams), 3)

            def probe(data: torch.Tensor) -> int:
                if data.data_ptr() not in seen:  # the floor gets the pages that weights get
                    seen.add(data.data_ptr())
                    use_huge_pages(data)
                return read(data.data_ptr(), data.nbytes, torch.get_num_threads())

            return probe

        def multiplier(dtype: torch.dtype) -> Callable[[int], int]:
            multiply_add = _native.entry("hal_multiply_add", _plans.Probe(dtype=_native.DTYPE_CODES[dtype]), 2)
            return lambda operations: multiply_add(operations, torch.get_num_threads())

        return {
            "read": [reader(streams) for streams in (1, 4, 8)],
            "multiply": [multiplier(torch.float32)],
            "multiply_bfloat16": [multiplier(torch.bfloat16)] if target.features[0].endswith("_bf16") else [],
            "multiply_int8": [multiplier(torch.int8)],
        }


def _processor() -> str:
    try:
        model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:
        model = None
    return model[1] if model else platform.machine()
