"""Holds what a client makes of an input, before the model sees it, against what the source makes of it."""

from collections.abc import Sequence

from exportgate.judge.evidence import Evidence
from exportgate.judge.serving.differences import Culprit, Difference
from exportgate.judge.serving.feature_limits import image_measures, sound_measures
from exportgate.models.base import Features
from exportgate.models.clients.base import common_prefix_length
from exportgate.plan.answers import Answers
from exportgate.plan.query_requests import Tokenize
from exportgate.plan.sides import REFERENCE
from exportgate.plan.source_requests import DecodeEach, ExpectedFeatures, PixelLevel, TokenizeByFile
from exportgate.probes.queries import Case

_SHOWN_TOKENS = 6


def is_as_transformers_tokenizes(answers: Answers, case: Case, ids: list[int]) -> bool:
    """Return whether a client's ids are those of transformers, and not only those of the source's tokenizer.json."""
    return ids == answers.get(Tokenize(REFERENCE, case.query))


def difference_in_tokens(answers: Answers, case: Case, ids: list[int]) -> Difference | None:
    """Return how a client's ids for a case differ from the source's, if they do.

    Where the source disagrees with its own tokenizer.json, either encoding is right. `test_tokenizer` notes that.
    """
    wanted = answers.get(Tokenize(REFERENCE, case.query))
    if ids == wanted or ids == answers.get(TokenizeByFile(REFERENCE, case.query)):
        return None
    ours, theirs = answers.get_all([DecodeEach(REFERENCE, tuple(ids)), DecodeEach(REFERENCE, tuple(wanted))])
    has_template = bool(case.query.chat or case.query.images)
    culprit = Culprit.TEMPLATE if has_template and "".join(ours) != "".join(theirs) else Culprit.TOKENIZER
    first = common_prefix_length(ids, wanted)
    shown = slice(first, first + _SHOWN_TOKENS)
    what = f"from token {first + 1} it has {ours[shown]} {ids[shown]}, and the source {theirs[shown]} {wanted[shown]}"
    return Difference(culprit, what)


def difference_in_features(
    answers: Answers, client: str, case: Case, served: Sequence[Features], evidence: Evidence
) -> Difference | None:
    """Compare a client's features of a recording or of each image. Their errors are added to the `evidence`."""
    count = len(case.query.images) or 1
    if len(served) != count:
        what = f"it makes {len(served)} inputs for the model, and the source {count}"
        return Difference(Culprit.PREPROCESSING, what)
    all_expected = answers.get(ExpectedFeatures(REFERENCE, case.query, client, served))
    for features, expected in zip(served, all_expected, strict=True):
        if features.values.shape != expected.shape:
            shapes = f"{list(features.values.shape)}, and the source's {list(expected.shape)}"
            return Difference(Culprit.PREPROCESSING, f"its {features.name} have shape {shapes}")
        if case.query.images:
            measures = image_measures(features, expected, answers.get(PixelLevel(REFERENCE)))
        else:
            measures = sound_measures(features, expected)
        evidence.add(0, {measure.metric: measure.value for measure in measures}, measures)
        if over := [measure for measure in measures if not measure.holds]:
            return Difference(Culprit.PREPROCESSING, f"its {features.name} differ from the source's: {over[0]}")
    return None
