"""The probes of a cell, by group: made from the source's facts, and fitted to the artifact's limits."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from exportgate.core.errors import NotApplicable
from exportgate.core.limits import Limits
from exportgate.pipelines.facts import Facts, Item
from exportgate.pipelines.pipeline import ExportTraits
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import PAD
from exportgate.probes.image_probes import image_probes
from exportgate.probes.probe_maker import BEYOND, ProbeMaker, spread_ids

# A group that the artifact cannot take is the reason why.
Group = tuple[Probe, ...] | str
_NEW_TOKENS = 24
_AGAINST_PLAIN = ("stepwise", "batched")


@dataclass(frozen=True)
class Coverage:
    # The longest probe, the switches in the config that it crosses and does not, and inputs that were cut.
    longest: int | None
    crossed: list[str]
    not_reached: list[str]
    inputs_cut: int


@dataclass(frozen=True)
class Probes:
    """Groups read as attributes: `probes.text`."""

    groups: Mapping[str, Group]
    smallest: Probe
    coverage: Coverage

    def __getattr__(self, name: str) -> tuple[Probe, ...]:
        group: Group | None = vars(self).get("groups", {}).get(name)
        if group is None:
            raise AttributeError(f"there is no group of probes {name!r}, or the claim does not declare it")
        if isinstance(group, str):
            raise NotApplicable(group)
        return group

    def only(self, names: Collection[str]) -> "Probes":
        return replace(self, groups={name: self.groups[name] for name in names})

    def among(self, names: Iterable[str]) -> list[Probe]:
        """Those of these groups that the artifact can take."""
        return [probe for name in names if not isinstance(group := self.groups[name], str) for probe in group]


def make_probes(facts: Facts, limits: Limits, traits: ExportTraits, length: int, seed: int) -> Probes:
    samples, decoder = facts.samples, facts.decoder
    limits = limits.within(Limits(max_length=facts.max_length, cache=not decoder or decoder.incremental))
    make = ProbeMaker(facts, limits, min(length + BEYOND, limits.max_length or length + BEYOND))

    def fit(probes: Iterable[Probe], impossible: str | None = None) -> Group:
        fitted = (replace(probe.fit(limits), transforms=traits.transforms) for probe in probes)
        # An encoder that runs without its decoder has its usual output.
        fitted = (
            each if each.output or (decoder and not each.plan) else replace(each, output=traits.main) for each in fitted
        )
        # Pooling takes the first column for the first token, so it is not held to padding on the left.
        fitted = (
            replace(each, name=each.name.removeprefix("left "), left=False)
            if each.output == "sentence_embedding"
            else each
            for each in fitted
        )
        return impossible or tuple(dict.fromkeys(fitted))

    no_tokens = None if samples.vocabulary or decoder else "it takes no tokens"
    sized = bool(samples.builtin[0].size)
    no_decoder = None if decoder else "it generates nothing"
    no_cache = no_decoder or (None if limits.cache else "it has no cache")
    no_chunks = "it takes one token per cached step" if limits.chunks == "none" else None
    no_padding = "it takes no padding" if limits.padding == "none" else None
    no_batch = "it takes one row at a time" if limits.max_batch == 1 else None
    no_reorder = None if limits.reorder else "it keeps its cache inside and takes no beam_idx"

    size = 1 if no_padding else limits.max_batch or len(samples.natural)
    natural = [make.whole("natural input", samples.natural[n : n + size]) for n in range(0, len(samples.natural), size)]
    own = [_own_probe(make, item) for item in samples.own]
    others = [make.whole(f"script {number}", [item], keep=4) for number, item in enumerate(samples.multilingual, 1)]
    others += [make.whole("a pair of texts", [item], keep=4) for item in samples.pairs]
    ranked = samples.ranked if limits.pairs else ()
    others += [make.whole("queries with their passages", ranked)] if ranked else []
    padded, replies = list(make.sparing(make.padded())), bool(facts.encoder)
    padded = [replace(probe, name="rows of different sizes") if sized else probe for probe in padded]
    batched = [probe for probe in padded if not probe.left]
    if sized and facts.encoder and (no_padding or facts.encoder.padding_leaks):
        # Where padding changes the original's answer too, only batch mates of one size must not.
        batched = [probe.fit(Limits("none")) for probe in make.edges() if probe.batch > 1]
    far, limit = list(make.far(traits.takes_positions)), limits.max_length or 0
    unreached = f"positions {make.reach + 1} to {limit}" if limit > make.reach and not far and not no_tokens else ""
    groups = {
        "text": fit([*make.each_graph(), natural[0], *others]),
        "inputs": fit(own),
        "vocabulary": fit(make.listing("ids from the whole vocabulary", spread_ids), no_tokens),
        "special": fit(make.listing("special and added tokens", make.special_ids), no_tokens),
        "long": fit(make.long(), None if sized else no_tokens),
        "far": fit(
            far, no_tokens or (None if far or unreached else "it states no limit that other probes do not reach")
        ),
        "repeated": fit([make.batch("a repeated call", 9, steps=[1])]),
        "outputs": fit(make.with_outputs(traits)) or "it has no other output of known meaning",
        "prompts": fit(make.answered([*samples.builtin[:4], *samples.own[:4]], _NEW_TOKENS), no_decoder),
        "decode": fit(make.decode(), no_cache),
        "chunks": fit(make.chunks(), no_cache or no_chunks),
        "empty": fit([make.alone("from an empty cache", 6, steps=[1] * 6)], no_cache),
        "windows": fit(make.crossings(), no_cache),
        "padded_decode": fit(make.padded_decode(), no_cache or no_padding),
        # Only our own exports promise this. Others need it only on the left, which their logits show.
        "idle": fit(make.idle() if decoder and decoder.replaces_state and traits.cache and limits.cache else ()),
        "reordered": fit(make.reordered(), no_cache or no_batch or no_reorder),
        "stepwise": _unlike_plain(fit(make.stepwise(), no_cache)),
        "growing": _with_beginning(fit([make.alone("a growing cache", 10, steps=[1] * 3, source=6)], no_cache)),
        "edges": fit(make.sparing(make.edges())),
        "padded": fit(padded, no_padding),
        # An encoder counts positions from the first column, so padding on the left rightly changes its answer.
        "batched": _unlike_plain(fit(batched, None if sized else no_padding)),
        "drawn": fit(make.sparing(make.drawn(seed))),
        "natural": fit(natural),
        # A causal model is scored on text that is forced on it, and any other on its own answers.
        "scored": fit(make.answered(samples.builtin + ranked) if replies else natural),
        "own_scored": fit(make.answered(samples.own) if replies else own),
        "watched": tuple(make.watched(samples.own)),
    }
    with_images, lost = image_probes(make, facts.vision, seed) if facts.vision else ({}, 0)
    for name, more in with_images.items():
        if not isinstance(group := groups[name], str) and not isinstance(fitted := fit(more), str):
            groups[name] = (
                *group,
                *(each for each in fitted if name not in _AGAINST_PLAIN or each.rows_alone() != [each]),
            )
    boundaries, longest = decoder.boundaries if decoder else (), facts.max_length or float("inf")
    coverage = Coverage(
        longest=None if no_tokens else make.reach,
        crossed=[f"{kind} at {n}" for n, kind in boundaries if n < make.reach],
        not_reached=[unreached] * bool(unreached)
        + [f"images in {lost} of the probes"] * bool(lost)
        + [f"{kind} at {n}" for n, kind in boundaries if make.reach <= n and (n < longest or "dynamic" in kind)],
        inputs_cut=sum(
            max(map(len, item.texts or [item.ids or item.opening])) > (limits.max_length or longest)
            for item in samples.own
        ),
    )
    smallest = make.whole("a short input", samples.builtin[:1]) if replies else make.batch("a short text", 8, steps=[1])
    smallest = make.batch("a small input", 24) if sized else smallest
    return Probes(groups, replace(smallest.fit(limits), output=traits.main, transforms=traits.transforms), coverage)


def _own_probe(make: ProbeMaker, item: Item) -> Probe:
    probe = make.whole(f"your input {item.name}", [item], among=len(make.facts.samples.own))
    return replace(probe, label=item.label, origin=item.origin)


def _unlike_plain(group: Group) -> Group:
    """A probe that is already one plain row would be compared with its own answer."""
    if isinstance(group, str):
        return group
    return tuple(probe for probe in group if probe.rows_alone() != [probe]) or "it takes one plain row at a time"


def _with_beginning(group: Group) -> Group:
    """The probe, after itself without its last two tokens."""
    if isinstance(group, str) or not (plan := group[0].plan) or plan.width <= 2:
        return group
    return replace(group[0], plan=plan.columns(0, plan.width - 2)), group[0]


def calibration_probes(facts: Facts, limits: Limits) -> list[Probe]:
    """The user's own inputs, or else natural ones, for an exporter that sets its ranges from them."""
    limits = limits.within(Limits(max_length=facts.max_length))
    items = (
        replace(item, opening=item.opening[: None if min(item.opening, default=0) < PAD else 128])
        for item in (facts.samples.own or facts.samples.calibration)[:64]
    )
    return [ProbeMaker(facts, limits, 0).whole("typical input", [item]).fit(limits) for item in items]
