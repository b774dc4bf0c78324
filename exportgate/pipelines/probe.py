"""A fixed input for any pipeline, with a plan for feeding it. Probes are hashable, and equal if they feed the same."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from exportgate.core.arrays import Array
from exportgate.core.digests import value_digest
from exportgate.core.errors import Refused
from exportgate.core.limits import Limits
from exportgate.pipelines.facts import Tokens
from exportgate.pipelines.items import Item, MediaItem, TextItem, as_type, ids_of, size_of, texts_of
from exportgate.pipelines.pipeline import IMAGE_FEATURES
from exportgate.pipelines.token_plan import TokenPlan, halvings

# A row's index and a column's.
Position = tuple[int, int]
# An image or a recording costs about as much as this many tokens.
_TOKENS_PER_MEDIUM = 1000
# The fractions of an image's or a recording's size that a failure is tried at. The first gives the least size.
_SIZE_FRACTIONS = (0, 0.5, 0.9, 0.99)


@dataclass(frozen=True)
class Tampering:
    """A change to what only the artifact is fed, by which a diagnosis tests an explanation."""

    # Two inputs that are fed in each other's place.
    crossed: tuple[str, ...] = ()
    # Whether the attention mask is inverted, so that it has 1 for padding.
    inverted: bool = False
    # What is added to each position.
    shift: int = 0
    # Two outputs that are read in each other's place.
    swapped: tuple[str, ...] = ()

    def apply(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """Return a graph's inputs with the change made."""
        # OpenVINO 2026.5 raises nothing for sizes that do not fit together, and gives stale outputs from then on.
        if len({feeds[name].shape for name in self.crossed}) > 1:
            raise Refused("the crossed inputs differ in shape")
        changed = dict(feeds)
        for name, other in zip(self.crossed, reversed(self.crossed), strict=True):
            changed[name] = feeds[other]
        if self.inverted:
            changed["attention_mask"] = 1 - feeds["attention_mask"]
        if self.shift:
            changed["position_ids"] = feeds["position_ids"] + self.shift
        return changed


