"""The manual: the guides' commands do what the guides say, and every link leads somewhere.

`make test` narrows each run to a few checks, and puts miniatures in place of the two decoders. `make test-all` runs the
commands as they stand. In both, a stand-in takes the place of llama-server.
"""

import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from exportgate.miniatures.miniature import write_miniature
from tests import gate
from tests.catalogue.handler import listening
from tests.catalogue.server import Api, Deployment

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A folder with a hub id's name is taken for that model.
MINIATURES = {"distilbert/distilgpt2": "gpt2", SMOLLM2: "llama"}
FEW_CHECKS = "test_signature or test_edges or test_no_score_drop or test_greedy_choice"
# `make test` has done the first, and the others need a GPU.
NOT_RUN = ("exportgate setup ", "make gpu", "pytest --gpu")
GUIDES_URL = "http://127.0.0.1:8080/v1"


def steps_of(guide):
    """Yield each command of a guide with its exit code, and each file that the reader writes with its text."""
    for language, text in BLOCK.findall((ROOT / "docs" / "guides" / guide).read_text()):
        if language in ("toml", "python"):
            yield "write", text.partition("\n")[0].removeprefix("# "), text
        elif language == "sh":
            for line in text.splitlines():
                if not line.startswith(NOT_RUN):
                    yield "run", shlex.split(line, comments=True), int(line.endswith("# exits 1"))


def follow(guide, folder, steps=None):
    """Follow a guide in a folder, or so many of its steps, and return all that its commands print."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    printed = []
    url = GUIDES_URL
    with ExitStack() as servers:
        for kind, what, expected in list(steps_of(guide))[:steps]:
            if kind == "write":
                (folder / what).write_text(expected)
            elif what[0] == "llama-server":
                url = servers.enter_context(stand_in_server(what, folder)).url
            else:
                code, output = run([word.replace(GUIDES_URL, url) for word in what], folder)
                assert code == expected, f"{shlex.join(what)}\n{output}"
                printed.append(output)
    return "\n".join(printed)


def stand_in_server(words, folder):
    checkpoint = Path(snapshot_download(SMOLLM2, local_files_only=True)) if gate.ALL else folder / SMOLLM2
    penalty = float(words[words.index("--repeat-penalty") + 1])
    return listening(Api(checkpoint, Deployment(repeat_penalty=penalty)))


def run(words, folder):
    program, *arguments = words
    if program not in ("exportgate", "pytest"):
        command = [sys.executable, *arguments] if program == "python" else words
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        return result.returncode, result.stdout + result.stderr
    if not gate.ALL and (program == "pytest" or arguments[0] == "run"):
        arguments += ["-k", FEW_CHECKS]
    outcome = gate.run(folder, *arguments, command=(program,), timed=True)
    return outcome.code, outcome.output


def test_export_and_ship(tmp_path):
    printed = follow("ship.md", tmp_path)
    assert all(words in printed for words in ("Passed: 3 artifacts passed.", "(2, 384)"))


def test_check_someone_elses_export(tmp_path):
    if not gate.ALL:
        for name, model_type in MINIATURES.items():
            (tmp_path / name).mkdir(parents=True)
            write_miniature(model_type, None, tmp_path / name)
    printed = follow("check.md", tmp_path)
    said = ("One prompt agrees: True", "takes attention_mask and no position_ids", "right padding only", "Sampling: ")
    assert [words for words in said if words not in printed] == []


def test_gate_retrains(tmp_path):
    # The last step only repeats the first.
    assert "Recall of 'shipping' fell from 39 to 0 of 39" in follow("retrains.md", tmp_path, steps=-1)


def test_see_what_a_gpu_would_run(tmp_path):
    shutil.copy(ROOT / "models.toml", tmp_path)
    assert re.search(r"gemma4-mini +tensorrt-fp16", follow("gpu.md", tmp_path))


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", BLOCK.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.is_file() or (anchor and anchor not in anchors_in(target)):
            broken.append(link)
    assert broken == []


def test_nothing_says_to_install_the_project_by_its_name():
    """It is not on PyPI, so that name could fetch a stranger's package."""
    sources = [file for folder in ("exportgate", "exporters", "suites") for file in (ROOT / folder).rglob("*.py")]
    assert [file for file in (*PAGES, *sources) if re.search(r"pip install \W?exportgate", file.read_text())] == []
