import sys

import pytest

import hal
import hal.cli


@pytest.fixture(scope="session")
def cpu():
    return hal.get_backend("cpu")


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """A folder that no test changes, and transformers' model of it."""
    from hal.models.testing import random_checkpoint

    folder = tmp_path_factory.mktemp("hybrid")
    return folder, random_checkpoint("qwen3_5_moe", folder)


@pytest.fixture
def run(monkeypatch, capsys):
    """The `hal` command in this process: its exit status, output and error output."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["hal", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            hal.cli.main()
        return stop.value.code, *capsys.readouterr()

    return run
