"""A stranger's first minutes: a wheel with one backend, in a new environment outside the checkout."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests import gate

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    unwanted = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "artifacts", "build", "index.html", "logs")
    source, python = shutil.copytree(ROOT, folder / "source", ignore=unwanted), folder / "env" / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, source], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
    (wheel,) = folder.glob("*.whl")
    options = ["--no-compile", "--constraint", ROOT / "constraints.txt"]
    subprocess.run([*pip, "--python", python, "install", *options, f"{wheel}[onnx]"], check=True)
    yield python
    # This only frees the disk. After a short run, the workers' server may still be importing, and writing bytecode.
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="module")
def project(tmp_path_factory, python):
    folder = tmp_path_factory.mktemp("my projèct")
    assert "Wrote models.toml" in gate.run(folder, command=("exportgate", "init"), python=python).output
    outcome = gate.run(folder, timed=True, python=python)
    assert (outcome.code, outcome.statuses()) == (0, {"llama-mini/onnx": "passed"}), outcome.output
    return folder


def test_init_overwrites_nothing(project, python):
    (project / ".github/workflows/exportgate.yml").write_text("mine")
    assert "Wrote" not in gate.run(project, command=("exportgate", "init"), python=python).output
    assert (project / ".github/workflows/exportgate.yml").read_text() == "mine"


def test_another_backend_names_its_extra(project, python):
    outcome = gate.run(project, "--target=openvino", python=python)
    assert (outcome.code, "'openvino<2028,>=2026.5'" in outcome.output) == (1, True)


def test_gc_keeps_all_that_the_last_run_used(project, python):
    assert "Removed 0 of" in gate.run(project, command=("exportgate", "gc"), python=python).output


def test_the_manuals_few_lines_serve_the_artifact_with_only_its_runtime(project, python):
    script = re.search(r"# serve.py\n(.*?)```", (ROOT / "docs" / "deploying.md").read_text(), re.DOTALL)[1]
    script += "\nimport sys\nassert not {'torch', 'transformers', 'exportgate'} & set(sys.modules)\nassert len(ids) > 9"
    subprocess.run([python, "-c", script], cwd=project, check=True)


@pytest.mark.exports
def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(file.parent.relative_to(ROOT).parts) for file in ROOT.glob("exportgate/**/__init__.py")}
    assert found <= set(listed)