@dataclass(frozen=True)
class Probe:
    """One input for each stage of a model, with how it is fed and which output is compared."""

    name: str = field(compare=False)
    # What the encoder is fed, and what the decoder is fed, row for row. Either may be absent.
    items: tuple[Item, ...] = ()
    plan: TokenPlan | None = None
    # Whether the decoder runs alone, on random states that are seeded by the items.
    synthetic: bool = False
    # For the encoder: how many columns of padding go beyond the longest item, and whether padding is on the left.
    extra: int = 0
    left: bool = False
    # For an artifact of one size: the size to which both sides' inputs are padded, by the name of each axis.
    fixed_axes: tuple[tuple[str, int], ...] = ()
    # For an artifact with fewer ids than the source: how many of both sides' logits are compared.
    vocabulary: int | None = None
    # Whether the source itself may refuse it or give NaN, as it may for silence. It is then left out.
    tentative: bool = False
    # Whether the artifact's own processor prepares the input, as it would in service. If not, the source's does.
    served: bool = True
    # The output to compare, if not the last stage's usual one.
    output: str = ""
    # Pairs of an output's name and the function of `transforms.py` that the artifact has baked in after it.
    transforms: tuple[tuple[str, str], ...] = ()
    tampering: Tampering | None = None
    # A setting that the reference gets wrong on purpose, for a server to be held against: see pytorch/mistakes.py.
    mistake: str = ""
    # The input in words, where it is one of the samples; and its file and line, where it is the user's.
    label: str = field(default="", compare=False)
    origin: str = field(default="", compare=False)

    @property
    def batch(self) -> int:
        """The number of rows."""
        return len(self.plan.rows if self.plan else self.items)

    @property
    def longest(self) -> int:
        """The number of tokens in the encoder's longest text, or 0 if it reads none."""
        return max((len(ids_of(item)) for item in self.items), default=0)

    @property
    def size(self) -> int:
        """How many tokens it feeds, padding included. An image or a recording counts as a thousand."""
        encoder_width = (self.longest or _TOKENS_PER_MEDIUM) + self.extra
        decoder_tokens = self.plan.size if self.plan else 0
        return encoder_width * len(self.items) + decoder_tokens

    @property
    def padded(self) -> bool:
        """Whether any of the encoder's rows is padded."""
        shapes = {(len(ids_of(item)), size_of(item)) for item in self.items}
        return bool(self.extra) or len(shapes) > 1

    @property
    def texts(self) -> tuple[Tokens, ...]:
        """The texts that its images are matched against."""
        return texts_of(self.items[0]) if self.items else ()

    @property
    def sensitive(self) -> bool:
        """Whether the last bit of a weight can move its answer a long way.

        So it can at far positions, through a RoPE frequency, and where a norm divides by the spread of a constant.
        """
        is_constant = any(isinstance(item, MediaItem) and item.constant is not None for item in self.items)
        return is_constant or bool(self.plan and any(self.plan.gaps))

    def digest(self) -> str:
        """Return a digest of all that decides the reference's answer."""
        return value_digest({**asdict(self), "name": None, "label": None, "origin": None, "tampering": None})

    def describe(self) -> str:
        """Return the probe's shape in words, for a message."""
        if self.output == IMAGE_FEATURES:
            return "one image"
        parts = [f"batch {self.batch}", *self._describe_items()]
        if self.plan and self.items:
            stage = "decoder alone" if self.synthetic else "decoder"
            parts.append(f"{stage}: {self.plan.describe()}")
        elif self.plan:
            parts.append(self.plan.describe())
        return ", ".join(parts)

    def _describe_items(self) -> list[str]:
        parts = []
        if self.longest:
            parts.append(f"source lengths {[len(ids_of(item)) for item in self.items[:6]]}")
        elif not self.synthetic:
            parts += [item.name for item in self.items[:2]]
        if self.items and size_of(self.items[0]):
            sizes = [item.size_in_words for item in self.items if isinstance(item, MediaItem)]
            parts.append(f"size {sizes[0]}" if len(set(sizes)) == 1 else "sizes " + ", ".join(sizes))
        if self.fixed_axes:
            parts.append("fed at " + " x ".join(str(size) for _, size in self.fixed_axes))
        if self.texts:
            parts.append(f"text lengths {[len(text) for text in self.texts[:8]]}")
        if self.padded and self.longest:
            side = "left" if self.left else "right"
            parts.append(f"padded on the {side} to {self.longest + self.extra}")
        return parts

    def with_plan(self, **changes: Any) -> "Probe":
        """Return the probe with these fields of its decoder's plan changed."""
        assert self.plan
        return replace(self, plan=replace(self.plan, **changes))

    def forced(self) -> "Probe":
        """Return the probe without any free generation, so that two models get the same input throughout."""
        return replace(self, plan=self.plan and self.plan.forced())

    def continued(self, tokens: Sequence[int]) -> "Probe":
        """Return the steps that generating `tokens` took, as a forced probe."""
        return replace(self, plan=self.plan and self.plan.continued(tokens))

    def rows(self, chosen: Sequence[int]) -> "Probe":
        """Return a probe of the rows with these indices, which is not reordered."""
        probe = self
        if self.items:
            probe = probe._with_items(self.items[row] for row in chosen)
        if self.plan:
            probe = probe.with_plan(rows=tuple(self.plan.rows[row] for row in chosen), reorder=None)
        return probe

    def rows_alone(self) -> list["Probe"]:
        """Return each row alone, unpadded and in one step. In order, their answers line up with this probe's."""
        plans: Sequence[TokenPlan | None] = self.plan.rows_alone() if self.plan else [None] * self.batch
        return [
            replace(self, items=self.items[row : row + 1], plan=plan, extra=0, left=False)
            for row, plan in enumerate(plans)
        ]

    def reworded(self) -> "Probe":
        """Return the same shapes with other tokens and images. A file stays as it is."""
        items = tuple(item.reworded() for item in self.items)
        return replace(self, items=items, plan=self.plan and self.plan.reworded())

    def _with_items(self, items: Iterable[Item]) -> "Probe":
        return replace(self, items=tuple(items))

    # Fitting to an artifact.

    def fit(self, limits: Limits) -> "Probe":
        """Return the nearest probe that is inside `limits`."""
        if not self.items:
            return replace(self, plan=self.plan and self.plan.fit(limits), vocabulary=limits.vocabulary)
        # After an encoder, a decoder is padded on the right.
        plan = self.plan and self.plan.fit(replace(limits, padding="right"))
        rows = len(plan.rows) if plan else limits.max_batch
        items = [item.cut(limits.max_length) for item in self.items[:rows]]
        items = [item.within(limits.max_size, fill=limits.padding == "none") for item in items]
        extra = self.extra
        if limits.padding == "none":
            items = _of_one_size(items)
            extra = 0
        elif limits.max_length:
            extra = min(extra, limits.max_length - max(len(ids_of(item)) for item in items))
        if not limits.pairs:
            items = [item.without_token_types() for item in items]
        if limits.unfed_ids:
            items = [as_type(item, TextItem).without_ids(limits.unfed_ids) for item in items]
        left = self.left if limits.padding == "any" else limits.padding == "left"
        return replace(self, items=tuple(items), plan=plan, extra=extra, left=left, fixed_axes=limits.fixed_axes)

    # Shrinking a failure.

    def simpler(self, first_wrong: Position | None, left_only: bool = False) -> Iterator["Probe"]:
        """Yield smaller probes that may fail in the same way, boldest first. `left_only` keeps padding on its side."""
        candidates = itertools.chain(
            self._with_simpler_items(first_wrong),
            self._with_images_alone(),
            self._with_simpler_plan(first_wrong),
            self._with_shorter_sources(),
        )
        for probe in candidates:
            moves_padding = probe.left != self.left
            if probe != self and not (left_only and moves_padding):
                yield probe

    def _with_simpler_items(self, first_wrong: Position | None) -> Iterator["Probe"]:
        if not self.items:
            return
        yield replace(self, served=False)
        if self.plan and not self.synthetic:
            # The encoder alone, and then the decoder alone.
            yield replace(self, plan=None, output="")
            yield replace(self, synthetic=True)
        yield from self._with_fewer_rows(first_wrong)
        for cut in (self.extra, *halvings(self.extra)):
            yield replace(self, extra=self.extra - cut)
        yield replace(self, left=False)
        yield self._with_items(item.without_token_types() for item in self.items)
        if size_of(self.items[0]) or self.texts:
            yield self.fit(Limits(padding="none", fixed_axes=self.fixed_axes))
        yield from self._with_smaller_media()
        yield from self._with_simpler_texts()

    def _with_fewer_rows(self, first_wrong: Position | None) -> Iterator["Probe"]:
        if self.batch > 1:
            if first_wrong:
                yield self.rows([first_wrong[0]])
            yield self.rows([0])
            yield self.rows([1])
        if self.batch > 2:
            for left_out in range(self.batch):
                yield self.rows([row for row in range(self.batch) if row != left_out])

    def _with_smaller_media(self) -> Iterator["Probe"]:
        # A module of the user's own may refuse some sizes.
        probe = replace(self, tentative=True)
        for fraction in _SIZE_FRACTIONS:
            for axis in range(len(size_of(self.items[0]))):
                smaller = probe._with_items(_scaled(item, axis, fraction) for item in self.items)
                if smaller.items != self.items:
                    yield smaller

    def _with_simpler_texts(self) -> Iterator["Probe"]:
        texts = self.texts
        if len(texts) > 1:
            for index, text in enumerate(texts):
                others = texts[:index] + texts[index + 1 :]
                yield self._with_items(item.with_texts((text,)) for item in self.items)
                yield self._with_items(item.with_texts(others) for item in self.items)
        longest = max((len(text) for text in texts), default=0)
        if longest > 1:
            for length in (1, longest // 2, longest - 1):
                yield self._with_items(item.cut(length) for item in self.items)

    def _with_images_alone(self) -> Iterator["Probe"]:
        if self.plan and self.plan.images:
            yield replace(self, served=False)
            for image in self.plan.images:
                yield tower_alone(self.name, image, self.served)

    def _with_simpler_plan(self, first_wrong: Position | None) -> Iterator["Probe"]:
        if self.plan is None or self.output == IMAGE_FEATURES:
            return
        for plan in self.plan.simpler(first_wrong):
            # After an encoder, the decoder needs a row for each item.
            if not self.items or len(plan.rows) == len(self.items):
                yield replace(self, plan=plan)

    def _with_shorter_sources(self) -> Iterator["Probe"]:
        longest = self.longest
        if longest > 1:
            for cut in (longest - 1, *halvings(longest)):
                yield self._with_items(item.cut(longest - cut) for item in self.items)


def tower_alone(name: str, image: int, served: bool = False) -> Probe:
    """Return a probe of a vision-language model's features for the image that has this token."""
    return Probe(name, plan=TokenPlan.of([image]), served=served, output=IMAGE_FEATURES)


def _of_one_size(items: list[Item]) -> list[Item]:
    """Return the items cut to the shortest text and the smallest size among them, so that they need no padding."""
    texts = texts_of(items[0]) or [ids_of(item) for item in items]
    shortest = min(len(text) for text in texts)
    sides_by_axis = zip(*(size_of(item) for item in items), strict=True)
    smallest = [min(sides) for sides in sides_by_axis]
    return [item.cut(shortest).with_size(smallest) for item in items]


def _scaled(item: Item, axis: int, fraction: float) -> Item:
    size = list(size_of(item))
    size[axis] = int(size[axis] * fraction)
    return item.with_size(size)
