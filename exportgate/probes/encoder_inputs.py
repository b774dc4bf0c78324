"""An encoder's inputs at the lengths that a probe asks for: texts, or images and recordings."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

from exportgate.pipelines.facts import Samples, Tokens
from exportgate.pipelines.items import AudioItem, Item, MediaItem, TextItem, as_type, size_of, texts_of
from exportgate.pipelines.probe import Probe
from exportgate.probes.probe_maker import BEYOND, REPEATS, ChooseIds, Padding, in_rows, row_lengths

# Each row starts this much further into the samples than the row before, so that rows differ.
_ROW_OFFSET = 7
# Images and recordings are costly, so a batch has at most this many.
_MOST_MEDIA = 5
# The length, in positions, of a small image or recording.
_SMALL_LENGTH = 8
# Where one vector stands for a whole text, a wrong token shows only in a short row.
SHORT_ROW_OF_IDS = 16


@dataclass(frozen=True)
class EncoderInputs(ABC):
    """Makes the part of a probe that an encoder is fed."""

    samples: Samples

    @property
    def has_free_size(self) -> bool:
        """Whether the inputs are images or recordings that may differ in size."""
        return False

    def affordable_rows(self, padding: Padding) -> Padding:
        """Return as many of a batch's rows as are worth their cost."""
        return padding

    @abstractmethod
    def batch(self, name: str, width: int, padding: Padding, lengths: Sequence[int], offset: int) -> Probe:
        """Return a probe with an input of each of these `lengths`, padded as rows of `width` are by `padding`."""

    @abstractmethod
    def degenerate(self) -> list[Item]:
        """Return inputs that hold one value throughout."""

    @abstractmethod
    def feeding_ids(self, name: str, choose: ChooseIds, width: int, most_ids: int) -> list[Probe]:
        """Return probes that feed the chosen ids, at most `most_ids` in a row that is no wider than `width`."""


class TextInputs(EncoderInputs):
    """Texts that are cut from one passage."""

    def batch(self, name: str, width: int, padding: Padding, lengths: Sequence[int], offset: int) -> Probe:
        items = []
        for row, length in enumerate(lengths):
            ids = _framed_text(self.samples, length, offset + _ROW_OFFSET * row)
            items.append(as_type(self.samples.builtin[0], TextItem).with_ids(f"{length} tokens", ids))
        # An encoder's batch is padded on one side only.
        on_the_left = any(left for left, _ in padding) and not any(right for _, right in padding)
        return Probe(name, tuple(items), extra=width - max(row_lengths(width, padding)), left=on_the_left)

    def degenerate(self) -> list[Item]:
        opening, word, *_, closing = self.samples.passage
        sample = as_type(self.samples.builtin[0], TextItem).without_token_types()
        return [
            sample.with_ids("one token, repeated", (opening, *[word] * REPEATS, closing)),
            sample.with_ids("an empty text", (opening, closing)),
        ]

    def feeding_ids(self, name: str, choose: ChooseIds, width: int, most_ids: int) -> list[Probe]:
        opening, *_, closing = self.samples.passage
        probes = []
        # The six columns leave room for the tokens that open and close a text.
        for ids in in_rows(choose(self.samples.vocabulary), min(most_ids, width - 6)):
            item = as_type(self.samples.builtin[0], TextItem).with_ids(name, (opening, *ids, closing))
            probes.append(Probe(f"{name}, in the encoder", (item,), served=False))
        return probes


class MediaInputs(EncoderInputs):
    """Images or recordings from among the samples. A model with a text tower, such as CLIP, gets texts with them."""

    @property
    def has_free_size(self) -> bool:
        return bool(size_of(self.samples.builtin[0]))

    @property
    def has_texts(self) -> bool:
        """Whether each image is held against some texts."""
        return bool(texts_of(self.samples.builtin[0]))

    @property
    def free_axes(self) -> int:
        """How many of an input's sizes are free: one for a recording, two for an image, or none."""
        return len(size_of(self.samples.builtin[0]))

    def affordable_rows(self, padding: Padding) -> Padding:
        return padding[:_MOST_MEDIA]

    def batch(self, name: str, width: int, padding: Padding, lengths: Sequence[int], offset: int) -> Probe:
        items = [self._item(length, offset + _ROW_OFFSET * row) for row, length in enumerate(lengths)]
        if self.has_texts:
            texts = self._texts(row_lengths(width, padding), offset)
            items = [item.with_texts(texts) for item in items]
        return Probe(name, tuple(items))

    def feeding_ids(self, name: str, choose: ChooseIds, width: int, most_ids: int) -> list[Probe]:
        if not self.has_texts:
            return []
        opening, *_, closing = self.samples.passage
        rows = in_rows(choose(self.samples.vocabulary), min(SHORT_ROW_OF_IDS, width - 2))
        item = self.samples.builtin[0].with_texts(tuple((opening, *ids, closing) for ids in rows))
        return [Probe(f"{name}, in the text tower", (item,), served=False)] if rows else []

    def degenerate(self) -> list[Item]:
        sample = self._item(_SMALL_LENGTH, 0)
        constants = {"silence": 0} if isinstance(sample, AudioItem) else {"a black image": 0, "a white image": 255}
        return [replace(sample, label=label, constant=value, transcript=None) for label, value in constants.items()]

    def around_size(self, size: int) -> list[list[Item]]:
        """Return batches in which each free side in turn is just below, at and above `size`, and is padded past it."""
        sample = self._item(_SMALL_LENGTH, 0)
        if not sample.least < size < self.samples.largest:
            return []

        def with_side(axis: int, side: int) -> Item:
            return sample.with_size(side if index == axis else other for index, other in enumerate(sample.size))

        batches = []
        for axis in range(self.free_axes):
            batches += [[with_side(axis, side)] for side in (size - 1, size, size + 1)]
            longer = min(size + BEYOND * self.samples.step, self.samples.largest)
            batches.append([with_side(axis, longer), with_side(axis, sample.least)])
        return batches

    def _item(self, length: int, offset: int) -> MediaItem:
        """Return one of the samples. Where their size is free, it grows with the length."""
        samples = self.samples
        item = as_type(samples.builtin[(length + offset) % len(samples.builtin)], MediaItem)
        # An image's other side is scattered over 1 to 53, and it is taller than wide as often as not.
        other_side = 1 + (length - 1) * 29 % 53
        sides = [length, other_side][: len(item.size)]
        if (length + offset) % 2 == 0:
            sides.reverse()
        return item.with_size(min(item.least + samples.step * (side - 1), samples.largest) for side in sides)

    def _texts(self, lengths: list[int], offset: int) -> tuple[Tokens, ...]:
        """Return the texts that the images are matched against, with these lengths and usually one text more."""
        # Were there always as many texts as images, an export that confused the two would pass.
        if sum(lengths) > 2:
            lengths = [*lengths, lengths[0]]
        return tuple(_framed_text(self.samples, size, offset + _ROW_OFFSET * row) for row, size in enumerate(lengths))


def _framed_text(samples: Samples, length: int, offset: int) -> Tokens:
    """Return `length` tokens of the passage, counting those that open and close a text."""
    opening, *middle, closing = samples.passage
    words = itertools.islice(itertools.cycle(middle), offset, offset + length)
    ids = (opening, *words)[: length - 1]
    return (*ids, closing)
