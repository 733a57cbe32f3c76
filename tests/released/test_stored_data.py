"""Files that a release wrote open whole. Each folder here holds one release's own output: never regenerate it."""

import json
from pathlib import Path

import pytest
import torch

import hal
import hal_conformance
from hal.models import CheckReport, read_capabilities
from hal.ops.registry import definitions
from hal.runtime.bench.report import Report as BenchReport
from hal.runtime.trial import verdicts
from hal_backends.cuda import _tuning
from hal_backends.cuda._tiles import H100, Attention, Gemm, Tile, problem_key
from hal_conformance._waivers import load_waivers

FOLDER = Path(__file__).with_name("0.1.0")


def stored(name):
    return json.loads((FOLDER / name).read_bytes())


def kept(found, original):
    """`found` without the fields that were added since, so that it equals `original` if nothing was lost."""
    if isinstance(found, dict) and isinstance(original, dict):
        return {key: kept(value, original[key]) for key, value in found.items() if key in original}
    if isinstance(found, list) and isinstance(original, list):
        return [kept(*pair) for pair in zip(found, original, strict=True)]
    return found


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("capabilities.json", hal.Capabilities),
        ("check.json", CheckReport),
        ("bench.json", BenchReport),
        ("conformance.json", hal_conformance.Report),
    ],
)
def test_a_document_keeps_every_value(name, model):
    opened = model.model_validate_json((FOLDER / name).read_bytes())
    assert kept(opened.model_dump(mode="json"), stored(name)) == stored(name)


def test_a_capability_document_answers_as_it_did():
    capabilities = read_capabilities(FOLDER / "capabilities.json")
    spec_types = {name: definition.spec_type for name, definition in definitions().items()}
    checks = stored("check.json")["ops"]
    assert {check["support"]["native"] for check in checks} == {True, False}
    for check in checks:
        support = capabilities.supports(spec_types[check["support"]["op"]].model_validate(check["spec"]))
        assert (support.kernel, support.native) == (check["support"]["kernel"], check["support"]["native"])
        assert set(support.reasons) == set(check["support"]["reasons"])


def test_a_waiver_file_covers_what_it_did():
    (waiver,) = load_waivers(FOLDER / "waivers.toml")
    spec = hal.NormSpec(8, "float16", gated=True)
    assert waiver.covers("norm/reference/values/3", spec.traits())
    assert not waiver.covers("norm/reference/values/3", spec.replace(gated=False).traits())


def test_a_verdict_is_found_by_its_subject(monkeypatch):
    monkeypatch.setenv("HAL_CACHE_DIR", str(FOLDER))
    (path,) = (FOLDER / "trials").iterdir()
    assert verdicts.recall(stored(path)["subject"]) == (True, None)


def test_a_tuning_file_names_the_same_problems(monkeypatch):
    monkeypatch.setenv("HAL_CUDA_TUNING", str(FOLDER / "tuning.json"))
    assert _tuning.load(H100) == {
        problem_key(Gemm(torch.float16, None, 2, 32, 32, 32)): Tile(32, 16, 16, 2, 2),
        problem_key(Gemm(torch.bfloat16, "w8a8", 128, 1536, 2048, 64)): Tile(64, 128, 128, 4, 3),
        problem_key(Attention(torch.float16, 24, True, 2)): Tile(32, 128, 16, 2, 2),
    }
