"""When a second model counts as worse than a first, on predictions that are written out."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from exportgate.core.precision import Precision
from exportgate.core.private import in_full, in_public
from exportgate.judge.score_drop import Candidate, ScoreComparison
from exportgate.judge.upgrade.changed_answers import ChangedAnswers
from exportgate.judge.upgrade.common_inputs import CommonPredictions, are_enough
from exportgate.judge.upgrade.growth import _Growth
from exportgate.metrics.fingerprint import OutputFingerprint, detail_for, logits_of, odds_of, vector_of
from exportgate.metrics.measure import MEAN_KL
from exportgate.metrics.paired_test import SIGNIFICANCE, p_value_of_drop, significance_among
from exportgate.pipelines.gold import Classes
from exportgate.pipelines.items import TextItem
from exportgate.reports.baseline import read_baseline, save_baseline
from exportgate.reports.baseline_answers import stored_answer
from exportgate.store.objects import Store
from exportgate.tasks.graders.classes import ClassGrader
from tests.answers import answer
from tests.test_labels import facts_with


def predictions(names):
    return {index: json.dumps({name: 0.9}) for index, name in enumerate(names)}


def judged(right, before, after, items=None, **budgets):
    """Each of the three is a text, with a letter for each input's class."""
    grader = ClassGrader(facts_with([Classes((name,)) for name in right], items, labels=tuple(sorted(set(right)))))
    sides = Candidate("a", "the baseline", predictions(before)), Candidate("b", "the new model", predictions(after))
    return ScoreComparison.of(grader, *sides).judge(budgets, 0.01)


def verdict(evidence):
    assert evidence.compared
    if evidence.problems:
        return "failed"
    return "inconclusive" if evidence.doubts else "passed"


def swapped(names, places):
    """Return the classes, with a and b exchanged at some places."""
    return "".join("ab"[name == "a"] if index in places else name for index, name in enumerate(names))


