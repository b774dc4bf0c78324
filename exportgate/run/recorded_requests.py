"""What a recording asks of the source. The artifact is not known yet, so it is planned for each usual kind of one."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from exportgate.core.limits import Limits
from exportgate.metrics.top_tokens import TopTokens
from exportgate.models.pytorch.mistakes import possible_mistakes
from exportgate.models.source import SourceModel
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.pipeline import ExportTraits, main_trait
from exportgate.pipelines.probe import Probe
from exportgate.plan.claims import Claim
from exportgate.plan.planning import StoredRequest, make_plan
from exportgate.plan.probe_requests import Feed, NextTokenOdds, ReplyLogits, TraceLayers
from exportgate.plan.sides import REFERENCE
from exportgate.probes.further_inputs import further_inputs
from exportgate.probes.groups import further_probes
from exportgate.probes.judging_reader import judging_pieces, read_judging_texts
from exportgate.probes.script import TEXTS_FOR_MISTAKES, Script
from exportgate.run.drawing import plain_setup
from exportgate.run.prepared_model import PreparedModel
from exportgate.run.steps import CellContext
from exportgate.tasks.heads.sentence_modules import OUTPUT

# At so many positions of natural text, the whole logits are kept. They show a wrong row anywhere in the vocabulary.
_WHOLE_ON_NATURAL = 16
# The groups whose answers a task's head or a baseline reads.
_SCORED_GROUPS = ("scored", "own_scored")
_WATCHED_GROUPS = ("graded", "watched", "watched_graded")


@dataclass
class Wanted:
    """The requests that a recording answers."""

    # The one among them that shows whether the source responds to its input at all.
    natural: Feed
    requests: list[StoredRequest] = field(default_factory=list)
    # At how many positions some probes keep their whole logits, where None is at all of them.
    whole_logits: dict[Probe, int | None] = field(default_factory=dict)


def requests_of_artifacts(context: CellContext, model: PreparedModel, claims: Mapping[str, Claim]) -> Wanted:
    """Return what the claims would ask of the source for each usual kind of artifact, with the larger samples."""
    source = model.source
    setups = [plain_setup(context, model, limits, traits) for limits, traits in _usual_artifacts(source)]
    pairing = setups[0].original
    wanted = Wanted(pairing.expected(pairing.natural[0]))
    for setup in setups:
        planned = make_plan(claims, setup).of_the_reference
        wanted.requests += [each for each in planned if each.side == REFERENCE and not isinstance(each, TraceLayers)]
        wanted.whole_logits[setup.probes.natural[0]] = _WHOLE_ON_NATURAL

    if source.task.head.reads_on:
        # A language model is scored on samples of its logits, which take a hundredth of the room.
        texts = context.launcher.run("reading the texts", read_judging_texts, source.checkpoint, source.facts.decoder)
        for setup in setups:
            pieces = [probe for _, probe, _ in judging_pieces(texts, setup.probes.scored[0])]
            scored = [*setup.probes.among(_SCORED_GROUPS), *pieces]
            wanted.requests += [NextTokenOdds(REFERENCE, probe) for probe in scored]
        return wanted

    items = context.launcher.run("making further inputs", further_inputs, source)
    for setup in setups:
        further = further_probes(source.facts, setup.capabilities.limits, items, like=setup.probes.scored[0])
        wanted.requests += map(setup.original.expected, further)
        wanted.whole_logits |= dict.fromkeys([*setup.probes.among(_SCORED_GROUPS + _WATCHED_GROUPS), *further])
    return wanted


def requests_of_servers(script: Script, facts: Facts) -> list[StoredRequest]:
    """Return the requests for the source's own reply to each prompt of a script, or for its vector of each text."""
    if not script.embeds:
        return [ReplyLogits(REFERENCE, prompt.generating(script.reply_tokens)) for prompt in script.answered]
    assert facts.encoder
    probes = [prompt.embedding() for prompt in script.answered]
    for output in facts.encoder.other_outputs:
        if output.startswith(f"{OUTPUT}: "):
            probes += [prompt.embedding(output) for prompt in script.scored[:TEXTS_FOR_MISTAKES]]
    return [Feed(REFERENCE, probe) for probe in probes]


def requests_with_mistakes(
    script: Script, source: SourceModel, read: Callable[[StoredRequest], TopTokens]
) -> list[StoredRequest]:
    """Return the requests that feed the source its own long replies again, with each mistake that a server may make."""
    requests: list[StoredRequest] = []
    for long in () if script.embeds else script.at_length:
        for prompt in long.prompts:
            own = tuple(read(ReplyLogits(REFERENCE, prompt.generating(script.reply_tokens))).tokens.tolist())
            for mistake in possible_mistakes(source.checkpoint.folder, source.facts, long.length):
                requests.append(ReplyLogits(REFERENCE, prompt.followed_by(own, mistake)))
    return requests


def _usual_artifacts(source: SourceModel) -> Iterator[tuple[Limits, ExportTraits]]:
    """Yield the limits and traits of the artifacts that people have. Probes differ with those."""
    encoder = source.facts.encoder
    if encoder is None:
        # A graph that takes position_ids, a GGUF file, and a graph that takes none.
        yield Limits(), ExportTraits(takes_positions=True)
        yield Limits(), ExportTraits(takes_positions=True, takes_gaps=False)
        yield Limits(), ExportTraits()
        return
    plain = ExportTraits(main=main_trait(source.task.pipeline.stages[-1].output))
    yield Limits(), plain
    if source.facts.decoder:
        return
    other_outputs = tuple(name for name in encoder.other_outputs if ": " not in name)
    for output in other_outputs:
        yield Limits(), replace(plain, outputs=(output,))
    if encoder.reads_tokens:
        # A GGUF file.
        yield Limits(padding="right", pairs=False), ExportTraits(outputs=(OUTPUT,) if OUTPUT in other_outputs else ())
