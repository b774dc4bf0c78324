"""From both sides' answers to a score: each metric with its interval, each kind of text apart, and the worst inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.private import in_full
from exportgate.metrics.answer import Answer
from exportgate.metrics.comparison import Comparison, aligned, compare
from exportgate.metrics.intervals import Bootstrap, Interval, Statistic, percentile, ratio
from exportgate.metrics.measure import KIND_KL, MEAN_KL, P99_KL, PERPLEXITY_RATIO, TOP1, Metric
from exportgate.metrics.odds import Losses
from exportgate.models.source import SourceModel
from exportgate.pipelines.facts import Tokens
from exportgate.pipelines.items import query_of, transcript_of
from exportgate.pipelines.probe import Probe
from exportgate.tasks.base import Compared

_PASSAGES, _BEFORE, _AFTER, _CONTEXT = 5, 7, 4, 24


@dataclass(frozen=True)
class Passage:
    """A text that a language model was fed, or a piece of one. Pieces have their text's label."""

    kind: str
    label: str
    ids: Tokens
    losses: Losses
    # The file and line of one of the user's texts.
    origin: str = ""


@dataclass(frozen=True)
class Scored:
    values: Mapping[Metric, float]
    # How many positions, or else things, its shares are of; and how many inputs were resampled.
    count: int
    inputs: int
    intervals: Mapping[Metric, Interval]
    examples: Sequence[Mapping[str, str]] = ()
    # Only a language model has these.
    passages: Sequence[Passage] = ()
    kinds: Mapping[str, "Scored"] = field(default_factory=dict)


def score_answers(source: SourceModel, probes: Sequence[Probe], ours: list[Answer], theirs: list[Answer]) -> Scored:
    parts = [compare(*aligned(*pair)) for pair in zip(ours, theirs, strict=True)]
    found = Comparison.joined(parts)
    if source.task.head.reads_on:
        rows = [probe.plan.rows[0] if probe.plan else () for probe in probes]
        each = zip(probes, rows, map(Losses.exact, ours, theirs, parts), strict=True)
        scored = score_passages(
            [Passage(_kind(probe), probe.name, ids, lost, probe.origin) for probe, ids, lost in each]
        )
        return replace(scored, values={**scored.values, **found.metrics()})
    items = [item for probe in probes for item in probe.items]
    score = source.task.head.score(Compared(source.facts, source.checkpoint, items, ours, theirs))
    examples = []
    for item, texts in score.examples:
        more = {
            "from": item.origin or None,
            "transcript": transcript_of(item),
            "image": source.task.modality.preview(item, source.inputs),
        }
        examples.append({"input": item.label, **texts} | {k: v for k, v in more.items() if v is not None})
    units = [(probe.items and query_of(probe.items[0])) or number for number, probe in enumerate(probes)]
    bootstrap, values = Bootstrap([""] * len(probes), units), {**found.metrics(), **score.values}
    statistics = _of_logits([(part.kl, part.agree, part.extra_loss) for part in parts]) if found.kl.size else {}
    values |= {P99_KL: bootstrap.value(statistics[P99_KL])} if statistics else {}
    statistics |= {metric: ratio(np.array(tally, float)) for metric, tally in score.tallies.items()}
    count = score.count or len(found.kl) or len(probes)
    return Scored(values, count, len(set(units)), _intervals(bootstrap, statistics, values), examples)


def score_passages(passages: Sequence[Passage]) -> Scored:
    kinds, losses = [each.kind for each in passages], [each.losses for each in passages]
    units = [(each.kind, each.label) for each in passages]
    bootstrap = Bootstrap(kinds, units)
    statistics = _of_logits([(each.kl, each.agree, each.extra_loss[each.labels >= 0]) for each in losses])

    def scored(kind: str | None, statistics: Mapping[Metric, Statistic]) -> Scored:
        values = {metric: bootstrap.value(statistic, kind) for metric, statistic in statistics.items()}
        among = [number for number, each in enumerate(kinds) if kind in (None, each)]
        count, inputs = sum(len(losses[number].kl) for number in among), len({units[number] for number in among})
        # One kind has only a few positions past its 99th percentile.
        steady = {metric: each for metric, each in statistics.items() if kind is None or metric != P99_KL}
        return Scored(values, count, inputs, _intervals(bootstrap, steady, values, kind))

    def worst_kind(counts: Array) -> Array:
        return np.asarray(np.max([statistics[MEAN_KL](counts * np.equal(kinds, kind)) for kind in set(kinds)], axis=0))

    apart = {kind: scored(kind, statistics) for kind in dict.fromkeys(kinds)} if len(set(kinds)) > 1 else {}
    return replace(scored(None, {**statistics, KIND_KL: worst_kind}), passages=passages, kinds=apart)


