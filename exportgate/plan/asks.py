"""The things that a claim can ask for. Each turns a cell's setup into a first round of requests.

What depends on earlier answers, such as a redrawn twin or a larger sample, is not here. Judging asks for that itself.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from exportgate.core.precision import EXACT
from exportgate.models.capabilities import Returns
from exportgate.pipelines.probe import Probe
from exportgate.plan.measurements import PeakMemory, TimeLoad, TimeOtherSizes
from exportgate.plan.pairing import Pairing
from exportgate.plan.probe_requests import (
    Feed,
    LastLogits,
    NextTokenOdds,
    OverwrittenOutputs,
    RuntimeSettings,
    TokenLosses,
    Trace,
    TraceLayers,
)
from exportgate.plan.readings import AuditWeights, FindAdapter, ReadSettings
from exportgate.plan.request import AnyRequest
from exportgate.plan.setup import Setup
from exportgate.plan.sides import ARTIFACT, REFERENCE, ArtifactSide, ReferenceSide, Side
from exportgate.plan.source_requests import MakeCases
from exportgate.probes.judging_reader import judging_pieces
from exportgate.tasks.graders.base import Grader

Requests = Iterator[AnyRequest]
# How many fresh loads a time is the median of.
TIMED_LOADS = 3
# How many of the user's inputs are watched for an overflow.
_MOST_WATCHED = 16


@dataclass(frozen=True)
class Ask:
    """One thing that a claim asks for, as a function from a cell's setup to requests."""

    requests: Callable[[Setup], Iterable[AnyRequest]]
    # The groups of probes that the requests are made from.
    groups: tuple[str, ...] = ()
    # Whether they go to the closest pairings, so that a quantised artifact's exact twin has to be fitted first.
    needs_exact_twin: bool = False


def against_reference(*groups: str, original_too: bool = False) -> Ask:
    """Ask the artifact, the closest references and their twins for the same probes.

    With `original_too`, the source with its own weights is asked even where an exact twin is closer.
    """

    def requests(setup: Setup) -> Requests:
        if setup.capabilities.returns is Returns.TEXT:
            return
        for pairing in setup.closest:
            yield from _against_reference(pairing, setup.probes.among(groups))
        if original_too:
            yield from _against_reference(setup.original, setup.probes.among(groups))

    return Ask(requests, groups, needs_exact_twin=True)


def against_itself(*groups: str) -> Ask:
    """Ask both sides for the probes, and for each of their rows alone, unpadded and in one step."""

    def requests(setup: Setup) -> Requests:
        if setup.capabilities.returns is not Returns.VALUES:
            return
        for pairing in setup.closest:
            yield from _against_itself(pairing, setup.probes.among(groups))

    return Ask(requests, groups, needs_exact_twin=True)


def generation(group: str) -> Ask:
    """Ask both sides for their greedy replies."""

    def requests(setup: Setup) -> Requests:
        pairing = setup.closest[0]
        # This answer shows whether the reference responds to its input at all. If not, equal replies prove nothing.
        yield pairing.expected(pairing.natural[0])
        twin = pairing.precision.twin
        if pairing.defers_twin and twin is not None:
            # This sets the limit on a near-tie. It may never be read, but costs less than loading the twin again.
            yield pairing.expected(pairing.natural[0], twin)
        for prompt in setup.probes.among([group]):
            yield pairing.expected_reply(prompt)
            yield pairing.actual(prompt)

    return Ask(requests, (group,), needs_exact_twin=True)


def forced_stops(group: str) -> Ask:
    """Make both sides reply to the group's first prompt with each end token of either."""

    def requests(setup: Setup) -> Requests:
        for prompt in setup.probes.among([group])[:1]:
            for probe in stop_probes(setup, prompt).values():
                yield setup.original.expected(probe)
                yield setup.original.actual(probe)

    return Ask(requests, (group,))


