"""Whole runs that must not end green, take the link or reuse a pass. They use targets that need no trace."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from exportgate import Precision, Rounding, Session, builtin_target
from exportgate.models.pytorch.runtime import Safetensors
from tests import gate
from tests.test_sources import edit_weights

BUDGET = "test_within_budget"
SOME = f"test_valid or {BUDGET}"
PROMPTS = ["Where is my parcel?", "The invoice is wrong.", "Cancel my order.", "It rained all week.", "Two coffees."]


class Noisy(Session):
    """Its logits are as far from the right ones as unrelated logits would be."""

    def __init__(self, session):
        self._session = session

    def run(self, feeds):
        outputs = dict(self._session.run(feeds))
        return outputs | {"logits": np.roll(outputs["logits"], 7, axis=-1)}


class Lossy(Safetensors):
    def load(self, file, loading):
        return Noisy(super().load(file, loading))


def pytest_exportgate_targets():
    claimed = Path("claimed.txt").read_text() if Path("claimed.txt").exists() else "fp16"
    return [
        replace(builtin_target("pth"), name="mine", precision=Precision.claimed(claimed)),
        replace(
            builtin_target("safetensors"), name="lossy", runtime=Lossy(), precision=Precision("int4", Rounding("int4"))
        ),
    ]


class Project:
    def __init__(self, folder, checkpoint):
        self.folder, self.link = folder, folder / "artifacts" / "m" / "pth"
        shutil.copytree(checkpoint, folder / "tiny")
        gate.use_backends(folder, "tests.test_one_verdict")

    def run(self, settings, *arguments, target="pth"):
        text = f'probe_length = 64\n[models.m]\nsource = "tiny"\ntargets = ["{target}"]\n{settings}\n'
        return gate.run(gate.write_matrix(self.folder, text), *arguments)

    def retrain(self, scale=1.0001):
        edit_weights(self.folder / "tiny", lambda weights: weights["model.norm.weight"].__imul__(scale))

    def gc(self):
        assert gate.run(self.folder, command=("exportgate", "gc")).code == 0

    def manifest(self, outcome):
        path = self.folder / outcome.cells["m/pth"]["artifact"]["path"]
        return json.loads((path / "manifest.json").read_bytes())["verdicts"]["m/pth"]


@pytest.fixture
def project(tmp_path, llama_checkpoint):
    return Project(tmp_path, llama_checkpoint)


def test_a_build_that_is_over_its_budget_or_across_it_is_never_published(project):
    first = project.run("", "-k", SOME)
    proven, check = project.link.resolve(), first.check("m/pth", BUDGET)
    assert (first.code, "m: ship pth" in first.output) == (0, True), first.output
    kl, (low, _) = check["metrics"]["mean_kl"], check["intervals"]["mean_kl"]
    project.retrain()
    over = f"budgets.pth.max_kl = {0.8 * low}"

    # One cheap check, on a build that nothing else has been asked of.
    partial = project.run(over, "-k", "test_valid")
    assert (partial.code, "older build has passed more checks" in partial.output) == (0, True), partial.output

    across = project.run(f"budgets.pth.max_kl = {kl}", "-k", SOME)
    assert (across.code, project.manifest(across)["passed"]) == (5, False), across.output
    assert all(
        words in across.output for words in ("is inside its interval", "stays on an older build", "ship nothing")
    )
    project.gc()
    assert (project.link.resolve(), proven.is_dir()) == (proven, True)

    failing = project.run(over, "-k", SOME)
    assert (failing.code, failing.failed("m/pth"), "ship nothing" in failing.output) == (1, {BUDGET}, True)

    accept = f'accept_inconclusive = [{{ target = "pth", check = "{BUDGET}", reason = "It is close enough" }}]'
    assert project.run(f"{over}\n{accept}", "-k", SOME).code == 1, "a failure was accepted"
    accepted = project.run(f"budgets.pth.max_kl = {kl}\n{accept}", "-k", f"{SOME} or test_signature")
    assert (accepted.code, accepted.check("m/pth", BUDGET)["accepted"]) == (0, "It is close enough"), accepted.output
    assert (project.link.resolve() != proven, "close enough" in (project.link / "README.md").read_text()) == (
        True,
        True,
    )


def test_a_pass_of_one_check_does_not_make_up_for_a_backend_that_agrees_on_nothing(project):
    outcome = project.run("", "-k", "test_prompt or test_valid", "--no-diagnosis", target="lossy")
    assert outcome.check("m/lossy", "test_valid")["status"] == "passed"
    assert outcome.check("m/lossy", "test_prompt")["metrics"]["top1"] < 0.02
    assert outcome.code in (1, 5), outcome.output


def test_a_check_that_somebody_skips_is_no_pass(project):
    marker = "def pytest_collection_modifyitems(items):\n    for item in items:\n"
    marker += "        if 'test_signature' in item.name:\n            item.add_marker('skip')\n"
    (project.folder / "conftest.py").write_text(marker)
    outcome = project.run("", "-k", "test_valid or test_signature")
    assert (outcome.code, "Selected, and not run: test_signature" in outcome.output) == (5, True), outcome.output


def test_drift_has_a_default_limit(project):
    assert project.run("", "-k", "test_valid", "--save-baseline=base.json").code == 0
    project.retrain()
    assert project.run("", "-k", "test_drift", "--baseline=base.json").code == 0
    chance = np.random.default_rng(0)
    edit_weights(
        project.folder / "tiny", lambda weights: [chance.shuffle(each.reshape(-1)) for each in weights.values()]
    )
    outcome = project.run("", "-k", f"test_drift or {BUDGET}", "--baseline=base.json")
    assert (outcome.code, outcome.failed("m/pth")) == (1, {"test_drift"}), outcome.output
    assert all(words in outcome.output for words in ("the default max_drift", "ship nothing yet"))


def test_the_users_inputs_stay_gated_when_the_file_changes(project):
    def run(prompts, *arguments):
        (project.folder / "prompts.txt").write_text("\n".join(prompts))
        return project.run('inputs = "prompts.txt"', *arguments)

    assert run(PROMPTS, "-k", "test_valid", "--save-baseline=base.json").code == 0
    gating = "-k", "test_no_worse or test_drift", "--baseline=base.json"
    removed = run(PROMPTS[3:], *gating)
    assert (removed.code, "Not checked in m/pth: the growth of its loss on your inputs" in removed.output) == (0, True)
    project.retrain()
    removed = run(PROMPTS[1:], *gating)
    assert (removed.code, "Compared on all 4 of your inputs" in removed.output) == (0, True), removed.output
    removed = run(PROMPTS[3:], *gating)
    assert "only 2 of the 2 single inputs can be compared with the baseline, which has 5" in removed.output
    assert (removed.code, "The growth of its loss on your inputs is unknown" in removed.output) == (5, True)
    added = run(["A new first line.", *PROMPTS], *gating)
    assert (added.code, "drift on 1 of the 6 single inputs" in added.output) == (0, True), added.output

    # The baseline now says that the export once lost next to nothing on those inputs.
    stored = json.loads((project.folder / "base.json").read_bytes())
    stored["cells"]["m/pth"]["scores"]["own"]["values"]["mean_error"] = 1e-9
    (project.folder / "base.json").write_text(json.dumps(stored))
    worse = run(["A new first line.", *PROMPTS], *gating)
    assert (worse.failed("m/pth"), "on your inputs" in worse.output) == ({"test_no_worse"}, True), worse.output


def test_a_pass_is_not_reused_after_a_file_is_added_or_a_precision_changes(project):
    def run(*arguments):
        return project.run("", "--reuse-verdicts", "--no-diagnosis", *arguments, target="mine")

    assert run().code == 0
    assert run("-k", "test_precision").cells["m/mine"]["verdict_reused"]
    added = project.folder / "artifacts" / "m" / "mine" / "added_tokens.json"
    added.write_text('{"ferry": 384}')
    assert "checking it again, for a change in its files" in run("-k", "test_valid").output
    added.unlink()
    (project.folder / "claimed.txt").write_text("fp32")
    assert run("-k", "test_precision").failed("m/mine") == {"test_precision"}
