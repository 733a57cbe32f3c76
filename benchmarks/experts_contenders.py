"""One contender of experts_peers.py, in its own process and environment. Only numpy is common to them all."""

import ctypes
import os
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version
from time import perf_counter
from typing import Any

import numpy as np
from workers import Failed, serve

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 128, 8, 2048, 768  # Qwen3-30B-A3B
SHAPES = {"w13": (2 * INTERMEDIATE, HIDDEN), "w2": (HIDDEN, INTERMEDIATE)}
BLOCK = 128  # of fp8's scales, both ways
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
# These hold the weights of `coarse_matrix` exactly, so they are checked as strictly as the others.
COARSE = ("fp8", "mxfp4")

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


def _coarse_parts(name: str, expert: int) -> tuple[np.ndarray, np.ndarray]:
    """An e2m1 code for each weight, and an exponent for each block."""
    random, (rows, columns) = np.random.default_rng([expert, len(name)]), SHAPES[name]
    return random.integers(0, 16, (rows, columns), np.uint8), random.integers(-9, -6, (rows // BLOCK, columns // BLOCK))


def coarse_matrix(name: str, expert: int) -> np.ndarray:
    codes, exponents = _coarse_parts(name, expert)
    return E2M1[codes] * 2.0 ** exponents.repeat(BLOCK, 0).repeat(BLOCK, 1)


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


def _coarse_weights(quant: str) -> dict[str, Any]:
    import torch

    as_e4m3 = torch.from_numpy(E2M1).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    tensors = {}
    for name in SHAPES:
        codes, exponents = map(np.stack, zip(*(_coarse_parts(name, expert) for expert in range(EXPERTS)), strict=True))
        if quant == "fp8":
            values, scales = torch.from_numpy(as_e4m3[codes]).view(torch.float8_e4m3fn), np.exp2(exponents, dtype="f4")
        else:
            values = torch.from_numpy(codes[..., ::2] | codes[..., 1::2] << 4)
            scales = (exponents + 127).astype(np.uint8).repeat(BLOCK, 1).repeat(BLOCK // 32, 2)
        # numpy's own memory is not aligned to cache lines.
        tensors |= {name: values.clone(), f"{name}_scale": torch.tensor(scales)}
    return tensors


def _weights(quant: str | None) -> dict[str, Any]:
    """Both stacks with their scales, under hal's names for formats and tensors."""
    import torch

    if quant in COARSE:
        return _coarse_weights(quant)
    tensors, int8 = {}, quant is not None
    for name in SHAPES:
        scales: list[Any] = []

        def quantize(matrix: Any, scales: list[Any] = scales) -> Any:
            scales.append(matrix.abs().amax(1) / 127)
            return (matrix / scales[-1][:, None]).round()

        tensors[name] = _stack(name, torch.int8, quantize) if int8 else _stack(name, torch.bfloat16)
        tensors[f"{name}_scale"] = torch.stack(scales) if int8 else None
    return tensors


def _writing_to_output(op: Callable[[Any, Any, Any, Any], Any]) -> Contender:
    """For an op that takes out, x, weights and ids."""
    import torch

    def stage(x: np.ndarray, weights: np.ndarray, ids: np.ndarray) -> Callable[[], Any]:
        rows, routing = torch.from_numpy(x).bfloat16(), (torch.from_numpy(weights), torch.from_numpy(ids))
        out = torch.zeros_like(rows)
        return lambda: (op(out, rows, *routing), out)[1]

    return stage


def hal_experts(threads: int, quant: str | None) -> tuple[str, Contender]:
    import torch

    import hal

    torch.set_num_threads(threads)
    tensors = _weights(quant)
    sizes = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE}
    op = hal.get_backend("cpu", strict=True).build(hal.ExpertsSpec(**sizes, dtype="bfloat16", quant=quant), **tensors)
    return version("hal-ops"), lambda x, weights, ids: partial(
        op, torch.from_numpy(x).bfloat16(), torch.from_numpy(weights), torch.from_numpy(ids)
    )


def vllm_experts(threads: int) -> tuple[str, Contender]:
    import torch
    import vllm
    from vllm import _custom_ops as ops

    torch.set_num_threads(threads)
    isa = "amx" if torch.cpu._is_amx_tile_supported() else "vec"
    w13, w2 = (ops.cpu_prepack_moe_weight(_stack(name, torch.bfloat16), isa) for name in SHAPES)
    return vllm.__version__, _writing_to_output(
        lambda out, x, weights, ids: ops.cpu_fused_moe(out, x, w13, w2, None, None, weights, ids, "silu", isa)
    )


def sglang_experts(threads: int, quant: str | None) -> tuple[str, Contender]:
    """SGLang's CPU kernels, as vLLM's build holds them. Called directly, they need no AMX."""
    import torch
    import vllm
    from vllm import _custom_ops as ops

    if not hasattr(torch.ops._C, "fused_experts_cpu"):
        raise Failed(f"vLLM's {torch.backends.cpu.get_cpu_capability()} library has no fused_experts_cpu")
    torch.set_num_threads(threads)
    tensors = _weights(quant)
    w13, w2 = (torch.ops._C.convert_weight_packed(tensors.pop(name)) for name in SHAPES)
    scales = [tensors[f"{name}_scale"] for name in SHAPES]
    if quant == "mxfp4":
        scales = [torch.ops._C.convert_scale_packed(scale) for scale in scales]
    method = ops.CPUQuantMethod[{None: "UNQUANT", "w8a8": "INT8_W8A8", "fp8": "FP8_W8A16", "mxfp4": "MXFP4"}[quant]]
    scheme = method, *scales, None, None, [BLOCK, BLOCK] if quant == "fp8" else None
    return f"in vLLM {vllm.__version__}", _writing_to_output(
        lambda out, x, weights, ids: ops.fused_experts_cpu(out, x, w13, w2, weights, ids, *scheme)
    )


def zentorch_experts(threads: int) -> tuple[str, Contender]:
    import torch
    import zentorch

    torch.set_num_threads(threads)
    w13, w2 = (_stack(name, torch.bfloat16) for name in SHAPES)
    fused = torch.ops.zentorch.zentorch_fused_moe
    stage = _writing_to_output(
        lambda out, x, weights, ids: fused(out, x, w13, w2, None, None, weights, ids, False, "silu")
    )

    @cache
    def warm_every_expert(tokens: int) -> None:
        """An expert's first use is slower than the later ones."""
        x, weights, _ = draw(tokens, 0)
        for first in range(0, EXPERTS, tokens * TOP_K):
            ids = (first + np.arange(tokens * TOP_K, dtype=np.int32)) % EXPERTS
            stage(x, weights, ids.reshape(tokens, TOP_K))()

    def stage_warm(x: np.ndarray, weights: np.ndarray, ids: np.ndarray) -> Callable[[], Any]:
        warm_every_expert(len(x))
        return stage(x, weights, ids)

    return zentorch.__version__, stage_warm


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
    """llama.cpp's tensor library, whose functions here take and return only words."""

    F32, Q8_0, I32, BF16 = 0, 8, 26, 30

    class Parameters(ctypes.Structure):
        _fields_ = (("bytes", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))

    def __init__(self, library: str) -> None:
        self.library = ctypes.CDLL(library)

    def __getattr__(self, name: str) -> Callable[..., int]:
        function = getattr(self.library, f"ggml_{name}")
        function.restype = ctypes.c_int64
        return lambda *words: function(*(ctypes.c_int64(word) if isinstance(word, int) else word for word in words))

    def context(self, size: int) -> int:
        return self.init(self.Parameters(size, None, False))


def ggml_experts(threads: int, weight_type: int, library: str) -> tuple[str, Contender]:
    """The graph that llama.cpp builds for the layer: three indexed products, SwiGLU, and a weighted sum of views."""
    g = Ggml(library)
    if os.uname().machine == "x86_64" and not g.cpu_has_avx2() & 1:
        raise Failed("this ggml was not built natively, so it is no fair peer")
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

    return ctypes.string_at(g.version()).decode(), stage


CONTENDERS: dict[str, Callable[..., tuple[str, Contender]]] = {
    "hal bf16": partial(hal_experts, quant=None),
    "hal w8a8": partial(hal_experts, quant="w8a8"),
    "hal w8a16": partial(hal_experts, quant="w8a16"),
    "hal fp8": partial(hal_experts, quant="fp8"),
    "hal mxfp4": partial(hal_experts, quant="mxfp4"),
    "zentorch bf16": zentorch_experts,
    "sglang bf16": partial(sglang_experts, quant=None),
    "sglang int8": partial(sglang_experts, quant="w8a8"),
    "sglang fp8": partial(sglang_experts, quant="fp8"),
    "sglang mxfp4": partial(sglang_experts, quant="mxfp4"),
    "vllm bf16": vllm_experts,
    "ggml q8_0": partial(ggml_experts, weight_type=Ggml.Q8_0),
    "ggml bf16": partial(ggml_experts, weight_type=Ggml.BF16),
    **{
        f"transformers {name} {short}": partial(transformers_experts, implementation=name, dtype_name=dtype)
        for name in ("eager", "grouped_mm", "batched_mm")
        for short, dtype in (("bf16", "bfloat16"), ("fp32", "float32"))
    },
}


def start_contender(name: str, **options: Any) -> tuple[str, Callable[..., Any]]:
    release, stage = CONTENDERS[name](**options)

    def answer(tokens: int, seeds: list[int], rows: list[int]) -> Any:
        times = []
        for seed in seeds:
            call = stage(*draw(tokens, seed))
            start = perf_counter()
            out = call()
            times.append(perf_counter() - start)
        return {"times": times, "rows": [out[row].tolist() for row in rows]}

    return release, answer


if __name__ == "__main__":
    serve(start_contender)
