"""One cell from its first check to its last. Each part is made when a check first needs it."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from exportgate.errors import GateError, LeftOut, MatrixError, OnlyBuilt
from exportgate.gate.artifact import Artifact, foreign_runtime, open_foreign, open_own
from exportgate.gate.building import build
from exportgate.gate.reference import EXACT, Reference
from exportgate.gate.runner import Runner
from exportgate.gate.subject import Subject, prepare
from exportgate.ledger import Ledger
from exportgate.matrix.budgets import budgets_of, misplaced_budget
from exportgate.matrix.schema import Cell, Foreign
from exportgate.parity.metrics import require_responsive
from exportgate.parity.policy import Policy
from exportgate.store import Store, Stored
from exportgate.tasks import Probes
from exportgate.workers.worker import Workplace


@dataclass(frozen=True)
class Setting:
    """What all the cells of a run share."""

    store: Store
    logs: Path
    seed: int
    tell: Callable[[str], None]
    # Models that are ready, or the reason why not, by name.
    subjects: dict[str, Subject | GateError]


class CellRun:
    def __init__(self, cell: Cell, suites: Collection[str], setting: Setting) -> None:
        self.cell, self.setting, self._suites = cell, setting, suites
        log = setting.logs / cell.model.name / f"{cell.target.name}.log"
        self.place = Workplace(log, cell.model.timeout, lambda message: setting.tell(f"{cell.id}: {message}"))
        self._on_device = replace(self.place, fresh=cell.gpu)
        self.statuses: dict[str, str] = {}
        self._ledger = Ledger(setting.store, cell.model.name, cell.target.name)
        self._stored: Stored | None = None

    @cached_property
    def subject(self) -> Subject:
        model, subjects = self.cell.model, self.setting.subjects
        if model.name not in subjects:
            try:
                subjects[model.name] = prepare(model, self.setting.store, self.place)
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
            return open_foreign(target, self.subject, self.place)
        if obstacle := target.obstacle():
            raise GateError(obstacle)
        self._require_fit()
        self._ledger.require_free_link()
        self._stored = build(target, self.subject, self.setting.store, self.place)
        if self.cell.gpu and (obstacle := self._on_device.run("looking for a GPU", target.runtime.device_obstacle)):
            raise OnlyBuilt(obstacle)
        return open_own(target, self._stored, self.subject, self.place)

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
        arguments = self.artifact.limits, self.artifact.loading.options, self.cell.model.probe_length, self.setting.seed
        return self.place.run("drawing probes", self.subject.task.probes, self.subject.facts, *arguments)

    @cached_property
    def reference(self) -> Reference:
        reference = Reference(self.subject, self.probes, self.setting.store, self.place)
        wanted = [self.probes.baseline, *(probe for suite in self._suites for probe in self.probes.of_suite(suite))]
        try:
            reference.prepare(wanted)
            require_responsive(reference.answer(self.probes.baseline))
            precision = self.artifact.precision
            if precision.twin and precision.twin != EXACT:
                reference.prepare([self.probes.baseline, *self.probes.predicted(self._suites)], precision.twin)
            if paired := self.probes.paired(self._suites):
                reference.prepare([self.probes.baseline, *paired], precision.between_calls or EXACT)
        finally:
            reference.close()
        return reference

    @cached_property
    def runner(self) -> Runner:
        return Runner(self.artifact, self.subject, self._on_device)

    @cached_property
    def policy(self) -> Policy:
        precision, budgets = self.artifact.precision, self.budgets
        miniature = bool(self.cell.model.source.miniature)
        return Policy(precision, budgets, self.probes.baseline, self.reference.answer, self.runner.replay, miniature)

    def start(self) -> None:
        """Do what can fail for the whole cell. The reference leaves memory before the artifact enters it."""
        self.artifact  # noqa: B018
        if any(self.probes.of_suite(suite) for suite in self._suites):
            self.reference  # noqa: B018

    def close(self) -> None:
        for name in ("runner", "reference"):
            if name in vars(self):
                getattr(self, name).close()
        if self._stored:
            self._ledger.record(self._stored.key, self.statuses)

    def describe(self) -> dict[str, Any]:
        """What is known of the cell so far, for the reports."""
        made, source = vars(self), self.cell.model.source
        about: dict[str, Any] = {"source": str(source), "miniature": bool(source.miniature), "artifact": None}
        notes = ["miniature"] if source.miniature else []
        if self._stored:
            published = self._ledger.link.resolve() == self._stored.path.resolve()
            path = self._ledger.link if published else self._stored.path
            files = {file.name: file.stat().st_size for file in sorted(self._stored.path.iterdir()) if file.is_file()}
            about["artifact"] = _artifact(path, files, self._stored.reused) | {"key": self._stored.key}
        elif "artifact" in made:
            files = {file.name: file.stat().st_size for file in self.artifact.graph_files if file.is_file()}
            about["artifact"] = _artifact(self.artifact.path, files, reused=False)
        if "artifact" in made:
            precision = self.artifact.precision
            about |= {
                "precision": precision.name,
                "commit": self.subject.checkpoint.commit,
                "task": self.subject.task_name,
            }
            notes += [*self.artifact.limits.notes(), *self.artifact.unchecked, *self.subject.facts.notes]
            if not self.artifact.own and precision.name != "fp32":
                notes.append(f"judged as {precision.name}" + ("" if precision.twin else ", by budgets"))
            notes += [f"budget {key} = {value:g}" for key, value in self.budgets.items()]
        if "probes" in made:
            about["coverage"] = coverage = dict(self.probes.coverage)
            notes += [f"{boundary} not reached" for boundary in coverage.get("not_reached", [])]
            notes += [f"{count} of your inputs cut to fit" for count in [coverage.get("inputs_cut")] if count]
        if "runner" in made:
            about["runtime"] = dict(self.runner.effective)
        return {**about, "notes": notes, "log": shown(self.place.log)}


def _artifact(path: Path, files: dict[str, int], reused: bool) -> dict[str, Any]:
    return {"path": shown(path), "bytes": sum(files.values()), "reused": reused, "files": files}


def shown(path: Path) -> str:
    """A path as a user would type it from where they ran the command."""
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
