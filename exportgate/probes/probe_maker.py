"""Makes probes for any pipeline. A shape is stated once, and each stage that the model has takes its part of it."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from exportgate.core.limits import Limits
from exportgate.pipelines.facts import Facts, Item, Tokens
from exportgate.pipelines.pipeline import PROBABILITIES, ExportTraits
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import LONGEST_STEP, PAD, TokenPlan
from exportgate.probes import probe_sources

# Left and right padding of each row.
Padding = Sequence[tuple[int, int]]
# How far a probe goes past a window, a switch, and the stated length, where a baked-in table is likely to end.
BEYOND = 16
MOST_KEPT_VALUES = 40_000_000
# A vocabulary is covered whole up to the first size. Of a larger one, reading the weights misses no row.
_WHOLE_VOCABULARY, _SAMPLED_IDS = 1024, 480
_LONGEST_REPLY, _MOST_WATCHED, _WATCHED_TOKENS = 128, 64, 12
_MOST_IMAGES = 5
# A real input of a model's whole length is fed only up to this many tokens, and tokens times parameters.
_LONGEST_INPUT, _MOST_WORK = 8200, 4e11


def is_affordable(facts: Facts, length: int) -> bool:
    """Return whether a real input of `length` tokens is cheap enough to feed without being asked to."""
    return length <= _LONGEST_INPUT and length * facts.parameters.needed <= _MOST_WORK


def spread_ids(size: int) -> Tokens:
    """Both ends of a vocabulary, and one id from each of many equal slices. A small one is covered whole."""
    chance = random.Random(0)
    slices = size if size <= _WHOLE_VOCABULARY else _SAMPLED_IDS
    edges = sorted({size * part // slices for part in range(slices + 1)})
    ends = [*range(min(8, size)), *range(max(0, size - 8), size)]
    ids = sorted({*ends, *(chance.randrange(*pair) for pair in itertools.pairwise(edges))})
    return tuple(chance.sample(ids, len(ids)))


def _plan(rows: Sequence[Tokens], steps: Sequence[int] = (), keep: int = 16) -> TokenPlan:
    """The first step takes every image."""
    first = max((column for row in rows for column, token in enumerate(row) if token < PAD), default=0) + 1
    pieces = [LONGEST_STEP] * ((max(map(len, rows)) - sum(steps) - first) // LONGEST_STEP)
    return TokenPlan.of(*rows, last_steps=[*pieces, *steps], keep=keep)


@dataclass(frozen=True)
class ProbeMaker:
    facts: Facts
    limits: Limits
    # The length of the longest probes.
    reach: int

    @property
    def _media(self) -> bool:
        return bool(self.facts.encoder and not self.facts.encoder.reads_tokens)

    @property
    def _pools(self) -> bool:
        """Whether one answer stands for all of a text's tokens."""
        return bool(self.facts.labels and self.facts.encoder and len(self.facts.encoder.output_shape) == 1)

    @property
    def _boundaries(self) -> Sequence[tuple[int, str]]:
        return self.facts.decoder.boundaries if self.facts.decoder else ()

    def source(self, length: int, offset: int = 0) -> Item:
        return (probe_sources.medium if self._media else probe_sources.text)(self.facts.samples, length, offset)

    def words(self, count: int, offset: int = 0) -> Tokens:
        """Natural text of any length for a decoder. It repeats, which makes a trained model attend far back."""
        assert self.facts.decoder
        opening = self.facts.samples.builtin[0].opening if self.facts.encoder else ()
        return (*opening, *itertools.islice(itertools.cycle(self.facts.decoder.passage), offset, offset + count))[
            :count
        ]

    def batch(
        self,
        name: str,
        width: int,
        padding: Padding = ((0, 0),),
        steps: Sequence[int] = (),
        offset: int = 0,
        keep: int = 16,
        source: int | None = None,
    ) -> Probe:
        """Rows of one width, in a first step and then `steps`. `source` is the length of what an encoder reads."""
        padding, probe = padding[: _MOST_IMAGES if self._media else None], Probe(name)
        lengths = [width - left - right for left, right in padding]
        if self.facts.encoder:
            # Were a source as long as its target, an export that confused the two would pass.
            sizes = [source or length + 3 * bool(self.facts.decoder and length > 1) for length in lengths]
            probe = Probe(name, tuple(self.source(size, offset + 7 * row) for row, size in enumerate(sizes)))
        if probe.texts:
            probe = replace(probe, items=probe_sources.with_texts(self.facts.samples, probe.items, lengths, offset))
        if probe.longest:
            lefts, rights = map(sum, zip(*padding, strict=True))
            probe = replace(probe, extra=width - max(lengths), left=bool(lefts) and not rights)
        if not self.facts.decoder:
            return probe
        said = (self.words(length, offset + 37 * row) for row, length in enumerate(lengths))
        rows = [(PAD,) * left + text + (PAD,) * right for text, (left, right) in zip(said, padding, strict=True)]
        return replace(probe, plan=_plan(rows, steps, keep))

    def alone(
        self, name: str, width: int, padding: Padding = ((0, 0),), steps: Sequence[int] = (), source: int | None = None
    ) -> Probe:
        return self._without_encoder(self.batch(name, width, padding, steps, source=source))

    def _without_encoder(self, probe: Probe) -> Probe:
        return replace(probe, synthetic=True, served=False) if probe.items and probe.plan else probe

    def sparing(self, probes: Iterable[Probe]) -> Iterator[Probe]:
        """Only the batch is free in an encoder of images or sound, so before a decoder it runs once for each size."""
        seen = set()
        for probe in probes:
            yield self._without_encoder(probe) if self._media and probe.batch in seen else probe
            seen.add(probe.batch)

    def whole(self, name: str, items: Sequence[Item], keep: int | None = None, among: int = 1) -> Probe:
        """From these inputs to the last output. It keeps as many whole logits as one of `among` such probes may."""
        if (decoder := self.facts.decoder) is None:
            return Probe(name, tuple(items))
        rows = [(item.opening + item.reply)[: self.limits.max_length] for item in items]
        plan = _plan(rows, keep=keep or max(2, MOST_KEPT_VALUES // decoder.vocabulary // among))
        return Probe(name, tuple(items) if self.facts.encoder else (), plan)

    def answered(self, items: Iterable[Item], tokens: int = _LONGEST_REPLY) -> Iterator[Probe]:
        """Each input by itself, answered as in service."""
        for item in items:
            plan = replace(_plan([item.opening]), generate=tokens) if self.facts.decoder else None
            yield Probe(item.name, (item,) if self.facts.encoder else (), plan, label=item.label, origin=item.origin)

    def watched(self, own: Sequence[Item]) -> Iterator[Probe]:
        """What a baseline keeps answers to. Only the reference gets these, so they are not fitted to the artifact."""
        facts, samples = self.facts, self.facts.samples
        if facts.encoder or not facts.decoder:
            single = [item for item in own or samples.builtin[:12] if not item.query]
            pairs = [item for item in own if item.query] or samples.ranked
            probes = self.answered([*single[:_MOST_WATCHED], *pairs[:_MOST_WATCHED]])
            return (probe.fit(Limits(max_length=facts.max_length)) for probe in probes)
        room, limits = (facts.max_length or LONGEST_STEP) - _WATCHED_TOKENS, Limits(cache=facts.decoder.incremental)
        items = (own or samples.builtin + samples.multilingual)[:_MOST_WATCHED]
        probes = self.answered((replace(item, opening=item.opening[:room]) for item in items), _WATCHED_TOKENS)
        return (probe.fit(limits) for probe in probes)

    def each_graph(self) -> Iterator[Probe]:
        if self.facts.encoder and self.facts.decoder:
            yield Probe("the encoder's graph alone", self.facts.samples.builtin[:1], served=False)
            yield self.alone("the decoder's graphs alone", 24, steps=[1])

    def special_ids(self, size: int) -> Tokens:
        return tuple(id for id in self.facts.special_ids if id < size) or (0,)

    def listing(self, name: str, chosen: Callable[[int], Tokens]) -> Iterator[Probe]:
        """Every chosen id, in rows short enough that no limit cuts any off. A classifier's are shorter still."""
        facts, width, first = self.facts, min(256, self.reach), self.facts.samples.builtin[0]

        def rows(vocabulary: int, count: int) -> Iterator[Tokens]:
            ids = chosen(vocabulary)
            return (ids[start : start + max(1, count)] for start in range(0, len(ids), max(1, count)))

        for ids in rows(facts.samples.vocabulary, min(16 if self._pools else width, width - 6)) if first.ids else ():
            item = first.with_ids(name, (facts.samples.passage[0], *ids, facts.samples.passage[-1]))
            yield Probe(f"{name}, in the encoder", (item,), served=False)
        if first.texts:
            opening, *_, closing = facts.samples.passage
            texts = tuple((opening, *ids, closing) for ids in rows(facts.samples.vocabulary, min(16, width - 2)))
            yield Probe(f"{name}, in the text tower", (replace(first, texts=texts),), served=False)
        if facts.decoder:
            lead, items = self.words(min(4, width // 4)), (first,) if facts.encoder else ()
            for ids in rows(facts.decoder.vocabulary, width - len(lead)):
                yield self._without_encoder(Probe(name, items, _plan([lead + ids])))

    def long(self) -> Iterator[Probe]:
        # A window shows position by position. A RoPE switch changes every position once the length is past it.
        switches = [size + past for size, kind in self._boundaries if kind != "window" for past in (0, 1)]
        yield from (self.batch(f"a prompt of {n} tokens", n, keep=32) for n in switches if n < self.reach)
        yield from self._longest()

    def _longest(self) -> Iterator[Probe]:
        first = self.facts.samples.builtin[0]
        if self.facts.encoder and not self._media:
            yield self.batch(f"a source of {self.reach} tokens", 8, source=self.reach)
        if first.texts:
            yield self.batch(f"texts of {self.reach} tokens", self.reach)
        yield from (self.batch("a large input", self.reach, offset=axis) for axis in range(len(first.size)))
        if self.facts.decoder and not self.facts.encoder and self.reach < (self.limits.max_length or self.reach + 1):
            # Its first step is past the stated length too. At a limit, one step of exactly that length is needed.
            yield self._to_the_end()
        elif self.facts.decoder:
            yield self._without_encoder(self.batch(f"a prompt of {self.reach} tokens", self.reach, keep=32, source=9))

    def far(self, takes_positions: bool) -> Iterator[Probe]:
        """Up to the model's own limit: by gaps in position_ids, or else by one long input, if that is cheap."""
        facts, limit = self.facts, self.limits.max_length or 0
        if limit <= self.reach:
            return
        if takes_positions and facts.decoder and facts.decoder.takes_gaps:
            # Runs of three, so that near and far pairs both occur, with gaps that grow evenly and by doubling.
            most = limit - (width := min(96, self.reach // 3 * 3))
            count = width // 6
            starts = sorted(
                [*(most >> n for n in range(count)), *(most * n // count for n in range(width // 3 - count))]
            )
            probe = self.batch(f"positions up to {limit}", width, steps=[1, 1], keep=32)
            gaps = tuple(start for start in starts for _ in range(3))
            yield replace(probe, plan=probe.plan and replace(probe.plan, gaps=gaps))
        elif is_affordable(facts, limit):
            yield from replace(self, reach=limit)._longest()

    def with_outputs(self, traits: ExportTraits) -> Iterator[Probe]:
        """A decoder's hidden states and log-probabilities come beside its logits; others take their place."""
        decoder = self.facts.decoder
        apart = [name for name in traits.outputs if not decoder or name == PROBABILITIES]
        layer = decoder.layers - 1 if decoder and traits.layer is None else traits.layer
        beside = tuple(f"hidden.{layer}" if name == "hidden" else name for name in traits.outputs if name not in apart)
        for probe in (
            (self.batch("one token", 1), self.batch("natural input", 96), *self.padded()) if traits.outputs else ()
        ):
            yield from (replace(probe, output=name) for name in apart)
            yield from [replace(probe, plan=replace(probe.plan, outputs=beside))] if beside and probe.plan else ()

    def decode(self) -> Iterator[Probe]:
        yield self.alone("one token per step", 33, steps=[1] * 16)
        if self.facts.encoder:
            # Two sources of one shape in a row show keys and values that are kept from the one before.
            yield self._without_encoder(
                self.batch("one token per step, for another source", 33, steps=[1] * 4, offset=1)
            )
            yield self.batch("one token per step, after the encoder", 10, steps=[1] * 4)

    def chunks(self) -> Iterator[Probe]:
        yield self.alone("several tokens per step", 64, steps=[2, 7, 1, 30, 3])
        yield self.alone("several tokens per step, in a batch", 20, [(0, 0)] * 3, [4, 9])

    def crossings(self) -> Iterator[Probe]:
        for size, kind in ((size, kind) for size, kind in self._boundaries if 3 < size < self.reach):
            length = min(size + BEYOND, self.reach)
            singles, last = min(6, length - size + 3), length - size + 3
            yield self.alone(f"decoding across the {kind} at {size}", length, steps=[*[1] * singles, last - singles])
            yield self.alone(f"one step across the {kind} at {size}", length, steps=[last])
            padding = [(min(5, size - 1), 0)]
            yield self.alone(f"padding and the {kind} at {size}", min(length + 5, self.reach), padding, [1, 1])
        yield self._to_the_end()

    def _to_the_end(self) -> Probe:
        name, steps = f"decoding up to {self.reach} tokens", [6, 1, 1, 1] if self.reach > 9 else [1]
        return self._without_encoder(self.batch(name, self.reach, steps=steps, offset=5, keep=32, source=14))

    def padded_decode(self) -> Iterator[Probe]:
        yield self.alone("decoding after padding", 24, [(5, 0), (0, 0), (17, 0)], [1] * 6)
        yield self.alone("a first step that is all padding", 9, [(4, 0), (0, 0)], [3, 1, 1, 1])

    def idle(self) -> Iterator[Probe]:
        yield self.alone("a prompt", 6)
        yield from (self.alone(f"a step of {size} pads", 6 + size, [(0, size)], [size]) for size in (1, 3))

    def reordered(self) -> Iterator[Probe]:
        probe = self.alone("reordered rows", 14, [(0, 0), (4, 0), (2, 0)], [1, 1])
        yield replace(probe, plan=probe.plan and replace(probe.plan, reorder=(2, 0, 0)))

    def stepwise(self) -> Iterator[Probe]:
        yield self.alone("steps of mixed size", 40, steps=[1, 1, 5, 1, 9, 1])
        yield next(self.padded_decode())

    def edges(self) -> Iterator[Probe]:
        yield self.batch("one token", 1)
        yield self.batch("one token on a cache of one" if self.facts.decoder else "two tokens", 2, steps=[1])
        yield self.batch("a batch of single tokens", 1, [(0, 0)] * 3)
        yield self.batch("a large batch", 5, [(0, 0)] * 17, [1])
        yield self.batch("a long batch", 150, [(0, 0), (31, 0)], [70, 1])

    def padded(self) -> Iterator[Probe]:
        yield self.batch("left padding", 30, [(7, 0), (0, 0), (29, 0)])
        yield self.batch("right padding", 30, [(0, 11), (0, 0), (0, 29)])
        yield self.batch("padding past the longest row", 21, [(3, 9), (12, 1)])

    def drawn(self, seed: int) -> Iterator[Probe]:
        from exportgate.probes.shapes import draw_shapes

        chance, passage = random.Random(seed), (self.facts.decoder or self.facts.samples).passage
        for number, shape in enumerate(draw_shapes(seed), 1):
            name, offset = f"drawn case {number} of seed {seed}", chance.randrange(len(passage) or 99)
            yield self.batch(name, sum(shape.steps), shape.padding, shape.steps, offset, keep=4)
