"""Peak memory of loading a quantised checkpoint, against its size. Exits 1 if a spelling misses the target.

python benchmarks/load_memory.py [--layers 12] [--experts 16] [--spelling gptq]

The checkpoints hold constant codes at Qwen3-30B-A3B's matrix sizes. Each is loaded in a new process, whose growth in
peak resident memory is taken from just before `load`. Mapped pages of the files count. Linux only.
"""

import json
import multiprocessing
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import torch
import typer
from safetensors.torch import save_file
from torch import Tensor

import hal
from hal.models import load

TARGET = 1.3
HIDDEN, INNER, HEADS, KV_HEADS, HEAD_DIM, VOCABULARY = 2048, 768, 32, 4, 128, 8192
E4M3 = torch.float8_e4m3fn


def codes(*shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    return torch.full((*shape[:-1], shape[-1] * dtype.itemsize), 0x37, dtype=torch.uint8).view(dtype)


def zeros_and_scales(n: int, k: int) -> dict[str, Tensor]:
    return {"qzeros": codes(k // 128, n // 8, dtype=torch.int32), "scales": torch.ones(k // 128, n).half()}


# Each spelling's config, and the tensors of an [n, k] matrix.
SPELLINGS: dict[str, tuple[dict[str, Any], Callable[[int, int], dict[str, Tensor]]]] = {
    "fp8": (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        lambda n, k: {"weight": codes(n, k, dtype=E4M3), "weight_scale_inv": torch.ones(n // 128, k // 128)},
    ),
    "nvfp4": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
        lambda n, k: {
            "weight": codes(n, k // 2),
            "weight_scale": codes(n, k // 16, dtype=E4M3),
            "weight_scale_2": torch.ones(()),
        },
    ),
    "gptq": (
        {"quant_method": "gptq", "bits": 4, "sym": False},
        lambda n, k: {"qweight": codes(k // 8, n, dtype=torch.int32), **zeros_and_scales(n, k)},
    ),
    "awq": (
        {"quant_method": "awq"},
        lambda n, k: {"qweight": codes(k, n // 8, dtype=torch.int32), **zeros_and_scales(n, k)},
    ),
}


def write(folder: Path, spelling: str, layers: int, experts: int) -> None:
    quantization, tensors_of = SPELLINGS[spelling]
    config = {"model_type": "qwen3_moe", "dtype": "bfloat16", "quantization_config": quantization}
    sizes = {"num_hidden_layers": layers, "num_experts": experts, "head_dim": HEAD_DIM, "vocab_size": VOCABULARY}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    matrices = {"self_attn.q_proj": (HEADS * HEAD_DIM, HIDDEN), "self_attn.o_proj": (HIDDEN, HEADS * HEAD_DIM)}
    matrices |= {f"self_attn.{of}_proj": (KV_HEADS * HEAD_DIM, HIDDEN) for of in "kv"}
    for name, shape in {"gate": (INNER, HIDDEN), "up": (INNER, HIDDEN), "down": (HIDDEN, INNER)}.items():
        matrices |= {f"mlp.experts.{expert}.{name}_proj": shape for expert in range(experts)}
    floats = {"input_layernorm": [HIDDEN], "post_attention_layernorm": [HIDDEN], "mlp.gate": [experts, HIDDEN]}
    floats |= {f"self_attn.{of}_norm": [HEAD_DIM] for of in "qk"}
    layer = {f"{name}.{key}": part for name, shape in matrices.items() for key, part in tensors_of(*shape).items()}
    layer |= ones(floats)
    for index in range(layers):
        save_file(
            {f"model.layers.{index}.{name}": part for name, part in layer.items()}, folder / f"{index}.safetensors"
        )
    ends = {"model.embed_tokens": [VOCABULARY, HIDDEN], "lm_head": [VOCABULARY, HIDDEN], "model.norm": [HIDDEN]}
    save_file(ones(ends), folder / "ends.safetensors")


def ones(shapes: dict[str, list[int]]) -> dict[str, Tensor]:
    return {f"{name}.weight": torch.ones(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(folder: Path) -> tuple[int, float]:
    backend = hal.get_backend("cpu")
    before, start = resident("VmRSS"), perf_counter()
    load(folder, backend, max_position=8192)
    return resident("VmHWM") - before, perf_counter() - start


def main(layers: int = 12, experts: int = 16, spelling: Annotated[list[str] | None, typer.Option()] = None) -> None:
    missed = False
    for name in spelling or SPELLINGS:
        with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
            write(Path(folder), name, layers, experts)
            size = sum(path.stat().st_size for path in Path(folder).iterdir())
            peak, seconds = pool.apply(measure, (Path(folder),))
        missed |= peak > TARGET * size
        print(f"{name:6} {size / 1e6:6.0f} MB on disk, peak {peak / 1e6:6.0f} MB, {peak / size:.2f}x, {seconds:.1f} s")
    raise typer.Exit(int(missed))


if __name__ == "__main__":
    typer.run(main)