def worst_passages(passages: Sequence[Passage], spell: Callable[[list[Tokens]], list[str]]) -> list[dict[str, object]]:
    """Those with the largest mean KL, each around its worst position. `spell` makes text of each row of ids."""
    shown = [(each, _around_the_worst(each.losses)) for each in sorted(passages, key=_mean_kl)[::-1][:_PASSAGES]]
    before = [
        tuple(id for id in each.ids[: each.losses.columns[at[0]] + 1] if id >= 0)[-_CONTEXT:] for each, at in shown
    ]
    ids = {int(id) for each, at in shown for id in (*each.losses.labels[at], *each.losses.choices[at].flat) if id >= 0}
    rows = [*before, *((id,) for id in ids)]
    words = dict(zip(rows, spell(rows), strict=True))

    def token(losses: Losses, at: int) -> dict[str, object]:
        text, theirs, ours = (words.get((int(id),), "") for id in (losses.labels[at], *losses.choices[at]))
        numbers = zip(("reference_p", "artifact_p", "kl"), (*losses.sureness[at], losses.kl[at]), strict=True)
        return {"text": text, "reference": theirs, "artifact": ours} | {k: float(f"{v:.3g}") for k, v in numbers}

    return [
        {
            "kind": each.kind,
            "input": in_full(each.label)[:200],
            "from": each.origin,
            "mean_kl": _mean_kl(each),
            "after": words[context],
        }
        | {"tokens": [token(each.losses, index) for index in at]}
        for (each, at), context in zip(shown, before, strict=True)
    ]


def _kind(probe: Probe) -> str:
    return "pictures" if probe.plan and probe.plan.images else "text"


def _mean_kl(passage: Passage) -> float:
    return float(passage.losses.kl.mean())


def _around_the_worst(losses: Losses) -> list[int]:
    """As far as the scored positions follow one another."""
    worst, columns = int(losses.kl.argmax()), losses.columns
    near = range(max(0, worst - _BEFORE), min(len(columns), worst + _AFTER + 1))
    return [index for index in near if columns[index] - columns[worst] == index - worst]


def _of_logits(inputs: Sequence[tuple[Array, Array, Array]]) -> dict[Metric, Statistic]:
    """From each input's KL, agreement and extra loss, by position."""
    sides = list(zip(*inputs, strict=True))
    kl, agree, loss = (_mean(side) for side in sides)
    found = {MEAN_KL: kl, P99_KL: percentile(sides[0], 0.99), TOP1: agree}
    if any(map(len, sides[2])):
        found[PERPLEXITY_RATIO] = lambda counts: np.exp(np.minimum(loss(counts), 700))
    return found


def _mean(inputs: Sequence[Array]) -> Statistic:
    """An input that is not finite makes infinite the means that it is in, and no others."""
    tally = np.array([(each.sum(), len(each)) for each in inputs], float)
    spoilt = ~np.isfinite(tally[:, 0])
    sound = ratio(np.where(spoilt[:, None], 0, tally))
    return lambda counts: np.where(counts[:, spoilt].any(1), np.inf, sound(counts))


def _intervals(
    bootstrap: Bootstrap,
    statistics: Mapping[Metric, Statistic],
    values: Mapping[Metric, float],
    kind: str | None = None,
) -> dict[Metric, Interval]:
    found = {metric: bootstrap.interval(statistics[metric], kind) for metric in statistics if metric in values}
    return {metric: _possible(metric, values[metric], *interval) for metric, interval in found.items() if interval}


def _possible(metric: Metric, value: float, low: float, high: float) -> Interval:
    """No loss is under 0, and no share over 1. Rounding may put a cosine just past that."""
    return min(value, max(0, low)), max(value, min(high, 1) if metric.best == 1 else high)
