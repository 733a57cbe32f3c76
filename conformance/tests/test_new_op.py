"""An op that is defined in one file elsewhere gets all that hal gives its own, as no generic code names an op."""

import ast
import importlib
import sys
from pathlib import Path

import pytest
import torch
from stevedore import ExtensionManager

import hal
import hal_conformance
from hal.core.limits import NEWEST, all_options
from hal.ops.registry import definitions
from hal.runtime import bench
from hal.testing import compare_samples, run_sample, sample_weights
from hal_conformance import _suite
from hal_conformance._cases import LIGHT
from hal_conformance._checks.registry import EVERY_OP
from hal_conformance._plan import make_plan

ROOT = Path(__file__).parents[2]


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).with_name("toy_package"))
    monkeypatch.setattr(_suite, "_found", {})
    ExtensionManager.ENTRY_POINT_CACHE.clear()
    yield importlib.import_module("toy_op")
    ExtensionManager.ENTRY_POINT_CACHE.clear()
    del sys.modules["toy_op"]


def by_hand(x):
    gate, up = x.chunk(2, -1)
    return gate * gate.sigmoid() * up


def test_it_falls_back_with_the_reason(toy):
    backend, spec = hal.get_backend("toy"), toy.SwiGLUSpec(3, "float32", has_bias=True)
    support = backend.supports(spec)
    assert (support.kernel, support.native) == ("portable", False)
    assert "toy swiglu kernel right: has_bias is True; supported: False" in support.reasons
    x, bias = torch.randn(2, 6), torch.tensor([1.0, 2.0, 3.0])
    with pytest.warns(hal.FallbackWarning, match="swiglu"):
        torch.testing.assert_close(backend.build(spec, bias=bias)(x), by_hand(x) + bias)
    assert hal.get_backend("cpu").supports(spec).kernel == "portable"


@pytest.mark.slow
def test_the_trial_stops_its_wrong_kernel(toy, monkeypatch, tmp_path):
    monkeypatch.setenv("HAL_TRIAL", "1")
    monkeypatch.setenv("HAL_CACHE_DIR", str(tmp_path))
    support = hal.get_backend("toy").build(toy.SwiGLUSpec(24, "bfloat16")).support
    assert (support.kernel, support.native, support.verified) == ("right", True, True)
    assert "kernel wrong: failed its trial: at 7 tokens (eager), out is off by" in support.reasons[0]


def test_it_replays_from_a_graph_and_compiles(toy):
    backend = hal.get_backend("toy").with_kernel("right")
    op = backend.build(toy.SwiGLUSpec(4, "float32"))
    runner = hal.GraphRunner(backend, op, [hal.Bucket(8, 8, 1)])
    compiled = torch.compile(lambda x: op(x) + 1, backend="aot_eager", fullgraph=True, dynamic=True)
    for x in (torch.randn(8, 8), torch.randn(3, 8)):
        torch.testing.assert_close(runner(x), by_hand(x))
        torch.testing.assert_close(compiled(x), by_hand(x) + 1)
    assert runner.captured
    assert compare_samples(op.spec, run_sample(op, 5, mode="padded"), run_sample(op, 5)) is None


@pytest.mark.parametrize(("kernel", "disagrees_with"), [("right", []), ("wrong", ["torch"])])
def test_the_bench_times_it_beside_torch(toy, monkeypatch, kernel, disagrees_with):
    monkeypatch.setitem(bench.floors._READ_BYTES, True, 1 << 16)
    monkeypatch.setitem(bench.floors._SIDE, True, 32)
    options = bench.Options(model="tiny", tokens=(6,), seconds=0)
    report = bench.run(hal.get_backend("toy").with_kernel(kernel), ["swiglu"], options)
    (result,) = report.results
    assert (result.op, result.case, result.disagrees_with) == ("swiglu", "bfloat16, T=6", disagrees_with)
    assert result.floor_ms == pytest.approx(6 * 3 * 128 * 2 / result.read_gb_per_s / 1e6)
    assert list(report.call_overhead_us) == ["swiglu"]


@pytest.mark.slow
def test_conformance_passes_its_right_kernels_and_fails_the_wrong_one(toy):
    report = hal_conformance.run("toy", ops="swiglu", cases=["right", "portable", "wrong/values"])
    assert {result.kernel for result in report.failures} == {"wrong"}
    assert "elements are wrong, in every token" in "".join(report.failures[0].problems)
    passed = {result.check for result in report.results if result.kernel == "right" and result.status == "passed"}
    # The others need limits on sizes, claims or large shapes, of which the toy has none.
    needless = {"edges", "switches", "batch-invariance", "one-large-size", "model"}
    assert passed == {check.name for check in EVERY_OP if not check.full} - needless | {"very-many-tokens"}


def test_an_op_without_a_suite_is_never_judged_as_another(toy, monkeypatch):
    monkeypatch.setattr(_suite, "GROUP", "nonesuch")
    with pytest.raises(hal.InvalidInput, match="op 'swiglu' has no conformance suite"):
        hal_conformance.run("toy", ops="swiglu")
    plan = make_plan(hal.get_backend("toy").capabilities, LIGHT, full=False, world_size=1, ops=["swiglu"])
    assert not plan.cases and "swiglu kernel right did not run: its op has no conformance suite" in plan.notes


def test_a_spec_that_hal_does_not_know_is_refused():
    class StraySpec(hal.Spec):
        op = "stray"

    backend = hal.get_backend("reference")
    for use in (backend.supports, backend.build, sample_weights):
        with pytest.raises(hal.InvalidInput, match="StraySpec is the spec of no op that hal knows"):
            use(StraySpec())


def test_each_of_hals_ops_has_a_reference_and_a_suite():
    kernels = hal.get_backend("reference").capabilities.kernels
    assert [claims.op for claims in kernels if claims.native] == list(definitions())
    newest = [all_options(each.spec_type, revision=NEWEST) for each in definitions().values()]
    for claims, limits in zip(kernels, newest, strict=False):
        assert {name for name in limits if claims.limits.get(name) != limits[name]} <= {"expert_parallel"}
    assert all(map(_suite.find_suite, definitions()))


def mentions(source):
    """The ops that code names: by a string, a class, an import, or a field of a composed spec."""
    ops = set(definitions())
    classes = {cls.__name__ for each in definitions().values() for cls in (each.op_type, each.spec_type)}
    fields = ops - set(dir(torch.Tensor)) - set(dir(torch.nn.functional))
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant):
            found |= {node.value} & ops
        elif isinstance(node, ast.Name | ast.alias):
            found |= set(ast.unparse(node).split(".")) & (classes | ops)
        elif isinstance(node, ast.Attribute):
            found |= {node.attr} & (classes | fields)
        elif isinstance(node, ast.ImportFrom):
            found |= set((node.module or "").split(".")) & ops
    return found


def test_the_generic_code_names_no_op():
    culprit = "from hal.ops.norm import spec\nif spec.op == 'moe' and spec.router: hal.QKVSpec"
    assert mentions(culprit) == {"norm", "moe", "router", "QKVSpec"}
    engine = ROOT / "conformance" / "hal_conformance"
    folders = [engine, *(ROOT / "hal" / name for name in ("core", "formats", "runtime"))]
    files = [path for folder in folders for path in folder.rglob("*.py") if path.parent != engine / "ops"]
    assert len(files) > 50
    named = {path.name: found for path in files if (found := mentions(path.read_text("utf-8")))}
    assert named == {"plugin.py": {"moe"}}  # `Plugin.exchange` is released, and returns the MoE layer's transport
