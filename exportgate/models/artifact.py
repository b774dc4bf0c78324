"""An export on disk, ours or anyone's, with what its files show before it is loaded."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from exportgate.audit.settings import end_tokens
from exportgate.core.digests import file_digest, value_digest
from exportgate.core.limits import Limits
from exportgate.core.precision import BITS, Precision
from exportgate.graphs.module_outputs import modules_of
from exportgate.graphs.signature import Graph, Weight
from exportgate.models.capabilities import Capabilities
from exportgate.models.graph.extra_graphs import ExtraGraphs
from exportgate.models.graph.wiring import Wiring
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.pipeline import ExportTraits
from exportgate.runtimes.base import Loading, Runtime
from exportgate.sources.hub_exports import Address

# Smaller matrices are tables and masks more often than weights.
_SMALLEST_MATRIX = 1024
_FAIR_SHARE = 0.1


@dataclass(frozen=True)
class Location:
    """Where an export's files are."""

    # A folder, or the one file that a user named.
    path: Path
    # Where its tokenizer and settings are.
    folder: Path | None
    # Notes on the other graphs that lie beside it. The verdict says nothing about those.
    unchecked: tuple[str, ...] = ()
    # Its main graph on the hub, at the commit that was fetched.
    origin: Address | None = None


@dataclass(frozen=True, kw_only=True)
class Artifact:
    """An export, with the runtime that loads it and all that is known of it before then."""

    location: Location
    runtime: Runtime
    # Graph files by their role, such as "model" or "encoder", and what each holds.
    files: Mapping[str, Path]
    graphs: Mapping[str, Graph]
    wiring: Wiring
    limits: Limits
    precision: Precision
    loading: Loading
    # Whether exportgate made it. Only then are its signature and the files beside it promised.
    own: bool
    traits: ExportTraits
    # What its exporter's own record shows to be wrong with it, each as a clause.
    flaws: tuple[str, ...] = ()
    # What one of our own folders holds for serving libraries.
    extra: ExtraGraphs = field(default_factory=ExtraGraphs)

    @property
    def path(self) -> Path:
        return self.location.path

    @property
    def folder(self) -> Path | None:
        return self.location.folder

    @property
    def settings_folders(self) -> list[Path]:
        """Each folder in which an engine may look for its settings: its `folder`, and then that of its graphs."""
        if self.folder is None:
            return []
        beside_graphs = self.files["model"].parent
        if beside_graphs.resolve() == self.folder.resolve() or not any(beside_graphs.glob("*.json")):
            return [self.folder]
        return [self.folder, beside_graphs]

    @property
    def graph_files(self) -> list[Path]:
        """Its graphs, and the files that hold their weights."""
        return list(dict.fromkeys(file for graph in self.graphs.values() for file in graph.files))

    @property
    def bytes(self) -> int:
        return sum(file.stat().st_size for file in self.graph_files if file.is_file())

    @property
    def weights(self) -> list[Weight]:
        """The matrices that its graphs list."""
        return [weight for graph in self.graphs.values() for weight in graph.weights or ()]

    @property
    def hides_weights(self) -> bool:
        """Whether its format lists no weights, as a TensorRT engine does not."""
        return any(graph.weights is None for graph in self.graphs.values())

    @property
    def is_whole_model(self) -> bool:
        """Whether it is only weights and a config, which PyTorch runs."""
        return any(graph.whole_model for graph in self.graphs.values())

    @property
    def keeps_tensor_names(self) -> bool:
        """Whether it is a folder of quantised safetensors, each of whose tensors has the name of the source's."""
        return self.is_whole_model and not self.own

    @property
    def unchecked(self) -> list[str]:
        """Other graphs in its folder, and other outputs of its own, of which the verdict says nothing."""
        outputs = [] if self.is_whole_model else self.wiring.outputs_beside(self.traits.outputs)
        return [*self.location.unchecked, *(f"output {name} not checked" for name in outputs)]

    def digest(self, known: Mapping[str, str] | None = None) -> str:
        """Return a digest of its graphs and weights. The `known` digests, by file name, are not worked out again."""
        known = known or {}
        digests = [known.get(file.name) or file_digest(file) for file in self.graph_files if file.is_file()]
        return value_digest(sorted(digests))[:12]

    def module_outputs(self, role: str, facts: Facts) -> Mapping[str, str]:
        """Return the name of each module's output in one of its graphs, by the source's name for the module."""
        layers = enumerate(self.graphs[role].layer_outputs if facts.layer_stack else ())
        return {f"{facts.layer_stack}.{layer}": name for layer, name in layers} or modules_of(self.files[role])

    def capabilities(self) -> Capabilities:
        """Return what it can be asked once it is loaded."""
        decoder = self.wiring.decoder
        stop_ids = None
        # A bare graph is run with the source's end tokens, so it has none of its own.
        in_folder = end_tokens(self.folder) if self.folder else None
        if decoder and (in_folder is not None or self.graphs["model"].stop_ids is not None):
            stop_ids = decoder.stop_ids
        return Capabilities(
            limits=self.limits,
            stop_ids=stop_ids,
            shows_modules=any(modules_of(file) for file in self.files.values()),
            keeps_cache_inside=bool(decoder and decoder.stateful),
            optimisation_is_optional=self.runtime.optimisation_is_optional,
            hides_overflow=self.precision.name == "fp16" and self.runtime.hides_overflow,
        )


def stored_precision(graphs: Mapping[str, Graph], facts: Facts) -> str | None:
    """Return the precision of most of the matrices, or None if the graphs show none."""
    if facts.module:
        return _narrowest_precision([weight for graph in graphs.values() for weight in graph.weights or ()])
    smallest = min([_SMALLEST_MATRIX, *facts.parameters.matrices])
    counts = Counter(
        weight.precision for graph in graphs.values() for weight in graph.weights or () if weight.count >= smallest
    )
    return counts.most_common(1)[0][0] if counts else None


def _narrowest_precision(weights: Sequence[Weight]) -> str | None:
    """Return the precision with the fewest bits that a fair share of the values have.

    A user's own module may have few matrices, of which quantisers leave the first, the last and the recurrent alone.
    """
    values = Counter[str]()
    for weight in weights:
        values[weight.precision] += weight.count
    common = [name for name, count in values.items() if count >= _FAIR_SHARE * values.total()]
    return min(common, key=lambda name: BITS[name], default=None)