@pytest.mark.parametrize(
    ("count", "broken", "mended", "budgets", "expected"),
    [
        (200, 0, 0, {}, "passed"),
        (200, 0, 30, {}, "passed"),
        (200, 9, 7, {}, "passed"),
        (200, 5, 0, {}, "passed"),
        (200, 6, 0, {}, "failed"),
        (200, 20, 5, {}, "failed"),
        # It is significant, and too small to matter.
        (2000, 15, 0, {}, "passed"),
        (2000, 25, 0, {}, "failed"),
        # It is large, and the inputs are too few to tell.
        (20, 3, 0, {}, "inconclusive"),
        (200, 20, 0, {"max_score_drop": 0.2}, "passed"),
        (200, 20, 0, {"max_score_drop": 0.1}, "passed"),
        (200, 6, 6, {"max_score_drop": 0.02}, "passed"),
        (200, 9, 4, {"max_score_drop": 0.02}, "inconclusive"),
        (200, 20, 0, {"max_score_drop": 0.03}, "failed"),
        (200, 0, 0, {"max_score_drop": 0}, "passed"),
    ],
)
def test_a_drop_needs_a_size_and_a_significance(count, broken, mended, budgets, expected):
    right = "ab" * (count // 2)
    before, after = swapped(right, range(broken, broken + mended)), swapped(right, range(broken))
    evidence = judged(right, before, after, **budgets)
    assert verdict(evidence) == expected
    assert (evidence.metrics["right_to_wrong"], evidence.metrics["wrong_to_right"]) == (broken, mended)


@pytest.mark.parametrize(("size", "expected"), [(3, "passed"), (5, "inconclusive"), (7, "failed"), (12, "failed")])
def test_a_small_class_cannot_collapse_inside_a_better_average(size, expected):
    others = "".join(chr(0x100 + n % 50) for n in range(1000))
    right = "ab" * 50 + others + "z" * size
    evidence = judged(right, swapped(right, range(20)), right.replace("z", "a"))
    assert (verdict(evidence), evidence.metrics["score_drop"] < 0) == (expected, True)
    assert expected == "passed" or "Recall of 'z' fell" in " ".join(evidence.problems + evidence.doubts)


def test_the_rows_that_are_shown_are_of_the_class_that_failed():
    right = "ab" * 500 + "z" * 12
    evidence = judged(right, swapped(right, range(10, 30)), swapped(right, range(8)).replace("z", "a"))
    assert ["labelled z" in line for line in evidence.problems[2:]] == [True] * 5


def test_small_classes_that_all_lose_a_little_fail_a_multi_label_model_whose_large_class_gains():
    names = [f"class {n}" for n in range(21)]
    right = [names[0]] * 2000 + names[1:] * 50
    grader = ClassGrader(facts_with([Classes((name,)) for name in right], labels=tuple(names), probabilities="sigmoid"))
    before = predictions(right) | dict.fromkeys(range(100), "{}")
    after = predictions(right) | dict.fromkeys(range(2000, 2080), "{}")
    evidence = ScoreComparison.of(grader, Candidate("a", "a", before), Candidate("b", "b", after)).judge({}, 0.01)
    assert "macro F1" in evidence.problems[0]


def test_copies_of_one_input_are_one_piece_of_evidence():
    right = "a" * 8 + "ab" * 96
    items = [TextItem(f"text {max(index, 7)}", (1,), origin=f"line {index}") for index in range(200)]
    assert verdict(judged(right, right, swapped(right, range(8)))) == "failed"
    assert verdict(judged(right, right, swapped(right, range(8)), items)) == "passed"


def test_the_rows_that_broke_have_their_probabilities_and_publish_no_text():
    right = "ab" * 50
    message = "\n".join(judged(right, right, swapped(right, range(1, 21))).problems)
    assert "a.csv, line 4, labelled a: a (0.90) -> b (0.90)" in in_public(message)
    assert ("text 2" in in_full(message), "text 2" in in_public(message)) == (True, False)


def test_equally_good_models_are_rarely_called_worse():
    chance = np.random.default_rng(0)
    right = chance.choice(list("abcdefgh"), 200)

    def model():
        return np.where(chance.random(200) < 0.9, right, chance.choice(list("abcdefgh"), 200))

    assert sum(verdict(judged(right, model(), model())) == "failed" for _ in range(40)) <= 40 * 2 * SIGNIFICANCE


def test_the_paired_test_is_mcnemars_and_weighs_differences_of_other_sizes():
    differences = np.array([-1] * 12 + [1] * 4 + [0] * 99)
    assert p_value_of_drop(differences) == pytest.approx(stats.binomtest(4, 16, alternative="less").pvalue)
    assert p_value_of_drop(np.array([-9.0, -8, -7, -9, -8, -7, -9, -8, *[0.1] * 9])) < 0.01
    assert p_value_of_drop(np.array([-0.1] * 9 + [9.0, 8])) > 0.5
    assert significance_among([0, 1, 2, 9]) == SIGNIFICANCE
    assert significance_among([20] * 4) == SIGNIFICANCE / 4


@pytest.mark.parametrize(("lost", "collapsed"), [(4, False), (5, True)])
def test_without_labels_a_class_that_is_no_longer_given_is_named(lost, collapsed):
    before = "a" * 500 + "z" * 8
    grader = ClassGrader(facts_with([None] * 508, labels=("a", "z")))
    changes = ChangedAnswers.of(
        CommonPredictions(grader, predictions(before), predictions(before.replace("z", "a", lost)), 508)
    )
    assert (changes.share, bool(changes.collapsed_classes())) == (lost / 508, collapsed)


@pytest.mark.parametrize(("before", "shows"), [("ab" * 10, True), ("ab" * 9, False), ("a" * 99, False)])
def test_few_answers_or_one_constant_answer_cannot_show_a_change(before, shows):
    grader = ClassGrader(facts_with([None] * len(before), labels=("a", "b")))
    common = CommonPredictions(grader, predictions(before), predictions(before), len(before))
    assert ChangedAnswers.of(common).can_show_a_change == shows


@pytest.mark.parametrize(
    ("in_common", "then", "now", "enough"),
    [(0, 0, 0, False), (80, 160, 160, True), (79, 160, 160, False), (120, 9000, 120, False), (160, 160, 5000, True)],
)
def test_inputs_in_common(in_common, then, now, enough):
    assert are_enough(in_common, then, now) == enough


@pytest.mark.parametrize(
    ("weights", "budgets", "limit"), [("new", {}, 0.005), ("old", {}, 0), ("new", {"max_loss_growth": 1}, 0)]
)
def test_only_after_a_retrain_is_a_small_loss_too_small_to_have_grown(weights, budgets, limit):
    setup = SimpleNamespace(
        baseline={"provenance": {"weights": "old"}}, provenance={"weights": weights}, budgets=budgets
    )
    setup.original = SimpleNamespace(precision=Precision("int8"))
    assert _Growth(setup, None)._negligible(MEAN_KL) == limit


@pytest.mark.parametrize("kind", ["classifier", "embedder"])
def test_a_baseline_of_10000_inputs_is_small_and_reads_back_whole(tmp_path, kind):
    chance = np.random.default_rng(0)
    directions = vector_of(chance.normal(size=384)).split()
    answers = []
    for number in range(10_000):
        if kind == "classifier":
            said = answer(3 * chance.normal(size=(1, 20)))
            found = OutputFingerprint("", "a", odds_of(said), logits=logits_of(said, True), prediction='{"a":0.9}')
        else:
            found = OutputFingerprint("", "", vector=" ".join(f"{x:.3f}" for x in chance.normal(size=len(directions))))
        origin = f"a.csv, line {number + 2}"
        answers.append(stored_answer(chance.bytes(4).hex(), found.with_detail(detail_for(10_000)), origin))
    scores = {
        "own": {"kind": "single", "values": {}, "inputs": " ".join(dict.fromkeys(each["id"] for each in answers))}
    }
    entry = {"listed": True, "provenance": {"files": "", "libraries": {}}, "artifact": {"key": None, "path": ""}}
    entry |= {"signature": {}, "scores": scores, "checks": [], "unselected": [], "answers": answers}
    file = tmp_path / "baseline.json"
    save_baseline(file, {"m/onnx": entry, "m/onnx-int8": entry}, Store(tmp_path), None)
    assert (file.stat().st_size < 1_000_000, len(file.read_text().splitlines()) < 100) == (True, True)
    assert [read_baseline(file)["m/onnx"][key] for key in ("answers", "scores")] == [answers, scores]
