"""The matrix, once read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from exportgate.core.limits import Limits
from exportgate.make.target import Target
from exportgate.models.clients.base import Client
from exportgate.sources.hub_exports import Address, Listing


@dataclass(frozen=True)
class Source:
    """Exactly one of `hub_id`, `folder` and `miniature` is set."""

    hub_id: str | None = None
    folder: Path | None = None
    miniature: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    model_class: str | None = None
    # One to merge into it. It may also be an adapter itself, which shows only in its files.
    adapter: "Source | None" = None

    @property
    def name(self) -> str:
        return f"miniature of {self.miniature}" if self.miniature else str(self.hub_id or self.folder)

    @property
    def public_name(self) -> str:
        """Its name in an artifact's folder, which is published. A folder's whole path is nobody else's business."""
        return self.folder.name if self.folder else self.name

    @property
    def may_have_modules(self) -> bool:
        """Those of sentence-transformers: its own, or its base's."""
        signs = ("modules.json", "1_Pooling", "adapter_config.json")
        return bool(self.hub_id or self.adapter or (self.folder and any((self.folder / n).exists() for n in signs)))

    def __str__(self) -> str:
        return self.name + (f" with the adapter {self.adapter}" if self.adapter else "")


@dataclass(frozen=True)
class Foreign:
    """An export made elsewhere. It stands where a target would."""

    name: str
    path: Path
    precision: str | None = None
    names: Mapping[str, str] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    # By output: the function that is baked in after it.
    transforms: Mapping[str, str] = field(default_factory=dict)
    # In place of `path`, with the repository's files if they have been listed.
    hub: Address | None = None
    listing: Listing | None = None
    # For a variant: the name of the entry that stands for them all, and its own graphs in the folder.
    entry: str | None = None
    graphs: tuple[str, ...] = ()
    # Why an entry's variants could not be listed.
    problem: str | None = None
    # In place of its model's.
    clients: tuple[str, ...] | None = None

    def answers_to(self, name: str) -> bool:
        """An entry that could not be listed stands in for any of its variants."""
        return name in (self.name, self.entry) or bool(self.problem and name.startswith(f"{self.name}-"))


@dataclass(frozen=True)
class Waiver:
    """One check of one target that may fail, or may be inconclusive, and the user's reason for that."""

    target: str
    check: str
    reason: str


@dataclass(frozen=True)
class ModelEntry:
    name: str
    source: Source
    targets: tuple[Target | Foreign, ...]
    task: str | None = None
    inputs: Path | None = None
    calibration: Path | None = None
    # In place of the matrix's.
    clients: tuple[str, ...] | None = None
    large: bool = False
    probe_length: int = 1024
    timeout: int = 3600
    # By target name in lower case: with the matrix's budgets filled in, and without.
    budgets: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    own_budgets: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    # Whether it lists its targets itself, and does not take the matrix's.
    lists_targets: bool = False
    # The fields of a Workload that the matrix sets.
    workload: Mapping[str, int] = field(default_factory=dict)
    known_failures: tuple[Waiver, ...] = ()
    # The checks that may be inconclusive.
    accepted: tuple[Waiver, ...] = ()


@dataclass(frozen=True)
class Matrix:
    models: tuple[ModelEntry, ...]
    targets: Mapping[str, Target]
    # Those for every model, by target name in lower case.
    budgets: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    clients: tuple[str, ...] = ()


@dataclass(frozen=True)
class Cell:
    model: ModelEntry
    target: Target | Foreign
    # The option that would add this cell to a run that leaves it out.
    left_out: str | None = None
    # Whether this target was asked for with this model in mind.
    named: bool = False
    # Its entry in the baseline, and whether that is all that is left of it.
    recorded: Mapping[str, Any] | None = None
    gone: bool = False
    # Those that were asked for and take its format.
    clients: tuple[Client, ...] = ()

    @property
    def id(self) -> str:
        return f"{self.model.name}/{self.target.name}"

    @property
    def gpu(self) -> bool:
        return isinstance(self.target, Target) and self.target.runtime.gpu

    @property
    def has_other_outputs(self) -> bool:
        """Whether it may have outputs beside the main one. No graph is opened, and nothing fetched, to find out."""
        embeds = self.model.task in (None, "feature-extraction") and self.model.source.may_have_modules
        return isinstance(self.target, Foreign) or bool(self.target.settings["outputs"]) or embeds

    @property
    def has_last_logits(self) -> bool:
        return isinstance(self.target, Target) and bool(self.target.settings.get("last_logits"))

    @property
    def budgets(self) -> Mapping[str, float]:
        return self.model.budgets.get(self.target.name.lower(), {})

    def misfit(self, task: str) -> str | None:
        return self.target.misfit(task) if isinstance(self.target, Target) else None
