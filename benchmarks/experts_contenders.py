"""One contender of experts_peers.py, in its own process and environment. Only numpy is common to them all.

Reads one JSON request a line and answers each with one line.
"""

import ctypes
import json
import os
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 128, 8, 2048, 768  # Qwen3-30B-A3B
SHAPES = {"w13": (2 * INTERMEDIATE, HIDDEN), "w2": (HIDDEN, INTERMEDIATE)}

# Takes x, weights and ids, and returns the call to time: converting inputs is not part of it.
Contender = Callable[[np.ndarray, np.ndarray, np.ndarray], Callable[[], Any]]


def exact_in_bfloat16(values: np.ndarray) -> np.ndarray:
    return (values.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)


@cache
def _pool() -> np.ndarray:
    return exact_in_bfloat16(np.random.default_rng(0).standard_normal(1 << 22) * 0.02)


def expert_matrix(name: str, expert: int) -> np.ndarray:
    """The same in every process, different for every expert, and quick to make."""
    rows, columns = SHAPES[name]
    start = expert * 4099 + len(name)
    return _pool()[start : start + rows * columns].reshape(rows, columns)


def draw(tokens: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    random = np.random.default_rng([tokens, seed])
    ids = random.random((tokens, EXPERTS)).argsort(1)[:, :TOP_K].astype(np.int32)
    weights = exact_in_bfloat16(random.dirichlet(np.ones(TOP_K), tokens))
    return exact_in_bfloat16(random.standard_normal((tokens, HIDDEN))), weights, ids


def _stack(name: str, dtype: Any, convert: Callable[[Any], Any] = lambda matrix: matrix) -> Any:
    import torch

    stack = torch.empty(EXPERTS, *SHAPES[name], dtype=dtype)
    for expert in range(EXPERTS):
        stack[expert] = convert(torch.from_numpy(expert_matrix(name, expert)))
    return stack


def hal_experts(threads: int, quant: str | None) -> tuple[str, Contender]:
    import torch

    import hal

    torch.set_num_threads(threads)
    tensors = {}
    for name in SHAPES:
        scales: list[Any] = []

        def quantize(matrix: Any, scales: list[Any] = scales) -> Any:
            scales.append(matrix.abs().amax(1) / 127)
            return (matrix / scales[-1][:, None]).round()

        tensors[name] = _stack(name, torch.int8, quantize) if quant else _stack(name, torch.bfloat16)
        tensors[f"{name}_scale"] = torch.stack(scales) if quant else None
    sizes = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE}
    op = hal.get_backend("cpu", strict=True).build(hal.ExpertsSpec(**sizes, dtype="bfloat16", quant=quant), **tensors)
    return version("hal-ops"), lambda x, weights, ids: partial(
        op, torch.from_numpy(x).bfloat16(), torch.from_numpy(weights), torch.from_numpy(ids)
    )


def vllm_experts(threads: int) -> tuple[str, Contender]:
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
    import torch
    import vllm
    from vllm import _custom_ops as ops

    torch.set_num_threads(threads)
    isa = "amx" if torch.cpu._is_amx_tile_supported() else "vec"
    w13, w2 = (ops.cpu_prepack_moe_weight(_stack(name, torch.bfloat16), isa) for name in SHAPES)

    def stage(x: np.ndarray, weights: np.ndarray, ids: np.ndarray) -> Callable[[], Any]:
        rows, routing = torch.from_numpy(x).bfloat16(), (torch.from_numpy(weights), torch.from_numpy(ids))
        out = torch.empty_like(rows)
        return lambda: (ops.cpu_fused_moe(out, rows, w13, w2, None, None, *routing, "silu", isa), out)[1]

    return vllm.__version__, stage


def transformers_experts(threads: int, implementation: str, dtype_name: str) -> tuple[str, Contender]:
    import torch
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    dtype = getattr(torch, dtype_name)
    config = Qwen3MoeConfig(hidden_size=HIDDEN, moe_intermediate_size=INTERMEDIATE, num_experts=EXPERTS)
    config._experts_implementation = implementation
    with torch.device("meta"):
        module = Qwen3MoeExperts(config).eval()
    module.load_state_dict({"gate_up_proj": _stack("w13", dtype), "down_proj": _stack("w2", dtype)}, assign=True)
    return version("transformers"), lambda x, weights, ids: partial(
        module, torch.from_numpy(x).to(dtype), torch.from_numpy(ids).long(), torch.from_numpy(weights).to(dtype)
    )


class Ggml:
    """The ggml inside the llama-cpp-python package, whose functions here take and return only words."""

    F32, Q8_0, I32, BF16 = 0, 8, 26, 30

    class Parameters(ctypes.Structure):
        _fields_ = (("bytes", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))

    def __init__(self) -> None:
        package = find_spec("llama_cpp")
        assert package and package.origin, "llama-cpp-python is not installed in this environment"
        self.library = ctypes.CDLL(str(Path(package.origin).with_name("lib") / "libggml.so"))

    def __getattr__(self, name: str) -> Callable[..., int]:
        function = getattr(self.library, f"ggml_{name}")
        function.restype = ctypes.c_int64
        return lambda *words: function(*(ctypes.c_int64(word) if isinstance(word, int) else word for word in words))

    def context(self, size: int) -> int:
        return self.init(self.Parameters(size, None, False))


