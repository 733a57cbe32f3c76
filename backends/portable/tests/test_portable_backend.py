"""No such device is at hand, so these test the choice, and what the portable tier asks of a device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hal
from hal.models import generate, load
from hal_backends.portable import _plugin


@pytest.fixture
def any_device(monkeypatch):
    """Every device seems to work, but for bfloat16, as on older Macs."""
    monkeypatch.setattr(_plugin, "_refusal", lambda device, dtype: "no such type" if dtype == "bfloat16" else None)
    monkeypatch.setattr(_plugin, "_indexed", lambda device: device)
    monkeypatch.setattr(_plugin, "_name", lambda device: "a chip")
    monkeypatch.setattr(_plugin, "_accelerator", lambda: torch.device("mps"))


@pytest.mark.parametrize("device", ["mps", "xpu:1"])
def test_a_device_without_a_backend_gets_the_portable_tier_and_no_evidence(any_device, device):
    backend = hal.get_backend(device=device)
    assert (backend.name, backend.device.type) == ("portable", torch.device(device).type)
    support = backend.supports(hal.NormSpec(8, "float16"))
    assert (support.kernel, support.native, support.evidence) == ("portable", False, "declared")
    assert "supported on a chip: float32, float16" in backend.supports(hal.NormSpec(8, "bfloat16")).reasons[0]


def test_rocm_gets_it_with_the_reason_why_cuda_declined(any_device, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.warns(hal.FallbackWarning) as caught:
        backend = hal.get_backend(device="cuda")
    assert (backend.name, backend.capabilities.target.collective) == ("portable", "nccl")
    assert any("ROCm" in str(warning.message) for warning in caught)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the cuda backend comes first")
def test_it_is_never_taken_unasked(any_device, monkeypatch):
    assert hal.get_backend().name == hal.get_backend(device="cpu").name == "cpu"
    assert hal.get_backend("portable").device.type == "mps"

    def refuse(self, device):
        raise hal.BackendUnavailable("switched off")

    monkeypatch.setattr("hal_backends.cpu.CpuPlugin.probe", refuse)
    with pytest.raises(hal.BackendUnavailable, match="switched off"):
        hal.get_backend()


@pytest.mark.parametrize("device", ["meta", "hpu", "ve"])
def test_a_device_that_cannot_compute_is_refused_briefly(device):
    with pytest.raises(hal.BackendUnavailable, match=f"torch cannot compute on {device}") as caught:
        hal.get_backend(device=device)
    assert len(str(caught.value)) < 300


class Dtypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        self.seen |= {leaf.dtype for leaf in tree_leaves(out) if isinstance(leaf, torch.Tensor)}
        return out


@pytest.mark.filterwarnings("ignore::hal.FallbackWarning")
@pytest.mark.parametrize("family", ["qwen3_5_moe", "deepseek_v32", "deepseek_v4", "granitemoehybrid"])
def test_models_run_from_graphs_and_need_no_dtype_that_apples_gpus_lack(family, tmp_path):
    testing = pytest.importorskip("hal.models.testing")
    backend = hal.get_backend("portable", device="cpu")
    testing.assert_matches_transformers(backend, family, steps=2, graph=True)
    testing.random_checkpoint(family, tmp_path)
    model = load(tmp_path, backend, dtype=torch.float32)
    with Dtypes() as dtypes:
        list(generate(model, [[5, 1, 4, 8]], 2))
    assert torch.float32 in dtypes.seen
    assert not dtypes.seen & {torch.float64, torch.complex128, torch.float8_e4m3fn}
