"""`torch.npu`: detection, and aclgraph with both ways of refreshing attention's lengths."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hal import vendor
from hal_backends._stand_in_kit.checks import SdkError, require
from hal_backends._stand_in_kit.runtime import Graph, Stream

from ._sdk import SOC_VERSIONS, Ascend
from ._wheels import CANN, DTYPE_CODES

_UPDATABLE = ("npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2", "_npu_paged_attention")
_DEVICE_NAMES = {
    "a2": "Ascend910B2",
    "a3": "Ascend910_9382",
    "310p": "Ascend310P3",
    "910": "Ascend910B",
    "310b": "Ascend310B1",
    "950": "Ascend950",
}


class NPUGraph(Graph):
    auto_dispatch_capture = False
    updatable: tuple[str, ...] = ()

    def update(self, cpu_update_input: list[dict[str, Any]]) -> None:
        if self.tape is None or not self.auto_dispatch_capture:
            raise SdkError("update needs a graph captured with auto_dispatch_capture=True")
        steps = [step for step in self.tape.steps if step.name.partition(".")[0] in self.updatable]
        updates = cpu_update_input * len(steps) if len(cpu_update_input) == 1 else cpu_update_input
        require(len(updates) == len(steps), f"{len(updates)} updates for {len(steps)} captured attention calls")
        for step, update in zip(steps, updates, strict=True):
            # A key that the call was not captured with changes nothing.
            fresh = {
                name: value.clone() if isinstance(value, torch.Tensor) else list(value)
                for name, value in update.items()
                if name in step.kwargs
            }
            step.kwargs = {**step.kwargs, **fresh}


class ExternalEvent:
    """Holds a replay until it is recorded. Nothing runs concurrently here, so waiting in vain raises."""

    def __init__(self) -> None:
        self._recorded = False

    def record(self, stream: Stream | None = None) -> None:
        self._recorded = True

    def wait(self, stream: Stream | None = None) -> None:
        first = [vendor.is_capturing()]

        def external_event_wait() -> None:
            capturing, first[0] = first[0], False
            require(capturing or self._recorded, "the replay would hang: an ExternalEvent has not been recorded")

        vendor.launch(external_event_wait)

    def reset(self, stream: Stream | None = None) -> None:
        def external_event_reset() -> None:
            self._recorded = False

        vendor.launch(external_event_reset)


class _Capture:
    def __init__(self, sdk: Ascend) -> None:
        self._sdk = sdk
        self._group_start: int | None = None

    def _steps(self) -> list[vendor.Step]:
        graph = self._sdk.runtime.recording
        if graph is None or graph.tape is None:
            raise SdkError("a task group exists only during capture")
        return graph.tape.steps

    @contextmanager
    def graph(
        self,
        npu_graph: NPUGraph,
        pool: object = None,
        stream: Stream | None = None,
        auto_dispatch_capture: bool = False,
    ) -> Iterator[None]:
        require(not self._sdk.jit_compile, "torch's ops are compiled just in time, and cannot be captured")
        npu_graph.auto_dispatch_capture = auto_dispatch_capture
        npu_graph.updatable = _UPDATABLE if self._sdk.at_least("2.9.0") else _UPDATABLE[:1]
        with self._sdk.runtime.graph(npu_graph, pool, stream):
            yield

    def graph_task_group_begin(self, stream: Stream) -> None:
        self._group_start = len(self._steps())

    def graph_task_group_end(self, stream: Stream) -> list[vendor.Step]:
        start, self._group_start = self._group_start, None
        require(start is not None, "no task group has begun")
        steps = [step for step in self._steps()[start:] if step.name in self._sdk.ops]
        require(all("out" in step.kwargs for step in steps), "a call in a task group needs its `out` argument")
        return steps

    def graph_task_update_begin(self, stream: Stream, handle: list[vendor.Step]) -> None:
        require(stream is not self._sdk.runtime.default, "an update runs on a side stream")
        self._sdk.updating = list(handle)

    def graph_task_update_end(self, stream: Stream) -> None:
        left, self._sdk.updating = self._sdk.updating, None
        require(left == [], "an update must repeat every call of its task group")


def _training_attention(*args: object, **kwargs: object) -> None:
    # transformers imports this name as soon as it finds a torch_npu.
    raise SdkError("npu_fusion_attention: the stand-in does not compute this op")


def publish(sdk: Ascend) -> None:
    capture = _Capture(sdk)
    members = sdk.runtime.members() | {name: getattr(capture, name) for name in vars(_Capture) if name[0] != "_"}
    names = sdk.functions() | (DTYPE_CODES if sdk.at_least("2.9.0.post2") else {})
    sdk.add_module("torch_npu", __version__=sdk.version, npu_fusion_attention=_training_attention, **names)

    def set_compile_mode(jit_compile: bool = False) -> None:
        sdk.jit_compile = jit_compile

    npu = sdk.add_module(
        "torch_npu.npu",
        **members,
        NPUGraph=NPUGraph,
        ExternalEvent=ExternalEvent,
        config=sdk.config,
        set_compile_mode=set_compile_mode,
        is_jit_compile_false=lambda: not sdk.jit_compile,
        manual_seed_all=lambda seed: None,
        get_device_name=lambda device=None: _DEVICE_NAMES[sdk.chip],
        get_soc_version=lambda: SOC_VERSIONS[sdk.chip],
        is_bf16_supported=lambda: sdk.chip in ("a2", "a3", "950"),
    )
    sdk.add_module("torch_npu.npu.utils", get_cann_version=lambda module="CANN": CANN[sdk.version])
    sdk.alias_module("torch.npu", npu)
    sdk.add_attribute(torch, "npu", npu)
