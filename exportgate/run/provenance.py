"""Records what an artifact was made from and is checked with, so that a later run can say what has changed."""

from exportgate.core import hardware, libraries
from exportgate.core.digests import value_digest
from exportgate.core.escaping import map_texts
from exportgate.core.private import public_path
from exportgate.make.target import Target
from exportgate.matrix.schema import Cell
from exportgate.models.artifact import Artifact
from exportgate.plan.provenance import Provenance
from exportgate.run.prepared_model import PreparedModel
from exportgate.run.run_config import RunConfig
from exportgate.runtimes import cuda
from exportgate.store.objects import Stored

_DIGEST_LENGTH = 12


def provenance(
    cell: Cell, model: PreparedModel, artifact: Artifact, stored: Stored | None, run_config: RunConfig
) -> Provenance:
    """Return the provenance of a cell's artifact. `stored` is its build, unless it was made elsewhere."""
    checkpoint = model.source.checkpoint
    chain = cell.target.chain if isinstance(cell.target, Target) else []
    used_libraries = list(libraries.CORE)
    for target in chain:
        used_libraries.extend(target.requires)
    used_libraries.extend(artifact.runtime.requires)
    if checkpoint.adapter:
        used_libraries.append("peft")

    record = source_provenance(model, run_config)
    if artifact.location.origin:
        record["export"] = str(artifact.location.origin)
    record["chain"] = [target.name for target in chain]
    record["options"] = _public_options(artifact) if chain else {}
    record["files"] = artifact.digest(stored.digests if stored else {})
    if structures := [graph.structure for graph in artifact.graphs.values() if graph.structure]:
        record["structure"] = value_digest(structures)[:_DIGEST_LENGTH]
    record["libraries"] = libraries.versions(used_libraries)
    record["hardware"] = _describe_hardware(cell)
    return record


def source_provenance(model: PreparedModel, run_config: RunConfig) -> Provenance:
    """Return the part of a provenance that is about the source and the user's inputs."""
    source, checkpoint = model.entry.source, model.source.checkpoint
    record: Provenance = {
        "source": public_path(source.folder, run_config.home) if source.folder else source.name,
        "revision": checkpoint.commit,
        **dict(checkpoint.parts),
    }
    if model.source.facts.preprocessing:
        record["preprocessing"] = model.source.facts.preprocessing
    record["inputs"] = model.inputs_digest
    return record


def _public_options(artifact: Artifact) -> object:
    """Return the options that the artifact is loaded with and that are set, with no absolute path in them."""
    options = {}
    for name, value in artifact.loading.options.items():
        if name != "outputs" and value is not None:
            options[name] = value
    return map_texts(options, public_path)


def _describe_hardware(cell: Cell) -> str:
    if cell.gpu:
        return f"{hardware.describe_cpu()}, {cuda.device_name()}"
    return hardware.describe_cpu()
