"""Collection, selection and exit codes, through pytest itself."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from exportgate.runtimes import cuda
from tests import gate

ROOT = Path(__file__).parent.parent
MATRIX = """
targets = ["onnx", "onnx-cuda"]
[models.llama]
miniature = "llama"
[models.big]
source = "nobody/nothing"
large = true
"""
PROMPT = "suites/test_logits.py::test_prompt[llama/onnx]"
no_gpu = pytest.mark.skipif(cuda.driver_obstacle() is None, reason="tests what happens without a GPU")


def collected(folder, *arguments, **options):
    outcome = gate.run(folder, "--collect-only", "-q", *arguments, **options)
    assert outcome.code == 0, outcome.output
    return [line for line in outcome.output.splitlines() if "::" in line]


@pytest.fixture
def project(tmp_path):
    return gate.write_matrix(tmp_path, MATRIX)


def test_ids_are_the_same_however_the_matrix_is_reached(project, tmp_path_factory):
    ids = collected(project)
    assert PROMPT in ids
    assert len(ids) == len(set(ids))
    assert collected(project, ".") == collected(project, "models.toml") == ids
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    assert collected(elsewhere, "--matrix", project / "models.toml") == ids
    assert collected(elsewhere, "--matrix", project / "models.toml", command=("exportgate", "run")) == ids
    assert collected(project, PROMPT) == [PROMPT]


@pytest.mark.exports
def test_the_repository_collects_its_matrix_once_and_its_tests_apart(tmp_path):
    def ids(*arguments):
        command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-p", "no:cacheprovider", *arguments]
        return [line for line in subprocess.check_output(command, cwd=ROOT, text=True).splitlines() if "::" in line]

    matrix = ids("-k", "gemma4")
    assert {id.partition("[")[2] for id in matrix} == {
        f"gemma4-{kind}mini/{target}]" for kind in ("", "vision-") for target in ("onnx", "openvino")
    }
    assert [id for id in ids(".", "-k", "gemma4") if id.startswith("suites")] == matrix
    assert not any(id.startswith("suites") for id in ids("tests/test_matrix.py"))


def test_collection_imports_no_model_library(project):
    (project / "conftest.py").write_text(
        "import sys\ndef pytest_collection_finish():\n"
        "    assert not {'torch', 'transformers', 'onnx', 'onnxruntime', 'openvino'} & set(sys.modules)\n"
    )
    assert collected(project)


def test_an_unrelated_project_keeps_its_own_options(tmp_path):
    (tmp_path / "models.toml").write_text("[theirs]\n# [exportgate]\n")
    (tmp_path / "conftest.py").write_text("def pytest_addoption(parser):\n    parser.addoption('--model')\n")
    (tmp_path / "test_theirs.py").write_text("def test_it(request):\n    assert request.config.option.model == 'm'\n")
    outcome = gate.run(tmp_path, "--model=m")
    assert (outcome.code, outcome.cells) == (0, {})


def test_a_projects_own_tests_options_and_fixtures_live_beside_ours(project, store):
    (project / "pytest.ini").write_text("[pytest]\ntestpaths = mine\n")
    (project / "conftest.py").write_text(
        "import pytest\ndef pytest_addoption(parser):\n    parser.addoption('--gpu', action='store_true')\n"
        "@pytest.fixture\ndef artifact():\n    return 'mine'\n"
    )
    (project / "mine").mkdir()
    (project / "mine" / "test_mine.py").write_text(
        "def test_own_fixture(artifact):\n    assert artifact == 'mine'\n"
        "def test_own_ids(cell, runner, reference):\n"
        "    assert cell.id == 'llama/onnx'\n"
        "    assert runner.logits([5, 6, 7]).shape == (3, 384)\n"
        "    assert abs(runner.logits([5, 6, 7]) - reference.logits([5, 6, 7])).max() < 1e-4\n"
    )
    outcome = gate.run(project, "--gpu", f"--store={store}", "-k", "own_fixture or own_ids or test_prompt")
    assert outcome.code == 0, outcome.output
    assert "3 passed" in outcome.output
    assert [check["suite"] for check in outcome.cells["llama/onnx"]["checks"]] == ["logits", "user"]
    assert not outcome.cells["llama/onnx"]["complete"]


def test_a_selection_that_is_all_left_out_is_exit_5_and_names_the_option(project):
    outcome = gate.run(project, "-k", "big")
    assert outcome.code == 5
    assert "Left out (add --large): big/onnx" in outcome.output
    assert "Left out (add --gpu): big/onnx-cuda" in outcome.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target=onx"], "Did you mean 'onnx'"),
        (["--artifact=x"], "Add --model"),
        (["--task=text-generation"], "--task goes with --model=SOURCE. Add that, or set `task`"),
        (["--inputs=models.toml"], "--inputs goes with --model"),
        (["--model=m", "--task=text-generaton"], "Did you mean 'text-generation'"),
        (["--model=m", "--inputs=absent.txt"], "--inputs: there is no"),
        (["--model=m", "--artifact="], "--artifact is empty"),
        (["--matrix=absent.toml"], "There is no matrix"),
        ([PROMPT.replace("llama", "lama")], "There is no check"),
        (["--model=m", "--artifact=x", "--artifact=y"], "given x and y. List the exports under"),
        (["--model=m", "--exportgate-model=n"], "given m and n"),
        (["--matrix=a.toml", "--matrix=models.toml"], "--matrix takes one value"),
        (["--baseline=a.json", "--baseline=b.json"], "--baseline takes one value"),
        (["--store=fine", "--store=models.toml"], "a file is in the way"),
        (["--shard=3/2"], "write I/N"),
        (["--baseline=absent.json"], "Make one with --save-baseline"),
        (["--baseline=models.toml"], "is not a whole baseline"),
        (["--save-baseline=models.toml"], "is not a whole baseline"),
        (["--gpu", "-k", "not cuda and not tensorrt"], "no selected cell has a GPU target"),
        pytest.param(["--gpu", "--target=onnx"], "no usable GPU", marks=no_gpu),
        pytest.param(["--gpu"], "no usable GPU", marks=no_gpu),
    ],
)
def test_a_wrong_command_is_exit_4_with_the_cure(project, arguments, message):
    outcome = gate.run(project, *arguments)
    assert outcome.code == 4
    assert message in outcome.output
    assert "Traceback" not in outcome.output


@no_gpu
def test_list_says_what_can_run(project):
    lines = gate.run(project, command=("exportgate", "list")).output.splitlines()
    assert [line.split("  ")[-1].strip() for line in lines[1:]] == [
        "runs",
        "cannot run: no usable GPU",
        "runs with --large",
        "cannot run: no usable GPU",
    ]


def test_list_obeys_k_and_knows_which_miniatures_there_are(tmp_path):
    gate.write_matrix(tmp_path, '[models.good]\nminiature = "llama"\n[models.typo]\nminiature = "lama"\n')
    _header, line = gate.run(tmp_path, "-k", "not good", command=("exportgate", "list")).output.splitlines()
    assert line.startswith("typo ")
    assert "cannot run: There is no miniature of the model type 'lama'. Did you mean 'llama'?" in line
    assert gate.run(tmp_path, "-k", "gemma", command=("exportgate", "list")).code == 5


def test_one_model_takes_a_task_and_inputs_and_every_report_names_the_task(tmp_path, store, llama_checkpoint):
    (tmp_path / "mine.csv").write_text("text,topic\nThe ferry leaves at noon.,boats\n")
    arguments = f"--model={llama_checkpoint}", "--task=feature-extraction", "--inputs", "mine.csv", f"--store={store}"
    outcome = gate.run(tmp_path, *arguments, "--target=safetensors", "-k", "test_signature")
    assert outcome.code == 0, outcome.output
    cell = outcome.cells["tiny/safetensors"]
    assert cell["task"] == "feature-extraction"
    assert any("topic" in note for note in cell["notes"])
    assert all(note in outcome.output for note in cell["notes"])
    reports = [(tmp_path / "reports" / name).read_text() for name in ("summary.md", "index.html")]
    assert all("task feature-extraction" in text for text in (outcome.output, *reports))


def test_a_failure_can_be_replayed_and_accepted(tmp_path, store, llama_checkpoint, llama_onnx):
    from tests.catalogue.faults import mask_ignored

    mask_ignored(llama_onnx, tmp_path / "bad")
    arguments = ["--model", llama_checkpoint, "--artifact", tmp_path / "bad", f"--store={store}"]
    before = sorted((tmp_path / "bad").iterdir())
    first = gate.run(tmp_path, *arguments, "-k", "drawn", "--hypothesis-seed=7")
    message = first.check("tiny/external", "test_drawn_shapes")["message"]
    assert first.code == 1
    assert "smallest:  batch 1, length 2, left padding [1]" in message
    command = shlex.split(message.partition("replay:")[2])
    again = gate.run(tmp_path, *command[2:], command=command[:2])
    assert again.check("tiny/external", "test_drawn_shapes")["message"] == message
    assert sorted((tmp_path / "bad").iterdir()) == before

    known = 'known_failures = [{{ target = "{}", check = "test_padded_batch", reason = "The vendor knows" }}]\n'
    entry = f'[models.{{0}}]\nsource = "{llama_checkpoint}"\nartifacts.v.path = "{{1}}"\n'
    text = entry.format("still", "bad") + known.format("v") + entry.format("gone", llama_onnx) + known.format("v")
    text += entry.format("limited", "bad") + 'artifacts.v.limits.padding = "right"\n'
    outcome = gate.run(gate.write_matrix(tmp_path, text), f"--store={store}", "-k", "test_padded_batch or test_prompt")
    assert outcome.statuses() == {"still/v": "passed", "gone/v": "failed", "limited/v": "passed"}
    assert outcome.check("still/v", "test_padded_batch")["known_failure"] == "The vendor knows"
    assert outcome.check("still/v", "test_padded_batch")["status"] == "skipped"
    assert "This known failure is gone" in outcome.output
    assert "right padding only" in outcome.output
