"""Where a sentence-transformers model differs from other embedders: it is scored on `sentence_embedding`."""

from dataclasses import replace

from exportgate.models.source import SourceModel
from exportgate.probes.groups import Probes
from exportgate.run.artifact import Artifact
from exportgate.tasks.heads.sentence_embedding import SentenceEmbedding
from exportgate.tasks.heads.sentence_modules import OUTPUT, SentenceModules


def modules_of(source: SourceModel) -> SentenceModules | None:
    embeds = isinstance(source.task.head, SentenceEmbedding)
    return modules if embeds and (modules := SentenceModules.read(source.checkpoint.folder)).stated else None


def on_the_embedding(probes: Probes, source: SourceModel, artifact: Artifact) -> Probes:
    """Only the reference gets the watched ones."""
    if not modules_of(source):
        return probes
    names = ["watched", *["scored", "own_scored"] * (OUTPUT in artifact.wiring.other_outputs)]
    aimed = {name: tuple(replace(probe, output=OUTPUT) for probe in probes.among([name])) for name in names}
    return replace(probes, groups={**probes.groups, **aimed})
