"""The built-in samples: how they are read, shipped, and counted in the keys of what is made from them."""

import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from exportgate.samples.sample_file import SampleFile

ROOT = Path(__file__).parent.parent
DATA = ROOT / "exportgate" / "samples" / "data"
# Run in a copy of the source, since digests are cached for the life of a process.
PRINT_KEYS = """
import json
from pathlib import Path
from exportgate.core.digests import code_digest
from exportgate.run.verdict_key import _our_code

keys = {
    "quantised": code_digest(Path("exportgate/make/quantising/recipes.py")),
    "facts": code_digest(Path("exportgate/tasks/__init__.py")),
    "verdict": _our_code(),
}
print(json.dumps(keys))
"""


def test_a_value_of_another_type_is_refused():
    file = SampleFile("task_texts")
    assert file.read("questions", tuple[tuple[int, str], ...])[1] == (0, "What closes the harbour?")
    with pytest.raises(TypeError, match="expected"):
        file.read("questions", tuple[str, ...])


def test_all_data_has_a_module_of_its_name():
    """Other data would be in no code digest."""
    entries = [entry for entry in DATA.iterdir() if not entry.name.startswith(".")]
    assert {entry.suffix for entry in entries} == {".toml", ""}
    assert {entry.stem for entry in entries} <= {module.stem for module in DATA.parent.glob("*.py")}


def test_the_wheel_has_all_the_data():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    shipped = {
        file for pattern in settings["package-data"]["exportgate"] for file in ROOT.glob(f"exportgate/{pattern}")
    }
    assert {file for file in DATA.rglob("[!.]*") if file.is_file()} <= shipped


@pytest.mark.exports
def test_a_change_of_samples_changes_the_keys_of_what_is_made_from_them(tmp_path):
    for name, place in (("exportgate", ""), ("exporters", "exporters"), ("suites", "suites")):
        shutil.copytree(ROOT / name, tmp_path / "exportgate" / place)

    def keys():
        return json.loads(subprocess.check_output([sys.executable, "-c", PRINT_KEYS], cwd=tmp_path))

    changes = {
        "calibration_texts.toml": {"quantised", "verdict"},
        "recordings/01.flac": {"quantised", "facts", "verdict"},
    }
    before = keys()
    for name, expected in changes.items():
        with (tmp_path / "exportgate" / "samples" / "data" / name).open("ab") as file:
            file.write(b"\n")
        after = keys()
        assert {key for key in after if after[key] != before[key]} == expected, name
        before = after
