"""What a report says of one cell, and of a whole run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from exportgate.verdict.decision import Result, Verdict, decide
from exportgate.verdict.outcome import Outcome, Status

# The metrics that are times.
TIMES = ("first_token_ms", "decode_ms", "latency_ms")


@dataclass(frozen=True)
class CellReport:
    """One cell's outcomes in one run, with what else is known of it."""

    model: str
    target: str
    # One for each check that the cell has, even if it was not selected, and one for each test of the user's own.
    outcomes: Sequence[Outcome]
    # Why the link artifacts/MODEL/TARGET does not lead to this build. It is empty if it does, or if there is none.
    unlinked: str = ""
    # The rest of its entry in report.json: its task, files, provenance, notes and times. No verdict rests on it.
    # `describe` in plugin/description.py makes it.
    about: Mapping[str, Any] = field(default_factory=dict)

    @property
    def id(self) -> str:
        """MODEL/TARGET."""
        return f"{self.model}/{self.target}"

    @cached_property
    def verdict(self) -> Verdict:
        """The verdict on this run's outcomes alone."""
        return decide(self.outcomes)

    @property
    def status(self) -> str:
        """The verdict as report.json's `status`: passed, failed, error, built, or "skipped" for any other."""
        result = self.verdict.result
        return result.value if result in (Result.PASSED, Result.FAILED, Result.ERROR, Result.BUILT) else "skipped"

    @property
    def is_partial(self) -> bool:
        """Whether its verdict could be worse with the checks that were not selected."""
        return not self.verdict.failed and any(outcome.status is Status.NOT_SELECTED for outcome in self.outcomes)

    @property
    def is_miniature(self) -> bool:
        """Whether its model has random weights."""
        return bool(self.about.get("miniature"))

    @property
    def precision(self) -> str:
        """The name of the artifact's precision. A cell with no artifact counts as fp32."""
        name: str = self.about.get("precision", "fp32")
        return name

    @property
    def interleaved(self) -> Mapping[str, Any]:
        """Its times, if it was timed interleaved with the model's other artifacts.

        `ms` and `pytorch_ms` have a request's time in each round, and `workload` and `request` say what was timed.
        If the timing could not be done, there is only a `problem`.
        """
        times: Mapping[str, Any] = self.about.get("in_turns", {})
        return times

    @property
    def checks(self) -> list[Outcome]:
        """The outcomes of the checks that pytest started."""
        return [outcome for outcome in self.outcomes if outcome.test_id]

    @property
    def complete(self) -> bool:
        """Whether this run started every check that the cell has. A manifest's `complete` is over all runs."""
        return len(self.checks) == len(self.outcomes)

    @property
    def first_failures(self) -> list[Outcome]:
        """The checks that went wrong, without those that only repeat an earlier one's cause."""
        return [outcome for outcome in self.having(Status.FAILED, Status.ERROR) if not outcome.repeats]

    def having(self, *statuses: Status) -> list[Outcome]:
        """Return the checks that pytest started, and that ended with one of these statuses."""
        return [outcome for outcome in self.checks if outcome.status in statuses]

    def outcome(self, check: str) -> Outcome | None:
        """Return a check's outcome, or None if pytest did not start it."""
        return next((outcome for outcome in self.checks if outcome.check == check), None)

    def metrics(self, check: str) -> dict[str, float]:
        """Return a check's finite metrics. One that did not run has none."""
        outcome = self.outcome(check)
        if outcome is None:
            return {}
        return {name: value for name, value in outcome.metrics.items() if value is not None}

    def details(self, check: str) -> Mapping[str, Any]:
        """Return what a check recorded beside its metrics. One that did not run has nothing."""
        outcome = self.outcome(check)
        return outcome.details if outcome else {}


@dataclass(frozen=True)
class Shard:
    """The part of a run that `--shard=INDEX/COUNT` selects."""

    index: int
    count: int
    # The selected cells of all the shards.
    cells: list[str]
    # What the shards of one run have in common: the CI run's id, a digest of the matrix, and the options.
    run: str | None = None
    matrix: str | None = None
    options: dict[str, Any] | None = None


@dataclass(frozen=True)
class Report:
    """All that is known of one run. Every view is made from this."""

    created: str
    exit_code: int
    libraries: Mapping[str, str | None]
    cells: Sequence[CellReport]
    # The cells that matched and were left out, each with the option that would add it, or why none would.
    left_out: Mapping[str, str] = field(default_factory=dict)
    # Why the run failed, if no cell shows that; and what was asked for and not done.
    problems: Sequence[str] = ()
    shard: Shard | None = None
    # How many shards `exportgate merge` made it from.
    merged: int | None = None
