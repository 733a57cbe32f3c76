"""The tuning file and the tuner, with interpreted kernels and a made-up clock."""

import json

import pytest
import torch
from typer.testing import CliRunner

import hal
from hal import testing
from hal.cli import app
from hal_backends.cuda import _tuner, _tuning
from hal_backends.cuda._interpreter import InterpretedGpu
from hal_backends.cuda._tiles import H100, Attention, Gemm, Tile, problem_key

EXPERTS = hal.ExpertsSpec(2, 1, 32, 32, "float16")
LINEAR = hal.LinearSpec(32, 64, "float16", quant="w8a16")
TILE = Tile(32, 16, 16, 2, 2)


def tiles_launched(spec, tokens, **options):
    """By a backend that has read the tuning file anew. Its results are checked on the way."""
    op, expected = (
        backend.build(spec, **testing.sample_weights(spec))
        for backend in (hal.get_backend("cuda", emulate=True), hal.get_backend("reference"))
    )
    gpu, seen = op._kernel.gpu, []
    launch = gpu.launch
    gpu.launch = lambda *args, **kwargs: (seen.append(kwargs), launch(*args, **kwargs))
    assert (
        testing.compare_samples(spec, *(testing.run_sample(each, tokens, **options) for each in (op, expected))) is None
    )
    return [(o["ROWS"], o.get("COLUMNS") or o["KEYS"]) for o in seen if "num_stages" in o and "ROWS" in o]


def test_a_file_overrides_one_problem():
    _tuning.save(H100, {problem_key(Gemm(torch.float16, None, 2, 32, 32, 32)): TILE})
    assert tiles_launched(EXPERTS, 40) == [(64, 128), (32, 16)]  # so the two products need a sort each
    assert tiles_launched(EXPERTS, 4) == [(16, 32), (16, 32)]


def test_a_file_overrides_attention():
    _tuning.save(H100, {problem_key(Attention(torch.float16, 24, True, 2)): TILE._replace(columns=128)})
    assert tiles_launched(hal.AttentionSpec(2, 1, 24, "float16"), 1, decode=True) == [(32, 128)]


def document(**changes):
    return json.dumps({"format_version": 1, "chip": H100.name, "tiles": {"any": TILE._asdict()}} | changes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_editors_save_it(encoding):
    _tuning.path_for(H100).write_text(document() + "\r\n", encoding)
    assert _tuning.load(H100) == {"any": TILE}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (document(format_version=2, more=1), "format version 2, and this hal reads 1; upgrade hal"),
        (document(chip="NVIDIA A100"), "is for NVIDIA A100, not NVIDIA H100"),
        (document(tiles={"any": TILE._replace(rows=24)._asdict()}), "tiles.any.rows is 24 .input should be 16"),
        (document()[:30], "not valid JSON: Expecting value .line 1, column 31"),
        ("", "is empty"),
        ("[]", "expected an object"),
    ],
)
def test_a_bad_file_is_reported_at_build(interpreted, text, words):
    path = _tuning.path_for(H100)
    path.write_text(text)
    with pytest.raises(hal.InvalidInput, match=words) as error:
        interpreted.build(EXPERTS, **testing.sample_weights(EXPERTS))
    assert str(path) in str(error.value) and path.read_text() == text


def test_each_device_has_its_own_file(monkeypatch, tmp_path):
    monkeypatch.delenv("HAL_CUDA_TUNING")
    monkeypatch.setenv("HAL_CACHE_DIR", str(tmp_path))
    assert _tuning.save(H100, {}) == tmp_path / "cuda" / "nvidia-h100.json"


@pytest.fixture
def clock(monkeypatch):
    """Each halving of the columns doubles the speed, and nothing else matters."""

    def stopwatch(gpu):
        def time(call):
            call()
            return min((tile.columns for key, tile in gpu.tuned.items() if key != "kept"), default=32) * 1e-6

        return time

    monkeypatch.setattr(InterpretedGpu, "stopwatch", stopwatch)
    monkeypatch.setattr(_tuner, "_ROUNDS", 1)


def test_the_tuner_stores_the_fastest_tile(interpreted, clock):
    _tuning.save(H100, {"kept": TILE})
    said = interpreted._plugin.tune(interpreted, [LINEAR, hal.NormSpec(8, "float16")], [2])
    assert said == f"tuned 1 tiles, of which 1 override the default, in {_tuning.path_for(H100)}"
    assert _tuning.load(H100)["kept"] == TILE
    assert tiles_launched(LINEAR, 2) == [(16, 16)]


def test_the_tuner_refuses_a_tile_that_is_fast_and_wrong(interpreted, clock, monkeypatch):
    launch = InterpretedGpu.launch
    monkeypatch.setattr(InterpretedGpu, "launch", lambda *args, **o: o["COLUMNS"] == 16 or launch(*args, **o))
    assert "0 override" in interpreted._plugin.tune(interpreted, [LINEAR], [2])


def test_the_interpreter_is_never_timed(interpreted):
    with pytest.raises(hal.Unsupported, match="say nothing about a GPU"):
        interpreted._plugin.tune(interpreted, [LINEAR], [1])


def test_hal_bench_hands_its_specs_to_the_backend(monkeypatch, tmp_path):
    command = ["bench", "--backend", "reference", "--model", "tiny", "--op", "norm", "--tokens", "3", "--seconds", "0"]
    assert "nothing to tune" in str(CliRunner().invoke(app, [*command, "--tune"]).exception)

    def tune(plugin, backend, specs, token_counts):
        raise hal.Unsupported(f"{[spec.op for spec in specs]} {token_counts}")  # which spares the benchmark

    monkeypatch.setattr(hal.vendor.Plugin, "tune", tune)
    said = str(CliRunner().invoke(app, [*command, "--tune"]).exception)
    assert "'linear', 'norm', 'attention', 'qkv'" in said and said.endswith("] [3]")
    config = tmp_path / "config.json"
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config.write_text(json.dumps({"model_type": "mixtral", "num_hidden_layers": 3, **sizes}))
    said = str(CliRunner().invoke(app, [*command, "--tune-for", str(config)]).exception)
    assert said.count("'moe'") == said.count("'qkv'") == 1
