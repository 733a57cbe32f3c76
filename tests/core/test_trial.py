import json
import multiprocessing
import os
import resource
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch

import hal
from hal.runtime.trial import child, verdicts
from hal.runtime.trial.blame import is_the_environments
from hal.runtime.trial.plan import plan

pytestmark = pytest.mark.slow

PLUGIN = """
class Right(LinearKernel):
    def __call__(self, x):
        print("SDKs are talkative")
        return x @ self.tensors["weight"].T

class WrongPastSwitch(Right):
    def __call__(self, x):
        return super().__call__(x).flip(0) if len(x) > 40 else super().__call__(x)

class WrongInGraphs(Right):
    def __call__(self, x):
        return super().__call__(x) * (not is_capturing())

class Raises(Right):
    def __call__(self, x):
        raise TypeError("no such keyword")

class Aborts(Right):
    def __call__(self, x):
        os.write(2, b"fatal: bad dtype")
        os.abort()

class Hangs(Right):
    def __call__(self, x):
        __import__("time").sleep(100)

class Acme(Plugin):
    interface = 1
    priority = None
    def probe(self, device):
        return Target(device="cpu", chip="A1", sdk=os.environ.get("ACME_SDK", "1.0"))
    def kernels(self, target):
        limits, names = {"dtype": one_of("float32")}, os.environ["ACME_KERNELS"].split()
        return [globals()[name].declare(name, limits, switches=[40], graph="any") for name in names]
"""
SPEC = hal.LinearSpec(8, 4, "float32")


@pytest.fixture
def acme(install_plugin, monkeypatch, tmp_path):
    install_plugin("acme", PLUGIN)
    monkeypatch.setenv("HAL_TRIAL", "1")
    monkeypatch.setenv("HAL_CACHE_DIR", str(tmp_path / "cache"))

    def with_kernels(names):
        monkeypatch.setenv("ACME_KERNELS", names)
        return hal.get_backend("acme")

    return with_kernels


def build(backend):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hal.FallbackWarning)
        return backend.build(SPEC, weight=torch.ones(4, 8))


def test_each_failure_moves_to_the_next_kernel_and_is_remembered(acme, monkeypatch, tmp_path):
    backend = acme("WrongPastSwitch WrongInGraphs Raises Aborts Right")
    before = backend.supports(SPEC)
    assert (before.kernel, before.verified) == ("WrongPastSwitch", False)
    assert not (tmp_path / "cache").exists()

    support = build(backend).support
    assert (support.kernel, support.verified) == ("Right", True)
    causes = ["at 41 tokens", "(replayed)", "TypeError: no such keyword", "(Aborted): fatal: bad dtype"]
    assert all(cause in reason for cause, reason in zip(causes, support.reasons, strict=True))

    verdicts._in_memory.clear()
    assert backend.supports(SPEC) == support
    assert not backend.supports(SPEC.replace(in_features=9)).verified
    monkeypatch.setenv("ACME_SDK", "2.0")
    assert not hal.get_backend("acme").supports(SPEC).verified


def test_a_damaged_or_unwritable_cache_only_costs_a_trial(acme, tmp_path):
    backend = acme("Right")
    build(backend)
    (record,) = (tmp_path / "cache" / "trials").iterdir()
    whole = record.read_bytes()
    for damage in (whole[:40], b"\xff\xfe", b"[]", json.dumps(json.loads(whole) | {"format_version": 2}).encode()):
        record.write_bytes(damage)
        verdicts._in_memory.clear()
        assert not backend.supports(SPEC).verified
        assert build(backend).support.verified
        assert record.read_bytes() == whole

    record.unlink()
    record.parent.rmdir()
    record.parent.write_text("a file where the folder should be")
    verdicts._in_memory.clear()
    assert build(backend).support.verified


def test_ranks_that_write_at_once_leave_one_whole_record(acme, tmp_path):
    about, ranks = {"spec": "x" * 100_000}, []
    for _ in range(4):
        if (pid := os.fork()) == 0:
            whole = True
            for _ in range(20):
                verdicts.remember(about, verdicts.Verdict(passed=True), on_disk=True)
                verdicts._in_memory.clear()
                whole &= verdicts.recall(about) is not None
            os._exit(not whole)
        ranks.append(pid)
    assert [os.waitpid(pid, 0)[1] for pid in ranks] == [0] * 4
    assert len(list((tmp_path / "cache" / "trials").iterdir())) == 1


