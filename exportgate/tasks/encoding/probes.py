"""The probes of a cell, made from the source's facts and fitted to the artifact's limits."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from exportgate.core.limits import Limits
from exportgate.tasks import Probes
from exportgate.tasks.encoding.facts import Facts, Item
from exportgate.tasks.encoding.probe import Probe
from exportgate.tasks.text_generation.probe import Probe as Target
from exportgate.tasks.text_generation.probes import BEYOND, MOST_WATCHED, spread_ids

Group = tuple[Probe, ...] | str
_NEW_TOKENS, _MOST_TOKENS = 24, 128
_CACHE_GROUPS = ("decode", "chunks", "empty", "windows", "padded_decode", "reordered", "stepwise", "growing")


def make_probes(facts: Facts, limits: Limits, length: int, seed: int) -> Probes:
    limits = limits.within(Limits(max_length=facts.max_length))
    maker = _Maker(facts, min(length + BEYOND, limits.max_length or length + BEYOND))

    def fit(probes: Iterable[Probe], impossible: str | None = None) -> Group:
        return impossible or tuple(dict.fromkeys(probe.fit(limits) for probe in probes))

    def plain(group: Group) -> Group:
        return group if isinstance(group, str) else fit(row for probe in group for row in probe.plain())

    no_tokens = None if maker.text or maker.decoder else "it takes no tokens"
    no_decoder = None if maker.decoder else "it generates nothing"
    no_cache = no_decoder or (None if limits.cache else "it has no cache")
    no_batch = "it takes one row at a time" if limits.max_batch == 1 else None
    baseline = maker.whole("natural input", facts.samples[: maker.natural]).fit(limits)
    natural = [maker.whole("natural input", rows) for rows in _batches(facts.samples[: maker.natural], limits)]
    own = [maker.whole(f"your input {item.label[:40]!r}", [item]) for item in facts.inputs]
    padded = fit(maker.padded(), "it takes no padding" if limits.padding == "none" else None)
    # An encoder counts positions from the first column, so padding on the left rightly changes its answer.
    batched = padded if isinstance(padded, str) else fit(probe for probe in maker.padded() if not probe.left)
    obstacles = {
        "chunks": "it takes one token per cached step" if limits.chunks == "none" else None,
        "reordered": no_batch or (None if limits.reorder else "it keeps its cache inside and takes no beam_idx"),
    }
    cached = {name: no_cache or fit(getattr(maker, name)(), obstacles.get(name)) for name in _CACHE_GROUPS}
    groups: dict[str, dict[str, Any]] = {
        "logits": {
            "text": fit([*maker.each_graph(), baseline, *maker.other_texts()]),
            "inputs": fit(own),
            "vocabulary": fit(maker.listing("ids from the whole vocabulary", special=False), no_tokens),
            "special": fit(maker.listing("special and added tokens", special=True), no_tokens),
            "long": fit(maker.long(), no_tokens),
            "repeated": fit([maker.whole("a repeated call", facts.samples[1:2], last_steps=[1])]),
            "outputs": "it has no other output of known meaning",
        },
        "tokens": {"prompts": fit(maker.answered([*facts.samples[:3], *facts.inputs[:4]], _NEW_TOKENS), no_decoder)},
        "kvcache": {**cached, "stepwise_plain": plain(cached["stepwise"])},
        "shapes": {
            "edges": fit(maker.edges()),
            "padded": padded,
            "batched": batched,
            "batched_plain": plain(batched),
            "drawn": fit(maker.drawn(seed)),
        },
        "quality": {
            "natural": fit(natural),
            "scored": fit(maker.answered(facts.samples)),
            "own_scored": fit(maker.answered(facts.inputs)),
        },
        "upgrade": {"watched": _watched(maker)},
    }
    cut = sum(len(item.ids) > (limits.max_length or len(item.ids)) for item in facts.inputs)
    coverage: dict[str, Any] = {
        "longest": None if no_tokens else maker.reach,
        "crossed": [],
        "not_reached": [],
        "inputs_cut": cut,
    }
    return Probes(groups, baseline, maker.whole("a short input", facts.samples[:1]).fit(limits), coverage)


def _batches(items: Sequence[Item], limits: Limits) -> Iterator[Sequence[Item]]:
    size = 1 if limits.padding == "none" else limits.max_batch or len(items)
    return (items[start : start + size] for start in range(0, len(items), size))


def _watched(maker: "_Maker") -> Group:
    """Only the reference answers these, so they are not fitted to the artifact."""
    items = maker.facts.inputs[:MOST_WATCHED] or maker.facts.samples[:12]
    return tuple(probe.fit(Limits(max_length=maker.facts.max_length)) for probe in maker.answered(items))


def typical(facts: Facts, limits: Limits) -> list[Probe]:
    """Without the user's inputs, variations on the samples: the very ones that are scored would flatter the result."""
    maker = _Maker(facts, 0)
    varied = [replace(item, seed=item.seed + 1000) for item in facts.samples[-4:]]
    items = facts.inputs[:64] or ([*facts.scripts, *facts.pairs, maker.source(96)] if maker.text else varied)
    return [
        maker.whole("typical input", [item]).fit(limits.within(Limits(max_length=facts.max_length))) for item in items
    ]


