"""Installs of the package, used from outside the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
USE = """
import json, warnings, torch, hal
warnings.simplefilter("ignore", hal.FallbackWarning)
op = hal.get_backend("cpu").build(hal.LinearSpec(3, 1, "bfloat16"), weight=torch.ones(1, 3).bfloat16())
out = op(torch.ones(1, 3).bfloat16()).item()
print(json.dumps([hal.__file__, op.support.native, out, [status.problem or "" for status in hal.list_backends()]]))
"""


def run(*command, cwd, **variables):
    done = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(requirement, folder, **variables):
    """Into a new environment that borrows this one's dependencies, but not its editable hal."""
    venv.create(folder / "env")
    python = folder / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement, cwd=folder, **variables)
    next(folder.glob("env/lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    location, native, out, problems = json.loads(run(python, "-c", USE, cwd=folder))
    assert Path(location).is_relative_to(folder) and out == 3
    assert not any("failed to" in problem for problem in problems)
    return native


def test_a_wheel_built_from_the_source_distribution_has_native_kernels(tmp_path):
    one_build = "-Ccmake.define.HAL_ISAS=plain"  # `make setup` has compiled the others from the same sources
    run(sys.executable, "-m", "build", one_build, "--outdir", tmp_path, ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("hal_ops-*-py3-none-*.whl")
    assert install(wheel, tmp_path)
    run(tmp_path / "env/bin/hal", "conform", "--backend", "cpu", "--op", "norm", cwd=tmp_path)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_a_git_url_installs_without_a_compiler(tmp_path):
    assert not install(f"git+{ROOT.as_uri()}", tmp_path, CC="/nonexistent", CXX="/nonexistent")
    report = run(tmp_path / "env/bin/hal", "info", "--backend", "cpu", cwd=tmp_path, COLUMNS="400")
    assert "portable" in report and "compiler" in report
