"""The probes of a cell, by group: made from the source's facts, and fitted to the artifact's limits."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from exportgate.core.errors import NotApplicable
from exportgate.core.limits import Limits
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.items import Item, ids_of, query_of, size_of, texts_of
from exportgate.pipelines.pipeline import ExportTraits
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import is_image
from exportgate.probes.makers import probe_maker
from exportgate.probes.probe_maker import BEYOND, ProbeMaker
from exportgate.probes.thresholds import threshold_probes

# The groups whose answers are held against the artifact's own for each row alone, unpadded and in one step.
_AGAINST_ITSELF = ("stepwise", "batched")
# An exporter calibrates on at most this many inputs, and on this many tokens of each prompt.
_CALIBRATION_INPUTS = 64
_CALIBRATION_TOKENS = 128


@dataclass(frozen=True)
class Inapplicable:
    """Stands for a group of which the artifact can take no probe."""

    reason: str


Group = tuple[Probe, ...] | Inapplicable


@dataclass(frozen=True)
class Coverage:
    """How far a cell's probes go."""

    # The length of the longest probe, for a model that takes tokens.
    longest: int | None
    # The windows and switches in the config that some probe crosses, and whatever none reaches.
    crossed: list[str]
    not_reached: list[str]
    # How many of the user's inputs are too long to be fed whole.
    inputs_cut: int


@dataclass(frozen=True)
class Probes:
    """A cell's probes. A group is read as an attribute, such as `probes.text`, which raises if it is inapplicable."""

    groups: Mapping[str, Group]
    # A small probe that runs every stage.
    smallest: Probe
    coverage: Coverage

    def __getattr__(self, name: str) -> tuple[Probe, ...]:
        # Unpickling asks for attributes before `groups` is set.
        group: Group | None = vars(self).get("groups", {}).get(name)
        if group is None:
            raise AttributeError(f"there is no group of probes {name!r}, or the claim does not declare it")
        if isinstance(group, Inapplicable):
            raise NotApplicable(group.reason)
        return group

    def only(self, names: Collection[str]) -> "Probes":
        """Return these groups and no others."""
        return replace(self, groups={name: self.groups[name] for name in names})

    def among(self, names: Iterable[str]) -> list[Probe]:
        """Return the probes of those of these groups that the artifact can take."""
        probes: list[Probe] = []
        for name in names:
            group = self.groups[name]
            if not isinstance(group, Inapplicable):
                probes += group
        return probes


def make_probes(facts: Facts, limits: Limits, traits: ExportTraits, length: int, seed: int) -> Probes:
    """Return every group of probes for one artifact. The longest go a little past `length`."""
    limits = limits.within(facts.limits)
    reach = length + BEYOND
    if limits.max_length:
        reach = min(reach, limits.max_length)
    maker = replace(probe_maker(facts, limits), reach=reach, traits=traits, seed=seed)

    thresholds = threshold_probes(maker)
    groups = {name: _fitted_group(maker, name, thresholds.groups.get(name, [])) for name in maker.groups()}
    # These keep a probe for each of the user's inputs, in order, even where two are the same.
    groups["graded"] = tuple(map(maker.for_artifact, maker.graded()))
    groups["watched"] = tuple(maker.watched())
    groups["watched_graded"] = tuple(probe.fit(facts.limits) for probe in probe_maker(facts, facts.limits).graded())
    smallest = replace(maker.smallest().fit(limits), output=traits.main, transforms=traits.transforms)
    coverage = Coverage(
        longest=reach if maker.takes_tokens else None,
        crossed=maker.crossed(),
        not_reached=maker.not_reached() + thresholds.not_reached,
        inputs_cut=sum(_is_cut(item, limits) for item in facts.samples.own),
    )
    return Probes(groups, smallest, coverage)


def calibration_probes(facts: Facts, limits: Limits) -> list[Probe]:
    """Return the user's own inputs, or else natural ones, for an exporter that sets its ranges from them."""
    limits = limits.within(Limits(max_length=facts.max_length))
    maker = probe_maker(facts, limits)
    items = facts.samples.own or facts.samples.calibration
    return [maker.whole("typical input", [_shortened(item)]).fit(limits) for item in items[:_CALIBRATION_INPUTS]]


def further_probes(facts: Facts, limits: Limits, items: Iterable[Item], like: Probe) -> list[Probe]:
    """Return probes of more inputs to score, which ask for the same output as the one that they are `like`."""
    limits = limits.within(facts.limits)
    probes = probe_maker(facts, limits).answered([item for item in items if limits.pairs or not query_of(item)])
    return [replace(probe.fit(limits), output=like.output, transforms=like.transforms) for probe in probes]


def _fitted_group(maker: ProbeMaker, name: str, further: list[Probe]) -> Group:
    """Return a group's probes and the `further` ones, fitted to the artifact, or else why it can take none."""
    try:
        made = maker.group(name) + further
    except NotApplicable as reason:
        return Inapplicable(str(reason))
    # Fitting can make two probes the same.
    probes = tuple(dict.fromkeys(maker.for_artifact(probe) for probe in made))
    if name in _AGAINST_ITSELF:
        return _without_single_rows(probes)
    if name == "growing":
        return _after_its_beginning(probes[0])
    return probes


def _without_single_rows(probes: tuple[Probe, ...]) -> Group:
    """Leave out each probe that is one unpadded row in one step, which would be compared with its own answer."""
    others = tuple(probe for probe in probes if probe.rows_alone() != [probe])
    return others or Inapplicable("it takes one plain row at a time")


def _after_its_beginning(probe: Probe) -> tuple[Probe, ...]:
    """Return two probes whose caches can be compared: this one less its last two tokens, and this one whole."""
    plan = probe.plan
    if plan is None or plan.width <= 2:
        return (probe,)
    return replace(probe, plan=plan.columns(0, plan.width - 2)), probe


def _is_cut(item: Item, limits: Limits) -> bool:
    if size_of(item.cut(limits.max_length).within(limits.max_size, fill=False)) != size_of(item):
        return True
    texts = texts_of(item) or [ids_of(item) or item.opening]
    return limits.max_length is not None and max(len(text) for text in texts) > limits.max_length


def _shortened(item: Item) -> Item:
    """Return an input with its prompt cut short, unless that has an image, which must stay whole."""
    if any(is_image(token) for token in item.opening):
        return item
    return replace(item, opening=item.opening[:_CALIBRATION_TOKENS])
