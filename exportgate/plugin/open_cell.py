"""The cell whose checks are running: how far its work has come, and the outcomes of its checks so far."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from exportgate.plan import asks
from exportgate.plan.claims import Claim
from exportgate.plugin.reuse import StoredPass
from exportgate.plugin.suites import all_checks, checks_of
from exportgate.run.connecting import Connection, connect, start_endpoint
from exportgate.run.executor import ArtifactExecutor, Executor
from exportgate.run.head_start import HeadStart
from exportgate.run.prepared_model import PreparedModel
from exportgate.run.starting import ReadyCell, start_cell
from exportgate.run.steps import BuiltCell, CellContext, Export, build_cell, open_export, prepare_model
from exportgate.store.objects import Stored
from exportgate.verdict.decision import Verdict, decide
from exportgate.verdict.outcome import USER_SUITE, Outcome, Status

# What saving a baseline asks, under a name that no check has.
_SNAPSHOT = "the baseline's entry"
_SNAPSHOT_CLAIM = Claim((asks.scores("scored", "own_scored"), asks.source_answers("watched"), asks.GRADED_FOR_BASELINE))


@dataclass
class OpenCell:
    """A cell from its first check to its last. Its steps are `build`, `open` and `start`, and each runs once."""

    context: CellContext
    # The names of its selected built-in checks.
    selected: Collection[str]
    # What each step has returned. A step that has not run, or has raised, leaves None.
    model: PreparedModel | None = None
    built: BuiltCell | None = None
    export: Export | None = None
    # A server has this in place of an export.
    connection: Connection | None = None
    executor: Executor | None = None
    ready: ReadyCell | None = None
    # Of the checks so far, and of the user's own tests.
    outcomes: list[Outcome] = field(default_factory=list)
    # An earlier pass that still stands, under --reuse-verdicts.
    reused: StoredPass | None = None
    # Once it is closed: why the link does not lead to this build.
    unlinked: str = ""

    def build(self) -> BuiltCell:
        """Prepare the model and export it, unless that has been done."""
        if self.built is None:
            self.model = prepare_model(self.context)
            self.context = self.context.with_time_for(self.model.source.facts.parameters.needed)
            with HeadStart(self.context, self.model, self._claims_to_plan()) as head_start:
                self.built = build_cell(self.context, self.model, on_export=head_start.begin)
        return self.built

    def open(self) -> Export:
        """Build the cell and open its artifact, unless that has been done."""
        if self.export is None:
            self.export = open_export(self.build())
        return self.export

    def start(self) -> ReadyCell:
        """Open the cell, plan its checks and have the reference answer, unless that has been done."""
        if self.ready is None:
            self.ready = self._start_endpoint() if self.context.cell.is_endpoint else self._start_artifact()
        return self.ready

    def _start_artifact(self) -> ReadyCell:
        export = self.open()
        self.executor = self.executor or ArtifactExecutor(export)
        return start_cell(export, self._claims_to_plan(), self.executor)

    def _start_endpoint(self) -> ReadyCell:
        built = self.build()
        self.connection = connect(built)
        ready = start_endpoint(built, self.connection, self.selected)
        self.executor = ready.executor
        return ready

    def end_check(self) -> None:
        """Free the memory that only the checks so far needed."""
        if self.ready:
            self.ready.executor.unload_extras()
            self.ready.executor.forget(keep=self.ready.plan.still_needed(finished=self.built_in_outcomes))

    @property
    def stored(self) -> Stored | None:
        """Its build in the store, if it is one of our own exports and has been built."""
        return self.built.stored if self.built else None

    @property
    def needs(self) -> list[str]:
        """The entries of the store that it has used."""
        needs = list(self.model.needs) if self.model else []
        if self.executor:
            needs += self.executor.needs
        if self.stored:
            needs += [*self.stored.needs, f"objects/{self.stored.key}"]
        return needs

    @property
    def verdict(self) -> Verdict:
        """The verdict on this run's outcomes alone."""
        return decide(self.with_unselected(self.outcomes))

    @property
    def built_in_outcomes(self) -> dict[str, Outcome]:
        """The outcomes of the built-in checks so far, by name."""
        return {outcome.check: outcome for outcome in self.outcomes if outcome.suite != USER_SUITE}

    @property
    def latest_outcomes(self) -> list[Outcome]:
        """The outcomes of the built-in checks in this run, and of the others in the pass that it reuses."""
        earlier = self.reused.outcomes if self.reused else {}
        return list({**earlier, **self.built_in_outcomes}.values())

    def with_unselected(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        """Return the outcomes, with a NOT_SELECTED one for each check that has none, but for the upgrade suite's."""
        started = {outcome.check for outcome in outcomes if outcome.suite != USER_SUITE}
        unselected = [
            Outcome(check, suite, Status.NOT_SELECTED)
            for check, suite in checks_of(self.context.cell).items()
            if check not in started and suite != "upgrade"
        ]
        return [*outcomes, *unselected]

    def _claims_to_plan(self) -> dict[str, Claim]:
        """Return the claims of the selected checks that are not reused, and that of a baseline being saved."""
        reused = self.reused.outcomes if self.reused else {}
        claims = {name: claim for name, claim in all_checks().items() if name in self.selected and name not in reused}
        if self.context.run_config.saves_baseline:
            claims[_SNAPSHOT] = _SNAPSHOT_CLAIM
        return claims