def scores(*groups: str) -> Ask:
    """Ask the artifact and the source itself for the probes that the task is scored on."""

    def requests(setup: Setup) -> Requests:
        pairing = setup.original
        yield from _on_natural_input(pairing)
        for probe in setup.probes.among(groups):
            yield pairing.expected(probe)
            yield pairing.actual(probe)

    return Ask(requests, groups)


def source_answers(group: str) -> Ask:
    """Ask the source alone, for the answers that a baseline keeps."""

    def requests(setup: Setup) -> Requests:
        for probe in setup.probes.among([group]):
            yield setup.original.expected_in_own_pass(probe)

    return Ask(requests, (group,))


def predictions(group: str, *sides: Side) -> Ask:
    """Ask some sides for what the task's grader needs of them. The group has a probe for each of the user's inputs."""

    def requests(setup: Setup) -> Requests:
        if grader := setup.source.grader():
            for side in sides:
                yield from (grading_request(grader, side, probe) for probe in setup.probes.among([group]))

    return Ask(requests, (group,))


def grading_request(grader: Grader, side: Side, probe: Probe) -> AnyRequest:
    """Return the request for what a grader makes its prediction from."""
    return TokenLosses(side, probe) if grader.reads_losses else Feed(side, probe)


def cache_contents(group: str) -> Ask:
    """Ask what the artifact's cache holds after each probe."""
    return Ask(lambda setup: [Trace(ARTIFACT, probe) for probe in setup.probes.among([group])], (group,))


def repeated_calls(group: str) -> Ask:
    """Feed the artifact each probe twice, with other input in between."""

    def requests(setup: Setup) -> Requests:
        for probe in setup.probes.among([group]):
            yield from repetition_requests(probe)

    return Ask(requests, (group,))


def last_positions(group: str) -> Ask:
    """Ask for the last position's logits among those of all positions, and from the file as it is."""

    def requests(setup: Setup) -> Requests:
        for side in (ARTIFACT, ArtifactSide(last_position_only=True)):
            for probe in setup.probes.among([group]):
                yield LastLogits(side, probe)

    return Ask(requests, (group,))


def probes_only(*groups: str) -> Ask:
    """Name groups of probes whose requests depend on earlier answers."""
    return Ask(lambda setup: (), groups)


def settings_of(*aspects: str) -> Ask:
    """Read some aspects of the source's folder, such as its tokenizer."""
    return Ask(lambda setup: [ReadSettings(setup.source.checkpoint.folder, aspects)])


def stop_probes(setup: Setup, prompt: Probe) -> dict[int, Probe]:
    """Return, for each end token of either side, the prompt with a reply that repeats that token.

    The reply has the token once if that ends it, and otherwise twice.
    """
    decoder, own_stop_ids = setup.source.facts.decoder, setup.capabilities.stop_ids
    if decoder is None or own_stop_ids is None or prompt.plan is None:
        return {}
    probes = {}
    for token in sorted({*decoder.stop_ids, *own_stop_ids}):
        # An id outside the vocabulary is never generated, so it ends no reply.
        if 0 <= token < decoder.vocabulary:
            plan = replace(prompt.plan, generate=min(prompt.plan.generate, 2), favoured=token)
            probes[token] = replace(prompt, name=f"a reply of id {token}", plan=plan)
    return probes


def repetition_requests(probe: Probe) -> tuple[Feed, OverwrittenOutputs, Feed]:
    """Return a first call, calls with other input, and the first call again. They run in this order."""
    return Feed(ARTIFACT, probe, repeat=1), OverwrittenOutputs(ARTIFACT, probe), Feed(ARTIFACT, probe, repeat=2)


def moved_copy_requests(setup: Setup) -> tuple[Feed, Feed]:
    """Return the requests for the smallest probe's answer from a moved copy of the files, and from the files."""
    return Feed(ArtifactSide(moved=True), setup.probes.smallest), Feed(ARTIFACT, setup.probes.smallest)