def ggml_experts(threads: int, weight_type: int) -> tuple[str, Contender]:
    """The graph that llama.cpp builds for the layer: three indexed products, SwiGLU, and a weighted sum of views."""
    g = Ggml()
    backend = g.backend_cpu_init()
    g.backend_cpu_set_n_threads(backend, threads)
    storage = g.context(3 * EXPERTS * INTERMEDIATE * g.row_size(weight_type, HIDDEN) + (1 << 20))

    def load(name: str, first: int, rows: int) -> int:
        columns = SHAPES[name][1]
        tensor = g.new_tensor_3d(storage, weight_type, columns, rows, EXPERTS)
        for expert in range(EXPERTS):
            source = expert_matrix(name, expert)[first : first + rows]
            target = g.get_data(tensor) + expert * rows * g.row_size(weight_type, columns)
            g.quantize_chunk(weight_type, source.ctypes.data, target, 0, rows, columns, 0)
        return tensor

    gate, up, down = load("w13", 0, INTERMEDIATE), load("w13", INTERMEDIATE, INTERMEDIATE), load("w2", 0, HIDDEN)

    @cache
    def build(tokens: int) -> tuple[list[int], int, np.ndarray]:
        c = g.context(tokens * TOP_K * HIDDEN * 4 * 6 + (16 << 20))
        x, weights = g.new_tensor_3d(c, g.F32, HIDDEN, 1, tokens), g.new_tensor_3d(c, g.F32, 1, TOP_K, tokens)
        ids = g.new_tensor_2d(c, g.I32, TOP_K, tokens)
        inner = g.swiglu_split(c, g.mul_mat_id(c, gate, x, ids), g.mul_mat_id(c, up, x, ids))
        each = g.mul(c, g.mul_mat_id(c, down, inner, ids), weights)
        total, *others = (g.view_2d(c, each, HIDDEN, tokens, TOP_K * HIDDEN * 4, i * HIDDEN * 4) for i in range(TOP_K))
        for other in others:
            total = g.add(c, total, other)
        graph = g.new_graph(c)
        g.build_forward_expand(graph, total)
        out = np.ctypeslib.as_array((ctypes.c_float * (tokens * HIDDEN)).from_address(g.get_data(total)))
        return [x, weights, ids], graph, out.reshape(tokens, HIDDEN)

    def stage(*arrays: np.ndarray) -> Callable[[], Any]:
        inputs, graph, out = build(len(arrays[0]))
        for tensor, array in zip(inputs, arrays, strict=True):
            ctypes.memmove(g.get_data(tensor), array.tobytes(), array.nbytes)
        return lambda: (g.backend_graph_compute(backend, graph), out)[1]

    assert os.uname().machine != "x86_64" or g.cpu_has_avx2() & 1, "this ggml was not built natively: no fair peer"
    return f"llama-cpp-python {version('llama-cpp-python')}", stage


CONTENDERS: dict[str, Callable[[int], tuple[str, Contender]]] = {
    "hal bf16": partial(hal_experts, quant=None),
    "hal w8a8": partial(hal_experts, quant="w8a8"),
    "hal w8a16": partial(hal_experts, quant="w8a16"),
    "vllm bf16": vllm_experts,
    "ggml q8_0": partial(ggml_experts, weight_type=Ggml.Q8_0),
    "ggml bf16": partial(ggml_experts, weight_type=Ggml.BF16),
    **{
        f"transformers {name} {short}": partial(transformers_experts, implementation=name, dtype_name=dtype)
        for name in ("eager", "grouped_mm", "batched_mm")
        for short, dtype in (("bf16", "bfloat16"), ("fp32", "float32"))
    },
}


def start_contender(name: str, threads: int) -> tuple[str, Callable[..., Any]]:
    release, stage = CONTENDERS[name](threads)

    def answer(tokens: int, seeds: list[int], rows: list[int]) -> Any:
        times = []
        for seed in seeds:
            call = stage(*draw(tokens, seed))
            start = perf_counter()
            out = call()
            times.append(perf_counter() - start)
        return {"times": times, "rows": [out[row].tolist() for row in rows]}

    return release, answer


def start_floors(threads: int) -> tuple[str, Callable[..., Any]]:
    import torch

    import hal
    from hal.runtime.bench.floors import Floors

    torch.set_num_threads(threads)
    floors = Floors(hal.get_backend("cpu"), torch.bfloat16)
    # The better of two, as the first has threads to wake.
    probes = (floors.bytes_per_second, floors.flops_per_second)
    return version("hal-ops"), lambda: [max(probe(), probe()) for probe in probes]


def serve(name: str, threads: int) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries log to stdout
    release, answer = start_floors(threads) if name == "floors" else start_contender(name, threads)
    print(json.dumps(release), file=replies)
    for line in sys.stdin:
        print(json.dumps(answer(**json.loads(line))), file=replies)


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
