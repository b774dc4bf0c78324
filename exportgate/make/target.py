"""A target is an exporter with its options, and the runtime for what it writes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from exportgate.core import libraries
from exportgate.core.errors import GateError
from exportgate.core.limits import Limits
from exportgate.core.precision import Precision
from exportgate.core.quantisation_plan import QuantisationPlan
from exportgate.models.source import SourceModel
from exportgate.pipelines.pipeline import ExportTraits
from exportgate.runtimes.base import Runtime
from exportgate.sources.checkpoint import Checkpoint
from exportgate.store.objects import Store
from exportgate.tasks import TEXT_GENERATION


@dataclass(frozen=True)
class Goal:
    """A cell's quality budgets: the user's own, and whether the defaults hold beside them."""

    budgets: Mapping[str, float] = field(default_factory=dict)
    defaults: bool = True


@dataclass(frozen=True)
class Job:
    """What an exporter is given. It writes its files into `folder`; tokenizer and configs are added for it."""

    source: SourceModel
    options: Mapping[str, Any]
    folder: Path
    parent: Path | None
    store: Store
    # What decides the artifact, apart from the checkpoint.
    recipe: Mapping[str, Any]
    needs: list[str] = field(default_factory=list)
    # What decides the checkpoint's answers; the user's inputs to calibrate on; and what an auto target aims at.
    identity: Mapping[str, Any] = field(default_factory=dict)
    calibration: Path | None = None
    goal: Goal = field(default_factory=Goal)
    # An exporter that gives each matrix a format of its own adds its plan.
    plans: list[QuantisationPlan] = field(default_factory=list)
    progress: Path | None = None

    @property
    def checkpoint(self) -> Checkpoint:
        return self.source.checkpoint

    @property
    def made_from(self) -> Path:
        assert self.parent is not None, "only a target with a parent is made from one"
        return self.parent

    def parent_graphs(self, suffix: str) -> dict[str, Path]:
        """By role. Its folder may hold other graphs, such as a converted tokenizer."""
        if not (files := self.source.task.pipeline.find_files(self.made_from, suffix)):
            raise GateError(f"it is made from {suffix} graphs with the usual names. Set `from` to a target with those.")
        return files

    def shared(self, key: Mapping[str, Any], build: Callable[[Path], None]) -> Path:
        """A folder that is built once for all the checkpoints that give the same `key`."""
        return self._obtain({"shared": key, "by": self.recipe}, build)

    def of_this_model(self, key: Mapping[str, Any], build: Callable[[Path], None]) -> Path:
        """A folder that is built once for all the targets that give the same `key`."""
        return self._obtain({"shared": key, "of": self.identity}, build)

    def tell(self, step: str) -> None:
        """It goes to the log, and the user sees the latest whenever a long export says that it is still at work."""
        print(step, flush=True)
        if self.progress:
            self.progress.write_text(step, encoding="utf-8")

    def _obtain(self, recipe: Mapping[str, Any], build: Callable[[Path], None]) -> Path:
        stored = self.store.obtain(recipe, build, print)
        self.needs.append(f"objects/{stored.key}")
        return stored.path


@dataclass(frozen=True)
class Option:
    default: Any
    kind: type
    choices: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Target:
    name: str
    export: Callable[[Job], None]
    runtime: Runtime
    parent: "Target | None" = None
    options: Mapping[str, Option] = field(default_factory=dict)
    precision: Precision = field(default_factory=Precision)
    # Distributions that the exporter needs, and the extra of ours that installs them.
    requires: tuple[str, ...] = ()
    extra: str | None = None
    # What it promises beside the logits.
    outputs: tuple[str, ...] = ()
    # Whether the model's `calibration` and `inputs` shape the artifact.
    calibrated: bool = False
    # Whatever else shapes it, such as the hardware. It becomes part of the key.
    environment: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None
    # Given its options, what it lacks here besides `requires`, with the cure.
    precondition: Callable[[Mapping[str, Any]], str | None] | None = None
    # The limits that its options, and the "task" among them, put on inputs.
    limits: Callable[[Mapping[str, Any]], Limits] | None = None
    # The only tasks that it makes sense for. Empty is all of them.
    tasks: tuple[str, ...] = ()
    # Whether the cell's quality budgets shape it.
    searches: bool = False

    @property
    def chain(self) -> list["Target"]:
        """This target and those it is made from, nearest first."""
        return [self, *(self.parent.chain if self.parent else [])]

    @property
    def settings(self) -> dict[str, Any]:
        """The value of every option along the chain, and the `outputs` that the chain promises."""
        values = {name: option.default for link in reversed(self.chain) for name, option in link.options.items()}
        return values | {"outputs": [name for link in reversed(self.chain) for name in link.outputs]}

    def with_options(self, name: str | None = None, **values: Any) -> "Target":
        """A copy with other values. An option that this target lacks goes to the one that it is made from."""
        own = {key: replace(option, default=values.pop(key, option.default)) for key, option in self.options.items()}
        parent = self.parent.with_options(**values) if self.parent else None
        return replace(self, name=name or self.name, options=own, parent=parent)

    def misfit(self, task: str) -> str | None:
        """Why this target makes no sense for a task."""
        if self.tasks and task not in self.tasks:
            return f"{self.name} makes no sense for the task {task}. It is for {', '.join(self.tasks)}."
        if task != TEXT_GENERATION and self.settings.get("static_shape"):
            return f"{self.name} has a static_shape, which is only for the task {TEXT_GENERATION}."
        if task != TEXT_GENERATION and self.settings.get("last_logits"):
            return f"{self.name} has last_logits, which is only for the task {TEXT_GENERATION}."
        return None

    def obstacle(self) -> str | None:
        """Why this target cannot be built here, with the cure."""
        extra = next((link.extra for link in self.chain if link.extra), None)
        absent = libraries.advice(self.name, [name for link in self.chain for name in link.requires], extra)
        others = (link.precondition(self.settings) for link in self.chain if link.precondition)
        return absent or next(filter(None, others), None) or self.runtime.obstacle()

    def made_from(self, graph: "Target") -> "Target":
        """A copy whose chain starts at `graph`."""
        if self.parent is None:
            return graph
        # A conversion cannot bring back what its input has already rounded away.
        precision = graph.precision if self.precision.name == "fp32" else self.precision
        return replace(self, parent=self.parent.made_from(graph), precision=precision)


def traits_of(options: Mapping[str, Any]) -> ExportTraits:
    shape = options.get("static_shape")
    return ExportTraits(options.get("cache"), shape and tuple(shape), tuple(options["outputs"]), options.get("layer"))
