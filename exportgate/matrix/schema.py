"""The matrix once it is read: its models, their sources and targets, and the cells that those make."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from exportgate.core.limits import Limits
from exportgate.make.target import Target
from exportgate.models.clients.base import Client
from exportgate.sources.checkpoint import UserModule
from exportgate.sources.hub_exports import Address, Listing

# A folder with one of these may have modules of sentence-transformers. An adapter's base may have them.
_SIGNS_OF_MODULES = ("modules.json", "1_Pooling", "adapter_config.json")
# The hub's cache names a model's folder by its commit, which tells a reader nothing.
_IN_HUB_CACHE = re.compile(r"(?:^|/)models--(?P<repository>[^/]+)/snapshots/[^/]+$")


@dataclass(frozen=True)
class Source:
    """Where a model's checkpoint comes from: one of `hub_id`, `folder`, `miniature`, `module` and `recording`."""

    hub_id: str | None = None
    folder: Path | None = None
    # A model type, such as "llama", to make with small random weights.
    miniature: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    # The class that loads it, as "package.module:Name".
    model_class: str | None = None
    # An adapter to merge into it. A source may also be an adapter itself, which shows only in its files.
    adapter: "Source | None" = None
    module: UserModule | None = None
    # A file that `exportgate record` wrote, and the name of the source in it, if it can be read.
    recording: Path | None = None
    recorded_name: str | None = None

    @property
    def name(self) -> str:
        """Its hub id, its path or its function, for messages."""
        if self.module:
            return self.module.function
        if self.recording:
            return self.recorded_name or self.recording.name
        return f"miniature of {self.miniature}" if self.miniature else str(self.hub_id or self.folder)

    @property
    def public_name(self) -> str:
        """Its name in an artifact's folder, which is published. A folder's whole path is nobody else's business."""
        return self.cached_repository or (self.folder.name if self.folder else self.name)

    @property
    def cached_repository(self) -> str | None:
        """The hub id of a folder that lies in the hub's cache."""
        cached = _IN_HUB_CACHE.search(self.folder.as_posix()) if self.folder else None
        return cached["repository"].replace("--", "/") if cached else None

    @property
    def may_have_modules(self) -> bool:
        """Whether it, or its base, may have modules of sentence-transformers. Nothing is fetched to find out."""
        if self.hub_id or self.adapter or self.recording:
            return True
        if self.folder is None:
            return False
        return any((self.folder / name).exists() for name in _SIGNS_OF_MODULES)

    def __str__(self) -> str:
        name = self.cached_repository or self.name
        return f"{name} with the adapter {self.adapter}" if self.adapter else name


@dataclass(frozen=True)
class Foreign:
    """An export made elsewhere. It stands where a target would."""

    name: str
    path: Path
    precision: str | None = None
    # The graph's own name for a port, by our name for it.
    names: Mapping[str, str] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    # By output: the name of a function that the graph has already applied to it. See pipelines/transforms.py.
    transforms: Mapping[str, str] = field(default_factory=dict)
    # For an export on the hub: its address, which is used in place of `path`, and its repository's files if listed.
    hub: Address | None = None
    listing: Listing | None = None
    # For a variant: the NAME of the [artifacts.NAME] table that it came from, and its own graphs in the folder.
    entry: str | None = None
    graphs: tuple[str, ...] = ()
    # Why an entry's variants could not be listed.
    problem: str | None = None
    # The clients to check it in, in place of its model's.
    clients: tuple[str, ...] | None = None

    def answers_to(self, name: str) -> bool:
        """Return whether a user who writes this name means this export."""
        if name in (self.name, self.entry):
            return True
        # An entry that could not be listed stands in for any of its variants.
        return bool(self.problem) and name.startswith(f"{self.name}-")


@dataclass(frozen=True)
class Endpoint:
    """A running server with the OpenAI API. It stands where a target would."""

    name: str
    # The API's base, such as http://127.0.0.1:8080/v1.
    url: str
    # What the server calls the model. None if that is to be found in its list.
    served_name: str | None = None
    # The environment variable that holds its key.
    api_key_env: str | None = None
    # The precision whose budgets it is held to. With None, any precision may pass.
    precision: str | None = None

    def answers_to(self, name: str) -> bool:
        """Return whether a user who writes this name means this server."""
        return name == self.name


