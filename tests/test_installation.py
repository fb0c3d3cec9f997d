"""What a new user does first."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
FIT = """
import importlib.resources, pymc as pm, leapjet as lj
assert "site-packages" in lj.__file__
assert importlib.resources.files(lj).joinpath("py.typed").is_file()
with pm.Model():
    pm.Normal("x", 3)
    assert abs(lj.sample(random_seed=1).posterior["x"].mean() - 3) < 0.15
"""


def test_the_demo_prints_a_summary_and_saves_a_plot(tmp_path):
    printed = subprocess.check_output(
        [sys.executable, ROOT / "examples/demo.py", tmp_path], text=True
    )
    assert "sampling:" in printed
    assert "effect[Choate]" in printed
    assert (tmp_path / "schools.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.exhaustive
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_a_fit(source, tmp_path):
    uv = shutil.which("uv", path=ROOT / ".tools/bin") or "uv"

    def run(*command):
        subprocess.run(command, check=True, cwd=tmp_path)

    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(uv, "build", "--wheel", "--python", sys.executable, "--out-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    run(uv, "venv", "--python", sys.executable, "empty")
    run(uv, "pip", "install", "--python", "empty/bin/python", requirement)
    assert subprocess.run(["empty/bin/python", "-c", FIT], cwd=tmp_path).returncode == 0
