"""The cell whose checks are running. It takes their outcomes to the ledger, the model card and `--reuse-verdicts`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from exportgate.core.errors import GateError
from exportgate.plugin.reuse import StoredPass, keep_pass
from exportgate.plugin.suites import SUITES, all_checks, checks_of
from exportgate.reports.card import write_card
from exportgate.reports.cell import CellReport
from exportgate.reports.description import describe
from exportgate.reports.link import why_unlinked
from exportgate.run.run import CellRun
from exportgate.store.ledger import RunSummary
from exportgate.verdict.decision import Verdict, decide
from exportgate.verdict.outcome import USER_SUITE, Outcome, Status

# The check whose cases depend on --hypothesis-seed.
_SEEDED = "test_drawn_shapes"
# A card is of the files, and its readers know nothing of a baseline.
_CLAIMS = {suite: claim for suite, claim in SUITES.items() if suite != "upgrade"}


@dataclass
class OpenCell:
    run: CellRun
    # Of the checks so far, and of the user's own tests.
    outcomes: list[Outcome] = field(default_factory=list)
    # An earlier pass that still stands, under --reuse-verdicts.
    reused: StoredPass | None = None
    # Once it is closed: why the link does not lead to this build.
    unlinked: str = ""

    @property
    def about(self) -> dict[str, Any]:
        return describe(self.run, self.reused.about if self.reused else None)

    @property
    def verdict(self) -> Verdict:
        return decide(self._with_the_rest(self.outcomes))

    @property
    def ours(self) -> dict[str, Outcome]:
        """The outcomes of the built-in checks so far, by name."""
        return {outcome.check: outcome for outcome in self.outcomes if outcome.suite != USER_SUITE}

    def add(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        if outcome.status is Status.FAILED:
            # It is written at once, so that it outlives this process.
            with suppress(GateError, OSError):
                self._record(finished=False)

    def close(self, finished: bool) -> None:
        """Unload the cell and record its outcomes. It is not `finished` if the run was interrupted in it."""
        run = self.run
        run.unload()
        self._record(finished)
        if not finished:
            return
        if run.stored:
            self.unlinked = why_unlinked(
                run.ledger, run.stored.key, run.run_config.shown(run.ledger.link), self.verdict
            )
        if run.made("artifact") and any(not outcome.reused for outcome in self.ours.values()):
            keep_pass(run, self.about, self._with_the_rest(self._latest))

    @property
    def _latest(self) -> list[Outcome]:
        """The outcomes of the built-in checks in this run, and of the others in the pass that it reuses."""
        return list({**(self.reused.outcomes if self.reused else {}), **self.ours}.values())

    def _with_the_rest(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        """Return the outcomes, with one for each check of the build itself that has none."""
        started = {outcome.check for outcome in outcomes if outcome.suite != USER_SUITE}
        rest = [
            Outcome(check, suite, Status.NOT_SELECTED)
            for check, suite in checks_of(self.run.cell).items()
            if check not in started and suite != "upgrade"
        ]
        return [*outcomes, *rest]

    def _record(self, finished: bool) -> None:
        run = self.run
        if run.stored:
            summary = RunSummary(self._for_the_ledger(), run.needs, finished, self._is_outdated)
            run.ledger.record(run.stored.key, summary)
            write_card(
                run, CellReport(run.cell.model.name, run.cell.target.name, self._latest, about=self.about), _CLAIMS
            )
        elif run.made("artifact") and not self.reused:
            run.ledger.record_foreign(run.needs, str(run.provenance["files"]), run.artifact.path)

    def _for_the_ledger(self) -> list[Outcome]:
        outcomes = []
        for outcome in self._with_the_rest(self.outcomes):
            # Two tests of the user's own may have one name.
            outcomes.append(replace(outcome, check=outcome.test_id) if outcome.suite == USER_SUITE else outcome)
        # A pass with one seed must not erase a failure with another.
        seeded = self.ours.get(_SEEDED)
        if seeded and seeded.status in (Status.FAILED, Status.INCONCLUSIVE):
            outcomes.append(replace(seeded, check=self._seeded_name))
        return outcomes

    @property
    def _seeded_name(self) -> str:
        return f"{_SEEDED} with seed {self.run.run_config.seed}"

    def _is_outdated(self, earlier: Outcome) -> bool:
        """Return whether an outcome in the ledger no longer counts."""
        cell, run_config = self.run.cell, self.run.run_config
        if earlier.check == self._seeded_name:
            return _SEEDED in self.ours and not decide([self.ours[_SEEDED]]).blocks
        if earlier.suite == USER_SUITE:
            # The project no longer has that test.
            return bool(run_config.collected) and earlier.check not in run_config.collected
        is_gone = earlier.check in all_checks() and earlier.check not in checks_of(cell)
        if earlier.suite == "upgrade":
            # It was against a baseline that is being replaced. A run with no baseline says nothing of it.
            return run_config.recording or (is_gone and bool(cell.recorded))
        return is_gone
