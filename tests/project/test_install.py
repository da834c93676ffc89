"""The demo runs from an installed package, outside the checkout, with neither torch nor JAX."""

import os
import subprocess
import sys
import venv

import pytest

from tests.support import ROOT


def wheel(folder):
    build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT]
    subprocess.run(build, check=True)
    (built,) = folder.glob("*.whl")
    return built


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this copy of the source is no git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.libraries
@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.full)])
def test_demo_runs_after_installing(source, tmp_path):
    venv.create(tmp_path / "env")
    programs = tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin")
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "env"]
    subprocess.run([*pip, "install", "-q", "--no-compile", source(tmp_path)], check=True)
    lines = subprocess.check_output([programs / "onnx-aa", "demo"], cwd=tmp_path, text=True)
    assert [line.split()[0] for line in lines.splitlines() if "198 of 200" in line] == ["numpy"]
