"""Finding the SDKs, and answering without them."""

import importlib
import subprocess
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
from vendor_cases import CHIPS

import hal
from hal.vendor import select_device

SDKS = {"ascend": "torch_npu", "corex": "ixformer", "biren": "torch_br"}
KNOWN_AS = {"corex-0.6": "ivcore11-ixformer0.6"}

pytestmark = pytest.mark.skipif(any(map(importlib.util.find_spec, SDKS.values())), reason="a real SDK is installed")


@pytest.mark.slow
def test_describing_the_chips_imports_no_sdk_and_no_stand_in():
    script = (
        f"import sys, hal; [hal.known_capabilities(name) for name in {list(SDKS)}]; hal.list_backends();"
        f"print([m for m in sys.modules if m in {list(SDKS.values())} or '_stand_in' in m])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@pytest.mark.parametrize("name", SDKS)
def test_a_missing_or_broken_sdk_is_named(name, tmp_path, monkeypatch):
    with pytest.raises(hal.BackendUnavailable, match=f"{SDKS[name]} is not installed; .*install"):
        hal.get_backend(name)
    (tmp_path / f"{SDKS[name]}.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(hal.BackendUnavailable, match=r"failed to import \(libhccl"):
        hal.get_backend(name)


@pytest.mark.parametrize("name", SDKS)
def test_a_stand_in_is_never_taken_for_a_card(emulated, name):
    assert emulated(name).capabilities.target.evidence == "emulated"
    with pytest.raises(hal.BackendUnavailable, match="stand-in"):
        hal.get_backend(name)
    assert hal.get_backend().name not in SDKS


@pytest.mark.parametrize("name", SDKS)
@pytest.mark.parametrize("options", [{"chip": "z9"}, {"colour": "red"}])
def test_unknown_emulation_options_are_refused(emulated, name, options):
    with pytest.raises(hal.BackendUnavailable, match="refused the options"):
        emulated(name, **options)


@pytest.mark.parametrize("chip", CHIPS)
def test_known_capabilities_are_what_probing_finds(emulated, chip):
    found = emulated(chip.split("-")[0], **CHIPS[chip]).capabilities
    known = hal.known_capabilities(found.backend)[KNOWN_AS.get(chip, found.target.chip)]
    assert known.kernels == found.kernels and known.target.gaps.keys() == found.target.gaps.keys()
    assert hal.Capabilities.model_validate_json(known.model_dump_json()) == known
    native = [claims for claims in known.kernels if claims.native]
    assert not any(claims.proven for claims in native)
    without_kernel = {claims.op for claims in known.kernels} - {claims.op for claims in native} - {"moe"}
    assert without_kernel <= known.target.gaps.keys()


@pytest.mark.parametrize(
    ("name", "chip", "device", "collective"),
    [
        ("ascend", "a3", "npu:0", "hccl"),
        ("corex", "ivcore30", "cuda:0", "nccl"),
        ("biren", "br166m", "supa:0", "sccl"),
        ("biren", "br2xx", "supa:0", "bccl"),
    ],
)
def test_probe_describes_a_card(emulated, monkeypatch, name, chip, device, collective):
    """The stand-in with its mark removed. Only the target is made, because torch does not know its device."""
    plugin = emulated(name, chip=chip)._plugin
    for module in list(sys.modules.values()):
        if "__hal_stand_in__" in getattr(module, "__dict__", ()):
            monkeypatch.setattr(module, "__hal_stand_in__", False)
    with monkeypatch.context() as patch:
        if name == "corex":
            patch.setattr(torch, "corex", True, raising=False)
            patch.setattr(torch, "cuda", plugin.runtime)
        target = type(plugin)().probe(None)
    assert (target.device, target.chip, target.collective, target.evidence) == (device, chip, collective, "device")
    assert set(target.features) == set(hal.known_capabilities(name)[chip].target.features)


def test_ixformer_beside_a_stock_torch_is_not_a_corex_card(monkeypatch):
    monkeypatch.setitem(sys.modules, "ixformer", ModuleType("ixformer"))
    with pytest.raises(hal.BackendUnavailable, match="not CoreX's build"):
        hal.get_backend("corex")


def test_the_device_must_exist():
    chosen = []
    runtime = SimpleNamespace(is_available=lambda: True, device_count=lambda: 2, set_device=chosen.append)
    assert select_device(runtime, "cuda", torch.device("cuda:1"), "") == "cuda:1" and chosen == [1]
    with pytest.raises(hal.BackendUnavailable, match="expected an index below 2"):
        select_device(runtime, "cuda", torch.device("cuda:2"), "")
    with pytest.raises(hal.BackendUnavailable, match="no cuda device is visible; check ixsmi"):
        select_device(SimpleNamespace(is_available=lambda: False), "cuda", None, "check ixsmi")


def test_a_missing_function_costs_only_the_kernels_that_need_it(emulated):
    backend = emulated("ascend", faults={"npu_moe_token_unpermute": "missing"})
    spec = hal.ExpertsSpec(8, 2, 64, 64, "bfloat16")
    assert backend.supports(spec.replace(max_tokens=16)).kernel == "routing_v1"
    assert "routing_v2 needs npu_moe_token_unpermute, which torch_npu 2.13.0" in str(backend.supports(spec))
