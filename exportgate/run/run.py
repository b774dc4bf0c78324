"""The parts of one cell. Each is made when a check first needs it, from those above it."""

from dataclasses import replace
from functools import cached_property

from exportgate.core.errors import GateError, OnlyBuilt
from exportgate.core.precision import Precision, Rounding
from exportgate.matrix.budget_keys import TIME_BUDGETS, budgets_for
from exportgate.matrix.schema import Cell, Foreign
from exportgate.probes.groups import Probes, make_probes
from exportgate.run.answers import Answers, Questions
from exportgate.run.artifact import Artifact, open_foreign, open_own
from exportgate.run.building import build
from exportgate.run.clients import Clients
from exportgate.run.embeddings import on_the_embedding
from exportgate.run.foreign import foreign_runtime
from exportgate.run.prepared_model import PreparedModel
from exportgate.run.provenance import Provenance, provenance
from exportgate.run.reference import Reference
from exportgate.run.run_config import RunConfig
from exportgate.run.runner import Runner
from exportgate.run.timings import Timings
from exportgate.run.weights import ExactTwin, Weights
from exportgate.store.ledger import Ledger
from exportgate.store.objects import Stored
from exportgate.tasks.unsupported import explaining
from exportgate.timing.workload import Workload
from exportgate.workers.worker import WorkerLauncher


class CellRun:
    def __init__(self, cell: Cell, questions: Questions, run_config: RunConfig) -> None:
        """`questions` are those of the selected checks."""
        self.cell, self.run_config, self.questions = cell, run_config, questions
        self.launcher = WorkerLauncher(
            run_config.logs / cell.model.name / f"{cell.target.name}.log",
            cell.model.timeout,
            lambda message: run_config.tell(f"{cell.id}: {message}"),
            threads=run_config.threads,
            counting=lambda what, done, total: run_config.counting(f"{cell.id}: {what}", done, total),
        )
        self._on_device = replace(self.launcher, fresh=cell.gpu)
        self.ledger = Ledger(run_config.store, cell.model.name, cell.target.name)
        self.stored: Stored | None = None
        self._sides: set[Reference | Runner | Clients] = set()

    def made(self, part: str) -> bool:
        return part in vars(self)

    def start(self) -> None:
        """Do what can fail for the whole cell. The reference leaves memory before the artifact enters it."""
        if self.artifact and self.questions.groups and self.probes.among(self.questions.groups):
            self.answers, self.closest  # noqa: B018

    @cached_property
    def model(self) -> PreparedModel:
        return self.run_config.prepared(self.cell.model, self.launcher)

    @cached_property
    def budgets(self) -> dict[str, float]:
        return budgets_for(self.cell, self.model.source.task)

    @cached_property
    def built(self) -> Stored | None:
        """None for an export made elsewhere."""
        target = self.cell.target
        # Whatever is plainly missing is found before anything is downloaded, and a misfit before anything is built.
        if isinstance(target, Foreign):
            foreign_runtime(target)
        elif obstacle := target.obstacle():
            raise GateError(obstacle)
        self.budgets  # noqa: B018
        if not isinstance(target, Foreign):
            self.ledger.require_free_link()
            with explaining(self.model.source.checkpoint.folder, self.model.source.task.name):
                self.stored = build(target, self.model, self.run_config.store, self.launcher, self.budgets)
        return self.stored

    @cached_property
    def artifact(self) -> Artifact:
        target, stored = self.cell.target, self.built
        if isinstance(target, Foreign):
            return open_foreign(target, self.model.source, self.run_config.store, self.launcher)
        assert stored
        target = replace(target, precision=stored.plan.precision) if stored.plan else target
        if self.cell.gpu and (obstacle := self._on_device.run("looking for a GPU", target.runtime.device_obstacle)):
            raise OnlyBuilt(obstacle)
        return open_own(target, stored.path, self.model.source, self.launcher)

    @cached_property
    def provenance(self) -> Provenance:
        return provenance(self.cell, self.model, self.artifact, self.stored, self.run_config)

    @cached_property
    def probes(self) -> Probes:
        if (key := (self.artifact.limits, self.artifact.traits)) not in self.model.probes:
            arguments = self.model.source.facts, *key, self.cell.model.probe_length, self.run_config.seed
            probes = self.launcher.run("drawing probes", make_probes, *arguments)
            self.model.probes[key] = on_the_embedding(probes, self.model.source, self.artifact)
        return self.model.probes[key]

    @cached_property
    def runner(self) -> Runner:
        self._sides.add(runner := Runner(self.artifact, self.model.source, self._on_device))
        return runner

    @cached_property
    def reference(self) -> Reference:
        self._sides.add(reference := Reference(self.model, self.run_config.store, self.launcher))
        return reference

    @cached_property
    def weights(self) -> Weights:
        parts = self.model, self.run_config.store, self.launcher
        return Weights(self.artifact, str(self.provenance["files"]), *parts, needs=[])

    @cached_property
    def answers(self) -> Answers:
        """The artifact's and the original's."""
        questions = self.questions
        if self._exact_twin:
            questions = replace(questions, against_reference=frozenset(), against_itself=frozenset())
        return self._paired(self.reference, self.runner, self.artifact.precision, questions)

    @cached_property
    def closest(self) -> list[Answers]:
        """Those that hold the artifact most tightly. The first is of the artifact as it is served."""
        if not (twin := self._exact_twin):
            return [self.answers]
        reference, name = (
            Reference(self.model, self.run_config.store, self.launcher, twin),
            self.artifact.precision.name,
        )
        questions = replace(self.questions, scored=frozenset(), layers=False)
        sides = [
            (self.runner, twin.activations),
            *([(self.runner.unrounded(), twin.unrounded)] if twin.unrounded else []),
        ]
        return [
            self._paired(reference, runner, Precision(name, Rounding(activations=activations)), questions)
            for runner, activations in sides
        ]

    @property
    def _exact_twin(self) -> ExactTwin | None:
        asked = self.questions.against_reference | self.questions.against_itself
        return self.weights.exact_twin if asked else None

    def _paired(self, reference: Reference, runner: Runner, precision: Precision, questions: Questions) -> Answers:
        self._sides |= {reference, runner}
        answers = Answers(self.model.source, self.probes, reference, runner, precision, self.unload)
        answers.prepare(questions)
        return answers

    @cached_property
    def clients(self) -> Clients:
        self._sides.add(clients := Clients(self.artifact, self.model.source, self.launcher, self.unload))
        return clients

    @cached_property
    def timings(self) -> Timings:
        parts = self.artifact, self.model.source, self.run_config, self._on_device
        client = next((each for each in self.cell.clients if self.model.source.task.name in each.timed), None)
        return Timings(*parts, self.cell.model.workload, self.unload, client, self._fixed_length)

    @property
    def _fixed_length(self) -> int | None:
        """Budgets and a baseline's times are for a length that the user's inputs must not move."""
        if {*self.budgets} & {*TIME_BUDGETS}:
            return Workload().prompt_tokens
        return (self.cell.recorded or {}).get("times", {}).get("workload", {}).get("prompt_tokens") or None

    @property
    def needs(self) -> list[str]:
        """The entries of the store that it has used."""
        parts = [getattr(self, name) for name in ("model", "weights") if self.made(name)]
        found = [
            need
            for part in (*parts, *(side for side in self._sides if isinstance(side, Reference)))
            for need in part.needs
        ]
        return found + ([*self.stored.needs, f"objects/{self.stored.key}"] if self.stored else [])

    def unload(self) -> None:
        """Each side loads again when it is next asked."""
        for side in self._sides:
            side.close()
