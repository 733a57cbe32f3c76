import json
import subprocess
import sys
import warnings

import pytest
import torch
from typer.testing import CliRunner

import hal
from hal.cli import app
from hal.vendor import ANY, NormKernel, RouterKernel, one_of

WORKING = """
class Norm(NormKernel):
    def __call__(self, x, residual, gate):
        return x * 2

class Acme(Plugin):
    interface = 1
    def probe(self, device):
        gaps = {"linear": "the SDK has no GEMM"}
        return Target(device="cpu", chip="[bold]A1", dtypes=("float32", "bfloat16"), gaps=gaps)
    def kernels(self, target):
        return [
            Norm.declare("wide", {"dtype": one_of("bfloat16"), "size": Limit(multiple_of=64)}),
            Norm.declare("narrow", {"dtype": one_of("float32"), "size": Limit(maximum=8)}, graph="any"),
        ]
"""
BROKEN = {
    "import nonexistent_sdk": "failed to import.*nonexistent_sdk",
    "assert False, 'no driver'": "failed to import.*no driver",
    "raise SystemExit(3)": "failed to import.*SystemExit",
    "Acme = 5": "not a subclass of hal.vendor.Plugin",
    "class Acme(Plugin): interface = 7": "interface version 7, and this hal has 1",
    "class Acme(Plugin):\n interface = 1\n def probe(self, device): 1 / 0": "failed to start.*ZeroDivisionError",
}


def test_the_default_is_cpu_and_the_environment_overrides_it(monkeypatch):
    assert hal.get_backend(device="cpu").name == "cpu"
    monkeypatch.setenv("HAL_BACKEND", "reference")
    assert hal.get_backend().name == "reference"
    assert hal.get_backend("cpu", device="cpu:0").device == torch.device("cpu")


def test_a_working_accelerator_is_preferred(install_plugin):
    install_plugin("acme", WORKING)
    assert hal.get_backend(device="cpu").name == "acme"


@pytest.mark.parametrize(("source", "problem"), BROKEN.items())
def test_a_broken_plugin_is_reported_and_stops_no_other(install_plugin, source, problem):
    install_plugin("acme", source)
    with pytest.warns(hal.FallbackWarning, match=problem):
        assert hal.get_backend(device="cpu").name == "cpu"
    with pytest.raises(hal.BackendUnavailable, match=problem):
        hal.get_backend("acme")
    assert next(status for status in hal.list_backends() if status.name == "acme").problem


def test_a_used_name_stays_with_its_owner(install_plugin):
    install_plugin("cpu", WORKING, module="aaa")
    with pytest.warns(hal.FallbackWarning, match="aaa:Acme is ignored.*already used"):
        assert "A1" not in hal.get_backend(device="cpu").capabilities.target.chip


def test_wrong_requests_name_the_remedy():
    with pytest.raises(hal.BackendUnavailable, match=r"no backend is named 'cpuu'.*cpu"):
        hal.get_backend("cpuu")
    with pytest.raises(hal.BackendUnavailable, match="runs on cpu, not on meta"):
        hal.get_backend("cpu", device="meta")
    with pytest.raises(hal.InvalidInput, match="device is 'toaster'"):
        hal.get_backend(device="toaster")
    with pytest.raises(hal.InvalidInput, match="never chosen automatically"):
        hal.get_backend(emulate=True)


@pytest.mark.slow
def test_selection_imports_no_sdk():
    code = "import sys, hal; hal.get_backend(device='cpu'); torch = sys.modules['torch']\n"
    code += "torch.cuda.is_available() or hal.get_backend()\n"
    code += "print([m for m in sys.modules if m.split('.')[0] in ('triton', 'transformers') or 'stand_in' in m])"
    assert subprocess.check_output([sys.executable, "-W", "error::UserWarning", "-c", code], text=True).strip() == "[]"