@dataclass(frozen=True)
class _Maker:
    facts: Facts
    reach: int

    @property
    def text(self) -> bool:
        return self.facts.kind.reads == "text"

    @property
    def decoder(self) -> bool:
        return self.facts.kind.head == "decoder"

    @property
    def natural(self) -> int:
        """How many samples give enough positions for a mean. A decoder has many for each, and a classifier one."""
        return (12 if self.text else 4) if self.decoder else 16 if self.facts.kind.reads == "pictures" else 36

    def source(self, length: int, offset: int = 0) -> Item:
        """A text of this length, with the tokens that open and close one. For images and sound, one of the samples."""
        samples, (first, *middle, last) = self.facts.samples, self.facts.passage or (0, 0)
        if not self.text:
            return samples[(length + offset) % len(samples)]
        ids = (first, *itertools.islice(itertools.cycle(middle), offset, offset + length), last)
        return replace(samples[0], label=f"{length} tokens", ids=ids).cut(length)

    def words(self, item: Item, count: int, offset: int = 0) -> list[int]:
        """What the decoder is fed: its opening, then natural text."""
        return [*item.opening, *itertools.islice(itertools.cycle(self.facts.replies[-1]), offset, offset + count)][
            :count
        ]

    def whole(self, name: str, items: Sequence[Item], last_steps: Sequence[int] = ()) -> Probe:
        """From the input to the last output. A decoder is fed a sample's own words."""
        if not self.decoder:
            return Probe(name, tuple(items))
        replies = dict(zip(self.facts.samples, self.facts.replies, strict=False))
        rows = [[*item.opening, *replies[item][:48]] if item in replies else self.words(item, 16) for item in items]
        return Probe(name, tuple(items), Target.of(name, *rows, last_steps=last_steps, keep=128))

    def sized(self, name: str, sources: Sequence[int], targets: Sequence[int], steps: Sequence[int] = ()) -> Probe:
        items = tuple(self.source(length, 7 * row) for row, length in enumerate(sources))
        if not self.decoder:
            return Probe(name, items)
        rows = [self.words(item, count, 37 * row) for row, (item, count) in enumerate(zip(items, targets, strict=True))]
        return Probe(name, items, Target.of(name, *rows, last_steps=steps, keep=8))

    def alone(self, name: str, sources: Sequence[int], targets: Sequence[int], steps: Sequence[int] = ()) -> Probe:
        return replace(self.sized(name, sources, targets, steps), made_up=True, served=False)

    def each_graph(self) -> Iterator[Probe]:
        if self.decoder:
            yield Probe("the encoder's graph alone", tuple(self.facts.samples[:1]), served=False)
            yield self.alone("the decoder's graphs alone", [13], [24], [1])

    def other_texts(self) -> Iterator[Probe]:
        yield from (self.whole(f"script {number}", [item]) for number, item in enumerate(self.facts.scripts, 1))
        yield from (self.whole("a pair of texts", [item]) for item in self.facts.pairs)

    def listing(self, name: str, special: bool) -> Iterator[Probe]:
        """Every id, in rows short enough that no limit cuts any off. A classifier's are short, so that each counts."""
        facts, size = self.facts, max(1, min(16 if self.facts.kind.head == "classifier" else 250, self.reach - 6))

        def rows(vocabulary: int) -> Iterator[tuple[int, ...]]:
            ids = [id for id in facts.special_ids if id < vocabulary] or [0] if special else spread_ids(vocabulary)
            return (tuple(ids[start : start + size]) for start in range(0, len(ids), size))

        for ids in rows(facts.source_vocabulary) if self.text else ():
            item = replace(facts.samples[0], label=name, ids=(facts.passage[0], *ids, facts.passage[-1]))
            yield Probe(f"{name}, in the encoder", (item,), served=False)
        for ids in rows(facts.vocabulary) if self.decoder else ():
            target = Target.of(name, (*facts.samples[0].opening, *ids))
            yield Probe(f"{name}, in the decoder", tuple(facts.samples[:1]), target, made_up=True, served=False)

    def long(self) -> Iterator[Probe]:
        if self.text:
            yield self.sized(f"a source of {self.reach} tokens", [self.reach], [8])
        if self.decoder:
            yield self.alone(f"a target of {self.reach} tokens", [9], [self.reach])

    def answered(self, items: Sequence[Item], tokens: int = _MOST_TOKENS) -> Iterator[Probe]:
        """Each input by itself, answered as in service."""
        for item in items:
            target = replace(Target.of("", item.opening), generate=tokens) if self.decoder else None
            yield Probe(repr(item.label[:40]), (item,), target)

    def decode(self) -> Iterator[Probe]:
        # Two sources of one shape in a row show keys and values that are kept from the one before.
        yield from (
            self.alone("one token per step", [11 + row * (not self.text)], [20 - row], [1] * 12) for row in (0, 1)
        )
        yield self.sized("one token per step, after the encoder", [11], [10], [1] * 4)

    def chunks(self) -> Iterator[Probe]:
        yield self.alone("several tokens per step", [9], [48], [2, 7, 1, 30, 3])
        yield self.alone("several tokens per step, in a batch", [9, 9], [20, 20], [4, 9])

    def empty(self) -> Iterator[Probe]:
        yield self.alone("from an empty cache", [5], [6], [1] * 6)

    def windows(self) -> Iterator[Probe]:
        yield self.alone(f"decoding up to {self.reach} tokens", [14], [self.reach], [1, 1, 1])

    def padded_decode(self) -> Iterator[Probe]:
        yield self.alone("decoding after padding", [17, 4, 9], [12, 9, 12], [1] * 6)

    def reordered(self) -> Iterator[Probe]:
        probe = self.alone("reordered rows", [8, 13, 5], [10] * 3, [1, 1])
        yield replace(probe, target=probe.target and replace(probe.target, reorder=(2, 0, 0)))

    def stepwise(self) -> Iterator[Probe]:
        yield self.alone("steps of mixed size", [10], [40], [1, 1, 5, 1, 9, 1])
        yield from self.padded_decode()

    def growing(self) -> Iterator[Probe]:
        yield from (self.alone("a growing cache", [6], [5 + count], [1] * count) for count in (1, 3))

    def edges(self) -> Iterator[Probe]:
        yield self.sized("one row of one token" if self.text else "one row", [1], [1])
        yield self.sized("a large batch", [5] * (17 if self.text else 5), [3] * (17 if self.text else 5), [1])
        if self.text:
            yield self.sized("a batch of single tokens", [1] * 3, [1] * 3)
            yield self.sized("a long batch", [150, 119], [70, 70], [1])

    def padded(self) -> Iterator[Probe]:
        probe = self.sized("rows of different lengths" if self.text else "a batch", [19, 30, 3], [12, 5, 9])
        yield probe
        if self.text:
            yield replace(probe, name="left padding", left=True)
            yield replace(self.sized("padding past the longest row", [6, 9], [7, 7]), extra=23)

    def drawn(self, seed: int) -> Iterator[Probe]:
        from exportgate.tasks.encoding.shapes import draw_shapes

        for number, shape in enumerate(draw_shapes(seed, self.text, self.decoder), 1):
            # Only the batch is free in an encoder of images or sound, so after a few cases the decoder runs alone.
            make = self.alone if self.decoder and not self.text and number > 4 else self.sized
            targets = [sum(shape.steps) - short for short in shape.short]
            probe = make(f"drawn case {number} of seed {seed}", shape.sources, targets, shape.steps)
            yield replace(probe, extra=shape.extra, left=shape.left)
