"""Quantised checkpoints through the runner, against transformers on their decoded weights."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import hal
import hal.vendor

pytest.importorskip("compressed_tensors")
import quantised_checkpoints as files
from quantised_checkpoints import IDS, SPELLINGS

from hal.models import Ranks, Shard, _stored_quant, check, load, model_specs
from hal.models.testing import assert_close, ops_of, row_errors, stepped_logits

pytestmark = pytest.mark.filterwarnings("ignore::hal.FallbackWarning")
QUERY = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A spelling's folder, which no test changes, and the expected logits."""
    found = {}

    def written(name):
        if name not in found:
            folder = tmp_path_factory.mktemp("quantised")
            found[name] = folder, files.write(SPELLINGS[name], folder)
        return found[name]

    return written


def logits(model, **options):
    with torch.no_grad():
        return stepped_logits(model, [IDS], [len(IDS) - 2], **options)[0]


def formats(model):
    mixer, moe = model.layers[0].mixer, model.layers[0].feed_forward.moe
    specs = [(getattr(mixer, "qkv", None) or mixer.input).spec, mixer.output.spec, moe.spec.experts]
    return [spec.quant.name if spec.quant else "float" for spec in specs]


def quants(specs):
    parts = [part for spec in specs for part in (spec.parts().values() if isinstance(spec, hal.MoESpec) else [spec])]
    return sorted(part.quant.name for part in parts if getattr(part, "quant", None))


@pytest.mark.filterwarnings("error:.*decoded to float")
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_runs_compressed_as_the_check_says(cpu, written, name):
    folder, expected = written(name)
    model, specs = load(folder, cpu), model_specs(folder)
    assert_close(logits(model), expected, torch.float32)
    assert formats(model) == SPELLINGS[name].formats.split()
    checked = [spec for layer in (*specs.layers, specs.final) for spec in layer.values()]
    assert quants(op.spec for op in ops_of(model)) == quants(checked)


def emulated_cases():
    """CI takes a spread."""
    backends = ["ascend", "biren", "corex"]
    for index, name in enumerate(SPELLINGS):
        for backend in backends:
            in_ci = index % 4 == 2 and backend == backends[index % 3]
            yield pytest.param(backend, name, marks=() if in_ci else pytest.mark.extended)
        yield pytest.param("cuda", name, marks=pytest.mark.extended)  # the interpreter is slow


@pytest.mark.parametrize(("backend", "name"), list(emulated_cases()))
def test_each_spelling_runs_on_the_emulated_backends(written, backend, name):
    folder, expected = written(name)
    dtype = torch.bfloat16 if backend == "biren" else torch.float16
    model = load(folder, hal.get_backend(backend, emulate=True), dtype=dtype, max_tokens=16)
    assert formats(model) == SPELLINGS[name].formats.split()
    assert_close(logits(model), expected, dtype)


@pytest.mark.parametrize("name", ["deepseek-v4", "gpt-oss", "modelopt-nvfp4", "awq"])
def test_the_command_gives_transformers_next_token(run, written, name):
    folder, expected = written(name)
    code, out, err = run("run", folder, "--tokens", ",".join(map(str, IDS.tolist())), "--max-new-tokens", 1)
    assert code == 0, err
    assert out.split()[-1] == str(int(expected[-1].argmax()))


@pytest.mark.parametrize("name", ["deepseek", "deepseek-transposed", "gpt-oss", "modelopt-mixed", "gptq", "awq"])
def test_the_ranks_hold_the_whole_models_weights_between_them(cpu, written, name, monkeypatch):
    """One process plays each rank in turn, and keeps what the ops would be built from."""

    def matrices(shard):
        built = []
        monkeypatch.setattr(cpu, "build", lambda spec, **tensors: built.append((spec, tensors)))
        load(written(name)[0], cpu, ranks=Ranks(shard))
        spec, tensors = next((spec, tensors) for spec, tensors in built if isinstance(spec, hal.MoESpec))
        w13, w2 = (hal.vendor.Matrix.find(tensors, matrix, spec.experts.quant) for matrix in ("w13", "w2"))
        assert spec.experts.quant and w2.shape[-1] == spec.experts.intermediate_size
        return torch.stack([*w13.decode().chunk(2, 1), w2.decode().mT])

    if name == "deepseek-transposed":
        shares = [matrices(Shard(ep_size=2, ep_rank=rank)) for rank in range(2)]
        assert torch.equal(torch.cat(shares, 1), matrices(Shard()))
    else:
        shares = [matrices(Shard(tp_size=2, tp_rank=rank)) for rank in range(2)]
        assert torch.equal(torch.cat(shares, 2), matrices(Shard()))


