"""Which reference an artifact is held against, and in which precision."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from exportgate.core.precision import BITS, EXACT, Activations, Precision, Rounding
from exportgate.models.artifact import Artifact
from exportgate.models.pytorch.shared_passes import can_share_passes
from exportgate.pipelines.facts import Facts, Tokens
from exportgate.pipelines.probe import Probe
from exportgate.plan.answers import Answers
from exportgate.plan.probe_requests import Feed
from exportgate.plan.readings import AuditWeights, FindAdapter, FitExactTwin
from exportgate.plan.sides import ARTIFACT, EXACT_TWIN, REFERENCE, UNROUNDED_ARTIFACT, ArtifactSide, ReferenceSide
from exportgate.runtimes.base import Runtime

# Above this many parameters, a model is large: it gets fewer extra passes, and its sides take turns in memory.
LARGE_MODEL = 300_000_000


@dataclass(frozen=True, eq=False)
class Pairing:
    """An artifact with a reference. Their answers may differ by what the precision explains."""

    facts: Facts
    precision: Precision
    # Probes of natural input. On the first, the usual error of the precision is measured.
    natural: tuple[Probe, ...]
    # Whether the model takes the best few of some scores, so that a near-tie among them may go either way.
    is_moe: bool = False
    reference: ReferenceSide = REFERENCE
    artifact: ArtifactSide = ARTIFACT
    # Whether the reference is only a recording, which has no twins and does not answer every probe.
    is_recorded: bool = False
    # The artifact's replies to prompts, for a reference that is too slow to generate its own token by token.
    drafts: Mapping[Probe, Tokens] = field(default_factory=dict)

    @property
    def is_large(self) -> bool:
        return self.facts.parameters.needed > LARGE_MODEL

    @property
    def defers_twin(self) -> bool:
        """Whether the twin answers natural input alone, until the limits which that sets are too tight for a probe.

        Few probes then need the twin at all. With experts many would, since any near-tie in a router fails at first.
        """
        return self.is_large and not self.is_moe

    def actual(self, probe: Probe) -> Feed:
        """Return the request for the artifact's answer to a probe."""
        return Feed(self.artifact, probe)

    def expected(self, probe: Probe, rounding: Rounding = EXACT) -> Feed:
        """Return the request for the reference's answer to a probe, or with a rounding, for its twin's."""
        # A router's near-tie may fall differently in a pass of another length.
        shared = not self.is_moe and can_share_passes(self.facts, probe, rounding)
        return Feed(replace(self.reference, rounding=rounding), probe, shared=shared)

    def expected_reply(self, prompt: Probe) -> Feed:
        """Return the request for the reference's greedy reply, at least up to where the artifact's departs from it."""
        draft = self.drafts.get(prompt, ())
        if draft and self.expected(prompt.continued(draft)).shared:
            return Feed(self.reference, prompt, draft=draft)
        return self.expected(prompt)

    def expected_in_own_pass(self, probe: Probe) -> Feed:
        """Return the request for the reference's answer when it is fed the probe's very rows, padding and steps."""
        return Feed(self.reference, probe)


def closest_pairings(original: Pairing, artifact: Artifact, answers: Answers) -> tuple[Pairing, ...]:
    """Return the pairings that hold the artifact most tightly, starting with the one for the artifact as it is served.

    A quantised artifact is paired with its exact twin, which leaves only the rounding of activations between the two.
    Where there is no such twin, the `original` pairing is the closest.
    """
    runtime = artifact.runtime
    # Weights of 16 bits get an exact twin only if the runtime can compute with them in fp32.
    widest = 16 if runtime.expands_weights else 8
    # Only our own runtimes' weights can be read back, and PyTorch would be its own twin.
    if BITS[artifact.precision.name] > widest or not runtime.built_in or artifact.is_whole_model:
        return (original,)
    # A twin would take in wrong weights, and so hide them.
    if answers.get(AuditWeights()).faults:
        return (original,)
    adapter = answers.get(FindAdapter())
    # Nor can the merged model hold the weights of a graph that keeps its adapter as branches.
    if adapter and (adapter.fault or adapter.branches):
        return (original,)
    fit = answers.get(FitExactTwin())
    if fit.activations is None:
        return (original,)

    def with_rounded(activations: Activations) -> Precision:
        precision = Precision(artifact.precision.name, Rounding(activations=activations))
        return in_runtime(precision, runtime, original.facts)

    as_served = replace(original, reference=EXACT_TWIN, precision=with_rounded(fit.activations))
    can_stop_rounding = runtime.expands_weights or (fit.activations == "int8-block" and runtime.rounding_is_optional)
    if not can_stop_rounding:
        return (as_served,)
    # With the rounding of activations turned off too, only floats set the two apart, which is tighter still.
    return as_served, replace(as_served, artifact=UNROUNDED_ARTIFACT, precision=with_rounded(fit.floats))


def with_a_recording(pairing: Pairing) -> Pairing:
    """Return a pairing whose reference is a recording.

    With no twin, a rounded artifact is judged as one of unknown recipe: by the budgets, and on each probe by its own
    error on natural input. That error includes what its routers' near-ties cost.
    """
    if pairing.precision.twin == EXACT:
        return replace(pairing, is_recorded=True)
    return replace(pairing, precision=Precision(pairing.precision.name, twin=None), is_moe=False, is_recorded=True)


def in_runtime(precision: Precision, runtime: Runtime, facts: Facts) -> Precision:
    """Return a precision with the rounding that a runtime adds to it in any case, for this model."""
    return precision.with_half_gelu() if runtime.has_half_gelu and facts.has_gelu else precision
