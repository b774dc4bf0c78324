"""What it takes to start a serving library on an artifact."""

from dataclasses import replace

from exportgate.models.artifact import Artifact
from exportgate.models.clients.base import Client, Serving
from exportgate.models.clients.interpreters import interpreter, releases
from exportgate.models.source import SourceModel
from exportgate.workers.worker import WorkerLauncher


def serving_of(artifact: Artifact, source: SourceModel, exact: bool = False) -> Serving:
    """Return what a serving library is told to load."""
    graph = artifact.files["model"]
    folder = artifact.folder if artifact.folder and graph.is_relative_to(artifact.folder) else graph.parent
    decoder = source.facts.decoder
    return Serving(folder, graph, source.task.name, exact, decoder.recomputes_past if decoder else None)


def launcher_for(client: Client, launcher: WorkerLauncher) -> WorkerLauncher:
    """Return a launcher of workers in the client's interpreter. It raises if the client is not installed there."""
    releases(client)
    return replace(launcher, fresh=True, python=interpreter(client))
