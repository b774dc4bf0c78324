"""All that a later run needs in order to say what has changed."""

from exportgate.core import hardware, libraries
from exportgate.core.escaping import map_texts
from exportgate.core.private import public_path
from exportgate.matrix.schema import Cell, Foreign
from exportgate.models.artifact import Artifact
from exportgate.plan.provenance import Provenance
from exportgate.run.prepared_model import PreparedModel
from exportgate.run.run_config import RunConfig
from exportgate.runtimes import cuda
from exportgate.store.objects import Stored


def provenance(
    cell: Cell, model: PreparedModel, artifact: Artifact, stored: Stored | None, run_config: RunConfig
) -> Provenance:
    source, checkpoint = cell.model.source, model.source.checkpoint
    chain = [] if isinstance(cell.target, Foreign) else cell.target.chain
    needed = [*libraries.CORE, *(name for link in chain for name in link.requires), *artifact.runtime.requires]
    needed += ["peft"] * bool(checkpoint.adapter)
    options = {
        name: value for name, value in artifact.loading.options.items() if name != "outputs" and value is not None
    }
    return {
        "source": public_path(source.folder, run_config.home) if source.folder else source.name,
        "revision": checkpoint.commit,
        **({"export": str(artifact.location.origin)} if artifact.location.origin else {}),
        **dict(checkpoint.parts),
        "inputs": model.inputs_digest,
        "chain": [link.name for link in chain],
        "options": map_texts(options, public_path) if chain else {},
        "files": artifact.digest(stored.digests if stored else {}),
        "libraries": libraries.versions(needed),
        "hardware": hardware.describe_cpu() + (f", {cuda.device_name()}" if cell.gpu else ""),
    }
