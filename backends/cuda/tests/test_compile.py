"""Compiles the launches of real models for GPUs that are not here, and reads the results.

Meta tensors go through `build` and the real host wrappers, so Triton specialises exactly as it would for a launch.
"""

import functools
import itertools
import re
import subprocess
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

import hal
from hal.core.random import Random
from hal.ops.registry import sample_of
from hal.ops.sample import BatchSample
from hal.testing import sample_op
from hal_backends.cuda import CudaPlugin
from hal_backends.cuda._gpu import Gpu
from hal_backends.cuda._interpreter.executor import GRID_LIMITS
from hal_backends.cuda._tiles import CHIPS, Chip

pytestmark = pytest.mark.slow

# Tiles and paths change only at powers of two. `test_no_token_count_needs_another_binary` holds the wrappers to that.
TOKENS = sorted({1, 3, *(2**n for n in range(13)), *(2**n + 1 for n in range(12))})
SMALL_CHIP = Chip("NVIDIA L40S", 89, 142, 99 * 1024)
MULTIPLYING = {"_attend_absorbed", "_attend_expanded", "_project_heads", "_score"}
MULTIPLYING |= {"_gemm", "_project_and_combine", "_attend", "_prepare", "_scan"}
# These read a few integers or one row of logits per token, and the rest stream memory.
NARROW = {"_locate_tokens", "_count", "_place", "_route"}


def model_specs(dtype=torch.bfloat16, quant=None):
    """By model. `quant` applies to the experts, the shared expert and the projections."""

    def layer(hidden, size, router, shared=None, **options):
        moe = {name: options.pop(name) for name in ("router_dtype", "has_logit_bias") if name in options}
        experts = hal.ExpertsSpec(router.num_experts, router.top_k, hidden, size, dtype, quant=quant, **options)
        shared = shared and {**shared, "quant": quant}
        norm, output = hal.NormSpec(hidden, dtype), hal.LinearSpec(4096, hidden, dtype, quant=quant)
        return [hal.MoESpec(router, experts, shared=shared, **moe), norm, output]

    def attend(hidden, *heads, rope, qk_norm=None, **options):
        attention = hal.AttentionSpec(*heads, dtype, **options)
        return [attention, hal.QKVSpec(attention, hidden, rope=rope, qk_norm=qk_norm, quant=quant)]

    def qwen3_5(hidden, size, router, heads, value_heads):
        rope = hal.RopeSpec(theta=1e7, rotary_dim=64, sections=(11, 11, 10), interleaved_sections=True)
        return [
            *layer(hidden, size, router, {"intermediate_size": size, "has_gate": True}),
            *attend(hidden, heads, 2, 256, rope=rope, qk_norm=hal.QKNormSpec(offset=1.0)),
            hal.DeltaNetSpec(16, value_heads, 128, 128, dtype),
            hal.NormSpec(128, dtype, gated=True),
        ]

    rope = hal.RopeSpec(theta=1e6)
    grouped = hal.RouterSpec(256, 8, scoring="sigmoid", scale=2.5, num_groups=8, top_groups=4, has_selection_bias=True)
    return {
        "Qwen3-30B-A3B": layer(2048, 768, hal.RouterSpec(128, 8))
        + attend(2048, 32, 4, 128, rope=rope, qk_norm="per_head"),
        "Qwen3.5-35B-A3B": qwen3_5(2048, 512, hal.RouterSpec(256, 8), 16, 32),
        "Qwen3.5-397B-A17B": qwen3_5(4096, 1024, hal.RouterSpec(512, 10), 32, 64),
        "Mixtral-8x7B": layer(4096, 14336, hal.RouterSpec(8, 2)) + attend(4096, 32, 8, 128, rope=rope),
        "DeepSeek-V3": layer(7168, 2048, grouped, {"intermediate_size": 2048}, router_dtype=torch.float32),
        "GPT-OSS-20B": layer(
            2880, 2880, hal.RouterSpec(32, 4), activation="gpt_oss", has_bias=True, has_logit_bias=True
        )
        + attend(2880, 64, 8, 64, rope=rope, window=128, has_sinks=True),
    }


MODELS = list(model_specs())