# What a model can be checked on: an export of ours, an export made elsewhere, or a server.
AnyTarget = Target | Foreign | Endpoint


@dataclass(frozen=True)
class Waiver:
    """One check of one target that may fail, or may be inconclusive, and the user's reason for that."""

    target: str
    check: str
    reason: str


@dataclass(frozen=True)
class ModelEntry:
    """One [models.NAME], with what the matrix sets for every model filled in."""

    name: str
    source: Source
    targets: tuple[AnyTarget, ...]
    # None if it is to be inferred from the checkpoint.
    task: str | None = None
    # The user's own inputs: those to check on, and those to calibrate on.
    inputs: Path | None = None
    calibration: Path | None = None
    # For an embedder: the prefix of a "query" and of a "document" among those inputs.
    prompts: Mapping[str, str] = field(default_factory=dict)
    # The clients to check it in, in place of the matrix's.
    clients: tuple[str, ...] | None = None
    # Whether only --large or --gpu runs it.
    large: bool = False
    # How long the long probes are, in tokens.
    probe_length: int = 1024
    # In seconds, for each cell. A large model gets more, unless the matrix sets it.
    timeout: int = 3600
    sets_timeout: bool = False
    # Both are by target name in lower case. `budgets` includes those for every model, and `own_budgets` does not.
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
    """All that models.toml says, or that `--model` and the options beside it stand for."""

    models: tuple[ModelEntry, ...]
    # Every target that can be named, whether or not a model lists it.
    targets: Mapping[str, Target]
    # The budgets for every model, by target name in lower case.
    budgets: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    clients: tuple[str, ...] = ()


@dataclass(frozen=True)
class Cell:
    """One model on one target. It is the unit that is checked, and that gets a verdict."""

    model: ModelEntry
    target: AnyTarget
    # If the run leaves this cell out: the option that would add it, or why none would.
    left_out: str | None = None
    # Whether this target was asked for with this model in mind. If so, one that does not suit the task is an error.
    # Otherwise the cell is left out.
    named: bool = False
    # Its entry in the baseline.
    recorded: Mapping[str, Any] | None = None
    # Whether it is only in the baseline, and not in the matrix.
    gone: bool = False
    # The serving libraries that were asked for and take its format.
    clients: tuple[Client, ...] = ()

    @property
    def id(self) -> str:
        """MODEL/TARGET."""
        return f"{self.model.name}/{self.target.name}"

    @property
    def gpu(self) -> bool:
        """Whether its artifact runs on a GPU."""
        return isinstance(self.target, Target) and self.target.runtime.gpu

    @property
    def is_endpoint(self) -> bool:
        """Whether it is a running server, and so has no files."""
        return isinstance(self.target, Endpoint)

    @property
    def has_other_outputs(self) -> bool:
        """Whether it may have outputs beside the main one. No graph is opened, and nothing fetched, to find out."""
        if self.model.source.module:
            # All of a module's outputs are compared on every probe.
            return False
        if not isinstance(self.target, Target) or self.target.settings["outputs"]:
            return True
        # A model of sentence-transformers has its sentence embedding beside the hidden states.
        return self.model.task in (None, "feature-extraction") and self.model.source.may_have_modules

    @property
    def has_last_logits(self) -> bool:
        """Whether its graph gives the logits of the last position alone."""
        return isinstance(self.target, Target) and bool(self.target.settings.get("last_logits"))

    @property
    def budgets(self) -> Mapping[str, float]:
        """The budgets that are set for its target, whether or not its task measures them."""
        return self.model.budgets.get(self.target.name.lower(), {})

    def misfit(self, task: str) -> str | None:
        """Return a sentence that says why its target makes no sense for a task, or None if it does."""
        return self.target.misfit(task) if isinstance(self.target, Target) else None
