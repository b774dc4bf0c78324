"""Calibrated rounding, and the search for the smallest mix that meets a budget."""

import json
import math
import threading

import numpy as np
import pytest
import torch

from exportgate.core.precision import Format
from exportgate.make.quantising.gptq import gptq
from exportgate.make.quantising.lockstep import in_lockstep
from exportgate.make.quantising.searching import first_within_budget
from exportgate.make.rewrites.packing import fingerprint
from exportgate.samples import texts
from exportgate.samples.calibration_texts import CODE, DIALOGUES, EVERYDAY, LANGUAGES, SPOKEN, TECHNICAL
from exportgate.samples.judging_texts import KINDS
from tests import gate

MATRIX = """
[targets.plain]
base = "onnx-int4"
calibrate = false

[targets.wide]
base = "onnx-int4"
group_size = 64

[models.q-fixed]
miniature = "llama"
targets = ["onnx-int4", "plain", "wide", "onnx-int8"]
budgets = { onnx-int4.max_kl = 1, plain.max_kl = 1e-4, wide.max_kl = 1, onnx-int8.max_kl = 1 }

[models.q-mixed]
miniature = "llama"
targets = ["onnx-auto", "openvino-auto"]
budgets = { onnx-auto.max_kl = 0.004, openvino-auto.max_kl = 0.004 }

[models.q-exact]
miniature = "llama"
targets = ["onnx-auto"]
budgets.onnx-auto.max_kl = 1e-10

[models.q-vectors]
miniature = "bert"
targets = ["onnx-auto"]
budgets.onnx-auto.min_cosine = 0.9995

[models.q-own]
miniature = "llama"
targets = ["onnx-int4"]
calibration = "own.txt"

[models.q-flattered]
miniature = "llama"
targets = ["onnx-int4"]
calibration = "own.txt"
inputs = "own.txt"
"""


def dequantised(rounded):
    steps = np.stack([rounded.data & 15, rounded.data >> 4], -1).reshape(*rounded.scales.shape, -1)
    return ((steps - rounded.zeros[..., None].astype(float)) * rounded.scales[..., None]).reshape(len(steps), -1)


def test_gptq_loses_less_on_unseen_inputs_of_the_same_kind_and_knows_how_much():
    chance = torch.Generator().manual_seed(0)
    weights, mixing = torch.randn(48, 64, generator=chance), torch.randn(12, 64, generator=chance)
    seen, unseen = (
        torch.randn(4000, 12, generator=chance) @ mixing + torch.randn(4000, 64, generator=chance) for _ in range(2)
    )
    hessian = seen.T @ seen / len(seen)
    (calibrated,) = gptq(weights, hessian, [Format(4, 32)], symmetric=False)
    (plain,) = gptq(weights, torch.ones(64), [Format(4, 32)], symmetric=False)

    def loss(result):
        errors = dequantised(result.rounded) - weights.numpy()
        return np.square(unseen.numpy() @ errors.T).mean()

    assert loss(calibrated) < 0.5 * loss(plain)
    assert float(calibrated.row_errors.mean()) == pytest.approx(loss(calibrated), rel=0.1)


def test_a_table_is_rounded_in_one_format_at_a_time(monkeypatch):
    packed = []
    monkeypatch.setattr("exportgate.make.quantising.gptq.joined", lambda parts: packed.append(parts[0].format))
    formats = [Format(4, 64), Format(4, 32), Format(8, 64)]
    so_far = [list(packed) for _ in gptq(torch.randn(48, 64), torch.ones(64), formats, symmetric=False)]
    assert so_far == [formats[:1], formats[:2], formats]


def test_inputs_go_through_a_model_layer_by_layer():
    producers = [lambda hand, name=name: [hand((layer, name)) for layer in range(3)] for name in "ab"]
    assert list(in_lockstep(producers, [[0, 1, 2]] * 2)) == [(layer, name) for layer in range(3) for name in "ab"]


def test_an_error_in_one_input_ends_the_lockstep_and_leaves_no_thread():
    def failing(hand):
        hand("first")
        raise ValueError("broken")

    def endless(hand):
        while True:
            hand("other")

    threads = threading.active_count()
    with pytest.raises(ValueError, match="broken"):
        list(in_lockstep([failing, endless], [[0, 1], [0, 1]]))
    assert threading.active_count() == threads


@pytest.mark.parametrize("budget", [2, 0.3, 0.01, 1e-4, 0])
def test_the_search_ends_near_the_first_plan_that_holds_though_the_costs_are_off(budget):
    sizes, costs, tried = np.linspace(1, 6, 400).tolist(), np.geomspace(1, 1e-6, 400).tolist(), []

    def fraction_used(number):
        tried.append(number)
        return 3 * costs[number] ** 1.2 / budget if budget else math.inf

    found = first_within_budget(sizes, costs, fraction_used, failed={})
    assert len(tried) <= 8
    best = next((number for number in range(400) if fraction_used(number) <= 1), 399)
    assert best <= found <= best + 5


def runs_of_eight_words(passages):
    runs = set()
    for passage in passages:
        words = passage.split()
        runs |= {tuple(words[start : start + 8]) for start in range(len(words) - 7)}
    return runs


