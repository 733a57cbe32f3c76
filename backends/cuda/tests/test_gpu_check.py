"""`make gpu-check`, with interpreted kernels, a made-up clock and toy tasks."""

import importlib
import os
import time
from functools import partial
from pathlib import Path

import pytest

import hal
from hal.ops.sample import Step
from hal.runtime.bench.case import Options, layer_specs
from hal_backends.cuda._interpreter import InterpretedGpu


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    return importlib.import_module


@pytest.fixture
def journal(script, tmp_path):
    return partial(script("gpu_journal").Journal, tmp_path, stamp="first", start_method="fork")


def outcomes(journal):
    return {record["name"]: record.get("problem", "passed").strip().splitlines()[-1] for record in journal.records()}


def test_one_error_loses_one_result(journal):
    tasks = {
        "raises": lambda: 1 / 0,
        "crashes": lambda: os._exit(9),
        "hangs": lambda: time.sleep(600),
        "is wrong": lambda: {"problem": "2 rows differ"},
        "works": dict,
    }
    journal = journal(task_seconds=2)
    assert journal.run(tasks.items, 2, time.time() + 120)
    assert outcomes(journal) == {
        "raises": "ZeroDivisionError: division by zero",
        "crashes": "its process ended with exit status 9",
        "hangs": "its process ended with no result in 2 s",
        "is wrong": "2 rows differ",
        "works": "passed",
    }


def test_a_run_goes_on_where_the_last_one_stopped(journal):
    tasks = {"first": lambda: {"run": 1}, "fails": lambda: {"problem": "wrong"}, "slow": lambda: time.sleep(600)}
    assert not journal().run(tasks.items, 1, time.time() + 3)
    assert outcomes(journal()) == {"first": "passed", "fails": "wrong"}
    tasks = dict.fromkeys(tasks, lambda: {"run": 2})
    for stamp, runs in ("first", [1, 2, 2]), ("other kernels", [2, 2, 2]):
        assert journal(stamp=stamp).run(tasks.items, 1, time.time() + 120)
        assert [record["run"] for record in journal().records()] == runs


def test_parts_share_the_tasks_out(journal):
    tasks, counts = dict.fromkeys(map(str, range(12)), dict), []
    for part in 1, 2:
        assert journal(part=(part, 2)).run(tasks.items, 1, time.time() + 120)
        counts.append(len(journal().records()))
    assert 0 < counts[0] < counts[1] == 12
    assert set(outcomes(journal(only=("1?", "3")))) == {"10", "11", "3"}


def test_a_worker_that_cannot_start_leaves_the_run_unfinished(journal):
    assert not journal().run(lambda: os._exit(1), 1, time.time() + 120)


def test_the_real_cases_are_native_and_distinct(script, interpreted):
    cases = script("gpu_cases").real_cases()
    assert len({case.name for case in cases}) == len(cases)
    assert [case.name for case in cases if not interpreted.supports(case.spec)] == []


def tiny_cases(script, *ops):
    case = script("gpu_cases").Case
    steps = {"attention": (Step(1, 2, 19), Step(5))}
    return [case("", layer_specs(op, Options(model="tiny"))[0], steps.get(op, (Step(2),))) for op in ops]


def test_the_check_sees_one_wrong_row(script, interpreted, monkeypatch):
    gpu, (case,) = script("gpu"), tiny_cases(script, "attention")
    assert "problem" not in gpu.check(interpreted, case)
    kernel = interpreted._offers["attention", "triton"].kernel
    attend = kernel.__call__

    def wrong(*args, **options):
        out = attend(*args, **options)
        out[1] *= 1.2
        return out

    monkeypatch.setattr(kernel, "__call__", wrong)
    assert gpu.check(interpreted, case)["problem"].startswith("1 of 7 rows differ")


@pytest.fixture
def race(script, interpreted, monkeypatch):
    def waits_for_device(call):
        try:
            with hal.vendor.Tape():
                call()
        except hal.CaptureError:
            return True
        return False

    monkeypatch.setattr(script("gpu"), "waits_for_device", waits_for_device)
    monkeypatch.setattr(InterpretedGpu, "stopwatch", lambda gpu: lambda call: 1e-6)
    return script("gpu").Race(interpreted, copied_bytes=64, side=8, rounds=1)


@pytest.mark.slow
def test_the_race(script, race, monkeypatch, capsys):
    pytest.importorskip("transformers")
    gpu = script("gpu")
    monkeypatch.setitem(gpu.gpu_peers.OTHERS["experts"], "zeros", lambda *_: lambda x, *_: x * 0)
    experts, mixed = map(race.run, tiny_cases(script, "experts", "attention"))
    assert (experts["problem"], set(experts["failed"])) == ("disagrees with zeros", {"vLLM"})
    assert {"torch._grouped_mm", "transformers grouped_mm", "torch loop"} <= set(experts["us"])
    assert "torch loop" in experts["eager"] and "torch._grouped_mm" not in experts["eager"]
    assert mixed["floor_us"] and set(mixed["us"]) == {"hal"}
    gpu.show([experts | {"name": "experts"}, {"name": "crashed", "problem": "exit status 9"}])
    assert "disagrees with zeros" in capsys.readouterr().out
    assert gpu.Row(70, 0.8, {"hal": 100, "torch": 90}, from_torch=["torch"]).misses() == [
        "under 80%",
        "slower than torch",
    ]


@pytest.mark.extended
def test_every_op_can_be_checked_and_timed(script, race, interpreted):
    ops = {case.spec.op for case in script("gpu_cases").real_cases()} - {"latent_qkv"}
    for case in tiny_cases(script, *sorted(ops)):
        assert "problem" not in script("gpu").check(interpreted, case) | race.run(case), case.name


@pytest.mark.extended
def test_conformance_is_kept_case_by_case(script, journal):
    journal = journal(start_method="spawn")
    tasks = partial(script("gpu_check").conformance, emulate=True, effort="light", cases=["cublas"])
    assert journal.run(tasks, 2, time.time() + 600)
    assert {record["result"]["status"] for record in journal.records()} == {"passed"}