@pytest.mark.extended
@pytest.mark.parametrize("name", ["deepseek", "awq"])
def test_two_tensor_parallel_processes_give_the_same_tokens(run, written, name):
    arguments = ["run", str(written(name)[0]), "--tokens", "5,8,13", "--max-new-tokens", "12"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    torchrun += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command, environment = [*torchrun, "-m", "hal", *arguments, "--tp", "2"], os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split()[-1] == run(*arguments)[1].split()[-1]


def test_fp4_experts_are_found_where_the_config_says_only_fp8(cpu, tmp_path):
    expected = files.write(replace(SPELLINGS["deepseek-v4"], top_level={}), tmp_path)
    model = load(tmp_path, cpu)
    assert formats(model) == ["fp8", "fp8", "mxfp4"]
    assert_close(logits(model), expected, torch.float32)


def test_modules_that_no_format_holds_together_are_decoded_and_named(cpu, tmp_path):
    spelling = SPELLINGS["deepseek"]
    writers = {r"k_proj|experts\.1\.up": None} | spelling.writers
    config = spelling.config | {"modules_to_not_convert": ["k_proj"]}
    expected = files.write(replace(spelling, writers=writers, config=config), tmp_path)
    assert "layers.0.self_attn.q_proj and 1 more" in check(tmp_path, cpu).notes[-1]
    with pytest.warns(UserWarning, match=r"layers\.0\.moe is decoded to float"):
        model = load(tmp_path, cpu)
    assert formats(model) == ["float", "fp8", "float"]
    assert_close(logits(model), expected, torch.float32)


def test_a_gptq_zero_of_0_has_borrowed_from_its_neighbour(cpu, tmp_path):
    def positive_rows(weight):
        return files.gptq(64, symmetric=False)(
            torch.where(torch.arange(len(weight))[:, None] % 3 > 0, weight, weight.abs())
        )

    expected = files.write(replace(SPELLINGS["gptq-zeros"], writers={"o_proj": positive_rows}), tmp_path)
    model = load(tmp_path, cpu)
    assert model.layers[0].mixer.output.weights()["weight_zero"][::3].max() == 0
    assert_close(logits(model), expected, torch.float32)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        ("deepseek", "weight_scale_inv", lambda scale: scale[:1], r"has shape \[1, 2\]; the config implies \[2, 2\]"),
        ("deepseek", "weight_scale_inv", None, "has no tensor"),
        ("deepseek", "weight", lambda codes: codes.view(torch.float8_e5m2), "is float8_e5m2"),
        ("deepseek", "weight", lambda codes: codes.float(), "has no place"),
        ("deepseek-v4.1", "weight_scale_inv", lambda scale: scale * 1.5, "powers of two"),
        ("modelopt-nvfp4", "weight_scale_2", None, "has no tensor"),
        ("modelopt-nvfp4", "pre_quant_scale", lambda _: torch.ones(192), "has no place"),
        ("compressed-int4", "weight_g_idx", lambda _: torch.arange(192) % 6, "has no place"),
        ("compressed-int4", "weight_zero_point", lambda _: torch.ones(16, 6, dtype=torch.int32), "is not zero"),
        ("gptq", "g_idx", lambda order: order.flip(0), "reorders the groups"),
        ("gptq", "qzeros", lambda words: words - 1, "other zeros than 8"),
    ],
)
def test_a_tensor_that_contradicts_the_config_is_refused_by_name(cpu, written, tmp_path, name, tensor, change, message):
    def damage(tensors):
        old = tensors.pop(f"{QUERY}.{tensor}", None)
        return tensors | ({f"{QUERY}.{tensor}": change(old)} if change else {})

    shutil.copytree(written(name)[0], tmp_path, dirs_exist_ok=True)
    files.edit(tmp_path, damage)
    with pytest.raises(hal.InvalidInput, match=message) as refusal:
        load(tmp_path, cpu)
    assert QUERY.removeprefix("model.") in str(refusal.value)


