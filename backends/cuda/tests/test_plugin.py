"""The probe, streams and capture, against a `torch.cuda` that only takes notes."""

import gc
import subprocess
import sys
import weakref
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import triton

import hal
from hal import testing
from hal.core.collectives import gather_objects
from hal_backends.cuda import _graphs
from hal_backends.cuda._gpu import CudaGpu, Launch
from hal_backends.cuda._tiles import H100


class Graph:
    """As torch 2.13 has it: the end of a graph frees the cuBLAS workspace of the stream that it was captured on."""

    def __init__(self, notes):
        self.notes, self.workspaces = notes, []
        self.stream = self.memory = None

    def pool(self):
        return self.memory

    def replay(self):
        for block in self.workspaces:
            assert block.pool is self.memory or not block.freed, "illegal address"
        self.notes.log.append("replay")

    def reset(self):
        if self.stream and (block := self.notes.workspaces.pop(self.stream.cuda_stream, None)):
            block.freed = True
        self.stream = None

    __del__ = reset


class Notes:
    """Stands for the parts of `torch.cuda` that the backend uses."""

    def __init__(self):
        self.log, self.streams, self.device_now = [], 0, 0
        self.workspaces, self.capturing, self.graphs = {}, None, weakref.WeakSet()
        self.now = self.Stream()
        self.found = SimpleNamespace(name="NVIDIA H100", major=9, minor=0, multi_processor_count=132, warp_size=32)

    def Stream(self, device=None, priority=0):
        number, self.streams = self.streams, self.streams + 1
        return SimpleNamespace(
            cuda_stream=number, wait_stream=lambda other: self.log.append(f"{number} waits for {other.cuda_stream}")
        )

    def current_stream(self, device=None):
        return self.now

    @contextmanager
    def stream(self, stream):
        before, self.now = self.now, stream
        try:
            yield
        finally:
            self.now = before

    @contextmanager
    def device(self, device):
        before, self.device_now = self.device_now, getattr(device, "index", device)
        yield
        self.device_now = before

    @contextmanager
    def graph(self, graph, stream, capture_error_mode, pool=None):
        self.log.append("begin")
        self.graphs.add(graph)
        graph.stream, graph.memory, self.capturing = stream, pool or object(), graph
        with self.stream(stream):
            yield
        self.capturing = None
        self.log.append("end")

    def CUDAGraph(self):
        return Graph(self)

    def cublas(self):
        new = SimpleNamespace(pool=self.capturing and self.capturing.memory, freed=False)
        block = self.workspaces.setdefault(self.now.cuda_stream, new)
        if self.capturing:
            self.capturing.workspaces.append(block)

    def get_device_properties(self, device):
        return self.found

    def work(self, name):
        self.log.append(f"{name} on {self.now.cuda_stream} of cuda:{self.device_now}")

    def kernel(self, name):
        function = SimpleNamespace(__name__=name)
        return SimpleNamespace(run=lambda *args, **options: self.work(name), fn=function, arg_names=["tokens"])


@pytest.fixture
def cuda(monkeypatch):
    notes = Notes()
    for name in "Stream", "current_stream", "stream", "device", "graph", "CUDAGraph", "get_device_properties":
        monkeypatch.setattr(torch.cuda, name, getattr(notes, name))
    for name, value in {"is_available": True, "device_count": 2, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=None))
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *shape, device=None, **options: empty(*shape, **options))
    _graphs._capture_stream.cache_clear()
    yield notes
    _graphs._capture_stream.cache_clear()


def test_an_nvidia_gpu_is_preferred(cuda):
    backend = hal.get_backend(device="cuda:1")
    target = backend.capabilities.target
    assert (backend.name, target.device, target.features, target.collective) == ("cuda", "cuda:1", ("sm_90",), "nccl")
    support = backend.supports(hal.NormSpec(64, "bfloat16"))
    assert support.native and support.evidence == "declared" and not support.verified


@pytest.mark.parametrize(
    ("holder", "name", "value", "words"),
    [
        ("torch", "corex", True, "use the corex backend"),
        ("torch", "__version__", "2.7.1+corex.4.4.0", "use the corex backend"),
        ("found", "name", "Iluvatar BI-V150", "use the corex backend"),
        ("torch", "supa", object(), "use the biren backend"),
        ("found", "name", "Biren166M", "use the biren backend"),
        ("found", "warp_size", 64, "not NVIDIA's"),
        ("version", "hip", "6.4", "ROCm"),
        ("version", "cuda", None, "built without CUDA"),
        ("cuda", "is_available", lambda: False, "finds no GPU"),
        ("cuda", "device_count", lambda: 0, "device is cuda:0"),
        ("found", "major", 7, "sm_70; the kernels need sm_80"),
        ("triton", "__version__", "3.5.1", "Triton is 3.5.1"),
    ],
)
def test_the_probe_refuses(cuda, monkeypatch, holder, name, value, words):
    holders = {"torch": torch, "version": torch.version, "cuda": torch.cuda, "triton": triton, "found": cuda.found}
    monkeypatch.setattr(holders[holder], name, value, raising=False)
    with pytest.raises(hal.BackendUnavailable, match=words):
        hal.get_backend("cuda")


