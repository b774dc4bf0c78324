"""The probes of a decoder alone: a causal language model.

A causal model's logits at a position depend only on the tokens up to it. So the rows of the probes that are about
shapes are all cut from the beginnings of a few streams of text, and one pass of the reference over each stream answers
them all. The first stream is the natural passage, and is the only long one.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from exportgate.core.limits import Limits
from exportgate.metrics.fingerprint import FULL_DETAIL, detail_for
from exportgate.pipelines.facts import Tokens
from exportgate.pipelines.gold import RightTexts
from exportgate.pipelines.items import Item
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import LONGEST_STEP, TokenPlan
from exportgate.probes.generating_probes import ROW_OFFSET, GeneratingProbeMaker, cycled
from exportgate.probes.probe_maker import LONGEST_REPLY, ONE_ROW, REPEATS, ChooseIds, Padding

# A reply may go this many tokens past the length of the expected answer, so that it shows whether it ends there.
_TOKENS_PAST_ANSWER = 4
# Every row of a drawn batch has a stream of its own. A wider batch goes round them, and since their number is odd, no
# two rows that lie a power of two apart are the same.
_STREAMS = 5


class DecoderProbeMaker(GeneratingProbeMaker):
    """Makes the probes of a causal language model."""

    def batch(
        self,
        name: str,
        width: int,
        padding: Padding = ONE_ROW,
        steps: Sequence[int] = (),
        offset: int = 0,
        keep: int = 16,
    ) -> Probe:
        return Probe(name, plan=self._plan(width, padding, steps, offset, keep))

    def whole(self, name: str, items: Sequence[Item], keep: int | None = None, among: int = 1) -> Probe:
        return Probe(name, plan=self._forced_replies(items, keep, among))

    def answered(self, items: Iterable[Item], tokens: int = LONGEST_REPLY) -> list[Probe]:
        return [
            Probe(item.name, plan=self._generated_reply(item, tokens), label=item.label, origin=item.origin)
            for item in items
        ]

    def smallest(self) -> Probe:
        return self.batch("a short text", 8, steps=[1])

    def watched(self) -> list[Probe]:
        samples = self.facts.samples
        items = samples.own or samples.builtin + samples.multilingual
        tokens = detail_for(len(items)).steps
        room = (self.facts.max_length or LONGEST_STEP) - FULL_DETAIL.steps
        prompts = [replace(item, opening=item.opening[:room]) for item in items]
        limits = Limits(cache=self._decoder.incremental)
        return [probe.fit(limits) for probe in self.answered(prompts, tokens)]

    def graded(self) -> list[Probe]:
        """Prompts with expected answers are replied to. Plain text is forced on the model."""
        samples = self.facts.samples
        if not any(samples.gold):
            return self.inputs()
        probes = []
        for item, gold in zip(samples.own, samples.gold, strict=True):
            probes += self.answered([item], gold.tokens + _TOKENS_PAST_ANSWER if isinstance(gold, RightTexts) else 1)
        return probes

    def degenerate(self) -> list[Probe]:
        repeated = TokenPlan.of([self._passage[-1]] * REPEATS, last_steps=[1], keep=4)
        return [Probe("one token, repeated", plan=repeated, tentative=True)]

    def growing(self) -> list[Probe]:
        self._require_cache()
        return [self.batch("a growing cache", 10, steps=[1] * 3)]

    def scored(self) -> list[Probe]:
        """A causal model is scored on text that is forced on it, and not on its own answers."""
        return self.natural()

    def own_scored(self) -> list[Probe]:
        return self.inputs()

    def padded_by(self, pads: int) -> tuple[int, int]:
        # No token of a causal model sees padding on its right, whatever the mask says.
        return pads, 0

    def _row_tokens(self, count: int, row: int = 0, offset: int = 0) -> Tokens:
        """Return the beginning of a stream. The next row, or the next offset, has the next stream."""
        start = self._stream_starts[(offset + row) % _STREAMS]
        return cycled(self._passage, start, count)

    @cached_property
    def _stream_starts(self) -> list[int]:
        """Where in the passage each stream starts. Their first tokens differ, so that rows of one token do too."""
        passage = self._passage
        starts: list[int] = []
        for stream in range(_STREAMS):
            taken = {passage[start] for start in starts}
            places = [(ROW_OFFSET * stream + step) % len(passage) for step in range(len(passage))]
            starts.append(next((place for place in places if passage[place] not in taken), places[0]))
        return starts

    def _decoder_alone(self, name: str, width: int, padding: Padding = ONE_ROW, steps: Sequence[int] = ()) -> Probe:
        return self.batch(name, width, padding, steps)

    def _decoding_to_reach(self) -> Probe:
        name = f"decoding up to {self.reach} tokens"
        return self.batch(name, self.reach, steps=self._last_steps_to_reach, keep=32)

    def _longest(self) -> list[Probe]:
        limit = self.limits.max_length
        if limit is None or self.reach < limit:
            # Its first step is past the stated length too, so one probe serves as a long prompt and as a long cache.
            return [self._decoding_to_reach()]
        # At a limit, one step of exactly that length is needed.
        return [self.batch(f"a prompt of {self.reach} tokens", self.reach, keep=32)]

    def _feeding_ids(self, name: str, choose: ChooseIds) -> list[Probe]:
        return [Probe(name, plan=plan) for plan in self._plans_of_ids(choose)]