def test_quantised_tensors_behind_a_float_config_are_refused(cpu, written, tmp_path):
    shutil.copytree(written("gptq")[0], tmp_path, dirs_exist_ok=True)
    files.configure(tmp_path, quantization_config=None)
    with pytest.raises(hal.InvalidInput, match=r"q_proj\.weight is packed, in no format that the config names"):
        load(tmp_path, cpu)


def test_quant_activations_keeps_the_stored_codes_and_quantises_the_activations(cpu, written):
    folder, expected = written("gpt-oss")
    model = load(folder, cpu, quant="activations")
    assert formats(model) == ["float", "float", "mxfp4+int8"]
    assert 1e-4 < row_errors(logits(model), expected).median() < 0.03


def test_another_format_requantises_the_decoded_weights(cpu, written):
    folder, expected = written("gptq-zeros")
    model = load(folder, cpu, quant="w8a16")
    assert formats(model) == ["w8a16"] * 3
    assert_close(logits(model), expected, torch.float32, "w8a16")


@pytest.mark.parametrize(
    "quant",
    [
        "fp8+fp8",
        "fp8_group",
        "fp8_row",
        "fp8_tensor",
        "mxfp8",
        "mxfp4+int8",
        "nvfp4",
        "int4+g128",
        "int4+g32+zero+int8",
    ],
)
def test_quantising_while_loading_gives_what_quantize_gives(cpu, hybrid, quant):
    folder, stock = hybrid
    model = load(folder, cpu, quant=quant, head_quant=quant)
    assert [*formats(model), model.head.spec.quant.name] == [quant] * 4
    for op, weight in (
        (model.head, stock.lm_head),
        (model.layers[0].mixer.output, stock.model.layers[0].linear_attn.out_proj),
    ):
        found, expected = op.weights(), hal.quantize(op.spec, {"weight": weight.weight})
        assert all(torch.equal(found[name], tensor) for name, tensor in expected.items())
    with torch.no_grad():
        assert row_errors(logits(model), stock(IDS[None]).logits[0]).median() < (0.15 if "fp8" in quant else 0.4)


def test_a_tied_head_is_quantised_beside_its_embeddings(cpu, tmp_path):
    stock = files.random_checkpoint("granitemoe", tmp_path)
    model = load(tmp_path, cpu, head_quant="w8a16")
    assert formats(model) == ["float"] * 3 and model.head.spec.quant.scheme == "w8a16"
    assert torch.equal(model.embeddings, stock.model.embed_tokens.weight)
    with torch.no_grad():
        assert 1e-4 < row_errors(logits(model), stock(IDS[None]).logits[0]).max() < 0.02


@pytest.mark.parametrize("name", ["deepseek-short-blocks", "gpt-oss", "modelopt-mixed"])
def test_the_checks_memory_is_that_of_the_loaded_tensors(written, name):
    folder, backend = written(name)[0], hal.get_backend("reference")
    model, memory = load(folder, backend), check(folder, backend).memory
    held = [model.embeddings, *(tensor for op in ops_of(model) for tensor in op.weights().values())]
    assert memory.weight_bytes == memory.least_weight_bytes == sum(tensor.nbytes for tensor in held)
    caches = [cache for cache in model.new_cache(3, 1) if isinstance(cache, hal.KVCache)]
    assert memory.cache_bytes_per_token * 3 * model.block_size == sum(c.k.nbytes + c.v.nbytes for c in caches)


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_manual_lists_the_formats_that_a_spelling_loads_as(name):
    spelling = SPELLINGS[name]
    by_file = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}
    method = by_file[spelling.file] if spelling.file else spelling.config["quant_method"]
    loaded = {quant.split("+")[0] for quant in spelling.formats.split()} - {"float"}
    assert loaded <= set(_stored_quant.SPELLINGS[method].formats)
