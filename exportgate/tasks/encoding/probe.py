"""A fixed input for an encoder and what follows it, with a plan for feeding it."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace

from exportgate.core.digests import value_digest
from exportgate.core.limits import Limits
from exportgate.tasks.encoding.facts import Item
from exportgate.tasks.text_generation.probe import Probe as Target


@dataclass(frozen=True)
class Probe:
    name: str = field(compare=False)
    items: tuple[Item, ...]
    # What the decoder is fed, with a row for each item. None runs the encoder alone.
    target: Target | None = None
    # Whether the decoder runs alone, on states that are made up from the items.
    made_up: bool = False
    # Columns of padding beyond the longest text, and the side that padding is on.
    extra: int = 0
    left: bool = False
    # Whether the artifact's own processor prepares the input, as it would in service. If not, the source's does.
    served: bool = True

    @property
    def size(self) -> int:
        width = max(len(item.ids) or 1000 for item in self.items) + self.extra
        return width * len(self.items) + (self.target.size if self.target else 0)

    @property
    def padded(self) -> bool:
        return bool(self.extra) or len({len(item.ids) for item in self.items}) > 1

    def digest(self) -> str:
        return value_digest({**asdict(replace(self, target=None)), "name": self.target and self.target.digest()})

    def describe(self) -> str:
        parts = [f"batch {len(self.items)}"]
        if self.items[0].ids:
            parts.append(f"source lengths {[len(item.ids) for item in self.items[:6]]}")
        elif not self.made_up:
            parts.append(", ".join(repr(item.label) for item in self.items[:2]))
        if self.padded:
            width = max(len(item.ids) for item in self.items) + self.extra
            parts.append(f"padded on the {'left' if self.left else 'right'} to {width}")
        if self.target:
            parts.append("decoder" + " alone" * self.made_up + ": " + self.target.describe().partition(", ")[2])
        return ", ".join(parts)

    def forced(self) -> "Probe":
        return replace(self, target=self.target and self.target.forced())

    def continued(self, tokens: Sequence[int]) -> "Probe":
        return replace(self, target=self.target and self.target.continued(tokens))

    def plain(self) -> list["Probe"]:
        targets: Sequence[Target | None] = self.target.plain() if self.target else [None] * len(self.items)
        rows = zip(self.items, targets, strict=True)
        return [replace(self, items=(item,), target=target, extra=0, left=False) for item, target in rows]

    def rows(self, chosen: Sequence[int]) -> "Probe":
        target = self.target and replace(self.target, rows=tuple(self.target.rows[i] for i in chosen), reorder=None)
        return replace(self, items=tuple(self.items[index] for index in chosen), target=target)

    def fit(self, limits: Limits) -> "Probe":
        """The nearest probe that is inside `limits`. Their padding is the source's; a decoder's is on the right."""
        items = [item.cut(limits.max_length) for item in self.items[: limits.max_batch]]
        if limits.padding == "none":
            items = [item.cut(min(len(other.ids) for other in items)) for item in items]
        longest = max(len(item.ids) for item in items)
        room = 0 if limits.padding == "none" else (limits.max_length or longest + self.extra) - longest
        left = self.left if limits.padding == "any" else limits.padding == "left"
        target = self.target and self.target.fit(replace(limits, padding="right"))
        items = [item if limits.pairs else replace(item, second=0) for item in items]
        return replace(
            self,
            items=tuple(items[: len(target.rows) if target else None]),
            target=target,
            extra=min(self.extra, room),
            left=left,
        )

    def simpler(self, first_wrong: tuple[int, int] | None) -> Iterator["Probe"]:
        return (probe for probe in self._simpler(first_wrong) if probe != self)

    def _simpler(self, first_wrong: tuple[int, int] | None) -> Iterator["Probe"]:
        yield replace(self, served=False)
        if not self.made_up:
            yield replace(self, target=None)
            yield replace(self, made_up=self.target is not None)
        rows = range(len(self.items))
        yield from (self.rows([row]) for row in [*(first_wrong or ())[:1], *rows[:2]] if len(rows) > 1)
        yield from (self.rows([other for other in rows if other != row]) for row in rows if len(rows) > 2)
        yield replace(self, extra=0)
        yield replace(self, left=False)
        yield replace(self, items=tuple(replace(item, second=0) for item in self.items))
        for target in self.target.simpler(first_wrong) if self.target else ():
            if len(target.rows) == len(self.items):
                yield replace(self, target=target)
        longest = max(len(item.ids) for item in self.items)
        for cut in (
            [longest - 1, *(longest >> shift for shift in range(1, longest.bit_length()))] if longest > 1 else ()
        ):
            yield replace(self, items=tuple(item.cut(longest - cut) for item in self.items))

    def reworded(self) -> "Probe":
        """The same shapes with other tokens and images. A file stays as it is."""
        items = [
            replace(item, ids=Target.of("", item.ids).reworded().rows[0] if item.ids else (), seed=item.seed + 100)
            for item in self.items
        ]
        return replace(self, items=tuple(items), target=self.target and self.target.reworded())


def pattern(probe: Probe, has_decoder: bool, depends_on_content: bool) -> list[str]:
    """Whatever is left of a probe that cannot be made simpler is needed for the fault to show."""
    hints = []
    if probe.served:
        hints.append("only with the processor in the artifact's folder, so not in a graph")
    elif has_decoder:
        part = "the encoder's graph" if probe.target is None else "the decoder's graphs"
        hints.append(f"in {part}" if probe.made_up or probe.target is None else "only from the encoder to the decoder")
    if probe.padded:
        hints.append(f"only with {'left ' if probe.left else ''}padding, so in the mask over the source")
    if any(item.second for item in probe.items):
        hints.append("only for a pair of texts, so in token_type_ids (for single texts, declare limits.pairs = false)")
    if len(probe.items) > 1 and not probe.padded:
        hints.append(f"only in a batch of {len(probe.items)} or more")
    if (longest := max(len(item.ids) for item in probe.items)) > 3 and not any(item.second for item in probe.items):
        hints.append(f"from a source of {longest} tokens")
    if probe.target and len(probe.target.steps) > 1:
        hints.append("only after rows are reordered" if probe.target.reorder else "only through the cache")
    if probe.target and probe.target.width > max(2, len(probe.target.steps)):
        hints.append(f"from the decoder's position {probe.target.width} (counting from 1)")
    return hints + ["not with all inputs"] * depends_on_content or ["even for one short input"]
