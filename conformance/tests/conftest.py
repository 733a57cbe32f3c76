import pytest

import hal_conformance
from hal_conformance import _processes

# Each worker that captures a graph would import this by itself, for seconds.
_processes._PRELOADED.append("torch._dynamo")
# And each test's oracle this, for a fifth of the test's time.
_processes._PRELOADED.append("hal_backends.cpu.reference")


@pytest.fixture
def run_specimen(monkeypatch, request):
    """Runs the suite on the specimen backend, found through its entry point as any other is."""
    folder = str(request.path.parent)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", folder)

    def run(cases, settings=None, **options):
        return hal_conformance.run("specimen", emulate=settings or True, cases=cases, **options)

    return run