def layer_requests(setup: Setup) -> tuple[Trace, TraceLayers]:
    """Return the requests for each layer's values on the smallest probe: the artifact's, and the reference's.

    A cache shows the layers at no cost. Without one, they are seen through taps on the modules.
    """
    taps = setup.capabilities.shows_modules and not setup.probes.among(["decode"])
    probe = setup.probes.smallest
    return Trace(ArtifactSide(taps=taps), probe), TraceLayers(ReferenceSide(taps=taps), probe)


def early_look_requests(setup: Setup) -> list[NextTokenOdds]:
    """Return the source's part of an early look. It is planned, so that the source need not be loaded again for it."""
    if not setup.early_texts or setup.capabilities.returns is not Returns.VALUES:
        return []
    pieces = judging_pieces(setup.early_texts, setup.probes.scored[0])
    return [NextTokenOdds(REFERENCE, probe) for _, probe, _ in pieces]


def overflow_requests(setup: Setup) -> list[Feed]:
    """Return natural input for an fp16 graph whose runtime computes in fp32, loaded so that an overflow raises."""
    if not setup.capabilities.hides_overflow:
        return []
    probes = [*setup.original.natural, *setup.probes.among(["own_scored"])[:_MOST_WATCHED]]
    return [Feed(ArtifactSide(watches_range=True), probe) for probe in probes]


def _on_natural_input(pairing: Pairing) -> Requests:
    """Yield what any limit rests on: the twin's error on natural input, and the error of unrelated outputs."""
    for probe in pairing.natural:
        yield pairing.expected(probe)
    twin = pairing.precision.twin
    if twin is None:
        yield pairing.actual(pairing.natural[0])
    elif twin != EXACT:
        yield pairing.expected(pairing.natural[0], twin)


def _against_reference(pairing: Pairing, probes: Sequence[Probe]) -> Requests:
    """Yield the requests for each probe's answer from the reference, the artifact and any twin."""
    if probes:
        yield from _on_natural_input(pairing)
    twin = pairing.precision.twin
    for probe in probes:
        yield pairing.expected(probe)
        yield pairing.actual(probe)
        if twin is not None and twin != EXACT and not pairing.defers_twin:
            yield pairing.expected(probe, twin)


def _against_itself(pairing: Pairing, probes: Sequence[Probe]) -> Requests:
    """Yield the requests for each probe and for its rows alone, after those that their limits rest on."""
    if not probes:
        return
    rounding = pairing.precision.between_calls
    if rounding is None:
        yield from _on_natural_input(pairing)
    else:
        yield from map(pairing.expected, pairing.natural)
        yield pairing.expected(pairing.natural[0], rounding)
        if not pairing.defers_twin:
            yield from (pairing.expected(probe, rounding) for probe in probes)
    for probe in probes:
        for part in (*probe.rows_alone(), probe):
            yield pairing.expected(part)
            yield pairing.actual(part)


# The predictions of the source and the artifact within the artifact's limits, and those that a baseline keeps.
GRADED = predictions("graded", REFERENCE, ARTIFACT)
GRADED_FOR_BASELINE = predictions("watched_graded", REFERENCE)
# The greedy replies to the usual prompts.
GENERATION = generation("prompts")
MOVED_COPY = Ask(moved_copy_requests)
LAYERS = Ask(layer_requests)
EARLY_LOOK = Ask(early_look_requests)
OVERFLOWS = Ask(overflow_requests)
WEIGHTS = Ask(lambda setup: [AuditWeights(), FindAdapter()])
RUNTIME_SETTINGS = Ask(lambda setup: [RuntimeSettings(ARTIFACT)])
# The raw queries that serving libraries are sent.
CASES = Ask(lambda setup: [MakeCases(REFERENCE)])
# The times of the artifact's requests, on each of several fresh loads.
LOADS = Ask(lambda setup: map(TimeLoad, range(TIMED_LOADS)))
MEMORY = Ask(lambda setup: [PeakMemory()])
OTHER_SIZES = Ask(lambda setup: [TimeOtherSizes()])
