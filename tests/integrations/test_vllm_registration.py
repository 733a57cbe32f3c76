"""How the plugin enters vLLM, without an engine. `make test-vllm` runs these."""

import sys
import types
from importlib.metadata import entry_points

import pytest
import torch

pytest.importorskip("vllm", reason="needs vLLM: run `make test-vllm`")

import vllm
from vllm.model_executor.custom_op import CustomOp, op_registry_oot
from vllm.model_executor.layers import quantization
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.platforms import PlatformEnum, current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from hal.integrations.vllm import _registration, register

pytestmark = pytest.mark.extended


@pytest.fixture(autouse=True)
def log(monkeypatch):
    """Starts from empty registries, and collects the plugin's messages."""
    lines = []
    monkeypatch.setenv("HAL_VLLM", "1")
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    for level in ("info", "info_once", "warning", "warning_once"):
        monkeypatch.setattr(_registration.logger, level, lambda text, *values, **_: lines.append(text % values))
    yield lines
    op_registry_oot.clear()
    quantization._CUSTOMIZED_METHOD_TO_QUANT_CONFIG.clear()
    _registration.registered.clear()
    AttentionBackendEnum.CPU_ATTN.clear_override()


def attributes():
    modules = [module for name, module in sys.modules.items() if name.split(".")[0] == "vllm"]
    classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    owners = [*modules, *(cls for cls in classes if cls.__module__.startswith("vllm"))]
    return {(owner, name): value for owner in owners for name, value in vars(owner).items()}


def test_vllm_finds_the_entry_point():
    assert entry_points(group="vllm.general_plugins")["hal"].load() is register


def test_registering_twice_replaces_no_attribute(log):
    AttentionBackendEnum.CPU_ATTN.get_class()
    quantization.get_quantization_config("fp8")
    before = attributes()
    register()
    register()
    after = attributes()
    assert [key for key, value in before.items() if after[key] is not value] == []
    assert op_registry_oot["UnquantizedFusedMoEMethod"].__name__ == "HalFusedMoEMethod"
    assert AttentionBackendEnum.CPU_ATTN.get_class().__name__ == "HalAttentionBackend"
    assert quantization.get_quantization_config("fp8").__name__ == "HalFp8Config"
    assert log == []


def test_another_plugin_keeps_its_slots(log):
    op_registry_oot["UnquantizedFusedMoEMethod"] = dict
    register_backend(AttentionBackendEnum.CPU_ATTN, "vendor.Attention")
    theirs = type("VendorFp8Config", (quantization.get_quantization_config("fp8"),), {})
    quantization.register_quantization_config("fp8")(theirs)
    register()
    assert op_registry_oot["UnquantizedFusedMoEMethod"] is dict
    assert AttentionBackendEnum.CPU_ATTN.get_path() == "vendor.Attention"
    assert quantization.get_quantization_config("fp8") is theirs
    assert sum("another plugin registered" in line for line in log) == 3


def test_an_untested_version_is_said_to_be_so(monkeypatch, log):
    monkeypatch.setattr(vllm, "__version__", "0.99.1")
    for name in ("_moe", "_quant_configs"):
        monkeypatch.setitem(sys.modules, f"hal.integrations.vllm.{name}", types.ModuleType("incomplete"))
    register()
    assert "untested with vLLM 0.99.1" in log[0]
    assert "moe keeps vLLM's own path" in log[1]
    assert _registration.registered == {"attention", "linear", "norm", "latent", "deltanet"}


def test_a_platform_from_outside_vllm_gets_every_extension_point(monkeypatch, log):
    """vllm-ascend registers after the general plugins, under the same names."""
    monkeypatch.setattr(type(current_platform), "_enum", PlatformEnum.OOT)
    register()
    assert not op_registry_oot
    assert not AttentionBackendEnum.CUSTOM.is_overridden()
    CustomOp.register_oot(type("AscendRowParallelLinear", (RowParallelLinear,), {}), name="RowParallelLinear")
    assert "HAL_VLLM is ignored" in log[0]


@pytest.mark.parametrize(
    ("platform", "instructions", "setting", "expected"),
    [
        ("CUDA", [], "1", {"moe", "attention"}),
        ("CUDA", [], "linear,quant,norm", {"linear", "quant"}),
        ("CPU", [], "1", {"moe", "attention", "linear", "norm", "quant", "latent", "deltanet"}),
        ("CPU", ["avx512_bf16"], "1", {"moe", "attention", "norm", "quant", "latent", "deltanet"}),
        ("CPU", ["avx512_bf16", "amx_tile"], "1", {"moe", "attention", "norm"}),
        ("CPU", ["avx512_bf16", "amx_tile"], "linear,quant,latent", {"linear", "quant", "latent"}),
    ],
)
def test_parts_that_vllm_has_tuned_are_served_only_by_name(monkeypatch, platform, instructions, setting, expected):
    monkeypatch.setattr(type(current_platform), "_enum", PlatformEnum[platform])
    for name in instructions:
        monkeypatch.setattr(torch.cpu, f"_is_{name}_supported", lambda: True)
    monkeypatch.setattr(_registration, "_REGISTER", dict.fromkeys(_registration._REGISTER, lambda: None))
    monkeypatch.setenv("HAL_VLLM", setting)
    register()
    assert _registration.registered == expected
