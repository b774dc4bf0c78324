"""Makes a cell's probes, once for all of a model's targets that take the same ones."""

from dataclasses import replace

from exportgate.core.limits import Limits
from exportgate.core.precision import Precision
from exportgate.models.capabilities import Capabilities
from exportgate.models.source import SourceModel
from exportgate.pipelines.pipeline import ExportTraits
from exportgate.plan.pairing import Pairing
from exportgate.plan.setup import Setup
from exportgate.probes.groups import Probes, make_probes
from exportgate.run.prepared_model import PreparedModel
from exportgate.run.steps import CellContext
from exportgate.tasks.heads.sentence_embedding import SentenceEmbedding
from exportgate.tasks.heads.sentence_modules import OUTPUT, SentenceModules


def draw_probes(context: CellContext, model: PreparedModel, limits: Limits, traits: ExportTraits) -> Probes:
    """Return the probes for an artifact with these limits and traits."""
    if (limits, traits) not in model.probes:
        length, seed = context.cell.model.probe_length, context.run_config.seed
        probes = context.launcher.run("drawing probes", make_probes, model.source.facts, limits, traits, length, seed)
        if has_sentence_modules(model.source):
            probes = _on_the_embedding(probes, traits)
        model.probes[limits, traits] = probes
    return model.probes[limits, traits]


def plain_setup(context: CellContext, model: PreparedModel, limits: Limits, traits: ExportTraits) -> Setup:
    """Return the setup of an fp32 artifact that does not exist yet, from which to plan what the source is asked."""
    source = model.source
    probes = draw_probes(context, model, limits, traits)
    pairing = Pairing(source.facts, Precision(), probes.natural, source.is_moe)
    capabilities = Capabilities(limits, stop_ids=source.facts.decoder.stop_ids if source.facts.decoder else None)
    return Setup(
        source=source, capabilities=capabilities, probes=probes, original=pairing, closest=(pairing,), budgets={}
    )


def has_sentence_modules(source: SourceModel) -> bool:
    """Return whether the source is a sentence-transformers model, which says how its embedding is made."""
    return isinstance(source.task.head, SentenceEmbedding) and SentenceModules.read(source.checkpoint.folder).stated


def _on_the_embedding(probes: Probes, traits: ExportTraits) -> Probes:
    """Return the probes with those that are scored aimed at `sentence_embedding`, and not at the states."""
    # The watched probes are those whose answers a baseline keeps. Only the reference gets them, and it always has
    # that output.
    names = ["watched", "watched_graded"]
    if OUTPUT in traits.outputs:
        names += ["scored", "own_scored", "graded"]
    groups = dict(probes.groups)
    for name in names:
        groups[name] = tuple(replace(probe, output=OUTPUT) for probe in probes.among([name]))
    return replace(probes, groups=groups)
