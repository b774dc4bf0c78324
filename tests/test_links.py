"""A build's outcomes over several runs, which build has the link, and which builds `gc` keeps. No model is run."""

from pathlib import Path

import pytest

from exportgate.cli.gc import prune
from exportgate.reports.link import why_unlinked
from exportgate.store.ledger import FOREIGN, Ledger, RunSummary
from exportgate.store.objects import Store
from exportgate.verdict.decision import decide
from exportgate.verdict.linking import accumulate, choose_link
from tests.outcomes import outcome, outcomes

OUT = "not selected"


class Cell:
    """A ledger with builds that go by name."""

    def __init__(self, folder):
        self.store = Store(folder)
        self.ledger = Ledger(self.store, "m", "t")
        self.keys = {}

    def build(self, name):
        built = self.store.obtain({"name": name}, lambda folder: (folder / "model.onnx").write_text(name), print)
        self.keys[name] = built.key
        return built.key

    def run(self, name, needs=(), finished=True, **statuses):
        """Record a run on a build, and return what the run would say of the link."""
        found = outcomes(**statuses)
        self.ledger.record(self.build(name), RunSummary(found, needs, finished))
        return why_unlinked(self.ledger, self.keys[name], "m/t", decide(found))

    @property
    def linked(self):
        return (self.ledger.link / "model.onnx").read_text() if self.ledger.link.is_symlink() else None

    def manifest(self, name):
        return self.store.manifest(self.keys[name])["verdicts"]["m/t"]

    def after_gc(self):
        prune(self.store, [], dry_run=False)
        return [name for name, key in self.keys.items() if (self.store.area("objects") / key).exists()]


@pytest.fixture
def cell(tmp_path):
    return Cell(tmp_path)


@pytest.mark.parametrize(
    ("earlier", "new", "kept"),
    [
        ("failed", "passed", "passed"),
        ("failed", "measured", "measured"),
        ("failed", "accepted", "accepted"),
        ("failed", "inconclusive", "failed"),
        ("failed", "not checked", "failed"),
        ("failed", "error", "failed"),
        ("failed", OUT, "failed"),
        ("passed", "inconclusive", "inconclusive"),
        ("passed", "not checked", "not checked"),
        ("passed", "error", "passed"),
        ("passed", "no device", "passed"),
        ("passed", "not run", "passed"),
        (OUT, "error", "error"),
        (OUT, "not run", "not run"),
        ("no device", OUT, OUT),
    ],
)
def test_a_checks_outcome_after_another_run(earlier, new, kept):
    found = accumulate(outcomes(a=earlier, b=OUT), outcomes(a=new, c="passed"))
    assert [(each.check, each.suite, each.status) for each in found] == [
        ("a", "logits", kept),
        ("b", "logits", OUT),
        ("c", "logits", "passed"),
    ]


@pytest.mark.parametrize("status", ["error", "not run", "no device"])
def test_a_further_check_that_cannot_run_takes_nothing_from_a_proven_build(status):
    found = accumulate(outcomes(a="passed"), outcomes(test_latency=status, test_drift=status, test_mine="passed"))
    assert {each.check: each.status for each in found} == {"a": "passed", "test_latency": OUT, "test_mine": "passed"}


@pytest.mark.parametrize(
    ("old", "new", "linked"),
    [
        ({"a": "passed", "b": "passed"}, {"a": "passed", "b": "passed"}, "new"),
        ({"a": "passed", "b": "passed"}, {"a": "passed", "b": "n/a"}, "new"),
        ({"a": "passed", "test_latency": "passed"}, {"a": "passed", "test_latency": OUT}, "new"),
        ({"a": "passed", "b": "passed"}, {"a": "passed", "b": OUT}, "old"),
        ({"a": "passed", "b": "n/a"}, {"a": "passed", "b": OUT}, "old"),
        ({"a": "passed", "b": "passed"}, {"a": "passed", "b": "inconclusive"}, "old"),
        ({"a": "passed", "b": "passed"}, {"a": "passed", "b": "failed"}, "old"),
        ({"a": "passed", "b": OUT}, {"a": "passed", "b": OUT}, "new"),
        ({"a": "passed", "b": OUT}, {"a": "passed", "b": "inconclusive"}, "old"),
        ({"a": "passed", "b": OUT}, {"a": "no device", "b": "no device"}, "old"),
        ({"a": "passed", "b": "passed", "c": OUT}, {"a": "passed", "b": OUT, "c": OUT}, "old"),
        ({"a": "passed", "b": "passed", "c": "inconclusive"}, {"a": "passed", "b": OUT, "c": OUT}, "old"),
        ({"a": "passed", "b": "inconclusive"}, {"a": "passed", "b": "inconclusive"}, "new"),
        ({"a": "passed", "b": "failed"}, {"a": "no device", "b": "no device"}, "new"),
        ({"a": "failed"}, {"a": "error"}, None),
    ],
)
def test_a_build_never_takes_the_link_from_one_that_has_passed_more(cell, old, new, linked):
    cell.run("old", **old)
    said = cell.run("new", **new)
    assert (cell.linked, said.startswith("the link m/t stays on an older build.")) == (linked, linked == "old")
    assert cell.after_gc() == (["old", "new"] if linked == "old" else ["new"])


