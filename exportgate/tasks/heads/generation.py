"""Heads that generate tokens: from a prompt, or in reply to what an encoder has read."""

from collections.abc import Sequence
from dataclasses import replace

from exportgate.metrics.answer import Answer
from exportgate.metrics.measure import KIND_KL, MEAN_KL, P99_KL, TOP1, Metric
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.items import Item, transcript_of
from exportgate.pipelines.pipeline import Pipeline, decoder_only, encoder_decoder, vision_language
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.base import Compared, Head, Score, Tally, tally_ratio
from exportgate.tasks.graders.base import Grader
from exportgate.tasks.graders.texts import PerplexityGrader, ReplyGrader, TranscriptGrader
from exportgate.tasks.heads.error_rates import count_edits, most_different, normalised


class NextToken(Head):
    """The logits of the next token, at each position of a prompt."""

    metrics = (MEAN_KL, TOP1, P99_KL, KIND_KL)
    label_budgets: tuple[str, ...] = ("min_accuracy", "max_score_drop")
    reads_on = True

    def grader(self, facts: Facts, checkpoint: Checkpoint) -> Grader | None:
        return ReplyGrader(facts) if any(facts.samples.gold) else PerplexityGrader(facts)

    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        return decoder_only()


class NextTokenWithImages(NextToken):
    """The logits of the next token, in a prompt that may have images."""

    label_budgets = ()

    def grader(self, facts: Facts, checkpoint: Checkpoint) -> None:
        return None

    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        return vision_language()


class Reply(Head):
    """The text that a decoder generates for an encoder's input."""

    # Only a classifier reads the pooler, and many checkpoints have none.
    unused_weights: tuple[str, ...] = ("encoder.pooler.",)

    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        return encoder_decoder(inputs)

    def in_words(self, facts: Facts, answer: Answer) -> str:
        return answer.text.strip()

    def score(self, compared: Compared) -> Score:
        return Score(examples=most_different(compared.items, *self.both_in_words(compared)))


class Transcript(Reply):
    """A reply that writes down what is printed or spoken, and is scored by an error rate."""

    label_budgets = ("max_score_drop",)

    def __init__(self, rate: Metric) -> None:
        self._rate = rate
        # The errors against transcripts that the artifact adds to the reference's.
        added = replace(rate, name=f"added_{rate.name}", noise=None)
        # The errors against the user's transcripts include the reference's own, so they have no default budget.
        own_transcript = replace(rate, name=f"own_transcript_{rate.name}", noise=None, defaults=())
        # KL and top-1 agreement, too, are held only to the user's own budgets.
        self.metrics = (rate, added, own_transcript, replace(MEAN_KL, defaults=()), replace(TOP1, defaults=()))

    def grader(self, facts: Facts, checkpoint: Checkpoint) -> Grader:
        return TranscriptGrader(facts, self._rate)

    def score(self, compared: Compared) -> Score:
        items = compared.items
        of_artifact, of_reference = self.both_in_words(compared)
        tallies = {self._rate: count_edits(of_artifact, of_reference, self._rate)}
        transcript_count = sum(transcript_of(item) is not None for item in items)
        if transcript_count:
            tallies |= self._against_transcripts(items, of_artifact, of_reference)
        # An artifact that makes fewer errors than the reference has added none.
        values = {metric: max(0, tally_ratio(tally)) for metric, tally in tallies.items()}
        if transcript_count:
            values[Metric("transcripts")] = transcript_count
        return Score(values, most_different(items, of_artifact, of_reference, self._rate), tallies=tallies)

    def _against_transcripts(
        self, items: Sequence[Item], of_artifact: Sequence[str], of_reference: Sequence[str]
    ) -> dict[Metric, Tally]:
        """Return the artifact's edits from the transcripts, the reference's, and how many more the first are."""
        artifact_edits = self._edits_from_transcripts(items, of_artifact)
        reference_edits = self._edits_from_transcripts(items, of_reference)
        added_edits = []
        for (by_artifact, length), (by_reference, _) in zip(artifact_edits, reference_edits, strict=True):
            added_edits.append((by_artifact - by_reference, length))
        transcript = "own_transcript" if items[0].own else "transcript"
        return {
            Metric(f"{transcript}_{self._rate.name}"): artifact_edits,
            Metric(f"reference_{self._rate.name}"): reference_edits,
            Metric(f"added_{self._rate.name}"): added_edits,
        }

    def _edits_from_transcripts(self, items: Sequence[Item], texts: Sequence[str]) -> Tally:
        """Return each text's edits, whatever its case and spaces. With no transcript, it has no edits and no length."""
        tally: list[tuple[float, float]] = []
        for item, text in zip(items, texts, strict=True):
            transcript = transcript_of(item)
            if transcript is None:
                tally.append((0, 0))
            else:
                tally += count_edits([normalised(text, self._rate)], [normalised(transcript, self._rate)], self._rate)
        return tally
