"""The plugin's switch. These need no vLLM."""

import sys
import types

import pytest

import hal
from hal.integrations.vllm import register


@pytest.fixture
def registrations(monkeypatch):
    calls = []
    registration = types.SimpleNamespace(register_parts=lambda parts, by_name: calls.append((parts, by_name)))
    monkeypatch.setitem(sys.modules, "hal.integrations.vllm._registration", registration)
    return calls


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (None, []),
        ("", []),
        ("0", []),
        ("False", []),
        ("1", [(["moe", "attention", "linear", "norm", "quant", "latent", "deltanet"], False)]),
        (" Attention, moe,", [(["moe", "attention"], True)]),
    ],
)
def test_only_what_is_asked_for_is_registered(monkeypatch, registrations, setting, expected):
    monkeypatch.delenv("HAL_VLLM", raising=False)
    if setting is not None:
        monkeypatch.setenv("HAL_VLLM", setting)
    register()
    assert registrations == expected


def test_a_misspelt_part_is_refused(monkeypatch, registrations):
    monkeypatch.setenv("HAL_VLLM", "moe,atention")
    with pytest.raises(hal.InvalidInput, match="HAL_VLLM is 'moe,atention'; expected 0, 1, or a list"):
        register()
    assert not registrations
