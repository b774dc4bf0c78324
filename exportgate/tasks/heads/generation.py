"""Heads that generate tokens: from a prompt, or in reply to what an encoder has read."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

from exportgate.parity.answer import Answer
from exportgate.parity.metrics import MEAN_KL, TOP1, Metric
from exportgate.pipelines.facts import Facts, Item
from exportgate.pipelines.pipeline import Pipeline, decoder_only, encoder_decoder, vision_language
from exportgate.tasks.base import Compared, Head, Score

CER = Metric("cer", budget="max_cer", defaults=(0.005, 0.01, 0.02, 0.02, 0.1), noise=0.01)
WER = Metric("wer", budget="max_wer", defaults=(0.01, 0.02, 0.03, 0.05, 0.2), noise=0.02)
_EXAMPLES = 5


class NextToken(Head):
    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        return decoder_only()


class NextTokenSeeing(Head):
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
        values = {rate: error_rate(said, meant, rate)} if rate else {}
        if rate and (known := [index for index, item in enumerate(items) if item.transcript is not None]):
            transcripts = [_loose(str(items[index].transcript), rate) for index in known]
            after, before = (
                error_rate([_loose(side[i], rate) for i in known], transcripts, rate) for side in (said, meant)
            )
            named = {f"{'own_' * items[0].own}transcript": after, "reference": before, "added": max(0, after - before)}
            values |= {Metric(f"{kind}_{rate.name}"): value for kind, value in named.items()}
            values[Metric("transcripts")] = len(known)
        return Score(values, most_different(compared, said, meant, rate or CER))


def most_different(
    compared: Compared, said: Sequence[str], meant: Sequence[str], rate: Metric = CER
) -> list[tuple[Item, dict[str, str]]]:
    """First where the two differ, then where the artifact differs from a transcript."""

    def wrongness(row: tuple[Item, str, str]) -> tuple[float, float]:
        item, ours, theirs = row
        loose = [_loose(ours, rate)], [_loose(item.transcript or ours, rate)]
        return error_rate([ours], [theirs], rate), error_rate(*loose, rate)

    worst = sorted(zip(compared.items, said, meant, strict=True), key=wrongness, reverse=True)[:_EXAMPLES]
    return [(item, {"artifact": ours, "reference": theirs}) for item, ours, theirs in worst]


def error_rate(said: Sequence[str], meant: Sequence[str], rate: Metric) -> float:
    """Edits over the length of what was meant: in characters for CER, in words for WER."""
    from rapidfuzz.distance import Levenshtein

    ours, theirs = (
        [_loose(text, rate).split() if rate == WER else text.strip() for text in side] for side in (said, meant)
    )
    return float(sum(map(Levenshtein.distance, ours, theirs)) / max(1, sum(map(len, theirs))))


def _loose(text: str, rate: Metric) -> str:
    """Models write case and spaces in their own way, and speech has no punctuation."""
    text = unicodedata.normalize("NFKC", text).casefold()
    return " ".join((re.sub(r"[^\w\s']", " ", text) if rate == WER else text).split())
