"""The probes of a cell, made from the source's config and fitted to the artifact's limits."""

import itertools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from exportgate.core.limits import Limits
from exportgate.tasks import Probes
from exportgate.tasks.text_generation.facts import Facts, Tokens
from exportgate.tasks.text_generation.probe import PAD, Probe

# Logits of more tokens than this at once can take gigabytes, so longer probes go through the cache in pieces.
_LONGEST_STEP = 1100
_MOST_KEPT_VALUES = 40_000_000
# How far a probe goes past a window, a switch, and the stated length, where a baked-in table is likely to end.
BEYOND = 16
_SAMPLED_IDS = 1024
_NEW_TOKENS = 24
MOST_WATCHED, _WATCHED_TOKENS = 64, 12


def make_probes(facts: Facts, limits: Limits, options: Mapping[str, Any], length: int, seed: int) -> Probes:
    limits = limits.within(Limits(max_length=facts.max_length, cache=facts.incremental))
    reach = length + BEYOND
    maker = _Maker(facts, limits, min(reach, limits.max_length or reach))

    def fit(probes: Iterable[Probe], impossible: str | None = None) -> tuple[Probe, ...] | str:
        return impossible or tuple(dict.fromkeys(probe.fit(limits) for probe in probes))

    def plain(group: tuple[Probe, ...] | str) -> tuple[Probe, ...] | str:
        return group if isinstance(group, str) else fit(row for probe in group for row in probe.plain())

    no_cache = None if limits.cache else "it has no cache"
    no_chunks = no_cache or ("it takes one token per cached step" if limits.chunks == "none" else None)
    no_padding = "it takes no padding" if limits.padding == "none" else None
    no_batch = "it takes one row at a time" if limits.max_batch == 1 else None
    no_reorder = None if limits.reorder else "it keeps its cache inside and takes no beam_idx"
    baseline = maker.text("natural text", facts.passage[:512]).fit(limits)
    own = [maker.text(f"input {number}", ids, len(facts.inputs)) for number, ids in enumerate(facts.inputs, 1)]
    padded = fit(maker.padded(), no_padding)
    mixed = Probe.of("steps of mixed size", maker.words(40), last_steps=[1, 1, 5, 1, 9, 1])
    stepwise = fit([mixed, next(maker.padded_decode())], no_cache)
    groups: dict[str, dict[str, Any]] = {
        "logits": {
            "text": fit([baseline, *(Probe.of(f"script {n}", ids, keep=4) for n, ids in enumerate(facts.scripts, 1))]),
            "inputs": fit(own),
            "vocabulary": fit(maker.listing("ids from the whole vocabulary", spread_ids(facts.vocabulary))),
            "special": fit(maker.listing("special and added tokens", facts.special_ids or [0])),
            "long": fit(maker.long()),
            "repeated": fit([Probe.of("a repeated call", maker.words(9), last_steps=[1])]),
            "outputs": fit(maker.with_outputs(extra_outputs(facts, options)))
            or "it has no other output of known meaning",
        },
        "tokens": {"prompts": fit(maker.prompts())},
        "kvcache": {
            "decode": fit([Probe.of("one token per step", maker.words(33), last_steps=[1] * 16)], no_cache),
            "chunks": fit(maker.chunks(), no_chunks),
            "empty": fit([Probe.of("from an empty cache", maker.words(6), last_steps=[1] * 6)], no_cache),
            "windows": fit(maker.crossings(), no_cache),
            "padded_decode": fit(maker.padded_decode(), no_cache or no_padding),
            "reordered": fit([maker.reordered()], no_cache or no_batch or no_reorder),
            "stepwise": stepwise,
            "stepwise_plain": plain(stepwise),
            "growing": fit(
                (Probe.of("a growing cache", maker.words(7 + n), last_steps=[1] * n) for n in (1, 3)), no_cache
            ),
        },
        "shapes": {
            "edges": fit(maker.edges()),
            "padded": padded,
            "batched": padded,
            "batched_plain": plain(padded),
            "drawn": fit(maker.drawn(seed)),
        },
        "quality": {"natural": fit([baseline]), "scored": fit([baseline]), "own_scored": fit(own)},
        "upgrade": {"watched": tuple(maker.watched())},
    }
    coverage = {
        "longest": maker.reach,
        "crossed": [f"{kind} at {size}" for size, kind in facts.boundaries if size < maker.reach],
        "not_reached": [
            f"{kind} at {size}"
            for size, kind in facts.boundaries
            if maker.reach <= size and (size < (facts.max_length or size + 1) or kind.startswith("dynamic"))
        ],
        "inputs_cut": sum(len(ids) > (limits.max_length or len(ids)) for ids in facts.inputs),
    }
    return Probes(groups, baseline, Probe.of("a short text", maker.words(8), last_steps=[1]).fit(limits), coverage)


