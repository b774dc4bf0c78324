"""One cell from its first check to its last. Each part is made when a check first needs it."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from exportgate.assertions.claims import all_checks, checks_of, is_upgrade, names_read, suites_of
from exportgate.cells.artifact import Artifact, foreign_runtime, open_foreign, open_own
from exportgate.cells.building import build
from exportgate.cells.prepared_model import PreparedModel, prepare
from exportgate.cells.reference import EXACT, Reference
from exportgate.cells.run_config import RunConfig
from exportgate.cells.runner import Runner
from exportgate.core import hardware, libraries
from exportgate.core.errors import GateError, LeftOut, MatrixError, OnlyBuilt
from exportgate.core.precision import Rounding
from exportgate.graphs.module_outputs import modules_of
from exportgate.matrix.budgets import budgets_of, misplaced_budget
from exportgate.matrix.schema import Cell, Foreign
from exportgate.parity.answer import Answer
from exportgate.parity.metrics import require_responsive
from exportgate.parity.policy import Policy
from exportgate.runtimes import cuda
from exportgate.store.ledger import Ledger, RunSummary, is_sound
from exportgate.store.objects import Stored
from exportgate.tasks import Probe, Probes
from exportgate.workers.worker import WorkerLauncher


class CellRun:
    def __init__(self, cell: Cell, checks: Collection[str], run_config: RunConfig) -> None:
        """`checks` are those of ours that are selected."""
        self.cell, self.run_config, self._checks, self._suites = cell, run_config, checks, suites_of(checks)
        log = run_config.logs / cell.model.name / f"{cell.target.name}.log"
        self.launcher = WorkerLauncher(
            log,
            cell.model.timeout,
            lambda message: run_config.tell(f"{cell.id}: {message}"),
            threads=run_config.threads,
        )
        self._on_device = replace(self.launcher, fresh=cell.gpu)
        self.statuses: dict[str, str] = {}
        # Checks that did not run now, and whose last verdict keeps this build from being linked.
        self.earlier_failures: list[str] = []
        # What one check has measured and another can use, by kind.
        self.measured: dict[str, Any] = {}
        self.ledger = Ledger(run_config.store, cell.model.name, cell.target.name)
        self.stored: Stored | None = None

    @property
    def key(self) -> str | None:
        return self.stored.key if self.stored else None

    def made(self, part: str) -> bool:
        return part in vars(self)

    @cached_property
    def subject(self) -> PreparedModel:
        model, subjects = self.cell.model, self.run_config.subjects
        if model.name not in subjects:
            # A model's cells come one after another, so memory does not grow with the matrix.
            subjects.clear()
            try:
                subjects[model.name] = prepare(model, self.run_config.store, self.launcher)
            except GateError as error:
                subjects[model.name] = error
        subject = subjects[model.name]
        if isinstance(subject, GateError):
            raise subject
        return subject

    @cached_property
    def artifact(self) -> Artifact:
        target = self.cell.target
        # Whatever is plainly missing is found before anything is downloaded.
        if isinstance(target, Foreign):
            foreign_runtime(target)
            self._require_fit()
            return open_foreign(target, self.subject, self.launcher)
        if obstacle := target.obstacle():
            raise GateError(obstacle)
        self._require_fit()
        self.ledger.require_free_link()
        self.stored = build(target, self.subject, self.run_config.store, self.launcher)
        if self.cell.gpu and (obstacle := self._on_device.run("looking for a GPU", target.runtime.device_obstacle)):
            raise OnlyBuilt(obstacle)
        return open_own(target, self.stored.path, self.subject, self.launcher)

    def _require_fit(self) -> None:
        """The task of a checkpoint on the hub is not known until it has been fetched."""
        cell, task = self.cell, self.subject.task_name
        if misfit := cell.misfit(task):
            raise MatrixError(f"{cell.id}: {misfit}") if cell.named else LeftOut(misfit)
        if problem := misplaced_budget(cell, task):
            raise MatrixError(problem)

    @cached_property
    def budgets(self) -> dict[str, float]:
        """Those of the matrix's budgets that are for this model's task."""
        return {key: value for key, value in self.cell.budgets.items() if key in budgets_of(self.subject.task_name)}

    @cached_property
    def probes(self) -> Probes:
        subject, limits, given = self.subject, self.artifact.limits, self.artifact.loading.options
        options = {name: given[name] for name in ("outputs", "layer") if name in given}
        if (key := ("probes", limits, repr(options))) not in subject.known:
            arguments = subject.facts, limits, options, self.cell.model.probe_length, self.run_config.seed
            subject.known[key] = self.launcher.run("drawing probes", subject.task.probes, *arguments)
        return cast(Probes, subject.known[key])

    @cached_property
    def reference(self) -> Reference:
        reference = Reference(self.subject, self.probes, self.run_config.store, self.launcher)
        probes = self.probes.only({*names_read(self._checks), "watched"})
        wanted = [probes.baseline, *(probe for suite in self._suites for probe in probes.of_suite(suite))]
        wanted += probes.of_suite("upgrade") if self.run_config.recording else []
        try:
            if "test_not_broken" in self._checks:
                reference.layers(probes.smallest, self.tapped)
            reference.prepare(wanted)
            require_responsive(reference.answer(probes.baseline))
            precision = self.artifact.precision
            if precision.twin and precision.twin != EXACT:
                reference.prepare([probes.baseline, *probes.predicted(self._suites)], precision.twin)
            if paired := probes.paired(self._suites):
                reference.prepare([probes.baseline, *paired], precision.between_calls or EXACT)
        finally:
            reference.close()
        return reference

    @cached_property
    def tapped(self) -> bool:
        """Whether its layers are seen through taps on its modules, for want of a cache that shows them."""
        return not self.probes.of_suite("kvcache") and any(map(modules_of, self.artifact.files.values()))

    @cached_property
    def provenance(self) -> dict[str, Any]:
        """All that a later run needs in order to say what has changed."""
        target, artifact, checkpoint = self.cell.target, self.artifact, self.subject.checkpoint
        chain = [] if isinstance(target, Foreign) else target.chain
        needed = [*libraries.CORE, *(name for link in chain for name in link.requires), *artifact.runtime.requires]
        source = self.cell.model.source
        return {
            "source": self.run_config.shown(source.folder) if source.folder else str(source),
            "revision": checkpoint.commit,
            **dict(checkpoint.parts),
            "inputs": self.subject.inputs_digest,
            "chain": [link.name for link in chain],
            "options": {
                k: v for k, v in artifact.loading.options.items() if chain and k != "outputs" and v is not None
            },
            "files": artifact.digest(self.stored.digests if self.stored else {}),
            "libraries": libraries.versions(needed),
            "hardware": hardware.describe_cpu() + (f", {cuda.device_name()}" if self.cell.gpu else ""),
        }

    @cached_property
    def runner(self) -> Runner:
        return Runner(self.artifact, self.subject, self._on_device)

    def replay(self, probe: Probe) -> Answer:
        """The artifact's answer. Those that several checks look at are worked out once."""
        known: dict[Probe, Answer] = self.measured.setdefault("answers", {})
        if probe not in self._asked_again:
            return self.runner.replay(probe)
        if probe not in known:
            known[probe] = self.runner.replay(probe)
        return known[probe]

    @cached_property
    def _asked_again(self) -> set[Probe]:
        probes = self.probes
        return {probes.baseline, *probes.of_suite("tokens"), *probes.paired(self._suites)}

    @cached_property
    def policy(self) -> Policy:
        precision, budgets = self.artifact.precision, self.budgets
        miniature = bool(self.cell.model.source.miniature)
        sides = self.reference.answer, self.replay
        return Policy(precision, budgets, self.probes.baseline, *sides, miniature, self._redrawn)

    def expected(self, probes: Sequence[Probe], rounding: Rounding = EXACT) -> list[Answer]:
        """The reference's answers. If it has to be loaded for them, the artifact leaves memory first."""
        if self.reference.lacks(probes, rounding):
            self.unload()
            self.reference.prepare(probes, rounding)
        return [self.reference.answer(probe, rounding) for probe in probes]

    def _redrawn(self, probe: Probe, rounding: Rounding) -> Answer:
        return self.expected([probe], rounding)[0]

    def start(self) -> None:
        """Do what can fail for the whole cell. The reference leaves memory before the artifact enters it."""
        self.artifact  # noqa: B018
        if any(self.probes.of_suite(suite) for suite in self._suites):
            self.reference  # noqa: B018

    def unload(self) -> None:
        """Both load again when they are next asked."""
        for name in filter(self.made, ("runner", "reference")):
            getattr(self, name).close()

    def note(self, check: str, status: str) -> None:
        """A failure is written at once, so that it outlives this process."""
        self.statuses[check] = status
        if status == "failed":
            with suppress(GateError, OSError):
                self._record(finished=False)

    def close(self, finished: bool) -> None:
        """It is not `finished` if the run was interrupted before the last of its selected checks."""
        self.unload()
        self._record(finished)
        if self.key and finished:
            verdicts = self.ledger.builds()[self.key].items()
            self.earlier_failures = [k for k, v in verdicts if k not in self.statuses and not is_sound({k: v})]

    def _record(self, finished: bool) -> None:
        needs = [*self.stored.needs, f"objects/{self.stored.key}"] if self.stored else []
        needs += self.subject.needs if self.made("subject") else []
        needs += self.reference.needs if self.made("reference") else []
        if self.stored:
            expected = [name for name in checks_of(self.cell) if not is_upgrade(name)]
            self.ledger.record(self.stored.key, self.statuses, RunSummary(expected, needs, finished, self._outdated))
        elif self.made("artifact"):
            self.ledger.record_foreign(needs)

    def _outdated(self, name: str) -> bool:
        """A verdict on a check that the cell no longer has, or against a baseline that is being replaced."""
        if is_upgrade(name):
            return self.run_config.recording or bool(self.cell.recorded and name not in checks_of(self.cell))
        if "::" in name:
            return bool(self.run_config.collected) and name not in self.run_config.collected
        return name in all_checks() and name not in checks_of(self.cell)
