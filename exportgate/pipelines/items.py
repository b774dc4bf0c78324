"""One input to a model, with a type for each modality.

    Item                        what every input has
      PromptItem                tokens that go straight to a decoder, perhaps with images among them
      TextItem                  a text for an encoder
        TextPairItem            a query and a passage, read as one input
        QuestionItem            a question, and the passage that holds its answer
      MediaItem                 what images and recordings share
        AudioItem               a recording
        ImageItem               an image
          ZeroShotImageItem     an image, with the texts that it is matched against
        RowItem                 a row of the arrays that a user's own module takes

A modality or a head knows its own type, and narrows to it with `as_type`. Code that serves every modality calls the
methods of `Item`, and the functions at the end of this file.
"""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Self, TypeVar

from exportgate.core.private import name_input
from exportgate.pipelines.token_plan import TokenPlan

# Added to a seed to draw another image. It is larger than the number of images that a first round of probes uses.
_REWORDED_SEED_OFFSET = 100


@dataclass(frozen=True)
class Item:
    """What every input has. Only its subclasses are instantiated."""

    # The input in words: its text, its file's name, or a description.
    label: str
    # Names the subclass in stored JSON.
    kind: str = field(default="", kw_only=True, repr=False)
    # Whether it is one of the user's `inputs`.
    own: bool = field(default=False, kw_only=True)
    # Where one of the user's inputs is from, such as "prompts.txt, line 3". Published files show this, not its text.
    origin: str = field(default="", compare=False, kw_only=True)
    # If the model has a decoder: the tokens that it starts from, which are a prompt or those that name a language,
    # and the tokens that are then forced on it.
    opening: tuple[int, ...] = field(default=(), kw_only=True)
    reply: tuple[int, ...] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        # msgspec would read a stored item of any modality as this class, and silently drop its other fields.
        if type(self) is Item:
            raise TypeError("an item needs the type of its modality; read stored ones with pipelines/facts_json.py")

    @property
    def name(self) -> str:
        """How a message refers to the input."""
        return name_input(self.label, self.origin)

    def cut(self, length: int | None) -> Self:
        """Return the item with at most `length` tokens in each text that an encoder reads."""
        return self

    def with_size(self, size: Iterable[int]) -> Self:
        """Return the item at another size, if it is an image or a recording whose size is free."""
        return self

    def within(self, max_size: tuple[int, ...], fill: bool) -> Self:
        """Return the item no larger than `max_size`, or with `fill` at that very size. A side of 0 is free."""
        return self

    def with_texts(self, texts: tuple[tuple[int, ...], ...]) -> Self:
        """Return the item with other texts to be matched against, if it is an image that has any."""
        return self

    def without_token_types(self) -> Self:
        """Return the item with every token in the first segment, if it is a text."""
        return self

    def reworded(self) -> Self:
        """Return an item of the same shape, with other content for the encoder. A file stays as it is."""
        return self


@dataclass(frozen=True)
class PromptItem(Item):
    """A prompt for a decoder, in `opening`. In a vision-language model's prompt, negative tokens stand for images."""

    kind: str = field(default="prompt", kw_only=True, repr=False)


