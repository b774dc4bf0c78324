"""Heads that generate tokens: from a prompt, or in reply to what an encoder has read."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

from exportgate.metrics.answer import Answer
from exportgate.metrics.measure import KIND_KL, MEAN_KL, P99_KL, TOP1, Metric
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.items import Item, transcript_of
from exportgate.pipelines.pipeline import Pipeline, decoder_only, encoder_decoder, vision_language
from exportgate.tasks.base import Compared, Head, Score, Tally

CER = Metric("cer", budget="max_cer", defaults=(0.005, 0.01, 0.02, 0.02, 0.1), noise=0.01)
WER = Metric("wer", budget="max_wer", defaults=(0.01, 0.02, 0.03, 0.05, 0.2), noise=0.02)
_EXAMPLES = 5


class NextToken(Head):
    metrics = (MEAN_KL, TOP1, P99_KL, KIND_KL)
    reads_on = True

    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        return decoder_only()


class NextTokenSeeing(NextToken):
    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        return vision_language()


class Reply(Head):
    # Only a classifier reads the pooler, and many checkpoints have none.
    unused_weights: tuple[str, ...] = ("encoder.pooler.",)

    def __init__(self, rate: Metric | None = None) -> None:
        """`rate` scores a reply that is a transcript. KL and top-1 then hold only if the user sets their budgets."""
        self._rate = rate
        if rate:
            # Against transcripts, the original's own mistakes count only where the user wrote both them and the budget.
            added, own = (replace(rate, name=f"{kind}_{rate.name}", noise=None) for kind in ("added", "own_transcript"))
            self.metrics = (rate, added, *(replace(each, defaults=()) for each in (own, MEAN_KL, TOP1)))

    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        return encoder_decoder(inputs)

    def says(self, facts: Facts, answer: Answer) -> str:
        return answer.text.strip()

    def score(self, compared: Compared) -> Score:
        said, meant = ([self.says(compared.facts, each) for each in side] for side in (compared.ours, compared.theirs))
        items, rate = compared.items, self._rate
        tallies = {rate: edits(said, meant, rate)} if rate else {}
        known = sum(transcript_of(item) is not None for item in items)
        if rate and known:
            # An input with no transcript has no edits and no length.
            written = [_loose(transcript_of(item) or "", rate) for item in items]
            after, before = (
                edits([_loose(text, rate) * (transcript_of(item) is not None) for text, item in pairs], written, rate)
                for pairs in (zip(side, items, strict=True) for side in (said, meant))
            )
            added = [(ours - theirs, length) for (ours, length), (theirs, _) in zip(after, before, strict=True)]
            named = {f"{'own_' * items[0].own}transcript": after, "reference": before, "added": added}
            tallies |= {Metric(f"{kind}_{rate.name}"): tally for kind, tally in named.items()}
        values = {metric: max(0, _rate(tally)) for metric, tally in tallies.items()}
        values |= {Metric("transcripts"): known} if rate and known else {}
        return Score(values, most_different(compared, said, meant, rate or CER), tallies=tallies)


def most_different(
    compared: Compared, said: Sequence[str], meant: Sequence[str], rate: Metric = CER
) -> list[tuple[Item, dict[str, str]]]:
    """First where the two differ, then where the artifact differs from a transcript."""

    def wrongness(row: tuple[Item, str, str]) -> tuple[float, float]:
        item, ours, theirs = row
        loose = [_loose(ours, rate)], [_loose(transcript_of(item) or ours, rate)]
        return error_rate([ours], [theirs], rate), error_rate(*loose, rate)

    worst = sorted(zip(compared.items, said, meant, strict=True), key=wrongness, reverse=True)[:_EXAMPLES]
    return [(item, {"artifact": ours, "reference": theirs}) for item, ours, theirs in worst]


def error_rate(said: Sequence[str], meant: Sequence[str], rate: Metric) -> float:
    """Edits over the length of what was meant: in characters for CER, in words for WER."""
    return _rate(edits(said, meant, rate))


def edits(said: Sequence[str], meant: Sequence[str], rate: Metric) -> Tally:
    from rapidfuzz.distance import Levenshtein

    ours, theirs = (
        [_loose(text, rate).split() if rate == WER else text.strip() for text in side] for side in (said, meant)
    )
    return [(Levenshtein.distance(one, other), len(other)) for one, other in zip(ours, theirs, strict=True)]


def _rate(tally: Tally) -> float:
    return sum(count for count, _ in tally) / max(1, sum(length for _, length in tally))


def _loose(text: str, rate: Metric) -> str:
    """Models write case and spaces in their own way, and speech has no punctuation."""
    text = unicodedata.normalize("NFKC", text).casefold()
    return " ".join((re.sub(r"[^\w\s']", " ", text) if rate == WER else text).split())