def test_a_hang_falls_back_and_is_not_held_against_the_kernel_later(acme, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("HAL_TRIAL_TIMEOUT", "1")
    monkeypatch.setattr("hal.runtime.trial._SILENT_SECONDS", 0)
    support = build(acme("Hangs")).support
    assert support.kernel == "portable" and "no answer in 1 s" in support.reasons[0]
    assert "checking acme linear kernel Hangs against the reference" in caplog.text
    assert not (tmp_path / "cache").exists()


def test_a_real_layer_is_narrowed_but_keeps_its_experts_and_alignment():
    claims = next(claims for claims in hal.get_backend("reference").capabilities.kernels if claims.op == "experts")
    small, calls = plan(claims, hal.ExpertsSpec(128, 8, 2880, 768, "bfloat16", max_tokens=4))
    assert (small.num_experts, small.hidden_size, small.intermediate_size) == (128, 320, 256)
    assert max(tokens for tokens, *_ in calls) == 4


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Failed to find C compiler. Please specify via CC environment variable."),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate(handle)"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        RuntimeError("CUDA-capable device(s) is/are busy or unavailable"),
        torch.OutOfMemoryError("tried 2 GiB") if hasattr(torch, "OutOfMemoryError") else MemoryError(),
        subprocess.CalledProcessError(1, "gcc"),
        ImportError("libcuda.so.1"),
    ],
    ids=lambda error: str(error)[:24],
)
def test_a_fault_of_the_machine_is_told_from_the_kernels_even_when_wrapped(error):
    wrapped = RuntimeError("compilation failed")
    assert not is_the_environments(wrapped)
    wrapped.__cause__ = error
    assert is_the_environments(wrapped)


@pytest.mark.parametrize("value", ["10m", "-1", "0", "nan"])
def test_a_bad_timeout_is_named(acme, monkeypatch, value):
    monkeypatch.setenv("HAL_TRIAL_TIMEOUT", value)
    with pytest.raises(hal.InvalidInput, match="HAL_TRIAL_TIMEOUT"):
        build(acme("Right"))


def test_a_changed_native_library_gets_a_new_trial(acme, monkeypatch):
    backend = acme("Right")
    offer = backend._offers["linear", "Right"]
    library = Path(sys.modules[offer.kernel.__module__].__file__).with_name("libacme.so.1")

    def subject_with(code):
        library.write_bytes(code)
        verdicts._source_digest.cache_clear()
        verdicts._file_digest.cache_clear()
        return verdicts.subject(backend.capabilities, offer, SPEC)

    assert subject_with(b"old") == subject_with(b"old") != subject_with(b"new")


def test_a_trial_holds_in_a_crowded_forked_process_in_any_folder(acme, monkeypatch, tmp_path):
    """The fork is made while another thread is in a trial, and its start-up prints."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("print('a banner')")
    (tmp_path / "json.py").write_text("raise SystemExit('the working folder was imported')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.setenv("HAL_TRIAL_TIMEOUT", "inf")
    monkeypatch.syspath_prepend("")
    monkeypatch.chdir(tmp_path)
    backend = acme("Right")

    def crowded_build():
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        for _ in range(1100):
            os.open(os.devnull, os.O_RDONLY)
        os._exit(not backend.build(SPEC, weight=weight).support.native)

    weight, worker = torch.ones(4, 8), multiprocessing.get_context("fork").Process(target=crowded_build)
    with child._pairs.setdefault(os.getpid(), child._Pair()).lock:
        starter = threading.Thread(target=worker.start)
        starter.start()
        starter.join()
    worker.join(120)
    worker.kill()
    assert worker.exitcode == 0


def test_a_rank_waits_for_anothers_trial_and_takes_its_verdict(acme):
    backend = acme("Raises")
    subject = verdicts.subject(backend.capabilities, backend._offers["linear", "Raises"], SPEC)
    weight = torch.ones(4, 8)
    rank = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(not backend.build(SPEC, weight=weight).support.native)
    )
    with verdicts.one_at_a_time(subject):
        rank.start()
        rank.join(0.3)
        verdicts.remember(subject, verdicts.Verdict(passed=True), on_disk=True)
    rank.join(120)
    assert rank.exitcode == 0