@dataclass(frozen=True)
class TextItem(Item):
    """The tokens that an encoder reads."""

    kind: str = field(default="text", kw_only=True, repr=False)
    ids: tuple[int, ...]
    # The index at which token type 1 begins, or 0 if every token has type 0.
    second: int = 0
    # Where each text's own tokens start and stop, without the special tokens around them. Empty if that is not known.
    spans: tuple[tuple[int, int], ...] = ()

    def with_ids(self, label: str, ids: tuple[int, ...]) -> "TextItem":
        """Return a text of other tokens, with the same opening and reply. A pair still has two token types."""
        second = len(ids) // 2 if self.second else 0
        return TextItem(label, ids, second, own=self.own, origin=self.origin, opening=self.opening, reply=self.reply)

    def without_ids(self, unwanted: tuple[int, ...]) -> Self:
        """Return the text with its first token wherever it had one of these."""
        return replace(self, ids=tuple(self.ids[0] if token in unwanted else token for token in self.ids))

    def cut(self, length: int | None) -> Self:
        if length is None or len(self.ids) <= length:
            return self
        special_tokens = len(self.ids) - sum(stop - start for start, stop in self.spans)
        room = length - special_tokens
        if len(self.spans) == 2 and room >= 2:
            return self._cut_pair(room)

        last = length - 1
        spans: tuple[tuple[int, int], ...] = ()
        if len(self.spans) == 1 and self.spans[0][0] < last:
            spans = ((self.spans[0][0], last),)
        second = self.second if self.second < length else 0
        return replace(self, ids=cut_tokens(self.ids, length), second=second, spans=spans)

    def _cut_pair(self, room: int) -> Self:
        """Cut both texts to `room` tokens in all. As with a tokenizer's `longest_first`, the shorter has up to half."""
        (first_start, first_stop), (second_start, second_stop) = self.spans
        first_length = first_stop - first_start
        second_length = second_stop - second_start
        shorter_keeps = min(first_length, second_length, room // 2)
        first_keeps = shorter_keeps if first_length <= second_length else room - shorter_keeps

        first_end = first_start + first_keeps
        second_end = second_start + room - first_keeps
        ids = self.ids[:first_end] + self.ids[first_stop:second_end] + self.ids[second_stop:]
        shift = first_length - first_keeps
        spans = ((first_start, first_end), (second_start - shift, second_end - shift))
        return replace(self, ids=ids, second=self.second - shift if self.second else 0, spans=spans)

    def without_token_types(self) -> Self:
        return replace(self, second=0)

    def reworded(self) -> Self:
        return replace(self, ids=TokenPlan.of(self.ids).reworded().rows[0])


@dataclass(frozen=True)
class TextPairItem(TextItem):
    """Two texts that are read as one input. Pairs with the same first text are ranked against one another."""

    kind: str = field(default="text pair", kw_only=True, repr=False)
    query: str = field(kw_only=True)


@dataclass(frozen=True)
class QuestionItem(TextItem):
    """A question, and the passage in which its answer is looked for."""

    kind: str = field(default="question", kw_only=True, repr=False)
    passage: str = field(kw_only=True)


@dataclass(frozen=True, kw_only=True)
class MediaItem(Item):
    """What an image and a recording share."""

    # A file's name and digest. It is among the user's `inputs`, or else among the built-in recordings.
    file: str | None = None
    digest: str | None = None
    # Draws an image that has no file, and the synthetic encoder states of any item.
    seed: int = 0
    # The words that are spoken or printed, where they are known.
    transcript: str | None = None
    # Only where the model takes inputs of any size: its height and width in pixels or its length in samples, whether
    # a probe chose that size, and the least that any side may be.
    size: tuple[int, ...] = ()
    resized: bool = False
    least: int = 0
    # If set, it holds this one value throughout: an image's grey from 0 to 255, or a recording's 0, which is silence.
    constant: int | None = None

    @property
    def size_in_words(self) -> str:
        """Its size for a message, such as "64 x 48"."""
        return " x ".join(map(str, self.size))

    def with_size(self, size: Iterable[int]) -> Self:
        wanted = tuple(max(side, self.least) for side in size)
        if wanted == self.size:
            return self
        return replace(self, size=wanted, resized=True)

    def within(self, max_size: tuple[int, ...], fill: bool) -> Self:
        if not self.size or not max_size:
            return self
        if fill:
            size = tuple(most or side for side, most in zip(self.size, max_size, strict=True))
        else:
            # An image keeps its proportions.
            factor = min(
                [Fraction(1), *(Fraction(most, side) for side, most in zip(self.size, max_size, strict=True) if most)]
            )
            size = tuple(int(side * factor) for side in self.size)
        least = min([self.least, *filter(None, max_size)])
        return replace(self, least=least).with_size(size)

    def reworded(self) -> Self:
        return replace(self, seed=self.seed + _REWORDED_SEED_OFFSET)


@dataclass(frozen=True)
class AudioItem(MediaItem):
    """A recording."""

    kind: str = field(default="audio", kw_only=True, repr=False)


@dataclass(frozen=True)
class ImageItem(MediaItem):
    """An image: a file, a line of print, or shapes that are drawn from the seed."""

    kind: str = field(default="image", kw_only=True, repr=False)


@dataclass(frozen=True)
class ZeroShotImageItem(ImageItem):
    """An image, with the texts that it is matched against. All the rows of a probe have the same texts."""

    kind: str = field(default="zero-shot image", kw_only=True, repr=False)
    texts: tuple[tuple[int, ...], ...] = field(kw_only=True)

    def cut(self, length: int | None) -> Self:
        if not length:
            return self
        return self.with_texts(tuple(cut_tokens(text, length) for text in self.texts))

    def with_texts(self, texts: tuple[tuple[int, ...], ...]) -> Self:
        return replace(self, texts=texts)


@dataclass(frozen=True)
class RowItem(MediaItem):
    """A row of a module's samples. Its `size` has a side for each free axis, and its `constant` is for float arrays."""

    kind: str = field(default="row", kw_only=True, repr=False)
    row: int = field(kw_only=True)
    # Each free axis in words, such as "axis 1 of events".
    axes: tuple[str, ...] = field(default=(), kw_only=True)

    @property
    def name(self) -> str:
        return self.label

    @property
    def size_in_words(self) -> str:
        return " and ".join(f"{side} on {axis}" for side, axis in zip(self.size, self.axes, strict=True))

    def cut(self, length: int | None) -> Self:
        return self.with_size(min(side, length or side) for side in self.size)

    def reworded(self) -> Self:
        # Past the last row, the samples begin again.
        return replace(self, row=self.row + 1)


ItemT = TypeVar("ItemT", bound=Item)


def as_type(item: Item, item_type: type[ItemT]) -> ItemT:
    """Return the item, which the caller knows to be of this type."""
    if not isinstance(item, item_type):
        raise TypeError(f"expected a {item_type.__name__}, and got a {type(item).__name__}")
    return item


def cut_tokens(ids: tuple[int, ...], length: int) -> tuple[int, ...]:
    """Return at most `length` tokens. The last one stays, since it closes the text."""
    if len(ids) <= length:
        return ids
    return (*ids[: length - 1], ids[-1])


def ids_of(item: Item) -> tuple[int, ...]:
    """Return the tokens that an encoder reads, or nothing if the item is no text."""
    return item.ids if isinstance(item, TextItem) else ()


def has_token_types(item: Item) -> bool:
    """Return whether the item is a text in which some tokens have type 1."""
    return isinstance(item, TextItem) and item.second > 0


def query_of(item: Item) -> str:
    """Return the first text of a pair that is ranked, or "" for any other item."""
    return item.query if isinstance(item, TextPairItem) else ""


def size_of(item: Item) -> tuple[int, ...]:
    """Return the size of an image or a recording, or nothing if the item's size is not free."""
    return item.size if isinstance(item, MediaItem) else ()


def texts_of(item: Item) -> tuple[tuple[int, ...], ...]:
    """Return the texts that an image is matched against, or nothing for any other item."""
    return item.texts if isinstance(item, ZeroShotImageItem) else ()


def digest_of(item: Item) -> str | None:
    """Return the digest of the item's file, if it has one."""
    return item.digest if isinstance(item, MediaItem) else None


def transcript_of(item: Item) -> str | None:
    """Return the words in an image or a recording, if they are known."""
    return item.transcript if isinstance(item, MediaItem) else None


def content_seed(item: Item) -> int:
    """Return a seed that depends on the item's content, from which to draw synthetic encoder states."""
    seed = item.seed if isinstance(item, MediaItem) else 0
    return zlib.crc32(repr((item.label, ids_of(item), seed)).encode())
