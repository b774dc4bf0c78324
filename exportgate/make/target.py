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
    """The quality that an auto target aims at: the user's own budgets, and whether the defaults hold beside them."""

    budgets: Mapping[str, float] = field(default_factory=dict)
    defaults: bool = True


@dataclass(frozen=True)
class Job:
    """What an exporter is given. It writes its files into `folder`; the tokenizer and configs are added for it."""

    # The checkpoint, with its task and its facts.
    source: SourceModel
    # The value of every option of the target and of those that it is made from.
    options: Mapping[str, Any]
    folder: Path
    # The folder of the target that this one is made from.
    parent: Path | None
    store: Store
    # Everything that decides the artifact, apart from the checkpoint.
    recipe: Mapping[str, Any]
    # The objects in the store that the export has used, which `exportgate gc` must keep as long as the artifact.
    needs: list[str] = field(default_factory=list)
    # Everything that decides the checkpoint's answers.
    identity: Mapping[str, Any] = field(default_factory=dict)
    # The user's inputs to calibrate on.
    calibration: Path | None = None
    goal: Goal = field(default_factory=Goal)
    # An exporter that gives each matrix a format of its own appends its plan here.
    plans: list[QuantisationPlan] = field(default_factory=list)
    # The file in which `tell` leaves the latest step.
    progress: Path | None = None

    @property
    def checkpoint(self) -> Checkpoint:
        """The checkpoint that is being exported."""
        return self.source.checkpoint

    @property
    def made_from(self) -> Path:
        """The folder of the parent target's artifact."""
        assert self.parent is not None, "only a target with a parent is made from one"
        return self.parent

    def parent_graphs(self, suffix: str) -> dict[str, Path]:
        """Return the parent's graphs by role, leaving out any others in its folder, such as a converted tokenizer."""
        files = self.source.task.pipeline.find_files(self.made_from, suffix)
        if not files:
            raise GateError(f"it is made from {suffix} graphs with the usual names. Set `from` to a target with those.")
        return files

    def shared(self, key: Mapping[str, Any], build: Callable[[Path], None]) -> Path:
        """Return a folder that is built once for all the checkpoints that give the same `key` for this target.

        `build` fills the folder, and is called only if the store lacks it.
        """
        return self._obtain({"shared": key, "by": self.recipe}, build)

    def of_this_model(self, key: Mapping[str, Any], build: Callable[[Path], None]) -> Path:
        """Return a folder that is built once for all of this model's targets that give the same `key`."""
        return self._obtain({"shared": key, "of": self.identity}, build)

    def tell(self, step: str) -> None:
        """Log a step. The user sees the latest one whenever a long export says that it is still at work."""
        print(step, flush=True)
        if self.progress:
            self.progress.write_text(step, encoding="utf-8")

    def _obtain(self, recipe: Mapping[str, Any], build: Callable[[Path], None]) -> Path:
        stored = self.store.obtain(recipe, build, print)
        self.needs.append(f"objects/{stored.key}")
        return stored.path


@dataclass(frozen=True)
class Option:
    """A setting of a target, which `[targets.NAME]` in the matrix can change. With no `choices`, any value will do."""

    default: Any
    kind: type
    choices: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Target:
    """One way to export a model: the function that writes the files, and the runtime that runs them."""

    name: str
    export: Callable[[Job], None]
    runtime: Runtime
    # The target whose artifact this one is made from.
    parent: "Target | None" = None
    options: Mapping[str, Option] = field(default_factory=dict)
    precision: Precision = field(default_factory=Precision)
    # The distributions that the exporter needs. "a|b" is either of two.
    requires: tuple[str, ...] = ()
    # The extra of ours that installs them.
    extra: str | None = None
    # The outputs that its graphs have beside the logits.
    outputs: tuple[str, ...] = ()
    # Whether the model's `calibration` and `inputs` shape the artifact.
    calibrated: bool = False
    # Given the options, returns whatever else shapes the artifact, such as the hardware. It becomes part of the key.
    environment: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None
    # Given the options, returns a message if this machine lacks something besides `requires`, with the cure.
    precondition: Callable[[Mapping[str, Any]], str | None] | None = None
    # Given the options, with the "task" among them, returns the limits that they put on inputs.
    limits: Callable[[Mapping[str, Any]], Limits] | None = None
    # Given the options, returns the precision, for a target in which they decide it.
    precision_of: Callable[[Mapping[str, Any]], Precision] | None = None
    # The only tasks that it makes sense for. Empty is all of them.
    tasks: tuple[str, ...] = ()
    # Whether it searches for the smallest artifact within the cell's quality budgets, which then shape it.
    searches: bool = False
    # Whether its files and ports have the names that serving libraries look for.
    suits_clients: bool = True

    @property
    def chain(self) -> list["Target"]:
        """This target and those that it is made from, nearest first."""
        if self.parent is None:
            return [self]
        return [self, *self.parent.chain]

    @property
    def settings(self) -> dict[str, Any]:
        """The value of every option along the chain, and under "outputs" the extra outputs of the whole chain."""
        values: dict[str, Any] = {}
        outputs: list[str] = []
        for target in reversed(self.chain):
            for name, option in target.options.items():
                values[name] = option.default
            outputs.extend(target.outputs)
        values["outputs"] = outputs
        return values

    def with_options(self, name: str | None = None, **values: Any) -> "Target":
        """Return a copy with other values. An option that this target lacks goes to the one that it is made from."""
        options = dict(self.options)
        for_parent = {}
        for key, value in values.items():
            if key in options:
                options[key] = replace(options[key], default=value)
            else:
                for_parent[key] = value
        parent = self.parent.with_options(**for_parent) if self.parent else None
        changed = replace(self, name=name or self.name, options=options, parent=parent)
        return replace(changed, precision=self.precision_of(changed.settings)) if self.precision_of else changed

    def misfit(self, task: str) -> str | None:
        """Return the message that says why this target makes no sense for a task, or None if it suits the task."""
        if self.tasks and task not in self.tasks:
            return f"{self.name} makes no sense for the task {task}. It is for {', '.join(self.tasks)}."
        if task != TEXT_GENERATION and self.settings.get("last_logits"):
            return f"{self.name} has last_logits, which is only for the task {TEXT_GENERATION}."
        return None

    def obstacle(self) -> str | None:
        """Return the message that says why this target cannot be built here and how to cure that, or None if it can."""
        required = [name for target in self.chain for name in target.requires]
        nearest_extra = next((target.extra for target in self.chain if target.extra), None)
        if missing_libraries := libraries.advice(self.name, required, nearest_extra):
            return missing_libraries
        for target in self.chain:
            if target.precondition and (unmet := target.precondition(self.settings)):
                return unmet
        return self.runtime.obstacle()

    def made_from(self, graph: "Target") -> "Target":
        """Return a copy in whose chain `graph` replaces the target with no parent, as `from` in the matrix asks."""
        if self.parent is None:
            return graph
        # A conversion cannot bring back what its input has already rounded away.
        precision = graph.precision if self.precision.name == "fp32" else self.precision
        return replace(self, parent=self.parent.made_from(graph), precision=precision)


def traits_of(options: Mapping[str, Any]) -> ExportTraits:
    """Return what a target's settings say about the ports and shapes of its graphs."""
    static_shape = options.get("static_shape")
    if static_shape:
        static_shape = tuple(static_shape)
    return ExportTraits(options.get("cache"), static_shape, tuple(options["outputs"]), options.get("layer"))