def test_the_checks_of_several_runs_add_up(cell):
    cell.run("old", a="passed", b="passed")
    assert cell.run("new", a="passed", b=OUT) == (
        "the link m/t stays on an older build. The older build has passed more checks. "
        "Run them all on this one to move the link."
    )
    expected = {"verdict": "passed", "passed": True, "proven": False, "complete": False}
    expected |= {"not_run": ["b"], "not_checked": []}
    assert cell.manifest("new") == expected
    assert cell.run("new", a=OUT, b="passed") == ""
    assert (cell.linked, cell.manifest("new")["complete"]) == ("new", True)


def test_a_partial_run_erases_no_failure_and_says_so(cell):
    cell.run("old", a="passed", b="passed")
    assert cell.run("new", a="passed", b="failed") == "the link m/t stays on an older build. This build has not passed."
    earlier = "This build has yet to pass b, which it did not pass in an earlier run."
    assert cell.run("new", a="passed", b=OUT) == f"the link m/t stays on an older build. {earlier}"
    cell.run("old", a="failed", b=OUT)
    assert (cell.run("new", a="passed", b=OUT), cell.linked) == (earlier, None)


@pytest.mark.parametrize("status", ["failed", "inconclusive"])
def test_the_link_goes_back_when_its_build_no_longer_passes(cell, status):
    for name in ("oldest", "old", "new"):
        cell.run(name, a="passed", b="passed")
    cell.run("new", a=OUT, b=status)
    assert (cell.linked, cell.manifest("new")["passed"]) == ("old", False)


def test_noisy_timing_does_not_send_the_link_back(cell):
    for name in ("old", "new"):
        cell.run(name, a="passed")
    cell.run("new", a=OUT, test_latency="inconclusive")
    assert (cell.linked, cell.manifest("new")["passed"]) == ("new", False)
    cell.run("newest", a="passed", test_latency="inconclusive")
    assert cell.linked == "new"


def test_a_build_in_doubt_keeps_the_link_from_an_older_one_that_passed_less_or_nothing(cell):
    cell.run("doubtful", a="passed", b="passed", c="inconclusive")
    cell.run("new", a="passed", b="passed", c="passed")
    cell.run("partial", a="passed", b=OUT, c=OUT)
    cell.run("new", a=OUT, b=OUT, c="inconclusive")
    assert cell.linked == "new"


def test_gc_keeps_the_last_proven_build_even_if_it_was_too_slow(cell):
    cell.run("slow", a="passed", b="passed", test_latency="failed")
    cell.run("partial", a="passed", b=OUT)
    assert (cell.linked, cell.after_gc()) == ("partial", ["slow", "partial"])


def test_a_new_check_does_not_send_the_link_back_and_gc_keeps_the_last_proven_build(cell):
    for name in ("oldest", "old", "new"):
        cell.run(name, a="passed")
    cell.run("new", a="passed", b=OUT)
    assert (cell.linked, cell.after_gc()) == ("new", ["old", "new"])
    assert list(cell.ledger.kept_builds().values()) == ["the newest, unproven build", "the last proven build"]


def test_an_interrupted_first_run_is_not_linked(cell):
    cell.run("old", a="passed")
    cell.run("new", a="passed", finished=False)
    cell.run("new", a="passed", finished=False)
    assert cell.linked == "old"
    cell.run("new", a=OUT)
    cell.run("new", a=OUT, finished=False)
    assert cell.linked == "new"


def test_an_outdated_outcome_is_dropped_and_the_rest_is_kept_whole(cell):
    key = cell.build("only")
    kept = outcome("a", "accepted", reason="few inputs", not_checked=("far positions",))
    cell.ledger.record(key, RunSummary([kept, outcome("b", "failed")]))
    cell.ledger.record(key, RunSummary([], outdated=lambda earlier: earlier.check == "b"))
    (found,) = cell.ledger.outcomes()[key]
    assert (found.status, found.reason, found.not_checked) == ("accepted", "few inputs", ("far positions",))
    assert cell.manifest("only")["not_checked"] == ["far positions"]


def test_gc_keeps_what_a_rerun_needs_and_lets_go_of_a_cell_whose_link_was_deleted(cell):
    parent, tokenizer, theirs = (f"objects/{cell.build(name)}" for name in ("parent", "tokenizer", "theirs"))
    cell.run("stale", a="passed")
    cell.run("linked", needs=[parent], a="passed")
    cell.run("linked", needs=[tokenizer], a="passed")
    cell.ledger.record_foreign([theirs], {"abc": Path("/exports/v1")})
    assert cell.after_gc() == ["parent", "tokenizer", "theirs", "linked"]
    assert (cell.ledger.foreign_path("abc"), cell.ledger.foreign_path("def")) == (Path("/exports/v1"), None)
    cell.ledger.link.unlink()
    assert (cell.after_gc(), cell.ledger.needs()[FOREIGN]) == (["theirs"], [theirs])


def test_a_link_to_a_build_that_the_ledger_lacks_is_free():
    assert choose_link({"new": outcomes(a="passed")}, "forgotten") == "new"
