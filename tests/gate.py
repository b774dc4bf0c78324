"""Runs the real command in a process of its own, and reads its report."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

# tests/warm.py, while the tests run. A run with an environment of its own starts cold.
WARM = []
# Whether the test that is running lacks the mark `exports`. tests/conftest.py sets it.
in_fast_test = False
# `make test-all` adds the cases that cost a trace of their own, for which CI has no time.
ALL = bool(os.environ.get("EXPORTGATE_TEST_ALL"))


@dataclass(frozen=True)
class Outcome:
    code: int
    output: str
    cells: dict

    def check(self, cell, name):
        return next(check for check in self.cells[cell]["checks"] if f"::{name}[" in check["id"])

    def failed(self, cell):
        return {name_of(check) for check in self.cells[cell]["checks"] if check["status"] == "failed"}

    def statuses(self):
        return {name: cell["status"] for name, cell in self.cells.items()}


def name_of(check):
    return check["id"].partition("[")[0].rpartition("::")[2]


def run(folder, *arguments, command=("pytest",), environment=None, timed=False, python=sys.executable):
    """Unless it is `timed`, the latency suite is left out, since it takes as long as all the others."""
    if in_fast_test:
        raise RuntimeError("A fast test may not start a run. Mark this one with @pytest.mark.exports.")
    if not timed and command in (("pytest",), ("exportgate", "run")) and "-m" not in arguments:
        arguments = (*arguments, "-m", "not latency")
    report = Path(folder, "reports", "report.json")
    report.unlink(missing_ok=True)
    # The terminal is so wide that no message is wrapped.
    words, variables = (
        [*command, *map(str, arguments)],
        {"COLUMNS": "600", "GITHUB_STEP_SUMMARY": "", **(environment or {})},
    )
    with tempfile.NamedTemporaryFile("w+", errors="replace") as output:
        if WARM and environment is None and python == sys.executable:
            print(
                json.dumps([str(folder), words[0], words[1:], variables, output.name]), file=WARM[0].stdin, flush=True
            )
            code = int(WARM[0].stdout.readline())
        else:
            streams = {"stdout": output, "stderr": output}
            code = subprocess.call([python, "-m", *words], cwd=folder, env=os.environ | variables, **streams)
        text = Path(output.name).read_text(errors="replace")
    cells = json.loads(report.read_bytes())["cells"] if report.exists() else []
    return Outcome(code, text, {f"{cell['model']}/{cell['target']}": cell for cell in cells})


def write_matrix(folder, text):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "models.toml").write_text("[exportgate]\n" + text, encoding="utf-8")
    return folder


def use_backends(folder, module):
    """A conftest.py that registers the targets of one of the tests' own modules."""
    Path(folder, "conftest.py").write_text(
        f"import sys\nsys.path.insert(0, {str(Path(__file__).parent.parent)!r})\n"
        f"from {module} import pytest_exportgate_targets\n"
    )
