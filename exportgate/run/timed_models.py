"""What a timing worker loads. It may be in another interpreter, which has only the runtime and numpy."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from exportgate.models.base import Model
from exportgate.models.graph.wiring import Wiring
from exportgate.models.source import SourceModel
from exportgate.runtimes.base import Loading, Runtime


@dataclass(frozen=True)
class TimedArtifact:
    """As much of an artifact as serving needs."""

    runtime: Runtime
    files: Mapping[str, Path]
    loading: Loading
    wiring: Wiring
    source: SourceModel

    def load(self) -> Model:
        sessions = {role: self.runtime.load(file, self.loading) for role, file in self.files.items()}
        return self.source.graph_model(sessions, self.wiring)


@dataclass(frozen=True)
class TimedSource:
    """The source, in PyTorch."""

    source: SourceModel
    # The sizes that the artifact is fixed at, by the name of each axis. PyTorch is timed at the same.
    fixed_axes: tuple[tuple[str, int], ...] = ()

    def load(self) -> Model:
        loop = self.source.reference().loop
        return replace(loop, wiring=loop.wiring.with_fixed_axes(self.fixed_axes))
