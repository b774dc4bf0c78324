"""Makes a cell's probes, once for all of a model's targets that take the same ones."""

from dataclasses import replace

from exportgate.models.artifact import Artifact
from exportgate.models.source import SourceModel
from exportgate.pipelines.pipeline import ExportTraits
from exportgate.probes.groups import Probes, make_probes
from exportgate.run.steps import Export
from exportgate.tasks.heads.sentence_embedding import SentenceEmbedding
from exportgate.tasks.heads.sentence_modules import OUTPUT, SentenceModules


def draw_probes(export: Export, traits: ExportTraits) -> Probes:
    """Return the probes for an artifact with these traits."""
    context, model, artifact = export.context, export.model, export.artifact
    key = artifact.limits, traits
    if key not in model.probes:
        length, seed = context.cell.model.probe_length, context.run_config.seed
        probes = context.launcher.run("drawing probes", make_probes, model.source.facts, *key, length, seed)
        model.probes[key] = _on_the_embedding(probes, model.source, artifact)
    return model.probes[key]


def _on_the_embedding(probes: Probes, source: SourceModel, artifact: Artifact) -> Probes:
    """Return the probes with a sentence-transformers model's scored on `sentence_embedding`, not on its states."""
    if not isinstance(source.task.head, SentenceEmbedding):
        return probes
    if not SentenceModules.read(source.checkpoint.folder).stated:
        return probes
    # Only the reference gets the watched ones, and it always has that output.
    names = ["watched"]
    if OUTPUT in artifact.wiring.other_outputs:
        names += ["scored", "own_scored"]
    groups = dict(probes.groups)
    for name in names:
        groups[name] = tuple(replace(probe, output=OUTPUT) for probe in probes.among([name]))
    return replace(probes, groups=groups)
