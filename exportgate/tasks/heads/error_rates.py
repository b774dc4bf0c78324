"""Character and word error rates, and the inputs on which two sides' texts differ most."""

import re
import unicodedata
from collections.abc import Sequence

from exportgate.metrics.measure import Metric
from exportgate.pipelines.items import Item, transcript_of
from exportgate.tasks.base import MOST_EXAMPLES, Example, Tally, tally_ratio

CER = Metric("cer", budget="max_cer", defaults=(0.005, 0.01, 0.02, 0.02, 0.1), noise=0.01)
WER = Metric("wer", budget="max_wer", defaults=(0.01, 0.02, 0.03, 0.05, 0.2), noise=0.02)


def normalised(text: str, rate: Metric) -> str:
    """Return a text in one case and with single spaces. For WER it also loses its punctuation, as speech has none."""
    text = unicodedata.normalize("NFKC", text).casefold()
    if rate == WER:
        text = re.sub(r"[^\w\s']", " ", text)
    return " ".join(text.split())


def count_edits(texts: Sequence[str], expected: Sequence[str], rate: Metric) -> Tally:
    """Return each text's edit distance from the expected one, and that one's length: in words for WER."""
    from rapidfuzz.distance import Levenshtein

    def units(text: str) -> Sequence[str]:
        return normalised(text, rate).split() if rate == WER else text.strip()

    tally = []
    for text, expected_text in zip(texts, expected, strict=True):
        expected_units = units(expected_text)
        tally.append((Levenshtein.distance(units(text), expected_units), len(expected_units)))
    return tally


def error_rate(texts: Sequence[str], expected: Sequence[str], rate: Metric) -> float:
    """Return the edits over the length of the expected texts: in characters for CER, and in words for WER."""
    return tally_ratio(count_edits(texts, expected, rate))


def most_different(
    items: Sequence[Item], of_artifact: Sequence[str], of_reference: Sequence[str], rate: Metric = CER
) -> list[Example]:
    """Return the inputs whose two texts differ most. Ties go to those on which the artifact misses the transcript."""

    def errors(index: int) -> tuple[float, float]:
        text = of_artifact[index]
        transcript = transcript_of(items[index]) or text
        from_reference = error_rate([text], [of_reference[index]], rate)
        from_transcript = error_rate([normalised(text, rate)], [normalised(transcript, rate)], rate)
        return from_reference, from_transcript

    worst = sorted(range(len(items)), key=errors, reverse=True)[:MOST_EXAMPLES]
    return [(items[index], {"artifact": of_artifact[index], "reference": of_reference[index]}) for index in worst]
