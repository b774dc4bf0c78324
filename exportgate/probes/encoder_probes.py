"""The probes of a pipeline that begins with an encoder, and of one that is an encoder alone."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from exportgate.core.limits import Limits
from exportgate.pipelines.facts import EncoderFacts, Tokens
from exportgate.pipelines.items import Item, query_of
from exportgate.pipelines.probe import Probe
from exportgate.probes.encoder_inputs import SHORT_ROW_OF_IDS, EncoderInputs, MediaInputs, TextInputs
from exportgate.probes.probe_maker import (
    LONGEST_REPLY,
    ONE_ROW,
    ChooseIds,
    Padding,
    ProbeMaker,
    row_lengths,
)

# Without inputs of the user's, a baseline keeps the answers to this many built-in ones.
_WATCHED_BUILTIN = 12


class EncodingProbeMaker(ProbeMaker):
    """What the probes of all pipelines with an encoder have in common."""

    @property
    def _encoder(self) -> EncoderFacts:
        assert self.facts.encoder
        return self.facts.encoder

    @cached_property
    def _inputs(self) -> EncoderInputs:
        if self._encoder.reads_tokens:
            return TextInputs(self.facts.samples)
        return MediaInputs(self.facts.samples)

    @abstractmethod
    def _with_source_of(self, name: str, length: int) -> Probe:
        """Return a probe of one row in which the encoder reads `length` tokens."""

    def smallest(self) -> Probe:
        if self._inputs.has_free_size:
            return self.batch("a small input", 24)
        return self.whole("a short input", self.facts.samples.builtin[:1])

    def watched(self) -> list[Probe]:
        samples = self.facts.samples
        items = samples.own or tuple(item for item in samples.builtin[:_WATCHED_BUILTIN] if not query_of(item))
        if not any(map(query_of, items)):
            items += samples.ranked
        probes = self.answered(items)
        return [probe.fit(Limits(max_length=self.facts.max_length)) for probe in probes]

    def degenerate(self) -> list[Probe]:
        # The encoder runs alone, and its states show what a decoder would get.
        return [Probe(item.label, (item,), tentative=True) for item in self._inputs.degenerate()]

    def batched(self) -> list[Probe]:
        padding_matters = self.limits.padding == "none" or self._encoder.padding_leaks
        if self._inputs.has_free_size and padding_matters:
            # Where padding changes the original's answer too, only batch mates of one size must not.
            return [probe.fit(Limits(padding="none")) for probe in self._edge_shapes() if probe.batch > 1]
        return super().batched()

    def is_untried_length(self, size: int) -> bool:
        return self._inputs.has_free_size or super().is_untried_length(size)

    def affords_length(self, size: int) -> bool:
        if self._inputs.has_free_size:
            return size < max(self.reach, self.facts.samples.largest)
        return super().affords_length(size)

    def around_length(self, size: int) -> dict[str, list[Probe]]:
        inputs = self._inputs
        if not (isinstance(inputs, MediaInputs) and inputs.has_free_size):
            return super().around_length(size)
        # The graph does not say whether it counts positions, or the input's own pixels or samples.
        groups = super().around_length(size) if size < self.reach else {"edges": [], "padded": []}
        for items in inputs.around_size(size):
            probe = self.whole(f"inputs around a size of {size}", items)
            groups["padded" if probe.padded else "edges"].append(probe)
        return groups

    def _padded_rows(self) -> list[Probe]:
        probes = super()._padded_rows()
        if self._inputs.has_free_size:
            return [replace(probe, name="rows of different sizes") for probe in probes]
        return probes

    def _longest_sources(self) -> list[Probe]:
        """Return probes in which each free size of the encoder's inputs is at its longest."""
        inputs = self._inputs
        if not isinstance(inputs, MediaInputs):
            return [self._with_source_of(f"a source of {self.reach} tokens", self.reach)]
        probes = []
        if inputs.has_texts:
            probes.append(self.batch(f"texts of {self.reach} tokens", self.reach))
        # An offset of one more turns an image on its side.
        probes += [self.batch("a large input", self.reach, offset=axis) for axis in range(inputs.free_axes)]
        return probes

    def _feeding_ids_to_encoder(self, name: str, choose: ChooseIds) -> list[Probe]:
        width = self._width_of_id_rows
        classifies_whole_text = bool(self.facts.labels) and len(self._encoder.output_shape) == 1
        return self._inputs.feeding_ids(name, choose, width, SHORT_ROW_OF_IDS if classifies_whole_text else width)


class EncoderProbeMaker(EncodingProbeMaker):
    """Makes the probes of an encoder alone, such as a classifier or an embedder."""

    @property
    def takes_tokens(self) -> bool:
        return bool(self.facts.samples.vocabulary)

    @property
    def _passage(self) -> Tokens:
        return self.facts.samples.passage

    def batch(
        self,
        name: str,
        width: int,
        padding: Padding = ONE_ROW,
        steps: Sequence[int] = (),
        offset: int = 0,
        keep: int = 16,
    ) -> Probe:
        padding = self._inputs.affordable_rows(padding)
        return self._inputs.batch(name, width, padding, row_lengths(width, padding), offset)

    def whole(self, name: str, items: Sequence[Item], keep: int | None = None, among: int = 1) -> Probe:
        return Probe(name, tuple(items))

    def answered(self, items: Iterable[Item], tokens: int = LONGEST_REPLY) -> list[Probe]:
        return [Probe(item.name, (item,), label=item.label, origin=item.origin) for item in items]

    def long(self) -> list[Probe]:
        if not self._inputs.has_free_size:
            self._require_tokens()
        return super().long()

    def _with_source_of(self, name: str, length: int) -> Probe:
        return self.batch(name, length)

    def _longest(self) -> list[Probe]:
        return self._longest_sources()

    def _feeding_ids(self, name: str, choose: ChooseIds) -> list[Probe]:
        return self._feeding_ids_to_encoder(name, choose)

    def _for_other_outputs(self, probe: Probe) -> list[Probe]:
        return [replace(probe, output=name) for name in self.traits.outputs]
