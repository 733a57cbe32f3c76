"""Tensor and expert parallelism with real processes, against the single-process reference."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import hal
from hal.testing import sample_weights

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


@pytest.mark.slow
@pytest.mark.parametrize("world", [2, 4])
def test_ranks_agree_with_one_process_and_fail_together(world, tmp_path):
    script = [sys.executable, Path(__file__).with_name("ranks.py")]
    ranks = [
        subprocess.Popen(
            [*script, str(rank), str(world), tmp_path / "store"], stdout=subprocess.PIPE, env=os.environ | LOOPBACK
        )
        for rank in range(world)
    ]
    try:
        reports = [json.loads(rank.communicate(timeout=400)[0].splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()

    for rank, report in enumerate(reports):
        assert len(report["errors"]) > 100
        for case, error in report["errors"].items():
            # A tensor-parallel rank quantises its own slice of the inner activation, so it rounds differently.
            allowed = 1e-5 if not case.startswith("w8a8") else 2e-3 if "tp=1" in case else 3e-2
            assert error < allowed, f"rank {rank}: {case}"
        assert "disagree on the spec: router.scale is 1.0 on rank" in report["spec"]
        assert "missing w2" in report["weights"]
        assert "puts expert 0 on 2 ranks" in report["map"]
        first = "CollectiveError" if rank else "InvalidInput"
        assert report["out of step"] == [[first, "CollectiveError", "CollectiveError"]] * 2
    assert all("a rank has died" in report["death"] for report in reports[:-1])


def test_groups_must_be_real_and_match_the_spec():
    backend = hal.get_backend("reference")
    spec = hal.MoESpec(hal.RouterSpec(2, 1), hal.ExpertsSpec(2, 1, 4, 4, "float32"))
    with pytest.raises(hal.InvalidInput, match="tp_group is int"):
        backend.build(spec, **sample_weights(spec), tp_group=-100)
    with pytest.raises(hal.InvalidInput, match="ep_group is missing; the spec's ep_size is 2"):
        backend.build(spec.replace(ep_size=2), **sample_weights(spec))
