"""The probes of an encoder with a decoder after it, such as T5, Whisper or TrOCR."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from exportgate.pipelines.facts import Tokens
from exportgate.pipelines.items import Item
from exportgate.pipelines.probe import Probe
from exportgate.probes.encoder_probes import EncodingProbeMaker
from exportgate.probes.generating_probes import ROW_OFFSET, GeneratingProbeMaker, cycled
from exportgate.probes.probe_maker import LONGEST_REPLY, ONE_ROW, ChooseIds, Padding, row_lengths

# Were a source as long as its target, an export that confused the two would pass.
_SOURCE_LONGER_BY = 3


class EncoderDecoderProbeMaker(EncodingProbeMaker, GeneratingProbeMaker):
    """Makes the probes of an encoder-decoder. Those that are about the cache run the decoder on synthetic states."""

    def batch(
        self,
        name: str,
        width: int,
        padding: Padding = ONE_ROW,
        steps: Sequence[int] = (),
        offset: int = 0,
        keep: int = 16,
        source: int | None = None,
    ) -> Probe:
        """`source` is the length of what the encoder reads. Without it, that follows the length of each row."""
        padding = self._inputs.affordable_rows(padding)
        lengths = [source or _source_length(target) for target in row_lengths(width, padding)]
        probe = self._inputs.batch(name, width, padding, lengths, offset)
        return replace(probe, plan=self._plan(width, padding, steps, offset, keep))

    def whole(self, name: str, items: Sequence[Item], keep: int | None = None, among: int = 1) -> Probe:
        return Probe(name, tuple(items), self._forced_replies(items, keep, among))

    def answered(self, items: Iterable[Item], tokens: int = LONGEST_REPLY) -> list[Probe]:
        return [
            Probe(item.name, (item,), self._generated_reply(item, tokens), label=item.label, origin=item.origin)
            for item in items
        ]

    def text(self) -> list[Probe]:
        return [
            Probe("the encoder's graph alone", self.facts.samples.builtin[:1], served=False),
            self._decoder_alone("the decoder's graphs alone", 24, steps=[1]),
            *super().text(),
        ]

    def decode(self) -> list[Probe]:
        # Two sources of one shape in a row show keys and values that are kept from the one before.
        another = self.batch("one token per step, for another source", 33, steps=[1] * 4, offset=1)
        return [
            *super().decode(),
            _without_encoder(another),
            self.batch("one token per step, after the encoder", 10, steps=[1] * 4),
        ]

    def growing(self) -> list[Probe]:
        self._require_cache()
        return [_without_encoder(self.batch("a growing cache", 10, steps=[1] * 3, source=6))]

    def around_length(self, size: int) -> dict[str, list[Probe]]:
        groups = super().around_length(size)
        if self._encoder.reads_tokens:
            # The other probes have targets of these lengths, and longer sources.
            for length in (size - 1, size, size + 1):
                groups["edges"].append(self._with_source_of(f"a source of {length} tokens", length))
        return groups

    def _main_output(self, probe: Probe) -> str:
        # An encoder that runs without its decoder has its usual output.
        return self.traits.main if probe.plan else ""

    def _cheapened(self, probes: list[Probe]) -> list[Probe]:
        """Only the batch is free in an encoder of images or sound, so it runs once for each batch size."""
        if self._encoder.reads_tokens:
            return probes
        seen = set()
        cheaper = []
        for probe in probes:
            cheaper.append(_without_encoder(probe) if probe.batch in seen else probe)
            seen.add(probe.batch)
        return cheaper

    def _row_tokens(self, count: int, row: int = 0, offset: int = 0) -> Tokens:
        opening = self.facts.samples.builtin[0].opening
        return (opening + cycled(self._passage, offset + ROW_OFFSET * row, count))[:count]

    def _decoder_alone(self, name: str, width: int, padding: Padding = ONE_ROW, steps: Sequence[int] = ()) -> Probe:
        return _without_encoder(self.batch(name, width, padding, steps))

    def _decoding_to_reach(self) -> Probe:
        name = f"decoding up to {self.reach} tokens"
        probe = self.batch(name, self.reach, steps=self._last_steps_to_reach, offset=5, keep=32, source=14)
        return _without_encoder(probe)

    def _with_source_of(self, name: str, length: int) -> Probe:
        return self.batch(name, 8, source=length)

    def _longest(self) -> list[Probe]:
        long_target = self.batch(f"a prompt of {self.reach} tokens", self.reach, keep=32, source=9)
        return [*self._longest_sources(), _without_encoder(long_target)]

    def _feeding_ids(self, name: str, choose: ChooseIds) -> list[Probe]:
        source = self.facts.samples.builtin[:1]
        to_decoder = [_without_encoder(Probe(name, source, plan)) for plan in self._plans_of_ids(choose)]
        return [*self._feeding_ids_to_encoder(name, choose), *to_decoder]


def _source_length(target_length: int) -> int:
    # A row of one token keeps a source of one, since that is an edge for both stages.
    return 1 if target_length == 1 else target_length + _SOURCE_LONGER_BY


def _without_encoder(probe: Probe) -> Probe:
    """Return the probe with synthetic states in place of the encoder's output, so that only the decoder runs."""
    return replace(probe, synthetic=True, served=False)
