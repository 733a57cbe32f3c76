"""`hal bench` reports what it should. No test here depends on how fast anything is."""

import json
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

import hal
from hal.cli import app
from hal.runtime import bench as _bench
from hal.runtime.bench import floors, timing

QUICK = ["bench", "--backend", "cpu", "--model", "tiny", "--seconds", "0"]


@pytest.fixture(autouse=True)
def small_probes(monkeypatch):
    monkeypatch.setitem(floors._READ_BYTES, True, 1 << 16)
    monkeypatch.setitem(floors._SIDE, True, 32)


def test_json_has_every_case_checked_and_timed():
    ops, quants = ["experts", "moe", "router", "linear", "norm"], ["none", "w8a8", "w8a16", "fp8+fp8", "int4+g32+zero"]
    choices = [f"--op={op}" for op in ops] + [f"--quant={quant}" for quant in quants]
    result = CliRunner().invoke(app, [*QUICK, *choices, "--tokens=1", "--tokens=5", "--json"])
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert report["format_version"] == 1 and list(report["call_overhead_us"]) == ops
    assert len(report["results"]) == 2 * (3 * len(quants) + 2)
    for row in report["results"]:
        assert row["baselines_ms"] and not row["disagrees_with"]
        assert row["native"] or "+" in row["case"]
        assert min(row["ms"], row["floor_ms"], *row["baselines_ms"].values()) > 0


def test_the_floor_is_the_larger_of_reading_and_multiplying(monkeypatch):
    monkeypatch.setattr(floors.Floors, "bytes_per_second", lambda self: 1e6)
    monkeypatch.setattr(floors.Floors, "flops_per_second", lambda self, dtype: 8e6 if dtype == torch.int8 else 4e6)
    options = _bench.Options(model="tiny", tokens=(1, 64), seconds=0, baselines=False)
    one, many = _bench.run(hal.get_backend("cpu"), ["experts"], options).results
    weights = 3 * 128 * 128
    assert (one.bound, one.floor_ms) == ("memory", pytest.approx(2 * weights * 2 / 1e3))
    assert (many.bound, many.floor_ms) == ("arithmetic", pytest.approx(64 * 2 * weights * 2 / 4e3))
    [int8] = _bench.run(hal.get_backend("cpu"), ["experts"], replace(options, tokens=(64,), quants=("w8a8",))).results
    assert (int8.bound, int8.floor_ms) == ("arithmetic", pytest.approx(64 * 2 * weights * 2 / 8e3))


@pytest.mark.parametrize(
    ("quant", "bits"), [("fp8_group", 8.25), ("mxfp4+int8", 4.25), ("nvfp4", 4.75), ("int4+g32+zero", 4.75)]
)
def test_the_memory_floor_counts_scales_and_zero_points(monkeypatch, quant, bits):
    monkeypatch.setattr(floors.Floors, "bytes_per_second", lambda self: 1e6)
    options = _bench.Options(model="tiny", tokens=(1,), quants=(quant,), seconds=0, baselines=False)
    experts, linear = _bench.run(hal.get_backend("cpu"), ["experts", "linear"], options).results
    assert experts.case == f"{quant}, T=1"
    assert experts.floor_ms == pytest.approx(2 * 3 * 128 * 128 * bits / 8 / 1e3)
    assert linear.floor_ms == pytest.approx(512 * 128 * bits / 8 / 1e3)


def test_a_wrong_result_is_flagged_and_exits_1(monkeypatch):
    right = hal.Norm.__call__
    monkeypatch.setattr(hal.Norm, "__call__", lambda op, x, **others: right(op, x) * 1.2)
    result = CliRunner().invoke(app, [*QUICK, "--op=norm", "--tokens=3"])
    assert result.exit_code == 1 and "torch DISAGREES" in result.stdout


def test_nan_agrees_with_nothing():
    assert not timing.agree(torch.full((2, 3), torch.nan), torch.ones(2, 3))


@pytest.mark.parametrize("argument", ["--tokens=0", "--dtype=int4", "--quant=fp6", "--quant=fp8+int8", "--seconds=-1"])
def test_a_bad_option_exits_2(argument):
    assert CliRunner().invoke(app, [*QUICK, argument]).exit_code == 2


def test_an_unknown_op_lists_the_known_ones():
    with pytest.raises(hal.InvalidInput, match="op is 'softmax'; expected one of: router, experts, moe"):
        _bench.run(hal.get_backend("cpu"), ["softmax"], _bench.Options())


def test_a_comparison_fails_on_a_slower_case_and_not_on_a_slower_machine(tmp_path):
    command, saved = [*QUICK, "--op=norm", "--tokens=1", "--no-baselines"], tmp_path / "saved.json"
    report = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)

    def against(**changes):
        saved.write_text(json.dumps(report | {"results": [report["results"][0] | changes]}))
        return CliRunner().invoke(app, [*command, "--compare", saved])

    faster = against(ms=1e-9, floor_ms=1e-9)
    assert faster.exit_code == 1 and "REGRESSION: norm" in faster.output and "took 0.000 ms" in faster.output
    assert against(ms=1e-9, floor_ms=1e-30).exit_code == against(ms=1e9).exit_code == 0
    assert "none of this run's cases" in str(against(case="T=7").exception)
