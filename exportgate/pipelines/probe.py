"""A fixed input for any pipeline, with a plan for feeding it. Probes are hashable, and equal if they feed the same."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from exportgate.core.arrays import Array
from exportgate.core.digests import value_digest
from exportgate.core.errors import Refused
from exportgate.core.limits import Limits
from exportgate.pipelines.facts import Tokens
from exportgate.pipelines.items import Item, ids_of, size_of, texts_of
from exportgate.pipelines.pipeline import IMAGE_FEATURES
from exportgate.pipelines.token_plan import TokenPlan

# A row and a column.
Position = tuple[int, int]


@dataclass(frozen=True)
class Tampering:
    """A change to what only the artifact is fed, by which a diagnosis tests an explanation."""

    crossed: tuple[str, ...] = ()
    inverted: bool = False
    shift: int = 0
    # Two outputs that are read in each other's place.
    swapped: tuple[str, ...] = ()

    def apply(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        # OpenVINO 2026.5 raises nothing for sizes that do not fit together, and gives stale outputs from then on.
        if len({feeds[name].shape for name in self.crossed}) > 1:
            raise Refused("the crossed inputs differ in shape")
        changed = {**feeds, **{one: feeds[other] for one, other in zip(self.crossed, self.crossed[::-1], strict=True)}}
        changed |= {"attention_mask": 1 - feeds["attention_mask"]} if self.inverted else {}
        return changed | ({"position_ids": feeds["position_ids"] + self.shift} if self.shift else {})


@dataclass(frozen=True)
class Probe:
    name: str = field(compare=False)
    # What the encoder is fed, and what the decoder is fed, row for row. Either may be absent.
    items: tuple[Item, ...] = ()
    plan: TokenPlan | None = None
    # Whether the decoder runs alone, on states that are made up from the items.
    synthetic: bool = False
    # Columns of padding beyond the longest item, and the side that their padding is on.
    extra: int = 0
    left: bool = False
    # Whether the artifact's own processor prepares the input, as it would in service. If not, the source's does.
    served: bool = True
    # The output to compare, if not the last stage's usual one; and which outputs the artifact has put through what.
    output: str = ""
    transforms: tuple[tuple[str, str], ...] = ()
    tampering: Tampering | None = None
    # The input in words, where it is one of the samples; and its file and line, where it is the user's.
    label: str = field(default="", compare=False)
    origin: str = field(default="", compare=False)

    @property
    def batch(self) -> int:
        return len(self.plan.rows if self.plan else self.items)

    @property
    def longest(self) -> int:
        return max((len(ids_of(item)) for item in self.items), default=0)

    @property
    def size(self) -> int:
        """How many tokens it feeds, padding included. An image or a recording counts as a thousand."""
        return ((self.longest or 1000) + self.extra) * len(self.items) + (self.plan.size if self.plan else 0)

    @property
    def padded(self) -> bool:
        return bool(self.extra) or len({(len(ids_of(item)), size_of(item)) for item in self.items}) > 1

    @property
    def texts(self) -> tuple[Tokens, ...]:
        """Those that its images are held against."""
        return texts_of(self.items[0]) if self.items else ()

    @property
    def sensitive(self) -> bool:
        """Whether the last bit of a RoPE frequency alone can move its answer far past the limits."""
        return bool(self.plan and any(self.plan.gaps))

    def digest(self) -> str:
        return value_digest({**asdict(self), "name": None, "label": None, "origin": None, "tampering": None})

    def describe(self) -> str:
        if self.output == IMAGE_FEATURES:
            return "one image"
        parts = [f"batch {self.batch}"]
        if self.longest:
            parts.append(f"source lengths {[len(ids_of(item)) for item in self.items[:6]]}")
        elif not self.synthetic:
            parts += [item.name for item in self.items[:2]]
        if self.items and size_of(self.items[0]):
            parts.append("sizes " + ", ".join(" x ".join(map(str, size_of(item))) for item in self.items))
        if self.texts:
            parts.append(f"text lengths {[len(text) for text in self.texts[:8]]}")
        if self.padded and self.longest:
            parts.append(f"padded on the {'left' if self.left else 'right'} to {self.longest + self.extra}")
        if self.plan:
            parts.append(f"decoder{' alone' * self.synthetic}: " * bool(self.items) + self.plan.describe())
        return ", ".join(parts)

    def with_plan(self, **changes: Any) -> "Probe":
        """Return the probe with these fields of its decoder's plan changed."""
        assert self.plan
        return replace(self, plan=replace(self.plan, **changes))

    def forced(self) -> "Probe":
        """The probe without any free generation, so that two models get the same input throughout."""
        return replace(self, plan=self.plan and self.plan.forced())

    def continued(self, tokens: Sequence[int]) -> "Probe":
        """The steps that generating `tokens` took, as a forced probe."""
        return replace(self, plan=self.plan and self.plan.continued(tokens))

    def rows_alone(self) -> list["Probe"]:
        """Each row alone, unpadded and in one step. In order, their answers line up with this probe's."""
        plans: Sequence[TokenPlan | None] = self.plan.rows_alone() if self.plan else [None] * self.batch
        return [
            replace(self, items=self.items[row : row + 1], plan=plan, extra=0, left=False)
            for row, plan in enumerate(plans)
        ]

    def fit(self, limits: Limits) -> "Probe":
        """The nearest probe that is inside `limits`. After an encoder, a decoder is padded on the right."""
        plan = self.plan and self.plan.fit(replace(limits, padding="right") if self.items else limits)
        items = [item.cut(limits.max_length) for item in self.items[: len(plan.rows) if plan else limits.max_batch]]
        if not items:
            return replace(self, plan=plan)
        if limits.padding == "none":
            shortest = min(map(len, texts_of(items[0]) or [ids_of(other) for other in items]))
            size = list(map(min, zip(*(size_of(other) for other in items), strict=True)))
            items = [item.cut(shortest).with_size(size) for item in items]
        longest = max(len(ids_of(item)) for item in items)
        room = 0 if limits.padding == "none" else (limits.max_length or longest + self.extra) - longest
        left = self.left if limits.padding == "any" else limits.padding == "left"
        items = [item if limits.pairs else item.without_token_types() for item in items]
        return replace(self, items=tuple(items), plan=plan, extra=min(self.extra, room), left=left)

    def simpler(self, first_wrong: Position | None, left_only: bool = False) -> Iterator["Probe"]:
        """Smaller probes that may fail in the same way, boldest first."""
        smaller = self._simpler(first_wrong)
        return (probe for probe in smaller if probe != self and not (left_only and probe.left != self.left))

    def _simpler(self, first_wrong: Position | None) -> Iterator["Probe"]:
        if self.items:
            yield replace(self, served=False)
            if not self.synthetic:
                yield replace(self, plan=None, output="" if self.plan else self.output)
                yield replace(self, synthetic=self.plan is not None)
            rows = range(self.batch)
            yield from (self.rows([row]) for row in [*(first_wrong or ())[:1], *rows[:2]] if len(rows) > 1)
            yield from (self.rows([other for other in rows if other != row]) for row in rows if len(rows) > 2)
            yield replace(self, extra=0)
            yield replace(self, left=False)
            yield replace(self, items=tuple(item.without_token_types() for item in self.items))
            yield from self._smaller_media()
        if self.plan and self.plan.images:
            yield replace(self, served=False)
            yield from (tower_alone(self.name, image, self.served) for image in self.plan.images)
        if self.output == IMAGE_FEATURES:
            return
        for plan in self.plan.simpler(first_wrong) if self.plan else ():
            if len(self.items) in (0, len(plan.rows)):
                yield replace(self, plan=plan)
        longest = self.longest
        for cut in [longest - 1, *(longest >> n for n in range(1, longest.bit_length()))] if longest > 1 else ():
            yield replace(self, items=tuple(item.cut(longest - cut) for item in self.items))

    def _smaller_media(self) -> Iterator["Probe"]:
        yield self.fit(Limits("none")) if size_of(self.items[0]) or self.texts else self
        for share in (0, 0.5, 0.9):
            for axis in range(len(size_of(self.items[0]))):
                sizes = [
                    [int(n * share) if i == axis else n for i, n in enumerate(size_of(item))] for item in self.items
                ]
                yield replace(
                    self, items=tuple(item.with_size(size) for item, size in zip(self.items, sizes, strict=True))
                )
        for index in range(len(self.texts)) if len(self.texts) > 1 else ():
            for texts in (self.texts[index : index + 1], self.texts[:index] + self.texts[index + 1 :]):
                yield replace(self, items=tuple(item.with_texts(texts) for item in self.items))
        longest = max(map(len, self.texts), default=0)
        for length in (1, longest // 2, longest - 1) if longest > 1 else ():
            yield replace(self, items=tuple(item.cut(length) for item in self.items))

    def rows(self, chosen: Sequence[int]) -> "Probe":
        plan = self.plan and replace(self.plan, rows=tuple(self.plan.rows[row] for row in chosen), reorder=None)
        items = tuple(self.items[row] for row in chosen) if self.items else ()
        return replace(self, items=items, plan=plan)

    def reworded(self) -> "Probe":
        """The same shapes with other tokens and images. A file stays as it is."""
        items = [item.reworded() for item in self.items]
        return replace(self, items=tuple(items), plan=self.plan and self.plan.reworded())


def tower_alone(name: str, image: int, served: bool = False) -> Probe:
    """A vision-language model's features of one image."""
    return Probe(name, plan=TokenPlan.of([image]), served=served, output=IMAGE_FEATURES)
