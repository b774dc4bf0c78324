"""The workflow that `init` writes, with its steps run in fresh clones as GitHub would run them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from exportgate.cli.init import init
from exportgate.matrix.locating import locate
from tests import gate
from tests.tickets import write_rows, write_versions

WORKFLOW = ".github/workflows/exportgate.yml"
SOME_CHECKS = "test_valid or own_inputs_within or upgrade"
# They need an index of packages. The libraries of these tests stand in for what they install.
INSTALLING = ("Install", "Install the baseline's runtimes")


def git(folder, *arguments):
    identity = ["-c", "user.name=tests", "-c", "user.email=tests@example.invalid"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True, stderr=subprocess.STDOUT)


class Repository:
    """A team's repository, with the laptop on which they save baselines."""

    def __init__(self, folder):
        self.folder, self.laptop = folder, folder / "laptop"
        self.versions = write_versions(folder / "versions")
        git(folder, "init", "--bare", "--initial-branch=main", "origin")
        git(folder, "clone", "origin", "laptop")
        gate.write_matrix(self.laptop, '[models.m]\nsource = "model"\ninputs = "eval.csv"\ntargets = ["safetensors"]\n')
        write_rows(self.laptop / "eval.csv")
        list(init(self.laptop))
        self.jobs = yaml.safe_load((self.laptop / WORKFLOW).read_text())["jobs"]

    def push(self, branch, version, save_baseline):
        git(self.laptop, "checkout", "-B", branch, *(["main"] if branch != "main" else []))
        shutil.copytree(self.versions / version, self.laptop / "model", dirs_exist_ok=True)
        if save_baseline:
            file = self.laptop / "baseline.json"
            saving = gate.run(self.laptop, "--save-baseline=baseline.json", "-k", "test_valid")
            assert saving.code == 0, saving.output
            stored = json.loads(file.read_bytes())
            provenance = stored["cells"]["m/safetensors"]["provenance"]
            provenance["hardware"] = "a laptop"
            provenance["libraries"]["torch"] = provenance["libraries"]["torch"].partition("+")[0] + "+laptop"
            provenance["libraries"]["tokenizers"] = "0.1"
            file.write_text(json.dumps(stored))
        git(self.laptop, "add", "model", "models.toml", "eval.csv", "baseline.json", ".github")
        git(self.laptop, "commit", "--message", version)
        git(self.laptop, "push", "origin", branch)

    def run(self, job, branch, name, accepted=False, checks=SOME_CHECKS):
        """Run a job's shell steps in a new clone. Return the step that failed, if any, the summary and the output."""
        clone, temporary = self.folder / name, self.folder / f"{name}-temp"
        git(self.folder, "clone", "--branch", branch, "origin", name)
        (temporary / "old/bin").mkdir(parents=True, exist_ok=True)
        (temporary / "old/bin/python").symlink_to(sys.executable)
        (temporary / "summary.md").touch()
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTEST_ADDOPTS": f"-k '{checks}' --benchmark-max-time=0.05",
            "RUNNER_TEMP": str(temporary),
            "GITHUB_STEP_SUMMARY": str(temporary / "summary.md"),
            "GITHUB_BASE_REF": "" if branch == "main" else "main",
            "GITHUB_SHA": name,
            "ACCEPTED": str(accepted).lower(),
        }
        output = ""
        failed = None
        for step in self.jobs[job]["steps"]:
            if "run" in step and step["name"] not in INSTALLING and not failed:
                done = subprocess.run(
                    ["bash", "-ec", step["run"]], cwd=clone, env=environment, capture_output=True, text=True
                )
                output += done.stdout + done.stderr
                failed = step["name"] if done.returncode else None
        return failed, (temporary / "summary.md").read_text(), output


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    repository = Repository(tmp_path_factory.mktemp("workflow"))
    repository.push("main", "first", save_baseline=True)
    return repository


def test_a_harmless_retrain_passes_on_a_fresh_runner_and_its_run_is_kept(repository):
    repository.push("harmless", "confident", save_baseline=False)
    failed, summary, output = repository.run("gate", "harmless", "harmless", checks=f"{SOME_CHECKS} or test_latency[")
    assert (failed, "only the weights' values differ" in summary) == (None, True), output
    assert (repository.folder / "harmless-temp/proven/m/safetensors/model.safetensors").is_file()

    (saved,) = (repository.folder / "harmless/.benchmarks").rglob("*.json")
    for name in ("first-run", "second-run"):
        (repository.folder / f"{name}-temp/saved-run").mkdir(parents=True)
        shutil.copy(saved, repository.folder / f"{name}-temp/saved-run/{name}.json")
        failed, _, output = repository.run("history", "main", name)
        assert failed is None, output
    git(repository.laptop, "fetch")
    git(repository.laptop, "worktree", "add", "../history", "exportgate-history")
    shown = gate.run(repository.laptop, "--benchmark-storage=../history", command=("exportgate", "history")).output
    assert "2 of 2 passed" in shown
    assert shown.index("accuracy") < shown.index("latency_ms")


@pytest.mark.exports
def test_saving_the_baseline_again_accepts_nothing_until_a_reviewer_does(repository):
    repository.push("harmful", "forgetful", save_baseline=True)
    failed, summary, output = repository.run("gate", "harmful", "harmful")
    assert failed == "Check the exports", output
    assert all(words in summary for words in ("changes baseline.json", "Recall of 'post'", "accept-baseline")), summary


@pytest.mark.exports
@pytest.mark.skipif(not gate.ALL, reason="only in make test-all")
def test_the_label_accepts_a_worse_model_and_the_summary_still_shows_it(repository):
    repository.push("meant", "forgetful", save_baseline=True)
    failed, summary, output = repository.run("gate", "meant", "accepted", accepted=True)
    assert (failed, "Recall of 'post'" in summary) == (None, True), output
    assert (repository.folder / "accepted-temp/proven/m/safetensors/model.safetensors").is_file()


def test_no_export_is_cached_and_only_the_job_that_runs_no_code_may_write(tmp_path):
    list(init(tmp_path))
    workflow = yaml.safe_load((tmp_path / WORKFLOW).read_text())
    steps = workflow["jobs"]["gate"]["steps"]
    assert [step["with"]["path"] for step in steps if "cache" in step.get("uses", "")] == ["~/.cache/huggingface/hub"]
    assert (workflow["permissions"], "permissions" in workflow["jobs"]["gate"]) == ({"contents": "read"}, False)
    assert steps[0]["with"]["lfs"]


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on the PATH")
def test_actionlint_accepts_it(tmp_path):
    list(init(tmp_path))
    subprocess.run(["actionlint", WORKFLOW], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("text", "hub_id"),
    [
        ("checkpoints/tickets", None),
        ("model", None),
        ("team/tickets", None),
        ("hf://team/tickets", "team/tickets"),
        ("openai/whisper-tiny", "openai/whisper-tiny"),
        ("gpt2", "gpt2"),
    ],
)
def test_a_missing_folder_is_not_looked_up_on_the_hub(tmp_path, text, hub_id):
    (tmp_path / "team").mkdir()
    assert locate(text, tmp_path).hub_id == hub_id
