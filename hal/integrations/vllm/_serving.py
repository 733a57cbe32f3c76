"""What the layers share: the backend, the start-up log, and ops that survive a reload and the compile cache."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform

import hal
from hal.integrations.vllm._registration import logger, registered
from hal.vendor import Claims

_KERNEL_DTYPES = {"vector": torch.float32, "index": torch.int32}


@functools.cache
def _backend_on(device: str) -> hal.Backend:
    # Strict, because vLLM's own kernels beat the portable tier.
    backend = hal.get_backend(device=device, strict=True)
    target = backend.capabilities.target
    logger.info(
        "hal %s: backend %s on %s (%s, %s)", hal.__version__, backend.name, backend.device, target.chip, target.sdk
    )
    return backend


class Engine:
    """The settings of the engine whose model is being made."""

    def __init__(self) -> None:
        self.config = config = get_current_vllm_config()
        kind = current_platform.device_type
        self.backend = _backend_on(kind if kind == "cpu" else f"{kind}:{torch.accelerator.current_device_index()}")
        self.max_tokens: int = config.scheduler_config.max_num_batched_tokens
        self.capture = config.model_config is not None and not config.model_config.enforce_eager
        self.replays_graphs = self.capture and kind != "cpu"
        # vLLM keys its compile cache by this field. Without it, stock and hal would load each other's graphs.
        if isinstance(config.additional_config, dict):
            config.additional_config["hal"] = [hal.__version__, repr(self.backend), *sorted(registered)]

    def weights_move(self) -> str | None:
        """An op is fixed to the weights that it was built from."""
        offload = self.config.offload_config
        if self.config.lora_config is not None:
            return "LoRA is enabled"
        if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
            return "weights are offloaded"
        return None

    def claims(self, support: hal.Support) -> Claims:
        kernels = self.backend.capabilities.kernels
        return next(claims for claims in kernels if (claims.op, claims.name) == (support.op, support.kernel))

    def accepts(self, what: str, spec: hal.Spec[Any] | str) -> bool:
        """The capability check, logged once for all the layers that share it. A string is why there is no spec."""
        reason = spec if isinstance(spec, str) else self._objection(self.backend.supports(spec))
        if reason:
            log_kept(what, reason)
        return not reason

    def serve(self, what: str, spec: hal.Spec[Any] | str, width: int = 0) -> Served | None:
        return Served(self, what, spec, width) if self.accepts(what, spec) and not isinstance(spec, str) else None

    def build(self, what: str, spec: hal.Spec[Any], **weights: Tensor) -> Any:
        """The op, or None if its kernel fails the trial."""
        try:
            op = self.backend.build(spec, **weights)
        except hal.Unsupported as error:
            log_kept(what, str(error))
            return None
        finally:
            self.backend._end_trials()  # or vLLM would take the children's memory from its cache
        if reason := self._objection(op.support):  # a trial may have led to another kernel
            log_kept(what, reason)
            return None
        logger.info_once("hal: serves %s; %s", what, str(op.support), scope="process")
        return op

    def _objection(self, support: hal.Support) -> str | None:
        if not support:
            return "; ".join(support.reasons)
        claims = self.claims(support)
        if envs.VLLM_BATCH_INVARIANT and not claims.batch_invariant:
            return f"VLLM_BATCH_INVARIANT is set, and kernel {support.kernel} is not batch-invariant"
        if self.replays_graphs and (support.graph != "any" or claims.host_lengths):
            return f"kernel {support.kernel} cannot run in every graph that vLLM captures; pass --enforce-eager"
        return None


def log_kept(what: str, reason: object) -> None:
    logger.warning_once("hal: %s keeps vLLM's own path: %s", what, reason, scope="process")


class Served:
    """One layer's op. One that takes [..., n] to [..., width] can be called from compiled code.

    vLLM stores compiled graphs on disk, so they must hold nothing that belongs to one process, such as an op's handle.
    The op is found instead by the address of a tensor that the graph takes as an input.
    """

    def __init__(self, engine: Engine, what: str, spec: hal.Spec[Any], width: int) -> None:
        self.engine, self.what, self.spec, self._width = engine, what, spec, width
        self.op: Any = None
        self._in_place: dict[str, Tensor] | None = None  # the op's tensors, unless it packed its own
        self._key = torch.empty(1, device=engine.backend.device)
        _by_key[self._key.data_ptr()] = self

    def __call__(self, *inputs: Tensor) -> Tensor:
        return torch.ops.hal_vllm.call(self._key, inputs, self._width) if is_dynamo_compiling() else self.op(*inputs)

    def load(self, **weights: Tensor) -> bool:
        """Take the layer's weights, at the start and at each reload. False if the kernel fails its trial."""
        if self.op is not None:
            self._reload(weights)
            return True
        # With the kernel's own dtypes, `build` makes no copy that a reload could not reach.
        kinds = {name: weight.kind for name, weight in self.spec.tensors().items()}
        weights = {name: each.to(_KERNEL_DTYPES.get(kinds[name], each.dtype)) for name, each in weights.items()}
        self.op = self.engine.build(self.what, self.spec, **weights)
        if self.op is None:
            return False
        held = self.op.weights()
        if all(held[name].data_ptr() == weight.data_ptr() for name, weight in weights.items()):
            self._in_place = weights
        return True

    def reads(self, tensor: Tensor) -> bool:
        return any(tensor.data_ptr() == held.data_ptr() for held in (self._in_place or {}).values())

    def failure(self, part: str) -> hal.Unsupported:
        """For a failed `load` that leaves no way back."""
        return hal.Unsupported(
            f"{self.what} was laid out for a kernel that then failed, as logged above; leave {part} out of HAL_VLLM"
        )

    def _reload(self, weights: dict[str, Tensor]) -> None:
        """vLLM gives temporaries, and afterwards goes back to the first tensors, which its graphs also point at."""
        if self._in_place is not None:
            weights = {name: held.copy_(weights[name]) for name, held in self._in_place.items()}
        elif self.engine.replays_graphs:
            raise hal.Unsupported(
                f"{self.what} cannot be reloaded, as captured graphs read the copy that kernel "
                f"{self.op.support.kernel} packed; pass --enforce-eager, or leave this part out of HAL_VLLM"
            )
        if not self.engine.replays_graphs:  # a kernel may have made tables of the small tensors
            self.op = self.engine.backend.build(self.spec, **weights)


_by_key: weakref.WeakValueDictionary[int, Served] = weakref.WeakValueDictionary()
_library = torch.library.Library("hal_vllm", "DEF")
_library.define("call(Tensor key, Tensor[] inputs, int width) -> Tensor")
_library.impl(
    "call", lambda key, inputs, _: _by_key[key.data_ptr()].op(*inputs).contiguous(), "CompositeExplicitAutograd"
)
torch.library.register_fake(
    "hal_vllm::call", lambda key, inputs, width: inputs[0].new_empty(*inputs[0].shape[:-1], width), lib=_library
)