def test_missing_triton_names_the_extra(cuda, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(hal.BackendUnavailable, match=r"hal-ops\[cuda\]"):
        hal.get_backend("cuda")


@pytest.mark.slow
def test_capabilities_need_no_triton():
    code = "import sys, hal; print(*hal.known_capabilities('cuda'), 'triton' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["a100", "h100", "b200", "False"]


@pytest.mark.parametrize("options", [{"chip": "v100"}, {"chip": []}, {"arch": 90}])
def test_unknown_emulation_options(options):
    with pytest.raises(hal.BackendUnavailable, match="one of: a100, h100, b200"):
        hal.get_backend("cuda", emulate=options)


def test_the_second_stream_forks_and_joins_under_capture(cuda):
    backend, gpu = hal.get_backend("cuda", device="cuda:1"), CudaGpu(torch.device("cuda:1"), H100)

    def step():
        with gpu.alongside([Launch(cuda.kernel("shared"), (1,), (), {})]):
            gpu.launch(cuda.kernel("routed"), (1,))
        gpu.launch(cuda.kernel("combine"), (1,))

    backend.capture(step)(None)
    once = [
        "2 waits for 1",
        "shared on 2 of cuda:1",
        "routed on 1 of cuda:1",
        "1 waits for 2",
        "combine on 1 of cuda:1",
    ]
    assert cuda.log == ["1 waits for 0", *once, "begin", "end", "begin", *once, "end", "0 waits for 1", "replay"]

    cuda.log.clear()
    step()  # from another stream, with another device current
    assert cuda.log[:3] == ["3 waits for 0", "shared on 3 of cuda:1", "routed on 0 of cuda:1"]


def test_a_graph_outlives_the_others(cuda):
    backend = hal.get_backend("cuda")
    replays = [backend.capture(cuda.cublas) for _ in range(3)]
    for doomed in 0, -1:
        del replays[doomed]
        for replay in replays:
            replay(None)
    assert cuda.log.count("replay") == 3


def test_the_graphs_of_a_runner_share_a_pool_of_their_own(cuda):
    backend = hal.get_backend("cuda")
    backend.device = torch.device("cpu")
    runners = [hal.GraphRunner(backend, lambda x: cuda.cublas() or x, [1, 2, 4]) for _ in range(2)]
    for runner in runners:
        runner.prepare(torch.ones(1))
    assert (len(cuda.graphs), len({graph.memory for graph in cuda.graphs})) == (6, 2)
    runners[0].close()
    assert len(cuda.graphs) == 3
    runners[1](torch.ones(3))
    assert cuda.log[-1] == "replay"


def test_a_tape_sees_launches_on_a_gpu(cuda):
    with hal.vendor.Tape() as tape:
        CudaGpu(torch.device("cuda:0"), H100).launch(cuda.kernel("_sum"), (2,), 5, BLOCK=8)
    assert [(step.name, step.kwargs) for step in tape.steps] == [("sum", {"tokens": 5, "BLOCK": 8})]
    assert cuda.log == ["_sum on 0 of cuda:0"]


def test_ranks_exchange_objects_on_their_own_gpu(cuda, monkeypatch):
    monkeypatch.setattr(torch.distributed, "all_gather_object", lambda *args, group: cuda.work("gather"))
    gather_objects(1, Mock(size=lambda: 2), torch.device("cuda:1"))
    assert cuda.log == ["gather on 0 of cuda:1"]


def test_a_missing_compiler_is_not_a_kernels_fault(cuda, monkeypatch):
    class Driver:
        @property
        def active(self):
            raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(triton.runtime, "driver", Driver())
    with pytest.raises(hal.BackendUnavailable, match=r"Triton cannot start \(Failed to find C compiler"):
        hal.get_backend("cuda")


def test_a_failed_capture_leaves_the_caller_as_it_was(cuda):
    backend, collecting = hal.get_backend("cuda"), []

    def step():
        collecting.append(gc.isenabled())
        if "begin" in cuda.log:
            raise MemoryError

    with pytest.raises(MemoryError):
        backend.capture(step)
    assert collecting == [True, False] and gc.isenabled()
    assert (cuda.now.cuda_stream, cuda.log[-1]) == (0, "0 waits for 1")


def test_the_second_stream_joins_after_an_error(cuda):
    with pytest.raises(MemoryError), CudaGpu(torch.device("cuda:0"), H100).alongside([]):
        raise MemoryError
    assert cuda.log == ["1 waits for 0", "0 waits for 1"]


@pytest.mark.parametrize("tokens", [1, 3])
def test_the_streams_share_only_the_input(interpreted, tokens):
    """Whatever the second stream writes, the first leaves alone until the join; and the other way round."""
    shared = hal.SharedExpertSpec(intermediate_size=16, has_gate=True, quant="w8a8")
    spec = hal.MoESpec(hal.RouterSpec(2, 1), hal.ExpertsSpec(2, 1, 16, 16, "float32", quant="w8a8"), shared=shared)
    op, x = interpreted.build(spec, **testing.sample_weights(spec)), torch.randn(tokens, 16)
    gpu, main, side = op._kernel.gpu, [], []

    @contextmanager
    def alongside(launches):
        side.extend(launches)
        main.clear()
        yield
        gpu.launch = lambda *args, **options: None

    def addresses(launches):
        return {arg.data_ptr() for launch in launches for arg in launch.args if isinstance(arg, torch.Tensor)}

    gpu.alongside, gpu.launch = (
        alongside,
        lambda kernel, grid, *args, **options: main.append(Launch(kernel, grid, args, options)),
    )
    op(x)
    assert len(side) == 5 and len(main) >= 3
    assert addresses(side) & addresses(main) == {x.data_ptr()}
