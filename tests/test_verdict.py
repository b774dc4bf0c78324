"""The rule for a verdict, and that everything which reads one agrees. No model is run."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies

from exportgate.reports.card import verdict_sections
from exportgate.reports.causes import undecided_lines
from exportgate.reports.cell import CellReport, Report, Shard
from exportgate.reports.grid import row
from exportgate.reports.headline import headline
from exportgate.reports.notes import notes
from exportgate.reports.outcome_json import outcome_from_json, outcome_to_json
from exportgate.reports.recommendation import ranked, recommendation
from exportgate.reports.report_json import report_to_json
from exportgate.reports.results import CellCollector
from exportgate.reports.shards import merge
from exportgate.store.ledger import Ledger, RunSummary
from exportgate.store.objects import Store
from exportgate.verdict.decision import decide, exit_code
from exportgate.verdict.outcome import Outcome, Status, is_correctness, is_timing
from exportgate.verdict.reusing import reusable_outcomes
from tests.outcomes import outcome, outcomes, scored_cell

A_PASS = decide(outcomes(test_a="passed"))


@pytest.mark.parametrize(
    ("statuses", "result", "alone", "beside_a_pass"),
    [
        (["passed", "n/a", "measured", "not checked", "accepted", "known failure", "not selected"], "passed", 0, 0),
        (["passed", "inconclusive"], "not proven", 5, 5),
        (["passed", "not run"], "not proven", 5, 5),
        (["passed", "inconclusive", "no device"], "built", 5, 5),
        (["passed", "no device", "error"], "error", 1, 1),
        (["passed", "error", "failed"], "failed", 1, 1),
        (["not checked", "measured"], "not proven", 5, 5),
        (["measured", "accepted"], "measured", 0, 0),
        (["known failure", "n/a"], "waived", 0, 0),
        (["accepted"], "waived", 0, 0),
        (["n/a", "not selected"], "skipped", 5, 0),
        ([], "skipped", 5, 0),
    ],
)
def test_the_verdict_and_the_exit_code(statuses, result, alone, beside_a_pass):
    verdict = decide([outcome(f"test_{number}", status) for number, status in enumerate(statuses)])
    assert (verdict.result, exit_code([verdict]), exit_code([A_PASS, verdict])) == (result, alone, beside_a_pass)
    assert (verdict.passed, verdict.failed, verdict.blocks) == (result == "passed", alone == 1, beside_a_pass != 0)


def test_a_run_with_no_cell_has_proven_nothing():
    assert exit_code([]) == 5


def test_a_verdict_names_what_is_open_and_counts_only_checks_of_correctness():
    found = outcomes(a="passed", b="failed", c="error", d="inconclusive", e="no device", f="not run", g="not selected")
    found += outcomes(h="n/a", test_latency="passed", test_drift="passed", test_mine="passed")
    found += [outcome(check, "passed", not_checked=("its weights",)) for check in ("i", "j")]
    verdict = decide(found)
    assert (verdict.unresolved, verdict.not_run) == (("b", "c", "d"), ("c", "e", "f", "g"))
    assert (verdict.passes, verdict.not_checked) == (3, ("its weights",))


@pytest.mark.parametrize(
    ("statuses", "proven"),
    [
        ({"a": "passed", "b": "n/a", "test_latency": "not selected", "test_drift": "not selected"}, True),
        ({"a": "passed", "b": "not selected"}, False),
        ({"a": "passed", "test_latency": "inconclusive"}, False),
        ({"a": "n/a"}, False),
    ],
)
def test_a_proven_cell_has_passed_with_nothing_left_out_but_timing(statuses, proven):
    assert decide(outcomes(**statuses)).proven is proven


def test_which_checks_are_of_timing_and_which_of_correctness():
    found = outcomes(a="passed", test_latency="passed", test_no_slowdown="passed", test_drift="passed", test_mine="n/a")
    assert [each.check for each in found if is_timing(each)] == ["test_latency", "test_no_slowdown"]
    assert [each.check for each in found if is_correctness(each)] == ["a"]


@pytest.mark.parametrize(
    ("drift", "kept"), [("passed", ["a", "test_drift"]), ("inconclusive", ["a"]), ("not selected", ["a"])]
)
def test_timing_and_what_is_open_are_never_reused(drift, kept):
    found = outcomes(a="passed", test_latency="failed", test_no_slowdown="passed", test_drift=drift, test_mine="passed")
    assert [each.check for each in reusable_outcomes(found)] == kept


@pytest.mark.parametrize(
    ("statuses", "line"),
    [
        ({"a": "passed", "b": "inconclusive"}, "Not proven: 1 artifact left in doubt"),
        ({"a": "passed", "b": "accepted", "c": "accepted"}, "Passed: 1 artifact passed; models.toml waives 2 checks"),
        ({"a": "measured"}, "Nothing judged: 1 artifact only measured"),
        ({"a": "known failure"}, "Nothing judged: 1 artifact waived; models.toml waives 1 check"),
        ({"a": "n/a"}, "Not proven: 1 artifact left unchecked"),
        ({"a": "no device"}, "Not proven: 1 artifact built but not run"),
        ({"a": "passed", "b": "failed"}, "Failed: 1 artifact failed"),
    ],
)
def test_the_headline(statuses, line):
    cell = CellReport("m", "t", outcomes(**statuses))
    assert headline(Report("", exit_code([cell.verdict]), {}, [cell])) == line


def test_the_grid_and_the_card_list_what_was_not_checked_and_what_was_accepted():
    found = [
        outcome("test_a", "passed"),
        outcome("test_b", "not checked", not_checked=("an engine's weights",)),
        outcome("test_c", "accepted", reason="We have few inputs"),
    ]
    cell = CellReport("m", "t", found, about={"artifact": None})
    assert row(cell).verdict == "passed"
    assert list(notes(Report("", 0, {}, [cell]))) == [
        "3 checks: 1 passed, 1 inconclusive and accepted, 1 out of reach.",
        "Accepted, though inconclusive: test_c in m/t. We have few inputs",
        "Not checked in m/t: an engine's weights",
    ]
    assert list(verdict_sections(found, {"shapes": "any shape works", "logits": "outputs match"})) == [
        "\n**Verdict: passed.**",
        "\n## What was proven\n",
        "- Only in part, that outputs match: `test_a`.",
        "\n## What was not\n",
        "- Could not tell, and accepted: `test_c` (We have few inputs).",
        "- Out of reach: `test_b`.",
        "- Not checked: an engine's weights",
    ]


@pytest.mark.parametrize(
    ("statuses", "verdict", "proven"),
    [
        ({"a": "passed", "b": "n/a"}, "passed", "- Outputs match: `a`."),
        ({"a": "passed", "b": "not selected"}, "passed, on only some of its checks", "- Only in part, that outputs"),
        ({"a": "passed", "b": "measured"}, "passed", "- Only in part, that outputs"),
        ({"a": "inconclusive"}, "not proven", "Nothing."),
    ],
)
def test_the_card_claims_a_suite_only_if_all_of_it_was_proven(statuses, verdict, proven):
    lines = list(verdict_sections(outcomes(**statuses), {"logits": "outputs match"}))
    assert (lines[0], lines[2][: len(proven)]) == (f"\n**Verdict: {verdict}.**", proven)


def test_a_selected_check_that_an_interrupted_run_never_reached_is_no_pass():
    (cell,) = gathered(outcomes(a="passed", b="not selected"), selected=["a", "b"]).cells()
    assert (cell.verdict.result, list(undecided_lines([cell]))) == ("not proven", ["Selected, and not run: b in m/t."])


def test_a_build_that_did_not_get_the_link_is_not_recommended():
    cell = scored_cell("t", "fp32", 90)
    assert (ranked([cell]), ranked([replace(cell, unlinked="it stays")])) == ([cell], [])


def test_a_recommendation_names_what_is_waived():
    cell = scored_cell("t", "fp32", 90, others=outcomes(test_a="known failure", test_b="accepted"))
    assert recommendation([cell])[0].endswith(" models.toml waives test_a, test_b.")


def test_an_outcome_survives_the_report():
    fields = {"message": "on 'text'", "public_message": "on line 1", "not_checked": ("x",), "compared": 3}
    fields |= {"metrics": {"kl": 0.5}, "repeats": "test_b", "reused": True, "details": {"note": "n"}}
    for status in (status for status in Status if status is not Status.NOT_SELECTED):
        stored = json.loads(json.dumps(outcome_to_json(before := outcome("test_a", status, **fields))))
        assert outcome_from_json(stored) == before
        assert stored["status"] == (status if status in ("passed", "failed", "error") else "skipped")
        assert stored["inconclusive"] is (status in ("inconclusive", "accepted"))
        assert stored.get("measured", False) is (status == "measured")
        assert ("known_failure" in stored, "accepted" in stored) == (status == "known failure", status == "accepted")


@pytest.mark.parametrize(
    ("entry", "status", "quotes"),
    [
        ({"status": "passed"}, "passed", False),
        ({"status": "failed"}, "failed", True),
        ({"status": "error"}, "error", True),
        ({"inconclusive": True, "excused": True}, "inconclusive", True),
        ({"measured": True}, "measured", False),
        ({"known_failure": "why"}, "known failure", False),
        ({"message": "does not apply: it has no cache"}, "n/a", False),
        ({"suite": "user"}, "n/a", False),
        ({"message": "built, not run: no GPU"}, "no device", False),
        ({}, "not run", False),
    ],
)
def test_a_check_in_a_report_from_before_outcomes(entry, status, quotes):
    plain = {"id": "s.py::test_a[m/t]", "suite": "logits", "status": "skipped", "message": "'text'", "metrics": {}}
    found = outcome_from_json(plain | entry)
    assert (found.check, found.status, found.compared, found.reused) == ("test_a", status, 0, False)
    assert found.public_message == ("The message is in index.html." if quotes else found.message)


def gathered(found, selected=None):
    """The results of a run, from what its test reports would carry."""
    results, cell = CellCollector(), {"model": "m", "target": "t"}
    started = [each for each in found if each.test_id]
    for each in started:
        results.add({**cell, "outcome": outcome_to_json(each)})
    about = {"artifact": {"path": "p", "bytes": 1, "reused": False, "files": {}}, "measures": ["cosine"]}
    state = {"order": 0, "ended": "", "unlinked": "", "snapshot": {"listed": True}, "about": about}
    state["expected"] = {each.check: each.suite for each in found if each.suite != "user"}
    results.add({**cell, "cell": {**state, "selected": selected or [each.check for each in started]}})
    return results


CHECKS = ("test_valid", "test_prompt", "test_within_budget", "test_latency", "test_drift")
# Most checks pass, or nearly every cell would have failed.
STATUSES = strategies.just(Status.PASSED) | strategies.just(Status.PASSED) | strategies.sampled_from(Status)


@hypothesis.settings(max_examples=200, deadline=None, database=None, derandomize=True)
@hypothesis.given(strategies.tuples(*[STATUSES] * len(CHECKS)))
def test_every_reader_agrees_with_the_verdict(statuses):
    found = [outcome(check, status, metrics={"cosine": 1.0}) for check, status in zip(CHECKS, statuses, strict=True)]
    results = gathered(found)
    (cell,) = results.cells()
    verdict, code = cell.verdict, exit_code([cell.verdict])

    # The rule itself, stated apart from the code.
    undecided = {"failed", "error", "inconclusive", "no device", "not run"} & set(statuses)
    assert verdict.passed == (not undecided and Status.PASSED in statuses)
    assert code == 0 if verdict.passed else code != 0 or not undecided

    assert row(cell)[2].startswith(verdict.result)
    report = Report("", code, {}, [cell], shard=Shard(1, 1, [cell.id]))
    assert headline(report).startswith("Passed") == verdict.passed
    has_score = cell.outcome("test_within_budget") is not None
    assert any(" ship t " in line for line in recommendation([cell])) == (verdict.passed and has_score)
    assert (cell.id in results.snapshots()) == (not verdict.blocks)
    correctness = [each for each in found if is_correctness(each)]
    assert bool(reusable_outcomes(found)) == decide(correctness).proven

    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "shard.json")).write_text(json.dumps(report_to_json(report)))
        merged = merge([file], Path(folder, "merged", "report.json"))
        assert (merged.exit_code, merged.cells[0].verdict) == (code, verdict)
        assert (json.loads(file.read_text())["cells"][0]["status"] == "passed") == verdict.passed

        store = Store(Path(folder, "store"))
        ledger = Ledger(store, "m", "t")
        proven, build = (store.obtain({"name": name}, lambda folder: None, print) for name in ("proven", "new"))
        ledger.record(proven.key, RunSummary([Outcome(each.check, each.suite, Status.PASSED) for each in found]))
        ledger.record(build.key, RunSummary(found))
        manifest = store.manifest(build.key)["verdicts"]["m/t"]
        assert (manifest["verdict"], manifest["passed"]) == (verdict.result, verdict.passed)
        assert ledger.linked_key() == (build.key if verdict.proven else proven.key)
        assert next(verdict_sections(ledger.outcomes()[build.key], {})).startswith(f"\n**Verdict: {verdict.result}")
