"""The one place that chooses a probe maker for a kind of pipeline."""

from exportgate.core.limits import Limits
from exportgate.pipelines.facts import Facts
from exportgate.probes.decoder_probes import DecoderProbeMaker
from exportgate.probes.encoder_decoder_probes import EncoderDecoderProbeMaker
from exportgate.probes.encoder_probes import EncoderProbeMaker
from exportgate.probes.module_probes import ModuleProbeMaker
from exportgate.probes.probe_maker import ProbeMaker
from exportgate.probes.vision_language_probes import VisionLanguageProbeMaker


def probe_maker(facts: Facts, limits: Limits) -> ProbeMaker:
    """Return the maker for the stages that the model has."""
    if facts.module:
        return ModuleProbeMaker(facts, limits)
    if facts.vision:
        return VisionLanguageProbeMaker(facts, limits)
    if facts.encoder and facts.decoder:
        return EncoderDecoderProbeMaker(facts, limits)
    if facts.decoder:
        return DecoderProbeMaker(facts, limits)
    return EncoderProbeMaker(facts, limits)