class Binary(NamedTuple):
    name: str
    options: dict
    operand: torch.dtype
    ptx: str
    registers: int
    stack: int
    shared_memory: int
    weights: torch.dtype | None


class AbsentDriver(NamedTuple):
    capability: int

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return f"absent sm_{self.capability}"  # keys Triton's cache of binaries

    def get_current_stream(self, device):
        return 0


def call_with_shapes_alone(op, tokens, context):
    """A prompt and a decode step. Their tables are never filled, which at a million sequences would take minutes."""
    sample = sample_of(op.spec, Random(device=op.device))
    inputs = {name: value for name, value in sample.inputs(tokens).items() if name not in ("k", "v")}
    if not isinstance(sample, BatchSample):
        sample.call(op, inputs)
        return
    indices = functools.partial(torch.empty, dtype=torch.int32, device=op.device)
    for sequences in {1, tokens}:
        block_size = sample.block_size or 16
        width = -(-max(context, tokens // sequences) // block_size)
        batch = hal.Batch.from_tensors(
            query_start=indices(sequences + 1),
            kv_lens=indices(sequences),
            block_table=indices(sequences, width),
            slots=indices(tokens),
            positions=indices(tokens),
            state_slots=indices(sequences),
            block_size=block_size,
            decode_only=sequences == tokens,
        )
        sample.call(op, inputs, sample.new_pool(op, sequences * width if sample.block_size else sequences), batch)


class CompilingGpu(Gpu):
    def __init__(self, chip, folder, only=None):
        super().__init__(torch.device("meta"), chip)
        self.folder, self.grids, self.binaries = folder, set(), {}
        self.only = only  # the names of the kernels to compile

    def launch(self, kernel, grid, *args, **options):
        self.grids.add(grid)
        if self.only and kernel.fn.__name__ not in self.only:
            return
        drivers = triton.runtime.driver
        before = drivers._active
        drivers.set_active(AbsentDriver(self.chip.capability))
        try:
            built = kernel.run(*args, grid=grid, warmup=True, enable_fp_fusion=True, **options)
        finally:
            drivers.set_active(before)
        if built.hash not in self.binaries:
            (self.folder / "kernel.cubin").write_bytes(built.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", self.folder / "kernel.cubin"]
            usage = dict(re.findall(r"(REG|STACK):(\d+)", subprocess.check_output(command, text=True)))
            sizes = int(usage["REG"]), int(usage["STACK"]), built.metadata.shared
            sizes += (args[2].dtype if "CODES" in options and kernel.fn.__name__ == "_gemm" else None,)
            self.binaries[built.hash] = Binary(kernel.fn.__name__, options, args[0].dtype, built.asm["ptx"], *sizes)

    def run(self, specs, token_counts):
        plugin = CudaPlugin()
        plugin.gpu = lambda target: self
        backend = hal.Backend("cuda", plugin, plugin.known_targets()["h100"], strict=True)
        backend.device = self.device
        for op in map(functools.partial(sample_op, backend), specs):
            for tokens in token_counts:
                for context in (16, 2048) if isinstance(op, hal.Attention) else (2048,):
                    call_with_shapes_alone(op, tokens, context)
            if isinstance(op, hal.Attention):
                sizes = op.spec.head_dim, op.spec.value_size
                rows = [self.empty(3, op.spec.num_kv_heads, size, dtype=op.spec.dtype) for size in sizes]
                op.new_cache(4).write(*rows, self.empty(3, dtype=torch.int64))

    def problems(self):
        found = [
            f"grid {g}" for g in self.grids if not all(0 < n <= most for n, most in zip(g, GRID_LIMITS, strict=False))
        ]
        for binary in self.binaries.values():
            found += [f"{binary.name} {binary.options}: {problem}" for problem in problems_of(binary, self.chip)]
        return found


def problems_of(binary, chip):
    ptx = binary.ptx
    if binary.stack:
        yield f"spills {binary.stack} bytes"
    if binary.shared_memory > chip.shared_memory:
        yield f"needs {binary.shared_memory} bytes of shared memory"
    if binary.name not in NARROW and not re.search(r"cp\.async\.cg|ld\.global[\w.:]*\.(v4\.b32|v2\.b64)", ptx):
        yield "has no 16-byte loads"
    decodes = (
        binary.options.get("ROWS") == 16 and binary.name in ("_gemm", "_attend") and binary.operand != torch.float32
    )
    if decodes and chip.capability == 90 and (binary.registers > 168 or binary.shared_memory > 75 * 1024):
        yield f"does not fit three times: {binary.registers} registers, {binary.shared_memory} bytes"
    if "tf32" in ptx:
        yield "rounds float32 to TF32"
    if binary.name in MULTIPLYING and binary.operand != torch.float32:
        large = binary.options.get("ROWS", binary.options.get("CHUNK", 0)) >= 64
        if binary.name == "_gemm" and binary.options.get("ROWS", 0) >= 128 and binary.operand != torch.uint8:
            described = chip.capability >= 90 and binary.weights == binary.operand
            if described and "cp.async.bulk.tensor" not in ptx:
                yield "does not copy its weights by TMA"
        # Triton leaves int8 on sm_100 to the older instruction.
        newest = {90: "wgmma.mma_async", 100: None if binary.operand == torch.int8 else "tcgen05.mma"}.get(
            chip.capability
        )
        instruction = newest if large and newest else r"mma\.sync|wgmma\.mma_async|tcgen05\.mma"
        if not re.search(instruction, ptx):
            yield f"has no {instruction}"
        if binary.operand == torch.int8 and not re.search(r"s32\.s8\.s8|kind::i8", ptx):
            yield "does not multiply in integers"
        if binary.operand == torch.uint8 and large and not re.search(r"e4m3\.e4m3|kind::f8f6f4", ptx):
            yield "does not multiply in fp8"
        if "cp.async.cg" not in ptx and binary.name != "_prepare":
            yield "does not pipeline its loads"
        if binary.name == "_attend_absorbed":  # the copies of the rotary parts alone are fewer than this
            tile, threads = binary.options["KEYS"] * binary.options["LATENT_DEPTH"], 32 * binary.options["num_warps"]
            if ptx.count("cp.async.cg") < tile // (16 * threads):
                yield "does not pipeline the latents"


def matrix():
    """Every model in bfloat16. Other dtypes change no shape, so there the two Qwen models stand for all."""

    def case(chip, model, dtype, quant, in_ci):
        name, marks = f"sm_{chip.capability}-{model}-{quant or dtype}", () if in_ci else pytest.mark.extended
        return pytest.param(chip, model, getattr(torch, dtype), quant, id=name, marks=marks)

    for chip in CHIPS.values():
        on_this_chip = [*MODELS[:2], "DeepSeek-V3"] if chip.capability == 90 else MODELS[:1]
        for model in MODELS:
            yield case(chip, model, "bfloat16", None, in_ci=model in on_this_chip)
        for model in MODELS[:2]:
            for dtype, quant in ("bfloat16", "w8a8"), ("bfloat16", "w8a16"), ("float16", None), ("float32", None):
                yield case(
                    chip, model, dtype, quant, in_ci=quant == "w8a8" and model == MODELS[0] and chip.capability == 90
                )
    for model in MODELS[:2]:
        yield case(SMALL_CHIP, model, "bfloat16", None, in_ci=False)


@pytest.mark.parametrize(("chip", "model", "dtype", "quant"), list(matrix()))
def test_every_launch_compiles_well(chip, model, dtype, quant, tmp_path):
    gpu = CompilingGpu(chip, tmp_path)
    gpu.run(model_specs(dtype, quant)[model], TOKENS)
    assert {"_route", "_place", "_gemm", "_project_and_combine", "_combine"} <= {b.name for b in gpu.binaries.values()}
    assert not gpu.problems(), "\n".join(gpu.problems())


FORMATS = {
    **{name: hal.QuantSpec(name) for name in ("fp8", "fp8_group", "fp8_row", "fp8_tensor", "mxfp8", "mxfp4", "nvfp4")},
    "int4 by 32": hal.QuantSpec("int4", group_size=32),
    "int4 with zeros": hal.QuantSpec("int4", zero_point=True),
    "fp8 on both sides": hal.QuantSpec("fp8", activations="fp8"),
    "fp8_row on both sides": hal.QuantSpec("fp8_row", activations="fp8"),
}


def format_matrix():
    """Each format at sizes that steps divide, and the two with the smallest and largest blocks at 2880."""
    in_ci = {(80, "fp8", MODELS[0], "bfloat16"), (90, "mxfp4", "GPT-OSS-20B", "bfloat16")}
    layers = [(name, MODELS[0], "bfloat16") for name in FORMATS]
    layers += [(name, "GPT-OSS-20B", "bfloat16") for name in ("mxfp4", "nvfp4", "fp8 on both sides")]
    layers += [("mxfp4", MODELS[0], "float16"), ("int4 with zeros", MODELS[0], "float32")]
    for chip in *CHIPS.values(), SMALL_CHIP:
        for name, model, dtype in layers:
            if chip.capability >= 89 or not FORMATS[name].activations:
                marks = () if (chip.capability, name, model, dtype) in in_ci else pytest.mark.extended
                label = f"sm_{chip.capability}-{name}-{model}-{dtype}"
                yield pytest.param(chip, FORMATS[name], model, getattr(torch, dtype), id=label, marks=marks)


@pytest.mark.parametrize(("chip", "quant", "model", "dtype"), list(format_matrix()))
def test_every_format_compiles_well(chip, quant, model, dtype, tmp_path):
    gpu = CompilingGpu(chip, tmp_path, only={"_gemm", "_project_and_combine", "_quantize_runs"})
    gpu.run([model_specs(dtype, quant)[model][0].experts], [1, 256, 4096])
    assert {"_gemm", "_project_and_combine"} <= {binary.name for binary in gpu.binaries.values()}
    assert not gpu.problems(), "\n".join(gpu.problems())


def cache_matrix():
    """Heads of 128, 256 and 64."""
    models = MODELS[0], MODELS[1], "GPT-OSS-20B"
    for chip, model, cache in itertools.product((*CHIPS.values(), SMALL_CHIP), models, ("fp8", "int8")):
        marks = () if (chip.capability, model, cache) == (80, MODELS[0], "fp8") else pytest.mark.extended
        yield pytest.param(chip, model, cache, id=f"sm_{chip.capability}-{model}-{cache}", marks=marks)


@pytest.mark.parametrize(("chip", "model", "cache_dtype"), list(cache_matrix()))
def test_the_8_bit_caches_compile_well(chip, model, cache_dtype, tmp_path):
    qkv = next(spec for spec in model_specs()[model] if isinstance(spec, hal.QKVSpec))
    attention = qkv.attention.replace(cache_dtype=cache_dtype)
    gpu = CompilingGpu(chip, tmp_path, only={"_attend", "_store", "_rotate_and_store"})
    gpu.run([attention, qkv.replace(attention=attention)], [1, 4096])
    assert {binary.name for binary in gpu.binaries.values()} == gpu.only
    assert not gpu.problems(), "\n".join(gpu.problems())


def latent_specs():
    """By name: the specs, and the token counts to compile them for."""
    dtype = torch.bfloat16
    v3 = hal.LatentAttentionSpec(128, 512, 64, dtype, head_dim=128, value_dim=128)
    v4 = hal.LatentAttentionSpec(64, 512, 0, dtype, returns_lse=True)
    window, rope = v4.replace(window=128, has_sinks=True), hal.RopeSpec(rotary_dim=64, pairing="adjacent")
    pooling = hal.PoolingSpec(512, 4, dtype, overlap=True, normed=True, rope=rope, rotates_last=True)

    def layer(attention, **options):
        return [attention, hal.LatentQKVSpec(attention, 7168, rope=rope, projected=True, **options)]

    return {
        "DeepSeek-V3 decode": (layer(v3), [1]),
        "DeepSeek-V3": (layer(v3), [4, 64, 4096]),
        "DeepSeek-V3 on 8 ranks": (layer(v3.replace(num_heads=16)), [1, 2, 4096]),
        "DeepSeek-V3 on 4 ranks, float16": (layer(v3.replace(num_heads=32, dtype=torch.float16)), [1, 4096]),
        "DeepSeek-V3, fp8": (layer(v3.replace(cache_dtype="fp8")), [1, 4096]),
        "DeepSeek-V3, int8": (layer(v3.replace(cache_dtype="int8")), [1, 4096]),
        "DeepSeek-V3.2": ([v3.replace(top_k=2048), hal.IndexerSpec(64, 128, 1024, dtype)], [1, 4096]),
        "GLM-4.7-Flash": (layer(v3.replace(num_heads=20, head_dim=192, value_dim=256)), [1, 4096]),
        "DeepSeek-V4": ([*layer(window, query_norm=True), v4.replace(pool_ratio=4, top_k=512)], [1, 4096]),
        "pooling and streams": ([pooling, hal.HyperConnectionSpec(4096, 4, dtype)], [1, 4096]),
        "MiniMax-M3": ([hal.IndexerSpec(4, 128, 8, dtype, group_size=128, local_groups=1, per_head=True)], [1, 4096]),
    }


def latent_matrix():
    for chip, name in itertools.product((*CHIPS.values(), SMALL_CHIP), latent_specs()):
        marks = () if chip.capability in (80, 90) and name == "DeepSeek-V3 decode" else pytest.mark.extended
        yield pytest.param(chip, *latent_specs()[name], id=f"sm_{chip.capability}-{name}", marks=marks)


@pytest.mark.parametrize(("chip", "specs", "token_counts"), list(latent_matrix()))
def test_latent_attention_and_its_companions_compile_well(chip, specs, token_counts, tmp_path):
    gpu = CompilingGpu(chip, tmp_path)
    gpu.run(specs, token_counts)
    assert gpu.binaries
    assert not gpu.problems(), "\n".join(gpu.problems())


MIXERS = {
    "Qwen3.5": hal.DeltaNetSpec(16, 32, 128, 128, "bfloat16"),
    "Kimi K3": hal.DeltaNetSpec(96, 96, 128, 128, "bfloat16", decay_per_channel=True, decay_bound=-5.0),
    "Nemotron 3": hal.Mamba2Spec(128, 64, 8, 128, "bfloat16"),
}


def mixer_matrix():
    in_ci = {(90, "Kimi K3", True, "bfloat16"), (80, "Nemotron 3", False, "bfloat16")}
    for chip, model, marked in itertools.product((*CHIPS.values(), SMALL_CHIP), MIXERS, (False, True)):
        for dtype in ("bfloat16", "float32") if chip.capability == 80 else ("bfloat16",):
            marks = () if (chip.capability, model, marked, dtype) in in_ci else pytest.mark.extended
            label = f"sm_{chip.capability}-{model}-{'marked' if marked else 'plain'}-{dtype}"
            if marked or model != "Qwen3.5":  # the models above have that
                yield pytest.param(chip, MIXERS[model].replace(dtype=dtype), marked, id=label, marks=marks)


@pytest.mark.parametrize(("chip", "spec", "marked"), list(mixer_matrix()))
def test_the_mixers_compile_well(chip, spec, marked, tmp_path):
    gpu = CompilingGpu(chip, tmp_path)
    gpu.run([spec.replace(max_drafts=4 * marked, saves_state=marked)], [64])
    names = {binary.name for binary in gpu.binaries.values()}
    assert {"_convolve", "_scan", "_step"} <= names and ("_commit" in names) == marked
    assert not gpu.problems(), "\n".join(gpu.problems())


def test_the_gated_norms_compile_well(tmp_path):
    gpu = CompilingGpu(CHIPS["h100"], tmp_path)
    grouped = hal.NormSpec(8192, torch.bfloat16, gated=True, gate_first=True, num_groups=8)
    gpu.run([grouped, hal.NormSpec(128, torch.bfloat16, gated=True, gate_activation="sigmoid")], [64])
    assert len(gpu.binaries) == 2 and not gpu.problems()


def later_attention():
    """By model: its front end, whose attention has the later options."""

    def front_end(*heads, keys_as_values=False, temperature=None, **options):
        attention, norm = hal.AttentionSpec(*heads, "bfloat16", **options), hal.QKNormSpec(norms_values=keys_as_values)
        return hal.QKVSpec(
            attention,
            4096,
            rope=hal.RopeSpec(),
            qk_norm=norm,
            keys_as_values=keys_as_values,
            temperature=temperature,
            projected=True,
        )

    return {
        "Gemma-4": front_end(16, 2, 512, keys_as_values=True),
        "MiMo-V2": front_end(64, 8, 192, value_dim=128, window=129, has_sinks=True, returns_lse=True),
        "Llama-4": front_end(40, 8, 128, chunk=8192, temperature=hal.QueryTemperature(0.1, 8192, offset=1)),
        "MiniMax-M3": front_end(64, 4, 128, top_k=16, index_span=128),
        "qwen4": front_end(16, 2, 256, top_k=513, index_span=4),
        "whole pages": front_end(32, 4, 128, block_size=128),
    }


def later_matrix():
    for chip, model in itertools.product(CHIPS.values(), later_attention()):
        marks = () if (chip.capability, model) == (90, "MiniMax-M3") else pytest.mark.extended
        yield pytest.param(chip, model, id=f"sm_{chip.capability}-{model}", marks=marks)


@pytest.mark.parametrize(("chip", "model"), list(later_matrix()))
def test_attentions_later_options_compile_well(chip, model, tmp_path):
    """A prompt of 4 tokens gets the launches of a mixed batch."""
    qkv, gpu = later_attention()[model], CompilingGpu(chip, tmp_path)
    attention = qkv.attention
    gpu.run([attention, qkv, hal.MergeSpec(attention.num_heads, attention.value_size, "bfloat16")], [4, 1024])
    assert {binary.name for binary in gpu.binaries.values()} == {
        "_attend",
        "_merge",
        "_merge_pair",
        "_store",
        "_rotate_and_store",
    }
    assert not gpu.problems(), "\n".join(gpu.problems())


@pytest.mark.extended
@pytest.mark.parametrize("model", MODELS)
def test_no_token_count_needs_another_binary(model, tmp_path):
    gpu, specs = CompilingGpu(CHIPS["h100"], tmp_path), model_specs()[model]
    gpu.run(specs, TOKENS)
    sampled = set(gpu.binaries)
    gpu.run(specs, range(1, 4097))
    assert set(gpu.binaries) == sampled
    assert not gpu.problems()


@pytest.mark.extended
def test_odd_shapes_compile(interpreted, sample, tmp_path):
    """The interpreter accepts code that the compiler refuses. At these shapes, only running is asked for."""
    gpu = CompilingGpu(CHIPS["h100"], tmp_path)
    gpu.empty = lambda *shape, dtype: torch.zeros(shape, dtype=dtype)
    interpreted._plugin.gpu = lambda target: gpu
    spec, run = sample
    run(interpreted)
    assert gpu.binaries or spec.op == "linear"
    assert all(binary.shared_memory <= gpu.chip.shared_memory for binary in gpu.binaries.values())


def test_grids_hold_a_million_tokens(tmp_path):
    gpu = CompilingGpu(CHIPS["h100"], tmp_path)
    gpu.run(model_specs()["Qwen3.5-35B-A3B"], [2**20])
    assert max(grid[0] for grid in gpu.grids) >= 2**20
    assert not gpu.problems()


@triton.jit
def _gemm(x, out, stride, SIZE: tl.constexpr, ROWS: tl.constexpr):
    index = tl.arange(0, SIZE)
    square = tl.load(x + (index[:, None] * SIZE + index[None, :]) * stride)
    tl.store(out + index, tl.sum(tl.dot(square, square), 0) if ROWS < 64 else tl.sum(square, 0))


def test_the_checks_can_fail(tmp_path):
    gpu = CompilingGpu(CHIPS["h100"]._replace(shared_memory=1024), tmp_path)
    floats, halves = gpu.empty(9999, dtype=torch.float32), gpu.empty(9999, dtype=torch.float16)
    gpu.launch(_gemm, (1, 65536), floats, floats, 3, SIZE=64, ROWS=16, num_warps=1, maxnreg=32)
    gpu.launch(_gemm, (1,), halves, floats, 1, SIZE=16, ROWS=64)
    report = "\n".join(gpu.problems())
    for words in "grid", "spills", "shared memory", "no 16-byte", "TF32", "no wgmma", "not pipeline":
        assert words in report