def test_every_reason_is_given_and_the_fallback_warns_once(install_plugin):
    install_plugin("acme", WORKING)
    backend, spec = hal.get_backend("acme"), hal.NormSpec(10, "float32", offset=1.0, capture=True)
    support = backend.supports(spec)
    assert (bool(support), support.kernel, support.native, support.verified) == (True, "portable", False, True)
    assert [reason.removeprefix("acme norm kernel ") for reason in support.reasons] == [
        "wide: size is 10; supported: multiples of 64",
        "wide: dtype is float32; supported: bfloat16",
        "wide: offset is 1.0; supported: 0.0",
        "wide: capture is True; this kernel cannot be captured",
        "narrow: size is 10; supported: up to 8",
        "narrow: offset is 1.0; supported: 0.0",
    ]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            backend.build(spec, weight=torch.ones(10))
    assert [warning.category for warning in caught] == [hal.FallbackWarning]
    assert "size is 10" in str(caught[0].message)

    strict = hal.get_backend("acme", strict=True)
    assert not strict.supports(spec) and strict.with_kernel("portable").supports(spec)
    with pytest.raises(hal.Unsupported, match=r"(?s)size is 10.*strict"):
        strict.build(spec, weight=torch.ones(10))
    assert strict.build(hal.NormSpec(4, "float32"), weight=torch.ones(4))(torch.ones(1, 4)).tolist() == [[2.0] * 4]


def test_a_saved_document_answers_like_the_backend(install_plugin):
    install_plugin("acme", WORKING)
    backend = hal.get_backend("acme")
    saved = hal.Capabilities.model_validate_json(
        CliRunner().invoke(app, ["info", "--backend", "acme", "--json"]).stdout
    )
    assert saved == backend.capabilities
    qkv = hal.QKVSpec(hal.AttentionSpec(2, 1, 8, "float32"), 16)
    for spec in (hal.NormSpec(8, "float32"), hal.NormSpec(8, "float16"), qkv):
        assert saved.supports(spec) == backend.supports(spec)
    assert "supported on [bold]A1: float32, bfloat16" in saved.supports(hal.NormSpec(8, "float16")).reasons[0]
    assert saved.supports(qkv).parts["projection"].reasons == ("acme linear: the SDK has no GEMM",)


def test_only_what_has_run_on_the_device_counts_as_device_evidence():
    spec = hal.NormSpec(128, "bfloat16")
    assert hal.get_backend("reference").supports(spec).evidence == "device"
    for capabilities in (hal.known_capabilities("cuda")["h100"], hal.known_capabilities("biren")["br2xx"]):
        assert capabilities.supports(spec).evidence == "declared"


def test_info_shows_every_backend(install_plugin):
    install_plugin("acme", WORKING)
    install_plugin("broken", "import nonexistent_sdk")
    with pytest.warns(hal.FallbackWarning):
        text = CliRunner().invoke(app, ["info"]).stdout
        listing = json.loads(CliRunner().invoke(app, ["info", "--json"]).stdout)
    assert "[bold]A1" in text and "nonexistent_sdk" in text and "portable tier" in text
    available = {entry["name"]: entry["available"] for entry in listing["backends"]}
    assert (available["acme"], available["cpu"], available["broken"]) == (True, True, False)
    assert CliRunner().invoke(app, ["info", "--backend", "broken"]).exit_code == 1


@pytest.mark.parametrize(
    ("kernel", "limits", "problem"),
    [
        (NormKernel, {"dtype": one_of("float32"), "sise": ANY}, "has the traits size"),
        (NormKernel, {}, "must list its dtypes"),
        (NormKernel, {"dtype": one_of("bf16")}, "must list its dtype values"),
        (RouterKernel, {"scoring": ANY}, "must list its scoring values"),
    ],
)
def test_a_mistaken_declaration_is_refused(kernel, limits, problem):
    with pytest.raises(ValueError, match=problem):
        kernel.declare("mine", limits)
