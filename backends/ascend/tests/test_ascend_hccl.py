"""Expert parallelism through HCCL's dispatch and combine."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import hal
from hal_backends.ascend import _hccl
from hal_backends.ascend._hccl_settings import buffer_size, settings_problem


def layer(ranks, max_tokens, experts=256, hidden=7168):
    spec = hal.ExpertsSpec(experts, 8, hidden, 2048, "bfloat16")
    return hal.MoESpec(hal.RouterSpec(experts, 8), spec, ep_size=ranks, max_tokens=max_tokens)


@pytest.fixture(autouse=True)
def default_settings(monkeypatch):
    for name in ("HCCL_BUFFSIZE", "HCCL_INTRA_PCIE_ENABLE", "HCCL_INTRA_ROCE_ENABLE", "HAL_ASCEND_HCCL"):
        monkeypatch.delenv(name, raising=False)


def test_the_buffer_follows_the_manuals_formulas():
    layers = [layer(16, 64), layer(16, 256), layer(8, 256, 128, 2048)]
    assert [buffer_size("a2", each) for each in layers] == [228, 900, 132]
    assert [buffer_size("a3", each) for each in layers] == [480, 1919, 306]


def test_a_small_buffer_is_named_with_the_size_to_set(monkeypatch):
    assert settings_problem("a2", layer(16, 32)) is None
    assert "HCCL_BUFFSIZE is 200; set it to 228 or more" in settings_problem("a2", layer(16, 64))
    for size, is_enough in [("228", True), ("227", False), ("1GB", False)]:
        monkeypatch.setenv("HCCL_BUFFSIZE", size)
        assert (settings_problem("a2", layer(16, 64)) is None) == is_enough


def test_a2s_hierarchy_has_its_own_buffer_and_rank_counts(monkeypatch):
    monkeypatch.setenv("HCCL_INTRA_PCIE_ENABLE", "1")
    monkeypatch.setenv("HCCL_INTRA_ROCE_ENABLE", "0")
    assert buffer_size("a2", layer(16, 64)) == 238  # 260 * 64 * (14336 + 128) bytes, and 8 MiB
    assert "takes 16, 32 or 64 ranks, not 8" in settings_problem("a2", layer(8, 4))
    assert settings_problem("a3", layer(8, 4)) is None


def test_each_chip_takes_its_own_rank_counts():
    targets = {chip: known.target for chip, known in hal.known_capabilities("ascend").items()}
    for ranks, chips in [(8, {"a2", "a3"}), (12, {"a3"})]:
        assert {chip for chip, target in targets.items() if _hccl.fits(target, layer(ranks, 4, 96))} == chips


@pytest.mark.slow
def test_two_ranks_exchange_tokens_over_hccl_or_say_why_not(tmp_path):
    script = [sys.executable, Path(__file__).with_name("hccl_ranks.py")]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    ranks = [subprocess.Popen([*script, rank, tmp_path / "store"], stdout=subprocess.PIPE, env=env) for rank in "01"]
    try:
        reports = [json.loads(rank.communicate(timeout=400)[0].splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    sorted_again = {"w8a8", "experts out of order"}
    over_hccl = sorted_again | {"float", "unsmoothed w8a8", "another bound", "a3", "wide limits", "portable experts"}
    warned = {"changed signature", "zeros", "small buffer on one rank"}
    for report in reports:
        assert len(report) == 15
        assert {case: found["wrong"] for case, found in report.items() if found["wrong"]} == {}
        assert {case for case, found in report.items() if found["dispatches"]} == over_hccl
        assert {case for case in over_hccl if report[case]["sorts"]} == sorted_again
        assert {case for case, found in report.items() if found["warnings"]} == warned
        assert "HCCL_BUFFSIZE is 4; set it to 5" in report["small buffer on one rank"]["warnings"][0]
        communicators = {case: report[case]["communicator"] for case in over_hccl}
        assert communicators == dict.fromkeys(over_hccl, 1) | {"another bound": 2}
