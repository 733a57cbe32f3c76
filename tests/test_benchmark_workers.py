"""A benchmark's contender that fails says why, and costs only its own row."""

import runpy
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
workers = runpy.run_path(str(BENCHMARKS / "workers.py"))
Worker, Failed = workers["Worker"], workers["Failed"]

CONTENDER = """
import os, resource, signal
from workers import Failed, serve

def act(what):
    print("a library's log line")
    if what == "crash":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.kill(os.getpid(), signal.SIGILL)
    if what == "refuse":
        raise Failed("needs AVX-512")
    if what == "import":
        import no_such_peer
    return what

serve(lambda first: (act(first), act))
"""
CAUSES = {"crash": "killed by SIGILL", "refuse": "needs AVX-512", "import": "No module named 'no_such_peer'"}


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(BENCHMARKS))
    (tmp_path / "contender.py").write_text(CONTENDER)
    return tmp_path / "contender.py"


@pytest.mark.parametrize("what", CAUSES)
def test_a_contender_that_cannot_start_gives_the_cause_each_time(script, what):
    with Worker(sys.executable, script, first=what) as worker:
        worker.wait_until_ready()
        for _ in range(2):
            with pytest.raises(Failed, match=CAUSES[what]):
                worker.ask(what="work")


def test_a_contender_outlives_an_error_but_not_a_crash(script):
    with Worker(sys.executable, script, first="1.0") as worker:
        worker.wait_until_ready()
        assert worker.version == "1.0"
        with pytest.raises(Failed, match=CAUSES["refuse"]):
            worker.ask(what="refuse")
        assert worker.ask(what="work") == "work"
        for what in ("crash", "work"):
            with pytest.raises(Failed, match=CAUSES["crash"]):
                worker.ask(what=what)