def typical(facts: Facts, limits: Limits) -> list[Probe]:
    """Never the passage that quality is measured on, which would flatter the result."""
    texts = (facts.inputs or [*facts.prompts, *facts.scripts])[:64]
    return [Probe.of("typical input", ids[: min(128, facts.max_length or 128)]).fit(limits) for ids in texts]


def spread_ids(size: int) -> Tokens:
    """Both ends of a vocabulary, and one id from each of many equal slices. A small one is covered whole."""
    chance = random.Random(0)
    edges = sorted({size * part // _SAMPLED_IDS for part in range(_SAMPLED_IDS + 1)})
    ends = [*range(min(8, size)), *range(max(0, size - 8), size)]
    ids = sorted({*ends, *(chance.randrange(*pair) for pair in itertools.pairwise(edges))})
    return chance.sample(ids, len(ids))


def extra_outputs(facts: Facts, options: Mapping[str, Any]) -> tuple[str, ...]:
    """The outputs that a target promises beside the logits."""
    layer = facts.layers - 1 if options.get("layer") is None else options["layer"]
    return tuple(f"hidden.{layer}" if name == "hidden" else name for name in options.get("outputs", ()))


@dataclass(frozen=True)
class _Maker:
    facts: Facts
    limits: Limits
    reach: int

    def words(self, count: int, offset: int = 0) -> Tokens:
        """Natural text of any length. It repeats, which makes a trained model attend far back."""
        return list(itertools.islice(itertools.cycle(self.facts.passage), offset, offset + count))

    def row(self, width: int, left: int, right: int, offset: int) -> Tokens:
        return [PAD] * left + self.words(width - left - right, offset) + [PAD] * right

    def rows(self, width: int, padding: Sequence[tuple[int, int]], offset: int = 0) -> list[Tokens]:
        return [self.row(width, left, right, offset + 37 * index) for index, (left, right) in enumerate(padding)]

    def text(self, name: str, ids: Tokens, among: int = 1) -> Probe:
        keep = max(2, _MOST_KEPT_VALUES // self.facts.vocabulary // among)
        return self.in_pieces(name, ids[: self.limits.max_length], keep=keep)

    def in_pieces(self, name: str, ids: Tokens, last_steps: Sequence[int] = (), keep: int = 16) -> Probe:
        pieces = [_LONGEST_STEP] * ((len(ids) - sum(last_steps) - 1) // _LONGEST_STEP)
        return Probe.of(name, ids, last_steps=[*pieces, *last_steps], keep=keep)

    def listing(self, name: str, ids: Tokens) -> Iterator[Probe]:
        """Every one of `ids`, after a little text, in rows short enough that no limit cuts any off."""
        width = min(256, self.reach)
        opening = self.words(min(4, width // 4))
        count = width - len(opening)
        return (Probe.of(name, opening + ids[start : start + count]) for start in range(0, len(ids), count))

    def long(self) -> Iterator[Probe]:
        # A window shows position by position. A RoPE switch changes every position once the length is past it.
        switches = [size + past for size, kind in self.facts.boundaries if kind != "window" for past in (0, 1)]
        for length in [*(size for size in switches if size < self.reach), self.reach]:
            yield self.in_pieces(f"a prompt of {length} tokens", self.words(length), keep=32)

    def with_outputs(self, outputs: tuple[str, ...]) -> Iterator[Probe]:
        probes = [Probe.of("one token", self.words(1)), Probe.of("natural text", self.words(96)), *self.padded()]
        return (replace(probe, outputs=outputs) for probe in probes if outputs)

    def prompts(self) -> Iterator[Probe]:
        for number, ids in enumerate([*self.facts.prompts, *self.facts.inputs[:4]], 1):
            yield replace(self.in_pieces(f"prompt {number}", ids), generate=_NEW_TOKENS)

    def watched(self) -> Iterator[Probe]:
        """Only the reference answers these, so they are not fitted to the artifact."""
        room = (self.facts.max_length or _LONGEST_STEP) - _WATCHED_TOKENS
        for ids in (self.facts.inputs or [*self.facts.prompts, *self.facts.scripts])[:MOST_WATCHED]:
            probe = self.in_pieces("a watched input", ids[:room])
            yield replace(probe, generate=_WATCHED_TOKENS, cached=self.facts.incremental)

    def chunks(self) -> Iterator[Probe]:
        yield Probe.of("several tokens per step", self.words(64), last_steps=[2, 7, 1, 30, 3])
        yield Probe.of("several tokens per step, in a batch", *self.rows(20, [(0, 0)] * 3), last_steps=[4, 9])

    def crossings(self) -> Iterator[Probe]:
        for size, kind in self.facts.boundaries:
            if 3 < size < self.reach:
                length = min(size + BEYOND, self.reach)
                singles = min(6, length - size + 3)
                steps = [*[1] * singles, length - size + 3 - singles]
                yield self.in_pieces(f"decoding across the {kind} at {size}", self.words(length), steps)
                yield self.in_pieces(f"one step across the {kind} at {size}", self.words(length), [length - size + 3])
                padded = self.row(min(length + 5, self.reach), min(5, size - 1), 0, 0)
                yield self.in_pieces(f"padding and the {kind} at {size}", padded, [1, 1])
        steps = [6, 1, 1, 1] if self.reach > 9 else [1]
        yield self.in_pieces(f"decoding up to {self.reach} tokens", self.words(self.reach, 5), steps)

    def padded_decode(self) -> Iterator[Probe]:
        yield Probe.of("decoding after padding", *self.rows(24, [(5, 0), (0, 0), (17, 0)]), last_steps=[1] * 6)
        yield Probe.of("a first step that is all padding", *self.rows(9, [(4, 0), (0, 0)]), last_steps=[3, 1, 1, 1])

    def reordered(self) -> Probe:
        probe = Probe.of("reordered rows", *self.rows(14, [(0, 0), (4, 0), (2, 0)]), last_steps=[1, 1])
        return replace(probe, reorder=(2, 0, 0))

    def edges(self) -> Iterator[Probe]:
        yield Probe.of("one token", self.words(1))
        yield Probe.of("one token on a cache of one", self.words(2), last_steps=[1])
        yield Probe.of("a batch of single tokens", *self.rows(1, [(0, 0)] * 3))
        yield Probe.of("a large batch", *self.rows(5, [(0, 0)] * 17), last_steps=[1])
        yield Probe.of("a long batch", *self.rows(150, [(0, 0), (31, 0)]), last_steps=[70, 1])

    def padded(self) -> Iterator[Probe]:
        yield Probe.of("left padding", *self.rows(30, [(7, 0), (0, 0), (29, 0)]))
        yield Probe.of("right padding", *self.rows(30, [(0, 11), (0, 0), (0, 29)]))
        yield Probe.of("padding on both sides", *self.rows(21, [(3, 9), (12, 1)]))

    def drawn(self, seed: int) -> Iterator[Probe]:
        from exportgate.tasks.text_generation.shapes import draw_shapes

        chance = random.Random(seed)
        for number, shape in enumerate(draw_shapes(seed), 1):
            rows = self.rows(sum(shape.steps), shape.padding, chance.randrange(len(self.facts.passage)))
            yield Probe.of(f"drawn case {number} of seed {seed}", *rows, last_steps=shape.steps, keep=4)