def test_no_built_in_text_both_calibrates_and_judges():
    turns = [turn for dialogue in DIALOGUES for turn in dialogue]
    calibrating = [*TECHNICAL, *EVERYDAY, *CODE, *LANGUAGES, *turns, *SPOKEN]
    judging = [*(text for kind in KINDS.values() for text in kind), texts.PASSAGE, *texts.SENTENCES, *texts.SPOKEN]
    assert runs_of_eight_words(calibrating) & runs_of_eight_words(judging) == set()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = gate.write_matrix(tmp_path_factory.mktemp("quantising"), MATRIX)
    (folder / "own.txt").write_text("".join(f"Order {n} left the depot at {n % 12} o'clock.\n" for n in range(12)))
    return folder


@pytest.fixture(scope="module")
def outcome(folder, store):
    selection = "test_precision or (not q-own and (test_within_budget or test_not_broken or test_weights_match))"
    return gate.run(folder, f"--store={store}", "-k", selection)


def score(outcome, cell, name="mean_kl"):
    return outcome.check(cell, "test_within_budget")["metrics"][name]


def plan_of(outcome, folder, cell):
    return json.loads((folder / outcome.cells[cell]["artifact"]["path"] / "manifest.json").read_bytes())["plan"]


def test_calibration_beats_plain_rounding_and_is_no_larger(outcome):
    assert outcome.cells["q-fixed/onnx-int4"]["status"] == "passed", outcome.output
    assert score(outcome, "q-fixed/onnx-int4") < 0.8 * score(outcome, "q-fixed/plain")
    assert score(outcome, "q-fixed/onnx-int4", "size_mb") <= 1.02 * score(outcome, "q-fixed/plain", "size_mb")


def test_wider_groups_are_used_where_they_divide_a_row(outcome, folder):
    assert outcome.cells["q-fixed/wide"]["status"] == "passed", outcome.output
    for target, widest in (("onnx-int4", 32), ("wide", 64)):
        modules = plan_of(outcome, folder, f"q-fixed/{target}")["modules"]
        assert max(module["group"] for module in modules if module["bits"] == 4) == widest


def test_a_fixed_recipe_over_its_budget_names_the_costliest_modules_and_the_auto_target(outcome):
    message = outcome.check("q-fixed/plain", "test_within_budget")["message"]
    assert all(words in message for words in ("Lossy, not broken", "cost most", "model.layers.", "onnx-auto"))


@pytest.mark.parametrize("target", ["onnx-auto", "openvino-auto"])
def test_auto_meets_its_budget_with_a_mix_that_is_confirmed_on_other_inputs(outcome, folder, target):
    cell = f"q-mixed/{target}"
    assert {check["status"] for check in outcome.cells[cell]["checks"]} == {"passed"}, outcome.output
    assert score(outcome, cell) <= 0.004
    sizes = [score(outcome, each, "size_mb") for each in ("q-fixed/onnx-int4", cell, "q-fixed/onnx-int8")]
    assert target != "onnx-auto" or sizes == sorted(sizes)
    plan = plan_of(outcome, folder, cell)
    assert {module["bits"] for module in plan["modules"]} >= {4, 8}
    assert (plan["trials"][-1]["inputs"], outcome.cells[cell]["exact_twin"]) == ("confirmation", True)
    # It is not needlessly large: it uses a fair part of its budget, and a slightly smaller mix was over that.
    chosen = plan["trials"][-1]
    largest_that_missed = max(trial["size_ratio"] for trial in plan["trials"] if not trial["met"])
    assert chosen["metrics"]["mean_kl"] > 0.001
    assert 0.9 < largest_that_missed / chosen["size_ratio"] < 1


def test_a_budget_that_only_fp32_meets_gives_fp32_and_says_so(outcome):
    cell = outcome.cells["q-exact/onnx-auto"]
    assert (cell["status"], cell["precision"]) == ("passed", "fp32"), outcome.output
    assert "only fp32 meets its budgets" in cell["notes"]


def test_an_embedder_is_searched_by_its_cosine(outcome, folder):
    assert outcome.cells["q-vectors/onnx-auto"]["status"] == "passed", outcome.output
    assert 0.9995 <= score(outcome, "q-vectors/onnx-auto", "cosine") < 0.99999
    assert "cosine" in plan_of(outcome, folder, "q-vectors/onnx-auto")["trials"][0]["metrics"]


def test_the_users_own_inputs_calibrate_but_never_those_that_judge(outcome):
    files = [outcome.cells[f"{model}/onnx-int4"]["provenance"]["files"] for model in ("q-own", "q-fixed")]
    assert files[0] != files[1]
    check = outcome.cells["q-flattered/onnx-int4"]["checks"][0]
    assert (check["status"], "is also judged" in check["message"]) == ("error", True)


def test_the_page_plots_loss_against_size_and_sensitivity_by_layer(outcome, folder):
    page = (folder / "reports" / "index.html").read_text()
    assert all(title in page for title in ("Loss (KL) against size", "Sensitivity by layer"))


def test_a_matrix_is_known_by_its_values_and_not_taken_for_its_negative():
    matrix = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
    assert fingerprint(matrix) == fingerprint(np.asfortranarray(matrix)) != fingerprint(-matrix)
